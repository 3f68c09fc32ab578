//! The library and its context.

use std::any::Any;
use std::collections::HashMap;
use std::ffi::CString;
use std::ptr;
use std::sync::{Mutex, Weak};

use memory::engine::{before_device_free, lock};
use memory::{Error, ErrorKind, Result};
use ucx_sys::*;

use super::exit::{self, Calls};
use super::log;
use super::status::Status;

/// Loads UCX and takes over its log.
pub(crate) fn library() -> Result<&'static Library> {
    let ucx = load().map_err(|error| Error::new(ErrorKind::LibraryMissing, error.to_string()))?;
    log::install(ucx);
    exit::install();
    before_device_free(report_unmapped);
    Ok(ucx)
}

/// A `ucp_context_h`.
pub(crate) struct Context {
    pub ucx: &'static Library,
    pub raw: ucp_context_h,
    /// Its workers have wake-up descriptors.
    pub wakes: bool,
    /// The handle of each live allocation, by its address.
    pub(super) allocations: Mutex<HashMap<usize, usize>>,
    /// The `Mapped` of each pool, by its id. The workers share it.
    pub(super) mappings: Mutex<HashMap<u64, Weak<dyn Any + Send + Sync>>>,
    /// Held while a worker is made. The first one prunes the context's transports, with no lock.
    pub(super) creation: Mutex<()>,
}

// SAFETY: the context is made with `mt_workers_shared`, so UCX locks it.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

struct Config(&'static Library, *mut ucp_config_t);

impl Context {
    /// Reads the environment, then applies the `defaults` that this UCX knows, then all `settings`.
    pub fn new(
        defaults: &[(String, String)],
        settings: &[(String, String)],
        wakes: bool,
    ) -> Result<Self> {
        let ucx = library()?;
        let _calls = Calls::begin();
        // Modules that UCX loads on the way may take signals.
        let _signals = SignalGuard::new();
        let mut raw = ptr::null_mut();
        // SAFETY: both names may be null.
        Status(unsafe { (ucx.ucp_config_read)(ptr::null(), ptr::null(), &mut raw) })
            .check("cannot read the UCX_ variables of the environment")?;
        let config = Config(ucx, raw);
        for (name, value) in defaults {
            if let Err(error) = config.set(name, value) {
                tracing::debug!(%error, "left a default to UCX");
            }
        }
        for (name, value) in settings {
            config.set(name, value)?;
        }
        let features = UCP_FEATURE_TAG
            | UCP_FEATURE_RMA
            | UCP_FEATURE_AMO32
            | UCP_FEATURE_AMO64
            | if wakes { UCP_FEATURE_WAKEUP } else { 0 }
            | UCP_FEATURE_STREAM
            | UCP_FEATURE_AM;
        let fields = UCP_PARAM_FIELD_FEATURES
            | UCP_PARAM_FIELD_REQUEST_SIZE
            | UCP_PARAM_FIELD_MT_WORKERS_SHARED;
        let params = ucp_params_t {
            field_mask: fields.into(),
            features: features.into(),
            // Each request holds the token of its operation.
            request_size: size_of::<u64>(),
            mt_workers_shared: 1,
            ..Default::default()
        };
        let mut raw = ptr::null_mut();
        // SAFETY: the parameters and the configuration are live.
        Status(unsafe { ucx.ucp_init(&params, config.1, &mut raw) })
            .check("cannot start UCX; check its TLS and NET_DEVICES settings")?;
        Ok(Self {
            ucx,
            raw,
            wakes,
            allocations: Mutex::default(),
            mappings: Mutex::default(),
            creation: Mutex::default(),
        })
    }

    pub fn describe(&self) -> String {
        // SAFETY: the context and the stream are live.
        printed(|stream| unsafe { (self.ucx.ucp_context_print_info)(self.raw, stream) })
    }

    /// The handle of the allocation at `start`. Only its own handle packs a key that a peer can map.
    pub(super) fn allocated(&self, start: ptr::NonNull<u8>) -> Option<ucp_mem_h> {
        let handle = lock(&self.allocations).get(&start.addr().get()).copied();
        handle.map(ptr::with_exposed_provenance_mut)
    }

    /// The transports and devices that the configuration left.
    pub fn transports(&self) -> Vec<(String, String)> {
        let text = self.describe();
        let resources = text.lines().filter(|line| line.contains(" resource "));
        resources
            .filter_map(|line| line.split_whitespace().last()?.split_once('/'))
            .map(|(name, device)| (name.to_owned(), device.to_owned()))
            .collect()
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        let _calls = Calls::begin();
        // SAFETY: workers and mappings hold the context, so none is left.
        unsafe { (self.ucx.ucp_cleanup)(self.raw) }
    }
}

impl Config {
    fn set(&self, name: &str, value: &str) -> Result<()> {
        let what = || format!("cannot set UCX's {name} to {value:?}");
        let Ok(value) = CString::new(value) else {
            return Err(Error::new(ErrorKind::InvalidInput, what()));
        };
        // Old releases match a transport's setting by its name without the transport's prefix.
        let bare = name
            .strip_prefix("TCP_")
            .filter(|_| self.0.version().minor < 17);
        let full = Some(name).filter(|_| bare.is_none() || self.0.version().minor > 13);
        for name in [full, bare].into_iter().flatten() {
            let name =
                CString::new(name).map_err(|_| Error::new(ErrorKind::InvalidInput, what()))?;
            // SAFETY: the configuration is live and both strings end in a NUL.
            Status(unsafe { (self.0.ucp_config_modify)(self.1, name.as_ptr(), value.as_ptr()) })
                .check(what())?;
        }
        Ok(())
    }
}

impl Drop for Config {
    fn drop(&mut self) {
        // SAFETY: it came from `ucp_config_read`, and `ucp_init` keeps no pointer to it.
        unsafe { (self.0.ucp_config_release)(self.1) }
    }
}
