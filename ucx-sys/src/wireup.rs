//! Mends how a copy of UCX chooses lanes and protocols for a peer.
//!
//! - It reads the routing table once in a process, so a peer that had no route then stays unreachable.
//! - 1.20 takes a loopback device's host id for an IP address, and finds no route to that.
//! - When a peer that it cannot reach connects by address, it fails an endpoint that has no
//!   configuration yet, and crashes on reading that.
//! - It opens files to rate a TCP device at an endpoint's first operation of each kind. With no free
//!   descriptor it finds no protocol, and fails the endpoint.
//!
//! Both sys crates compile this file, each for its own copy.

use std::ffi::{CStr, c_int, c_uint, c_void};
use std::ops::Range;
use std::os::fd::{FromRawFd, OwnedFd};
use std::sync::OnceLock;

use crate::object::{self, Loaded, file_holding};
use crate::sockets::{redirect, with_reserve};

/// The function that fails an endpoint, from 1.21 and before, and the bytes of a `ucp_ep` that hold
/// the index of its configuration. They follow the pointer to its worker.
const FAIL: [(&CStr, Range<usize>); 2] = [
    (c"ucp_ep_set_lanes_failed_schedule", 8..10),
    (c"ucp_ep_set_failed_schedule", 9..10),
];
/// The last release whose `ucp_ep` is known to be laid out so.
const LAST_KNOWN_MINOR: c_uint = 23;
/// The TCP transport's check of a route, in 1.23, in 1.20.1 to 1.22, and in 1.20.0.
const HAS_ROUTE: [&CStr; 3] = [
    c"ucs_netlink_route_matches",
    c"ucs_netlink_is_best_route",
    c"ucs_netlink_route_exists",
];
/// The index of the loopback device, in every network namespace.
const LOOPBACK: c_int = 1;

struct Endpoints {
    fail: unsafe extern "C" fn(*mut c_void, u64, i8),
    index: Range<usize>,
    stop_matching: unsafe extern "C" fn(*mut c_void, *mut c_void),
    delete: unsafe extern "C" fn(*mut c_void),
}

type HasRoute = unsafe extern "C" fn(c_int, *const libc::sockaddr, usize) -> c_int;
type Estimate = unsafe extern "C" fn(*mut c_void, *mut c_void) -> i8;

static ESTIMATE: OnceLock<Estimate> = OnceLock::new();
static ENDPOINTS: OnceLock<Endpoints> = OnceLock::new();
static CACHED_ROUTES: OnceLock<HasRoute> = OnceLock::new();

/// Mends the copy that `user` is bound to. A release that lacks a function lacks its fault too.
pub(crate) fn mend(user: &object::Object) {
    let loaded = object::loaded();
    let holder = |name| {
        // SAFETY: the address is not called.
        let file = file_holding(unsafe { user.function(name) }.ok()?)?;
        loaded.iter().find(|each| each.file == file)
    };
    holder(c"ucp_ep_create").and_then(mend_endpoints);
    holder(c"ucp_ep_create").and_then(mend_estimates);
    holder(c"uct_iface_open").and_then(|uct| mend_routes(uct, user));
    holder(c"uct_iface_open").and_then(crate::handover::mend);
}

fn mend_endpoints(ucp: &Loaded) -> Option<()> {
    let symbols = ucp.pin()?;
    let minor = symbols.ucx_version().ok()?.minor;
    // SAFETY: every release up to the last known declares the functions with these types, but that
    // older ones take a lane's number in the register of the set of lanes.
    unsafe {
        let (name, index, original) = (FAIL.into_iter())
            .filter(|_| minor <= LAST_KNOWN_MINOR)
            .find_map(|(name, index)| Some((name, index, symbols.function(name).ok()?)))?;
        let endpoints = Endpoints {
            fail: original,
            index,
            stop_matching: symbols.function(c"ucp_ep_match_remove_ep").ok()?,
            delete: symbols.function(c"ucp_ep_delete").ok()?,
        };
        ENDPOINTS.set(endpoints).ok()?;
        redirect(ucp, name, fail as *const ())
    }
}

fn mend_estimates(ucp: &Loaded) -> Option<()> {
    let name = c"uct_iface_estimate_perf";
    // SAFETY: every release declares the function with this type.
    unsafe {
        ESTIMATE.set(ucp.pin()?.function(name).ok()?).ok()?;
        redirect(ucp, name, estimate as *const ())
    }
}

fn mend_routes(uct: &Loaded, user: &object::Object) -> Option<()> {
    let symbols = uct.pin()?;
    // SAFETY: each takes a device's index, an address, and at most one more integer.
    unsafe {
        let mut found = HAS_ROUTE.into_iter();
        let (name, original) = found.find_map(|name| Some((name, symbols.function(name).ok()?)))?;
        CACHED_ROUTES.set(original).ok()?;
        match user.ucx_version().ok()?.minor {
            20 => redirect(uct, name, is_loopback_or_has_route as *const ()),
            _ => redirect(uct, name, has_route as *const ()),
        }
    }
}

