//! NIXL's agent: its registrations, the peers that it has loaded, and its notifications.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char, c_void};
use std::{mem, ptr, slice};

use real::{NIXL_CAPI_SUCCESS as OK, *};

use crate::channel::{Body, EndId, State};
use crate::library::{CREATED, Endpoint, functions};
use crate::lists::{Desc, List, NotifMap, give, handle};
use crate::metadata::{Key, Metadata};
use crate::network::{Network, with};

#[derive(Default)]
pub(crate) struct Agent {
    pub(crate) name: CString,
    pub(crate) host: u64,
    pub(crate) is_destroyed: bool,
    pub(crate) is_killed: bool,
    pub(crate) has_beacon: bool,
    /// Its ends of the channels on which something can still happen.
    pub(crate) ends: Vec<EndId>,
    /// How many endpoints it has made to each other agent.
    pub(crate) sequences: BTreeMap<usize, u32>,
    pub(crate) registrations: BTreeMap<usize, Desc>,
    pub(crate) peers: BTreeMap<CString, Peer>,
    /// Each notification that has arrived, and its sender.
    pub(crate) arrived: Vec<(usize, Vec<u8>)>,
    /// How many requests have not been released.
    pub(crate) requests: usize,
}

pub(crate) struct Peer {
    pub(crate) end: EndId,
    pub(crate) keys: Vec<Key>,
}

/// Runs `call` with the number of a live agent.
pub(crate) fn on<T>(agent: nixl_capi_agent_t, call: impl FnOnce(&mut Network, usize) -> T) -> T {
    with(|network| {
        let id = agent.addr() - 1;
        let Agent {
            is_destroyed,
            is_killed,
            ..
        } = network.agents[id];
        assert!(!is_destroyed && !is_killed, "an ended agent was called");
        call(network, id)
    })
}

impl Network {
    fn load(&mut self, id: usize, name: &CStr, metadata: Metadata) -> nixl_capi_status_t {
        if let Some(other) = metadata.address
            && !self.agents[id].peers.contains_key(name)
        {
            let (end, keys) = (self.connect(id, other), Vec::new());
            (self.agents[id].peers).insert(name.to_owned(), Peer { end, keys });
            CREATED.with_borrow_mut(|created| created.endpoint = Some(Endpoint(end)));
        }
        let Some(peer) = self.agents[id].peers.get_mut(name) else {
            return NIXL_CAPI_ERROR_NOT_FOUND;
        };
        for key in &metadata.keys {
            let is_known = peer.keys.iter().any(|old| old.desc == key.desc);
            assert!(
                !is_known,
                "a new key for a known range makes NIXL forget the peer"
            );
        }
        peer.keys.extend(&metadata.keys);
        let end = peer.end;
        if !metadata.keys.is_empty() && self.end(end).state != State::Sound {
            self.invalidate(id, name);
            return NIXL_CAPI_ERROR_BACKEND;
        }
        OK
    }

    /// The endpoint closes gracefully, which stops nothing.
    fn invalidate(&mut self, id: usize, name: &CStr) -> nixl_capi_status_t {
        let Some(peer) = self.agents[id].peers.remove(name) else {
            return NIXL_CAPI_ERROR_NOT_FOUND;
        };
        let end = self.end(peer.end);
        assert!(end.requests == 0, "a peer was invalidated under a request");
        assert!(
            !end.is_transferring(),
            "a peer was invalidated under a transfer"
        );
        end.is_loaded = false;
        sim::count("peers invalidated");
        OK
    }
}

impl Agent {
    fn key(&self, desc: &Desc) -> Key {
        let mut registrations = self.registrations.iter();
        let found = registrations.find(|(_, registered)| *registered == desc);
        let (&registration, &desc) = found.expect("the range is registered");
        Key { desc, registration }
    }
}

