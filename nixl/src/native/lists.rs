//! NIXL's containers. None of them refers to an agent's state.

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::{ptr, slice};

use memory::Result;
use nixl_sys as sys;

use super::{Lib, c_string, call, fetch, string};
use crate::info::MemoryKind;

/// What NIXL calls a descriptor. In storage, the address is an offset.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Desc {
    pub(crate) address: usize,
    pub(crate) len: usize,
    pub(crate) device: u64,
}

impl Desc {
    /// Its place in the order in which NIXL keeps registrations.
    pub(crate) fn rank(&self) -> (u64, usize, usize) {
        (self.device, self.address, self.len)
    }
}

/// What a backend knows of a file or an object, if there is one.
pub(crate) type Answer = Option<BTreeMap<String, String>>;

macro_rules! owned {
    ($(#[$doc:meta])* $name:ident, $raw:ident, $destroy:ident) => {
        $(#[$doc])*
        pub(crate) struct $name {
            pub(super) lib: Lib,
            pub(super) raw: sys::$raw,
        }

        // SAFETY: the object is plain C++ data with one owner and no tie to a thread.
        unsafe impl Send for $name {}

        impl Drop for $name {
            fn drop(&mut self) {
                let destroy: Option<unsafe extern "C" fn(_) -> _> = self.lib.$destroy.into();
                // SAFETY: this is the handle's only owner and its last use.
                destroy.map(|destroy| unsafe { destroy(self.raw) });
            }
        }
    };
}

owned!(
    /// One side of a transfer. It keeps its capacity when cleared.
    List, nixl_capi_xfer_dlist_t, nixl_capi_destroy_xfer_dlist
);
owned!(
    /// Memory to register, or storage to ask about.
    Regions, nixl_capi_reg_dlist_t, nixl_capi_destroy_reg_dlist
);
owned!(
    /// Memory of several agents, for a view.
    RemoteList, nixl_capi_remote_dlist_t, nixl_capi_destroy_remote_dlist
);
owned!(
    /// The backend that a call is to use, and a parameter for it.
    Options, nixl_capi_opt_args_t, nixl_capi_destroy_opt_args
);
owned!(
    /// Notifications that have arrived, by sender.
    NotifMap, nixl_capi_notif_map_t, nixl_capi_destroy_notif_map
);
owned!(Params, nixl_capi_params_t, nixl_capi_destroy_params);
owned!(
    ParamIter,
    nixl_capi_param_iter_t,
    nixl_capi_params_destroy_iterator
);
owned!(Kinds, nixl_capi_mem_list_t, nixl_capi_destroy_mem_list);
owned!(
    Strings,
    nixl_capi_string_list_t,
    nixl_capi_destroy_string_list
);
owned!(
    Answers,
    nixl_capi_query_resp_list_t,
    nixl_capi_destroy_query_resp_list
);

impl List {
    pub(crate) fn new(lib: Lib, kind: MemoryKind) -> Result<Self> {
        // SAFETY: the kind is one of the C enumeration's values.
        let raw = unsafe { fetch!(lib.nixl_capi_create_xfer_dlist(kind.code())) }?;
        Ok(Self { lib, raw })
    }

    #[inline]
    pub(crate) fn clear(&mut self) {
        // SAFETY: the list is live.
        unsafe { (self.lib.nixl_capi_xfer_dlist_clear)(self.raw) };
    }

    #[inline]
    pub(crate) fn push(&mut self, span: Desc) -> Result<()> {
        let (lib, raw) = (self.lib, self.raw);
        // SAFETY: the list is live, and only stores the numbers.
        unsafe {
            call!(lib.nixl_capi_xfer_dlist_add_desc(raw, span.address, span.len, span.device))
        }
    }
}

impl Regions {
    /// `label` is what a storage backend calls the thing: a path or an object's key.
    pub(super) fn new(lib: Lib, kind: MemoryKind, spans: &[Desc], label: &[u8]) -> Result<Self> {
        // SAFETY: the kind is one of the C enumeration's values.
        let raw = unsafe { fetch!(lib.nixl_capi_create_reg_dlist(kind.code())) }?;
        let mut list = Self { lib, raw };
        spans.iter().try_for_each(|&span| list.push(span, label))?;
        Ok(list)
    }

    pub(super) fn push(&mut self, span: Desc, label: &[u8]) -> Result<()> {
        let (lib, raw) = (self.lib, self.raw);
        let (address, len, device) = (span.address, span.len, span.device);
        let (text, text_len) = (label.as_ptr().cast(), label.len());
        // SAFETY: the list is live, and copies the label.
        unsafe {
            call!(lib.nixl_capi_reg_dlist_add_desc(raw, address, len, device, text, text_len))
        }
    }
}

impl RemoteList {
    pub(super) fn new(lib: Lib, kind: MemoryKind, spans: &[(&CStr, Desc)]) -> Result<Self> {
        let mut raw = ptr::null_mut();
        // SAFETY: the kind is one of the C enumeration's values.
        unsafe { call!(lib.nixl_capi_create_remote_dlist?(kind.code(), &mut raw)) }?;
        let list = Self { lib, raw };
        for (agent, span) in spans {
            let (address, len, device) = (span.address, span.len, span.device);
            // SAFETY: the list is live, and copies the name.
            unsafe {
                call!(lib.nixl_capi_remote_dlist_add_desc?(
                    raw,
                    address,
                    len,
                    device,
                    agent.as_ptr()
                ))
            }?;
        }
        Ok(list)
    }
}

impl Options {
    pub(super) fn new(lib: Lib, backend: sys::nixl_capi_backend_t, custom: &[u8]) -> Result<Self> {
        // SAFETY: the object is live once made. It copies the parameter and the backend's address.
        unsafe {
            let raw = fetch!(lib.nixl_capi_create_opt_args())?;
            let options = Self { lib, raw };
            call!(lib.nixl_capi_opt_args_add_backend(raw, backend))?;
            if !custom.is_empty() {
                let (bytes, len) = (custom.as_ptr().cast(), custom.len());
                call!(lib.nixl_capi_opt_args_set_custom_param?(raw, bytes, len))?;
            }
            Ok(options)
        }
    }
}

impl NotifMap {
    pub(crate) fn new(lib: Lib) -> Result<Self> {
        // SAFETY: the call has no preconditions.
        let raw = unsafe { fetch!(lib.nixl_capi_create_notif_map()) }?;
        Ok(Self { lib, raw })
    }

    /// Shows each notification to `visit`, in each sender's order, and forgets them all.
    pub(crate) fn drain(&mut self, mut visit: impl FnMut(&CStr, &[u8])) {
        let (lib, raw) = (self.lib, self.raw);

        // SAFETY: the map is live, the indexes are within its sizes, and the strings that it hands
        // out last until it is cleared.
        unsafe {
            let senders = fetch!(lib.nixl_capi_notif_map_size(raw)).unwrap_or(0);
            for sender in 0..senders {
                let Ok(name) = fetch!(lib.nixl_capi_notif_map_get_agent_at(raw, sender)) else {
                    continue;
                };
                let count = fetch!(lib.nixl_capi_notif_map_get_notifs_size(raw, name));
                for index in 0..count.unwrap_or(0) {
                    let mut data = ptr::null();
                    if let Ok(len) =
                        fetch!(lib.nixl_capi_notif_map_get_notif(raw, name, index, &mut data))
                    {
                        let bytes = slice::from_raw_parts(data.cast(), len);
                        visit(CStr::from_ptr(name), bytes);
                    }
                }
            }
            if senders > 0 {
                (lib.nixl_capi_notif_map_clear)(raw);
            }
        }
    }
}

impl Params {
    pub(super) fn new(lib: Lib, values: &BTreeMap<String, String>) -> Result<Self> {
        // SAFETY: the call has no preconditions.
        let raw = unsafe { fetch!(lib.nixl_capi_create_params()) }?;
        let params = Self { lib, raw };
        for (key, value) in values {
            let (key, value) = (c_string(key)?, c_string(value)?);
            // SAFETY: the map is live, and copies both strings.
            unsafe { call!(lib.nixl_capi_params_add(raw, key.as_ptr(), value.as_ptr())) }?;
        }
        Ok(params)
    }

    pub(super) fn to_map(&self) -> Result<BTreeMap<String, String>> {
        let lib = self.lib;
        let mut map = BTreeMap::new();
        // SAFETY: the iterator ends before the map, and each string is copied before the next step.
        unsafe {
            let raw = fetch!(lib.nixl_capi_params_create_iterator(self.raw))?;
            let iter = ParamIter { lib, raw };
            loop {
                // `has_next` is false on the last entry too, so the end is where no key is written.
                let (mut key, mut value) = (ptr::null(), ptr::null());
                fetch!(lib.nixl_capi_params_iterator_next(iter.raw, &mut key, &mut value))?;
                if key.is_null() {
                    return Ok(map);
                }
                map.insert(string(key), string(value));
            }
        }
    }
}

impl Kinds {
    pub(super) fn to_vec(&self) -> Result<Vec<MemoryKind>> {
        let lib = self.lib;
        let mut kinds = Vec::new();
        // SAFETY: the list is live, and the indexes are within its size.
        unsafe {
            for index in 0..fetch!(lib.nixl_capi_mem_list_size(self.raw))? {
                let code = fetch!(lib.nixl_capi_mem_list_get(self.raw, index))?;
                kinds.extend(MemoryKind::from_code(code));
            }
        }
        Ok(kinds)
    }
}

impl Strings {
    pub(super) fn to_vec(&self) -> Result<Vec<String>> {
        let lib = self.lib;
        // SAFETY: the list is live, the indexes are within its size, and each string is copied.
        unsafe {
            let count = fetch!(lib.nixl_capi_string_list_size(self.raw))?;
            let get = |index| fetch!(lib.nixl_capi_string_list_get(self.raw, index));
            (0..count).map(|index| Ok(string(get(index)?))).collect()
        }
    }
}

impl Answers {
    pub(super) fn new(lib: Lib) -> Result<Self> {
        // SAFETY: the call has no preconditions.
        let raw = unsafe { fetch!(lib.nixl_capi_create_query_resp_list()) }?;
        Ok(Self { lib, raw })
    }

    pub(super) fn get(&self, index: usize) -> Result<Answer> {
        let lib = self.lib;
        // SAFETY: the list is live and checks the index. The parameters are a copy that we own.
        unsafe {
            if !fetch!(lib.nixl_capi_query_resp_list_has_value(self.raw, index))? {
                return Ok(None);
            }
            let raw = fetch!(lib.nixl_capi_query_resp_list_get_params(self.raw, index))?;
            Params { lib, raw }.to_map().map(Some)
        }
    }
}
