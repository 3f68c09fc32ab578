//! Listeners, endpoints and their keys.

use std::ffi::{CStr, c_void};
use std::net::{Ipv4Addr, SocketAddr};
use std::ptr;

use real::*;

use super::context::PackedKey;
use super::{handle, index, print};
use crate::control::{Transport, client_address};
use crate::network::{Key, Life, Listener, Network, with};

pub fn fill(table: &mut Functions) {
    table.ucp_listener_create = listener_create;
    table.ucp_listener_destroy = listener_destroy;
    table.ucp_listener_query = listener_query;
    table.ucp_listener_reject = listener_reject;
    table.ucp_conn_request_query = request_query;
    table.ucp_ep_create = create;
    table.ucp_ep_close_nbx = close;
    table.ucp_ep_query = query;
    table.ucp_ep_print_info = print_info;
    table.ucp_ep_rkey_unpack = rkey_unpack;
    table.ucp_rkey_destroy = rkey_destroy;
}

impl Network {
    pub(super) fn endpoint_of(&self, handle: ucp_ep_h) -> usize {
        let endpoint = self.handles[index(handle)].expect("an endpoint is used after its close");
        let is_stand_in = self.endpoints[endpoint].on_error.is_none();
        assert!(!is_stand_in, "one of UCX's own endpoints is used");
        endpoint
    }
}

/// # Safety
/// It points to an IPv4 address.
unsafe fn read_address(address: ucs_sock_addr_t) -> SocketAddr {
    // SAFETY: the caller's promise.
    let address = unsafe { *address.addr.cast::<libc::sockaddr_in>() };
    let ip = Ipv4Addr::from_bits(u32::from_be(address.sin_addr.s_addr));
    (ip, u16::from_be(address.sin_port)).into()
}

fn to_c(address: SocketAddr) -> libc::sockaddr_storage {
    // SAFETY: the storage is a `sockaddr_storage`.
    unsafe { *socket2::SockAddr::from(address).as_storage().view_as() }
}

unsafe extern "C" fn listener_create(
    worker: ucp_worker_h,
    params: *const ucp_listener_params_t,
    listener: *mut ucp_listener_h,
) -> ucs_status_t {
    // SAFETY: the header's contract.
    let (address, params, listener) =
        unsafe { (read_address((*params).sockaddr), &*params, &mut *listener) };
    with(|network| {
        let is_taken = network.listeners.iter().any(|each| {
            let is_live = !each.is_destroyed && network.workers[each.worker].life == Life::Running;
            each.address == address && is_live
        });
        if is_taken {
            return UCS_ERR_BUSY;
        }
        *listener = handle(network.listeners.len());
        network.listeners.push(Listener {
            worker: network.worker_of(worker),
            address,
            handler: params.conn_handler,
            is_destroyed: false,
        });
        UCS_OK
    })
}

extern "C" fn listener_destroy(listener: ucp_listener_h) {
    with(|network| network.listeners[index(listener)].is_destroyed = true);
}

unsafe extern "C" fn listener_query(
    listener: ucp_listener_h,
    attr: *mut ucp_listener_attr_t,
) -> ucs_status_t {
    let address = with(|network| network.listeners[index(listener)].address);
    // SAFETY: the header's contract.
    unsafe { (*attr).sockaddr = to_c(address) };
    UCS_OK
}

extern "C" fn listener_reject(_: ucp_listener_h, request: ucp_conn_request_h) -> ucs_status_t {
    with(|network| network.answer(index(request), false));
    UCS_OK
}

unsafe extern "C" fn request_query(
    request: ucp_conn_request_h,
    attr: *mut ucp_conn_request_attr_t,
) -> ucs_status_t {
    let client = with(|network| network.endpoints[index(request)].remote_worker);
    // SAFETY: the header's contract.
    unsafe { (*attr).client_address = to_c(client_address(client, index(request) as u16)) };
    UCS_OK
}

