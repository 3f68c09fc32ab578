//! Which of the host's RDMA devices a copy of UCX can use, or why it can use none.
//!
//! Both sys crates compile this file.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::slice;

use crate::object::{self, Object};

/// The host has RDMA devices, and a library can use none. The text has the cause and the remedy.
#[derive(Clone, Debug, thiserror::Error)]
#[error("this host has RDMA devices ({devices}), but {cause}")]
pub struct RdmaUnusable {
    devices: String,
    cause: String,
}

/// The folder of each RDMA device in sysfs.
pub(crate) fn host_devices() -> Vec<PathBuf> {
    entries(Path::new("/sys/class/infiniband"))
}

/// The devices that the UCX which `user` links can open, whatever its settings allow. That UCX has
/// loaded its modules. `install` says how to get one that has verbs.
pub(crate) fn usable(user: &Object, install: &str) -> Result<Vec<String>, RdmaUnusable> {
    let devices = host_devices();
    if devices.is_empty() {
        return Ok(Vec::new());
    }
    let unusable = |cause: String| {
        let names = devices.iter().filter_map(|each| each.file_name()?.to_str());
        let devices = names.collect::<Vec<_>>().join(", ");
        Err(RdmaUnusable { devices, cause })
    };
    if !devices.iter().any(|device| has_active_port(device)) {
        return unusable("no port is active: check the links with `rdma link`".into());
    }
    let opens = |node: &PathBuf| {
        node.to_string_lossy().contains("/uverbs") && File::options().write(true).open(node).is_ok()
    };
    if !entries(Path::new("/dev/infiniband")).iter().any(opens) {
        let cause = "this process can open no /dev/infiniband/uverbs*: pass those into the \
                     container, and let this user read and write them";
        return unusable(cause.into());
    }
    let Some(module) = verbs_module(user) else {
        return unusable(format!(
            "this UCX has no verbs module, or could not load it: install libibverbs, leave \
             UCX_MODULES unset, and {install}"
        ));
    };
    match listed_devices(&module).unwrap_or_default() {
        names if names.is_empty() => unusable(format!(
            "this UCX's libibverbs has no provider for them: install the provider (on Debian, \
             ibverbs-providers) and {install}"
        )),
        names => Ok(names),
    }
}

pub(crate) fn entries(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut paths: Vec<_> = entries.map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

fn has_active_port(device: &Path) -> bool {
    let state = |port: &PathBuf| fs::read_to_string(port.join("state")).unwrap_or_default();
    let ports = entries(&device.join("ports"));
    ports.iter().any(|port| state(port).contains("ACTIVE"))
}

/// The loaded `libuct_ib` that links the same `libucs` as `user`.
fn verbs_module(user: &Object) -> Option<Object> {
    // SAFETY: the address is only compared.
    let ucs = |object: &Object| unsafe { object.function::<usize>(c"ucs_status_string") }.ok();
    let modules = object::loaded().into_iter();
    modules
        .filter(|each| each.is_named("libuct_ib.so"))
        .filter_map(|each| each.pin())
        .find(|module| ucs(module) == ucs(user))
}

/// Asks the libibverbs that `module` links.
fn listed_devices(module: &Object) -> Option<Vec<String>> {
    type Device = *mut c_void;
    // SAFETY: these are the declarations of `verbs.h`. The list has `count` devices, and their
    // names are C strings until it is freed.
    unsafe {
        let get: unsafe extern "C" fn(*mut c_int) -> *mut Device =
            module.function(c"ibv_get_device_list").ok()?;
        let name: unsafe extern "C" fn(Device) -> *const c_char =
            module.function(c"ibv_get_device_name").ok()?;
        let free: unsafe extern "C" fn(*mut Device) =
            module.function(c"ibv_free_device_list").ok()?;
        let mut count = 0;
        let list = get(&mut count);
        if list.is_null() {
            return None;
        }
        let names = slice::from_raw_parts(list, count as usize)
            .iter()
            .map(|&device| CStr::from_ptr(name(device)).to_string_lossy().into_owned())
            .collect();
        free(list);
        Some(names)
    }
}