/// Deletes an endpoint that has no configuration. Only UCX knows of it, and uses it no further.
unsafe extern "C" fn fail(endpoint: *mut c_void, lanes: u64, status: i8) {
    let ucx = ENDPOINTS.wait();
    // SAFETY: these are UCX's own arguments, and it holds the worker's lock.
    unsafe {
        let is_unset = |offset| endpoint.cast::<u8>().add(offset).read() == u8::MAX;
        if ucx.index.clone().all(is_unset) {
            (ucx.stop_matching)(endpoint.cast::<*mut c_void>().read(), endpoint);
            (ucx.delete)(endpoint);
        } else {
            (ucx.fail)(endpoint, lanes, status);
        }
    }
}

unsafe extern "C" fn estimate(interface: *mut c_void, attributes: *mut c_void) -> i8 {
    // SAFETY: these are UCX's own arguments, and the call only fills the attributes.
    let estimate = || unsafe { ESTIMATE.wait()(interface, attributes) };
    match estimate() {
        0 => 0,
        _ => with_reserve(estimate),
    }
}

unsafe extern "C" fn has_route(device: c_int, peer: *const libc::sockaddr, rule: usize) -> c_int {
    // SAFETY: these are UCX's own arguments, and `peer` is a whole IP socket address.
    unsafe {
        let is_cached = CACHED_ROUTES.wait()(device, peer, rule) != 0;
        c_int::from(is_cached || route_now(peer) == Some(device))
    }
}

/// UCX has already checked that a loopback peer is on this host and in this namespace.
unsafe extern "C" fn is_loopback_or_has_route(
    device: c_int,
    peer: *const libc::sockaddr,
    rule: usize,
) -> c_int {
    // SAFETY: these are UCX's own arguments.
    c_int::from(device == LOOPBACK || unsafe { has_route(device, peer, rule) } != 0)
}

/// The index of the device through which the kernel now sends to `peer`.
///
/// # Safety
/// `peer` is a whole IP socket address.
unsafe fn route_now(peer: *const libc::sockaddr) -> Option<c_int> {
    /// The sizes of `nlmsghdr` with `rtmsg`, and of `rtattr`.
    const HEADERS: usize = 28;
    const ATTRIBUTE: usize = 4;
    // SAFETY: the caller's promise.
    let (family, address) = unsafe {
        let v4 = peer.cast::<libc::sockaddr_in>();
        let v6 = peer.cast::<libc::sockaddr_in6>();
        let address = match c_int::from((*peer).sa_family) {
            libc::AF_INET => (*v4).sin_addr.s_addr.to_ne_bytes().to_vec(),
            _ => Vec::from((*v6).sin6_addr.s6_addr),
        };
        ((*peer).sa_family as u8, address)
    };
    let request = [
        &((HEADERS + ATTRIBUTE + address.len()) as u32).to_ne_bytes()[..],
        &libc::RTM_GETROUTE.to_ne_bytes(),
        &(libc::NLM_F_REQUEST as u16).to_ne_bytes(),
        &[0; 8],
        &[family, 8 * address.len() as u8],
        &[0; 10],
        &((ATTRIBUTE + address.len()) as u16).to_ne_bytes(),
        &libc::RTA_DST.to_ne_bytes(),
        &address,
    ]
    .concat();
    let mut answer = [0_u8; 1024];
    // SAFETY: the descriptor is new, and each buffer has the stated size. The kernel has answered
    // by the time that `send` returns.
    let len = unsafe {
        let kind = libc::SOCK_RAW | libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK;
        let fd = libc::socket(libc::AF_NETLINK, kind, libc::NETLINK_ROUTE);
        let _socket = (fd >= 0).then(|| OwnedFd::from_raw_fd(fd))?;
        libc::send(fd, request.as_ptr().cast(), request.len(), 0);
        libc::recv(fd, answer.as_mut_ptr().cast(), answer.len(), 0)
    };
    let half = |bytes: &[u8], at: usize| Some(u16::from_ne_bytes(*bytes.get(at..)?.first_chunk()?));
    let mut attributes = answer.get(HEADERS..usize::try_from(len).ok()?)?;
    while half(&answer, 4)? == libc::RTM_NEWROUTE {
        if half(attributes, 2)? == libc::RTA_OIF {
            let index = attributes[ATTRIBUTE..].first_chunk()?;
            return Some(c_int::from_ne_bytes(*index));
        }
        let size = usize::from(half(attributes, 0)?).max(ATTRIBUTE);
        attributes = attributes.get(size.next_multiple_of(4)..)?;
    }
    None
}
