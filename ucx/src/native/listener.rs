//! Listeners and the connection requests that they receive.

use std::net::SocketAddr;
use std::ptr;
use std::rc::Rc;

use memory::Result;
use ucx_sys::*;

use super::inbox::{CallbackArg, on_requested};
use super::socket::{accepted_on, as_ucs, from_c};
use super::status::Status;
use super::worker::{RawRequest, Worker};

/// A `ucp_listener_h`. Answer all its requests before dropping it: a later rejection crashes. So
/// does a request that arrives later on a socket that it has accepted.
pub(crate) struct Listener {
    ucx: &'static Library,
    pub raw: ucp_listener_h,
    pub address: SocketAddr,
    _argument: Rc<CallbackArg>,
}

/// A `ucp_conn_request_h`, which must be accepted or rejected.
pub(crate) struct ConnectionRequest {
    pub raw: ucp_conn_request_h,
    pub peer: SocketAddr,
    /// Its client is taken to be in error mode PEER, and not NONE. UCX does not say.
    pub guarded: bool,
}

// SAFETY: a listener is tied to its worker, not to a thread, and the `Rc` is never cloned.
unsafe impl Send for Listener {}
// SAFETY: a request is tied to its listener, not to a thread.
unsafe impl Send for ConnectionRequest {}

impl Listener {
    /// Listens on `address`. Its requests are reported with `token`.
    pub fn new(worker: &Worker, address: SocketAddr, token: u64) -> Result<Self> {
        let ucx = worker.ucx;
        let inbox = Rc::as_ptr(&worker.inbox);
        let argument = Rc::new(CallbackArg { inbox, token });
        let socket = socket2::SockAddr::from(address);
        let fields = UCP_LISTENER_PARAM_FIELD_SOCK_ADDR | UCP_LISTENER_PARAM_FIELD_CONN_HANDLER;
        let params = ucp_listener_params_t {
            field_mask: fields.into(),
            sockaddr: as_ucs(&socket),
            conn_handler: ucp_listener_conn_handler_t {
                cb: Some(on_requested),
                arg: Rc::as_ptr(&argument).cast_mut().cast(),
            },
            ..Default::default()
        };
        let mut raw = ptr::null_mut();
        // SAFETY: the socket address is live for the call, and `argument` as long as the listener.
        let create = || unsafe { (ucx.ucp_listener_create)(worker.raw, &params, &mut raw) };
        Status(screened(create)).check(format_args!("cannot listen on {address}"))?;
        let mut listener = Self {
            ucx,
            raw,
            address,
            _argument: argument,
        };
        let mut attr = ucp_listener_attr_t {
            field_mask: UCP_LISTENER_ATTR_FIELD_SOCKADDR.into(),
            ..Default::default()
        };
        // SAFETY: the listener is live.
        Status(unsafe { (ucx.ucp_listener_query)(raw, &mut attr) })
            .check("cannot get the listener's port")?;
        listener.address = from_c(&attr.sockaddr).unwrap_or(address);
        Ok(listener)
    }

    /// Takes a request that was reported with this listener's token.
    pub fn claim(&self, RawRequest(raw): RawRequest) -> ConnectionRequest {
        let mut attr = ucp_conn_request_attr_t {
            field_mask: UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ADDR.into(),
            ..Default::default()
        };
        // SAFETY: the request is unanswered. A failure leaves an address of no family.
        unsafe { (self.ucx.ucp_conn_request_query)(raw, &mut attr) };
        let peer = from_c(&attr.client_address).unwrap_or(([0; 4], 0).into());
        let guarded = true;
        ConnectionRequest { raw, peer, guarded }
    }

    /// Whether every socket that it has accepted is to a peer that is `known` to be past its
    /// request. The answer lasts only while UCX's event thread is paused.
    pub fn is_quiet(&self, known: impl Fn(SocketAddr) -> bool) -> bool {
        let is_known = |peer: Option<_>| peer.is_some_and(&known);
        accepted_on(self.address).is_ok_and(|peers| peers.into_iter().all(is_known))
    }

    pub fn reject(&self, request: ConnectionRequest) {
        // SAFETY: the request is this listener's, and is consumed.
        unsafe { (self.ucx.ucp_listener_reject)(self.raw, request.raw) };
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        // SAFETY: the engine drops listeners under the lock, before the worker.
        unsafe { (self.ucx.ucp_listener_destroy)(self.raw) }
    }
}
