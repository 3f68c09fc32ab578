//! The library and its context.

use std::any::Any;
use std::collections::HashMap;
use std::ffi::CString;
use std::ptr;
use std::sync::{Arc, Mutex, Weak};

use memory::engine::config::{Variables, check_taken};
use memory::engine::{before_device_free, lock};
use memory::{Error, ErrorKind, Result};
use ucx_sys::*;

use super::exit::{self, Calls};
use super::log;
use super::status::Status;

/// What a context must have. Without `UCP_FEATURE_WAKEUP` its workers are polled.
const FEATURES: [(u32, &str); 6] = [
    (UCP_FEATURE_AM, "UCP_FEATURE_AM"),
    (UCP_FEATURE_RMA, "UCP_FEATURE_RMA"),
    (UCP_FEATURE_TAG, "UCP_FEATURE_TAG"),
    (UCP_FEATURE_STREAM, "UCP_FEATURE_STREAM"),
    (UCP_FEATURE_AMO32, "UCP_FEATURE_AMO32"),
    (UCP_FEATURE_AMO64, "UCP_FEATURE_AMO64"),
];

pub(crate) const CANNOT_START: &str = "cannot start UCX";

/// Each request holds the token of its operation.
const REQUEST_SIZE: usize = size_of::<u64>();

/// Loads UCX and takes over its log.
pub(crate) fn library() -> Result<&'static Library> {
    let ucx = load().map_err(|error| Error::new(ErrorKind::LibraryMissing, error.to_string()))?;
    log::install(ucx);
    exit::install();
    before_device_free(report_unmapped);
    Ok(ucx)
}

/// What UCX finds in the environment and in its files.
pub(crate) fn variables(ucx: &Library) -> Variables {
    let _calls = Calls::begin();
    Variables::read(|name| ucx.ucx_variable(name))
}