functions! {
    fn nixl_capi_create_configured_agent(
        name: *const c_char, _config: *const nixl_capi_agent_config_t,
        agent: *mut nixl_capi_agent_t,
    ) {
        let id = crate::system::newest();
        with(|network| network.agents[id].name = CStr::from_ptr(name).to_owned());
        give(agent, ptr::without_provenance_mut(id + 1))
    }
    fn nixl_capi_destroy_agent(agent: nixl_capi_agent_t) {
        on(agent, |network, id| {
            assert!(network.agents[id].requests == 0, "a request has outlived its agent");
            network.agents[id].is_destroyed = true;
            network.stop(id);
        });
        OK
    }

    fn nixl_capi_get_plugin_params(
        _agent: nixl_capi_agent_t, _plugin: *const c_char, kinds: *mut nixl_capi_mem_list_t,
        params: *mut nixl_capi_params_t,
    ) {
        give(kinds, handle(()));
        give(params, handle(()))
    }
    fn nixl_capi_create_backend(
        agent: nixl_capi_agent_t, plugin: *const c_char, _params: nixl_capi_params_t,
        backend: *mut nixl_capi_backend_t,
    ) {
        assert_eq!(CStr::from_ptr(plugin), c"UCX");
        let set = on(agent, |_, id| id as _);
        CREATED.with_borrow_mut(|created| created.socket_sets.push(set));
        give(backend, handle(()))
    }
    fn nixl_capi_get_backend_params(
        _agent: nixl_capi_agent_t, _backend: nixl_capi_backend_t, kinds: *mut nixl_capi_mem_list_t,
        params: *mut nixl_capi_params_t,
    ) {
        give(kinds, handle(()));
        give(params, handle(()))
    }
    fn nixl_capi_destroy_backend(_backend: nixl_capi_backend_t) { OK }

    fn nixl_capi_register_mem(
        agent: nixl_capi_agent_t, list: nixl_capi_reg_dlist_t, _options: nixl_capi_opt_args_t,
    ) {
        on(agent, |network, id| {
            for &desc in &*list.cast::<List>() {
                network.registrations += 1;
                network.agents[id].registrations.insert(network.registrations, desc);
            }
        });
        OK
    }
    fn nixl_capi_deregister_mem(
        agent: nixl_capi_agent_t, list: nixl_capi_reg_dlist_t, _options: nixl_capi_opt_args_t,
    ) {
        on(agent, |network, id| {
            let agent = &mut network.agents[id];
            for desc in &*list.cast::<List>() {
                sim::ledger::assert_idle(desc.address, desc.len, "memory was deregistered");
                agent.registrations.remove(&agent.key(desc).registration);
            }
        });
        OK
    }

    fn nixl_capi_get_local_partial_md(
        agent: nixl_capi_agent_t, list: nixl_capi_reg_dlist_t, data: *mut *mut c_void,
        len: *mut usize, _options: nixl_capi_opt_args_t,
    ) {
        let descs = &*list.cast::<List>();
        let metadata = on(agent, |network, id| Metadata {
            name: network.agents[id].name.to_bytes().to_vec(),
            address: descs.is_empty().then_some(id),
            keys: descs.iter().map(|desc| network.agents[id].key(desc)).collect(),
        });
        let bytes = metadata.to_bytes();
        give(data, libc::memcpy(libc::malloc(bytes.len()), bytes.as_ptr().cast(), bytes.len()));
        give(len, bytes.len())
    }
    fn nixl_capi_load_remote_md(
        agent: nixl_capi_agent_t, data: *const c_void, len: usize, loaded: *mut *mut c_char,
    ) {
        let metadata = Metadata::parse(slice::from_raw_parts(data.cast(), len));
        let name = CString::new(&*metadata.name).unwrap();
        match on(agent, |network, id| network.load(id, &name, metadata)) {
            OK => give(loaded, libc::strdup(name.as_ptr())),
            error => error,
        }
    }
    fn nixl_capi_check_remote_md(
        agent: nixl_capi_agent_t, name: *const c_char, _list: nixl_capi_xfer_dlist_t,
    ) {
        let name = CStr::from_ptr(name);
        let is_loaded = on(agent, |network, id| network.agents[id].peers.contains_key(name));
        if is_loaded { OK } else { NIXL_CAPI_ERROR_NOT_FOUND }
    }
    fn nixl_capi_agent_make_connection(
        agent: nixl_capi_agent_t, name: *const c_char, _options: nixl_capi_opt_args_t,
    ) {
        nixl_capi_check_remote_md(agent, name, ptr::null_mut())
    }
    fn nixl_capi_invalidate_remote_md(agent: nixl_capi_agent_t, name: *const c_char) {
        on(agent, |network, id| network.invalidate(id, CStr::from_ptr(name)))
    }

    fn nixl_capi_gen_notif(
        agent: nixl_capi_agent_t, name: *const c_char, data: *const c_void, len: usize,
        _options: nixl_capi_opt_args_t,
    ) {
        on(agent, |network, id| {
            let Some(&Peer { end, .. }) = network.agents[id].peers.get(CStr::from_ptr(name)) else {
                return NIXL_CAPI_ERROR_NOT_FOUND;
            };
            if network.end(end).state != State::Sound {
                return NIXL_CAPI_ERROR_BACKEND;
            }
            let bytes = slice::from_raw_parts(data.cast(), len).to_vec();
            network.channels[end.channel].post(end.side, 0, Body::Notif(bytes));
            OK
        })
    }
    fn nixl_capi_get_notifs(
        agent: nixl_capi_agent_t, map: nixl_capi_notif_map_t, _options: nixl_capi_opt_args_t,
    ) {
        on(agent, |network, id| {
            network.progress(id);
            for (sender, bytes) in mem::take(&mut network.agents[id].arrived) {
                let name = network.agents[sender].name.clone();
                (*map.cast::<NotifMap>()).entry(name).or_default().push(bytes);
            }
        });
        OK
    }
}