unsafe extern "C" fn create(
    worker: ucp_worker_h,
    params: *const ucp_ep_params_t,
    made: *mut ucp_ep_h,
) -> ucs_status_t {
    // SAFETY: the header's contract.
    let (params, made) = unsafe { (&*params, &mut *made) };
    assert_eq!(params.err_mode, UCP_ERR_HANDLING_MODE_PEER);
    let has = |field: u32| params.field_mask & u64::from(field) != 0;
    with(|network| {
        let worker = network.worker_of(worker);
        let endpoint = if has(UCP_EP_PARAM_FIELD_CONN_REQUEST) {
            network.answer(index(params.conn_request), true);
            index(params.conn_request)
        } else if has(UCP_EP_PARAM_FIELD_SOCK_ADDR) {
            // SAFETY: the header's contract.
            network.connect(worker, unsafe { read_address(params.sockaddr) })
        } else {
            // SAFETY: it is a copy of what `ucp_worker_query` gave.
            network.dial(worker, unsafe {
                ptr::read_unaligned(params.address.cast())
            })
        };
        network.endpoints[endpoint].on_error = Some(params.err_handler);
        *made = handle(network.give_handle(endpoint));
    });
    UCS_OK
}

unsafe extern "C" fn close(ep: ucp_ep_h, param: *const ucp_request_param_t) -> ucs_status_ptr_t {
    // SAFETY: the header's contract.
    let is_forced = unsafe { (*param).flags } & UCP_EP_CLOSE_FLAG_FORCE != 0;
    assert!(is_forced, "a graceful close is not simulated");
    with(|network| network.close(network.endpoint_of(ep)));
    ptr::null_mut()
}

fn lanes(ep: ucp_ep_h) -> &'static [(&'static CStr, &'static CStr)] {
    with(|network| {
        let by_address = (network.endpoints[network.endpoint_of(ep)].sequence).is_some();
        match network.settings.transport {
            Transport::Tcp => &[(c"tcp", c"lo")][..],
            Transport::Rc => &[(c"rc_verbs", c"sim0:1")],
            Transport::Shm if by_address => &[(c"posix", c"memory"), (c"cma", c"memory")],
            Transport::Shm => &[(c"tcp", c"lo"), (c"cma", c"memory")],
        }
    })
}

unsafe extern "C" fn query(ep: ucp_ep_h, attr: *mut ucp_ep_attr_t) -> ucs_status_t {
    // SAFETY: the header's contract.
    let attr = unsafe { &mut *attr };
    assert_eq!(attr.field_mask, UCP_EP_ATTR_FIELD_TRANSPORTS.into());
    let lanes = lanes(ep);
    assert!(lanes.len() <= attr.transports.num_entries as usize);
    attr.transports.num_entries = lanes.len() as _;
    for (place, (transport, device)) in lanes.iter().enumerate() {
        // SAFETY: the caller has room for so many entries.
        let entry = unsafe { &mut *attr.transports.entries.add(place) };
        entry.transport_name = transport.as_ptr();
        entry.device_name = device.as_ptr();
    }
    UCS_OK
}

extern "C" fn print_info(ep: ucp_ep_h, stream: *mut libc::FILE) {
    for (transport, device) in lanes(ep) {
        let name = format!(
            "{}/{}",
            transport.to_string_lossy(),
            device.to_string_lossy()
        );
        let line = format!("# lane[0]:  0:{name}.0 md[0] -> md[0]/sim am rma_bw#0\n");
        print(stream, &line);
    }
}

/// It succeeds on a failed endpoint.
unsafe extern "C" fn rkey_unpack(
    ep: ucp_ep_h,
    packed: *const c_void,
    key: *mut ucp_rkey_h,
) -> ucs_status_t {
    // SAFETY: the header's contract, and the bytes are a copy of what `ucp_rkey_pack` gave.
    let ([_, start, end], key) =
        unsafe { (packed.cast::<PackedKey>().read_unaligned(), &mut *key) };
    with(|network| {
        *key = handle(network.keys.len());
        let (endpoint, range) = (network.endpoint_of(ep), start..end);
        network.keys.push(Some(Key { endpoint, range }));
    });
    UCS_OK
}

extern "C" fn rkey_destroy(key: ucp_rkey_h) {
    with(|network| {
        let key = index(key);
        let Key { endpoint, .. } = network.keys[key].take().expect("a key is destroyed twice");
        let is_used = (network.requests.values()).any(|each| each.call.key == Some(key));
        network.workers[network.endpoints[endpoint].worker].has_dangling_key |= is_used;
    });
}