/// A `ucp_context_h`.
pub(crate) struct Context {
    pub ucx: &'static Library,
    pub raw: ucp_context_h,
    /// Its workers have wake-up descriptors.
    pub wakes: bool,
    /// `SEG_SIZE`: the size of the buffers to which UCX copies a zero-copy message's header.
    pub bounce_bytes: usize,
    /// What ends an adopted context. Its `Drop` is user code.
    pub owner: Option<Arc<dyn Send + Sync>>,
    /// What the program has set, and what UCX complained of as it started.
    settings: Vec<(String, String)>,
    complaints: Vec<String>,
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
        let read = || unsafe { (ucx.ucp_config_read)(ptr::null(), ptr::null(), &mut raw) };
        check(ucx, CANNOT_START, &[], ucx.ucx_complaints(read))?;
        let config = Config(ucx, raw);
        for (name, value) in defaults {
            if let Err(error) = config.set(name, value) {
                tracing::debug!(%error, "left a default to UCX");
            }
        }
        for (name, value) in settings {
            config.set(name, value)?;
        }
        let wake_up = if wakes { UCP_FEATURE_WAKEUP } else { 0 };
        let features = FEATURES.iter().fold(wake_up, |set, (bit, _)| set | bit);
        let fields = UCP_PARAM_FIELD_FEATURES
            | UCP_PARAM_FIELD_REQUEST_SIZE
            | UCP_PARAM_FIELD_MT_WORKERS_SHARED;
        let params = ucp_params_t {
            field_mask: fields.into(),
            features: features.into(),
            request_size: REQUEST_SIZE,
            mt_workers_shared: 1,
            ..Default::default()
        };
        let mut raw = ptr::null_mut();
        // SAFETY: the parameters and the configuration are live.
        let init = || unsafe { ucx.ucp_init(&params, config.1, &mut raw) };
        let complaints = check(ucx, CANNOT_START, settings, ucx.ucx_complaints(init))?;
        let mut context = Self::wrap(ucx, raw, wakes, None);
        (context.settings, context.complaints) = (settings.into(), complaints);
        check_taken(settings, &context.complaints)?;
        Ok(context)
    }

    /// Puts the settings in force before a `cause` for which the context is of no use.
    pub fn blame(&self, cause: Error) -> Error {
        cause.context(variables(self.ucx).blame(CANNOT_START, &self.settings, &self.complaints))
    }

    /// The result of making a worker, which is when UCX reads its transports' settings.
    pub(super) fn check_worker(&self, outcome: (ucs_status_t, Vec<String>)) -> Result<Vec<String>> {
        check(self.ucx, "cannot create a worker", &self.settings, outcome)
    }

    pub(super) fn check_taken(&self, complaints: &[String]) -> Result<()> {
        check_taken(&self.settings, complaints)
    }

    /// UCX reports a context's thread mode, but neither its features nor its room in a request.
    ///
    /// # Safety
    /// `raw` is null, or a context of this UCX that was made from `params` and lives as long as `owner`.
    pub unsafe fn adopt(
        raw: ucp_context_h,
        params: &ucp_params_t,
        owner: Arc<dyn Send + Sync>,
    ) -> Result<Self> {
        if raw.is_null() {
            return Err(Error::new(ErrorKind::InvalidInput, "the context is null"));
        }
        let ucx = library()?;
        let mut attr = ucp_context_attr_t {
            field_mask: UCP_ATTR_FIELD_THREAD_MODE.into(),
            ..Default::default()
        };
        // SAFETY: the caller's promise.
        Status(unsafe { (ucx.ucp_context_query)(raw, &mut attr) })
            .check("cannot query the context")?;
        let is_set = |field: u32| params.field_mask & u64::from(field) != 0;
        let has = |bit| is_set(UCP_PARAM_FIELD_FEATURES) && params.features & u64::from(bit) != 0;
        let missing = FEATURES.iter().filter(|&&(bit, _)| !has(bit));
        let missing = Vec::from_iter(missing.map(|&(_, name)| name)).join(" | ");
        let faults = [
            (!missing.is_empty(), missing.as_str()),
            (
                attr.thread_mode != UCS_THREAD_MODE_MULTI,
                "mt_workers_shared, in a UCX that was built for threads",
            ),
            (
                !is_set(UCP_PARAM_FIELD_REQUEST_SIZE) || params.request_size < REQUEST_SIZE,
                "a request_size of at least 8",
            ),
            // It would be given requests whose first bytes the crate has overwritten.
            (
                is_set(UCP_PARAM_FIELD_REQUEST_CLEANUP) && params.request_cleanup.is_some(),
                "no request_cleanup",
            ),
        ];
        let needs = Vec::from_iter(faults.iter().filter(|it| it.0).map(|it| it.1));
        if !needs.is_empty() {
            let text = format!("to be adopted, a context needs {}", needs.join("; "));
            return Err(Error::new(ErrorKind::Unsupported, text));
        }
        Ok(Self::wrap(ucx, raw, has(UCP_FEATURE_WAKEUP), Some(owner)))
    }

    fn wrap(
        ucx: &'static Library,
        raw: ucp_context_h,
        wakes: bool,
        owner: Option<Arc<dyn Send + Sync>>,
    ) -> Self {
        Self {
            ucx,
            raw,
            wakes,
            bounce_bytes: 8 << 10,
            owner,
            settings: Vec::new(),
            complaints: Vec::new(),
            allocations: Mutex::default(),
            mappings: Mutex::default(),
            creation: Mutex::default(),
        }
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
        if self.owner.is_none() {
            let _calls = Calls::begin();
            // SAFETY: workers and mappings hold the context, so none is left.
            unsafe { (self.ucx.ucp_cleanup)(self.raw) }
        }
    }
}

/// Names the settings in force if a call that reads them has failed.
fn check(
    ucx: &Library,
    what: &str,
    settings: &[(String, String)],
    (status, complaints): (ucs_status_t, Vec<String>),
) -> Result<Vec<String>> {
    if status != UCS_OK {
        Status(status).check(variables(ucx).blame(what, settings, &complaints))?;
    }
    Ok(complaints)
}

impl Config {
    fn set(&self, name: &str, value: &str) -> Result<()> {
        let what = format!("cannot set UCX's {name} to {value:?}");
        // UCX would take the name as a pattern, and so change settings behind the crate's back.
        let plain = Some(name).filter(|name| !name.contains(['*', '?', '[', '\\']));
        let (Some(Ok(name)), Ok(value)) = (plain.map(CString::new), CString::new(value)) else {
            return Err(Error::new(ErrorKind::InvalidInput, what));
        };
        // SAFETY: the configuration is live and both strings end in a NUL.
        let modify =
            || unsafe { (self.0.ucp_config_modify)(self.1, name.as_ptr(), value.as_ptr()) };
        let (status, complaints) = self.0.ucx_complaints(modify);
        Status(status).check(Variables::default().blame(&what, &[], &complaints))
    }
}

impl Drop for Config {
    fn drop(&mut self) {
        // SAFETY: it came from `ucp_config_read`, and `ucp_init` keeps no pointer to it.
        unsafe { (self.0.ucp_config_release)(self.1) }
    }
}
