//! Endpoints: making them, asking about them and unpacking keys on them.

use std::ffi::CStr;
use std::net::SocketAddr;
use std::ptr;
use std::rc::Rc;

use ucx_sys::*;

use super::inbox::on_failed;
use super::listener::ConnectionRequest;
use super::memory::{Rkey, common_domains};
use super::socket::as_ucs;
use super::status::Status;
use super::worker::Worker;

/// A `ucp_ep_h`. Closing consumes it.
pub(crate) struct Endpoint {
    pub raw: ucp_ep_h,
    /// It is in error mode PEER, and not NONE.
    pub guarded: bool,
}

// SAFETY: an endpoint is tied to its worker, not to a thread.
unsafe impl Send for Endpoint {}

/// What an endpoint is made from.
pub(crate) enum Target<'a> {
    Socket(SocketAddr),
    Request(ConnectionRequest),
    Address(&'a [u8]),
    /// An address, in error mode NONE.
    Unguarded(&'a [u8]),
}

impl<'a> Target<'a> {
    /// The same, but that UCX cannot choose a loopback device on which it disagrees with the peer's
    /// release. `own` is this worker's address, and `copy` gets the peer's. Also says why, if so.
    pub fn without_mismatched_loopback(
        self,
        own: &[u8],
        copy: &'a mut Vec<u8>,
    ) -> (Self, Option<&'static str>) {
        let (address, wrap): (_, fn(&'a [u8]) -> Self) = match self {
            Self::Address(address) => (address, Self::Address),
            Self::Unguarded(address) => (address, Self::Unguarded),
            other => return (other, None),
        };
        copy.extend_from_slice(address);
        let mismatch = memory::engine::hide_mismatched_loopback(own, copy);
        (wrap(copy), mismatch)
    }
}

/// Transports that read and write a peer's memory with no help from its processor. On the others
/// UCX emulates that, checks nothing, and aborts the owner if the initiator dies.
const RDMA: [&str; 4] = ["rc", "dc", "gga", "srd"];

/// Whether a transport of this name runs on an RDMA adapter.
pub(crate) fn is_verbs(transport: &str) -> bool {
    transport.starts_with("ud") || RDMA.iter().any(|name| transport.starts_with(name))
}

impl Endpoint {
    /// How callbacks name this endpoint.
    pub fn identity(&self) -> usize {
        self.raw.addr()
    }
}

impl Worker {
    /// # Safety
    /// An address is a whole worker address: UCX parses it with no length.
    pub unsafe fn connect(&self, target: Target<'_>) -> Result<Endpoint, Status> {
        let mut fields = UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER;
        let mut params = ucp_ep_params_t {
            err_mode: UCP_ERR_HANDLING_MODE_PEER,
            err_handler: ucp_err_handler_t {
                cb: Some(on_failed),
                arg: Rc::as_ptr(&self.inbox).cast_mut().cast(),
            },
            ..Default::default()
        };
        let guarded = match &target {
            Target::Request(request) => request.guarded,
            other => !matches!(other, Target::Unguarded(_)),
        };
        if !guarded {
            params.err_mode = UCP_ERR_HANDLING_MODE_NONE;
        }
        let socket;
        match target {
            Target::Socket(address) => {
                socket = socket2::SockAddr::from(address);
                fields |= UCP_EP_PARAM_FIELD_SOCK_ADDR | UCP_EP_PARAM_FIELD_FLAGS;
                params.flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER;
                params.sockaddr = as_ucs(&socket);
            }
            Target::Request(request) => {
                fields |= UCP_EP_PARAM_FIELD_CONN_REQUEST;
                params.conn_request = request.raw;
            }
            Target::Address(address) | Target::Unguarded(address) => {
                fields |= UCP_EP_PARAM_FIELD_REMOTE_ADDRESS;
                params.address = address.as_ptr().cast();
            }
        }
        params.field_mask = fields.into();
        let mut raw = ptr::null_mut();
        // SAFETY: the caller's promise. UCX frees a connection request whatever the outcome.
        match unsafe { (self.ucx.ucp_ep_create)(self.raw, &params, &mut raw) } {
            UCS_OK => Ok(Endpoint { raw, guarded }),
            status => Err(Status(status)),
        }
    }

    /// The failure of `endpoint` that a callback has reported and the engine has not yet taken.
    #[inline(always)]
    pub fn failure(&self, endpoint: &Endpoint) -> Option<Status> {
        self.inbox
            .may_have_failures()
            .then(|| self.inbox.failure(endpoint.identity()))?
    }

    /// # Safety
    /// `packed` is a whole key from the endpoint's peer: UCX parses it with no length.
    pub unsafe fn unpack(&self, endpoint: &Endpoint, packed: &[u8]) -> Result<Rkey, Status> {
        if let Some(status) = self.failure(endpoint) {
            return Err(status);
        }
        let (ucx, mut raw) = (self.ucx, ptr::null_mut());
        // SAFETY: the caller's promise, and the endpoint is open.
        match unsafe { (ucx.ucp_ep_rkey_unpack)(endpoint.raw, packed.as_ptr().cast(), &mut raw) } {
            UCS_OK => Ok(Rkey { ucx, raw }),
            status => Err(Status(status)),
        }
    }

    /// The transport and device of each data lane of a connected endpoint.
    pub fn transports(&self, endpoint: &Endpoint) -> Vec<(String, String)> {
        if self.failure(endpoint).is_some() {
            return Vec::new();
        }
        let mut lanes = if self.ucx.version().minor >= 14 {
            self.queried_lanes(endpoint)
        } else {
            self.printed_lanes(endpoint)
        };
        let mut seen = std::collections::HashSet::new();
        // The connection manager's lane has no device, and carries no data.
        lanes.retain(|lane| {
            !lane.0.starts_with('<') && !lane.1.is_empty() && seen.insert(lane.clone())
        });
        lanes
    }

    /// The set of this side's memory domains whose adapters do the puts and gets of all these packed
    /// keys. A lane is not enough: UCX leaves memory that an adapter cannot reach out of its key,
    /// and then emulates.
    pub fn rdma_to<'a>(
        &self,
        endpoint: &Endpoint,
        keys: impl Iterator<Item = &'a [u8]>,
    ) -> Option<u64> {
        self.domains_to(endpoint, &RDMA, keys)
    }

    /// The same for the lanes of any `transports`.
    pub fn domains_to<'a>(
        &self,
        endpoint: &Endpoint,
        transports: &[&str],
        keys: impl Iterator<Item = &'a [u8]>,
    ) -> Option<u64> {
        if self.failure(endpoint).is_some() {
            return None;
        }
        let (description, covered) = (self.describe(Some(endpoint)), common_domains(keys));
        let lanes = description
            .lines()
            .filter_map(|line| rma_lane(line, transports));
        let usable = lanes.filter(|(_, there)| there & covered != 0);
        usable.map(|(here, _)| here).reduce(|set, bit| set | bit)
    }

    fn queried_lanes(&self, endpoint: &Endpoint) -> Vec<(String, String)> {
        let mut entries = [ucp_transport_entry_t::default(); 64];
        let mut attr = ucp_ep_attr_t {
            field_mask: UCP_EP_ATTR_FIELD_TRANSPORTS.into(),
            transports: ucp_transports_t {
                entries: entries.as_mut_ptr(),
                num_entries: entries.len() as _,
                entry_size: size_of::<ucp_transport_entry_t>(),
            },
            ..Default::default()
        };
        // SAFETY: the endpoint is open, and `attr` describes `entries`.
        if unsafe { (self.ucx.ucp_ep_query)(endpoint.raw, &mut attr) } != UCS_OK {
            return Vec::new();
        }
        // SAFETY: UCX filled the entries that it counted with its own C strings.
        let text = |name| unsafe { CStr::from_ptr(name).to_string_lossy().into_owned() };
        let filled = entries.iter().take(attr.transports.num_entries as usize);
        filled
            .map(|entry| (text(entry.transport_name), text(entry.device_name)))
            .collect()
    }

    /// Reads lines such as `lane[1]:  2:tcp/lo.0 md[1] -> md[1]/tcp`.
    fn printed_lanes(&self, endpoint: &Endpoint) -> Vec<(String, String)> {
        let text = self.describe(Some(endpoint));
        let lane = |line: &str| {
            let word = line.split_once("lane[")?.1.split_whitespace().nth(1)?;
            let (name, device) = word.split_once(':')?.1.split_once('/')?;
            Some((name.to_owned(), device.rsplit_once('.')?.0.to_owned()))
        };
        text.lines().filter_map(lane).collect()
    }
}

/// The bits of this side's and the peer's memory domains, if the line is of a lane for puts and gets, as
/// `lane[1]:  2:rc_verbs/rxe0:1.0 md[2] -> md[3]/ib/sysdev[255] rma_bw#0` does.
fn rma_lane(line: &str, transports: &[&str]) -> Option<(u64, u64)> {
    let (here, there) = line.split_once("lane[")?.1.split_once("->")?;
    let transport = here.split_whitespace().nth(1)?.split_once(':')?.1;
    let domain = |side: &str| {
        let index = side.split_once("md[")?.1.split_once(']')?.0;
        1_u64.checked_shl(index.parse().ok()?)
    };
    let moves_data =
        there.contains(" rma_bw#") && transports.iter().any(|name| transport.starts_with(name));
    domain(here).zip(domain(there)).filter(|_| moves_data)
}
