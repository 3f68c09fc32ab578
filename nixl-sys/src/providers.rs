//! Gives the libibverbs in NIXL's wheel the host's verbs providers.
//!
//! The wheel has a renamed libibverbs, and a provider for mlx5 alone. Any other provider needs
//! `libibverbs.so.1` by name, and so would register with the system's, or with that of another UCX
//! in the process. The wheel gets a copy of each, in memory, in which that name is a path to its
//! own. A provider for another release of the private interface fails to load, and is left out.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::Write;
use std::os::fd::{FromRawFd, IntoRawFd};
use std::path::{Path, PathBuf};
use std::{env, io};

use crate::object::Object;
use crate::rdma::{entries, host_devices};

const NEEDED: &[u8] = b"libibverbs.so.1\0";

/// `libraries` is the wheel's folder of bundled libraries.
pub(crate) fn load(libraries: &Path) {
    let is_verbs = |file: &Path| name(file).starts_with("libibverbs-");
    let devices = host_devices();
    if devices.is_empty() {
        return;
    }
    // A copy of EFA's provider keeps its SONAME, so libfabric would get it in place of the system's.
    // The wheel's UCX loads that one by itself, and with it the system's libibverbs, which is then
    // in the way of another UCX's own. So hosts with no EFA do get the copy.
    let is_efa = |device: &PathBuf| {
        fs::read_link(device.join("device/driver")).is_ok_and(|driver| name(&driver) == "efa")
    };
    let left_out: &[&str] = match devices.iter().any(is_efa) {
        true => &["libmlx5-", "libefa-"],
        false => &["libmlx5-"],
    };
    let Some(verbs) = entries(libraries).into_iter().find(|file| is_verbs(file)) else {
        return;
    };
    let (Ok(_), Ok(verbs)) = (Object::open(&verbs, libc::RTLD_NOW), File::open(&verbs)) else {
        return;
    };
    let verbs = lasting_path(verbs);
    let multiarch = format!("/usr/lib/{}-linux-gnu/libibverbs", env::consts::ARCH);
    let folders = [&multiarch, "/usr/lib64/libibverbs"].map(Path::new);
    for provider in folders.into_iter().flat_map(entries) {
        let is_named = |prefix: &&str| name(&provider).starts_with(prefix);
        if name(&provider).contains("-rdmav") && !left_out.iter().any(is_named) {
            // `rdma_devices` reports a device that is left with no provider.
            let _ = load_copy(&provider, &verbs);
        }
    }
}

fn load_copy(provider: &Path, verbs: &str) -> io::Result<()> {
    let mut image = fs::read(provider)?;
    let found = image.windows(NEEDED.len()).position(|text| text == NEEDED);
    let start = found.filter(|_| verbs.len() < NEEDED.len());
    let needed = &mut image[start.ok_or(io::ErrorKind::InvalidData)?..][..NEEDED.len()];
    needed.fill(0);
    needed[..verbs.len()].copy_from_slice(verbs.as_bytes());

    // SAFETY: the name is a C string, and a new descriptor has no other owner.
    let mut copy =
        match unsafe { libc::memfd_create(c"verbs-provider".as_ptr(), libc::MFD_CLOEXEC) } {
            -1 => return Err(io::Error::last_os_error()),
            // SAFETY: as above.
            descriptor => unsafe { File::from_raw_fd(descriptor) },
        };
    copy.write_all(&image)?;
    let loaded = Object::open(lasting_path(copy).as_ref(), libc::RTLD_NOW);
    loaded.map(drop).map_err(io::Error::other)
}

/// The dynamic linker remembers an object by its path, so the descriptor is never closed.
fn lasting_path(file: File) -> String {
    format!("/dev/fd/{}", file.into_raw_fd())
}

fn name(file: &Path) -> &str {
    file.file_name().and_then(OsStr::to_str).unwrap_or_default()
}
