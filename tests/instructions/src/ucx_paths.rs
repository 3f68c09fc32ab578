//! Operations of 8 bytes on a registered pool, one at a time and busy polling, and the same in C.

use std::ffi::c_void;
use std::time::Duration;

use ucx::sys::{self, ucp_request_param_t, ucs_status_ptr_t, ucs_status_t};
use ucx::{Access, Context, Endpoint, Export, Layout, Path, Pool, RawLock, Registration};
use ucx::{RemoteKey, Wait, Worker};

use crate::{Result, count, repeat, spin};

const BYTES: usize = 8;
const ID: u16 = 1;
const PATIENCE: Duration = Duration::from_secs(60);

struct Pair {
    owner: Worker,
    initiator: Worker,
    endpoint: Endpoint,
    key: RemoteKey,
    _export: Export,
    pool: Registration,
}

#[derive(Clone, Copy, PartialEq)]
enum Verb {
    Put,
    Get,
    Send,
}

pub fn run() -> Result {
    // Over TCP, a put's flush and a get each wait for the owner's answer.
    let tcp = Pair::new("tcp", Path::Native)?;
    for verb in [Verb::Put, Verb::Get, Verb::Send] {
        tcp.ours(verb)?;
        tcp.in_c(verb)?;
    }
    let shared = Pair::new("sm", Path::Native)?;
    shared.ours(Verb::Put)?;
    shared.in_c(Verb::Put)?;
    Pair::new("sm", Path::Direct)?.ours(Verb::Get)?;
    // The messages of `Verb::Send` are queued at the owner.
    repeat((), |()| {
        Ok(count(|| spin(tcp.owner.receive(ID)).map(drop))?)
    })
}

impl Pair {
    fn new(transports: &str, path: Path) -> Result<Self> {
        let builder = Context::builder().set("TLS", transports);
        // SAFETY: both sides are in this process, so neither dies without the other.
        let builder = unsafe { builder.set("NET_DEVICES", "lo").allow_unguarded() };
        let context = builder.set("MM_ERROR_HANDLING", "y").build()?;
        let worker = || {
            let builder = context.worker().busy_poll(true);
            builder.heartbeat(PATIENCE / 2, PATIENCE).build()
        };
        let (owner, initiator, layout) = (worker()?, worker()?, Layout::paged(1, BYTES));
        let exposed = match path {
            Path::Native => context.alloc_pool(layout)?,
            _ => Pool::exposed(layout)?,
        };
        let export = owner.register(&exposed)?.export(Access::ReadWrite)?;
        let endpoint = initiator.connect_to(&owner.address()?).wait()?;
        Ok(Self {
            key: endpoint.import(export.descriptor()).path(path).wait()?,
            _export: export,
            pool: initiator.register(&Pool::new(layout)?)?,
            endpoint,
            owner,
            initiator,
        })
    }

    fn ours(&self, verb: Verb) -> Result {
        let (endpoint, remote) = (&self.endpoint, self.key.blocks(&[0])?);
        // SAFETY: only `as_raw` and UCX's progress are called on the owner meanwhile.
        let owner = unsafe { self.owner.lock_raw() };
        repeat(self.pool.lease_all()?, |lease| {
            // A driver that has seen no future take a turn would do some of the work itself.
            drop(self.initiator.receive(ID));
            let transfer = count(|| match verb {
                Verb::Put => endpoint.put(lease, remote.clone()),
                Verb::Get => endpoint.get(lease, remote.clone()),
                Verb::Send => endpoint.send(ID, lease),
            });
            self.serve(&owner)?;
            Ok(count(|| spin(transfer))?)
        })
        .map(drop)
    }

    /// What a careful C program does for the same promise: a put is followed by a flush.
    fn in_c(&self, verb: Verb) -> Result {
        unsafe extern "C" fn end(_: *mut c_void, _: ucs_status_t, pending: *mut c_void) {
            // SAFETY: the counter outlives its requests.
            unsafe { *pending.cast::<usize>() -= 1 };
        }
        let mut lease = self.pool.lease_all()?;
        let start = lease.block_mut(0)?.as_mut_ptr().cast();
        let ucp = ucx::library()?.as_raw();
        // SAFETY: only `as_raw` and C are called on either worker meanwhile.
        let (owner, lock) = unsafe { (self.owner.lock_raw(), self.initiator.lock_raw()) };
        let (worker, endpoint) = (self.initiator.as_raw(&lock)?, self.endpoint.as_raw(&lock)?);
        let (address, key) = self.key.as_raw(&lock)?[0];
        let memh = self.pool.as_raw_handles()[0];
        let mut pending = 0usize;
        let pending = &raw mut pending;
        let param = || {
            let mut param = ucp_request_param_t {
                op_attr_mask: sys::UCP_OP_ATTR_FIELD_CALLBACK
                    | sys::UCP_OP_ATTR_FIELD_USER_DATA
                    | sys::UCP_OP_ATTR_FIELD_MEMH,
                memh,
                user_data: pending.cast(),
                ..Default::default()
            };
            param.cb.send = Some(end);
            param
        };
        // SAFETY: the handles are live under the lock, and the lease until each request has ended.
        repeat((), |()| unsafe {
            let track = |request: ucs_status_ptr_t| {
                assert!(!sys::UCS_PTR_IS_ERR(request));
                *pending += usize::from(!request.is_null());
                request
            };
            let requests = count(|| {
                let first = track(match verb {
                    Verb::Put => (ucp.ucp_put_nbx)(endpoint, start, BYTES, address, key, &param()),
                    Verb::Get => (ucp.ucp_get_nbx)(endpoint, start, BYTES, address, key, &param()),
                    Verb::Send => {
                        let mut param = param();
                        param.op_attr_mask |= sys::UCP_OP_ATTR_FIELD_FLAGS;
                        param.flags = sys::UCP_AM_SEND_FLAG_REPLY;
                        (ucp.ucp_am_send_nbx)(endpoint, ID.into(), start, 0, start, BYTES, &param)
                    }
                });
                let flush = || track((ucp.ucp_ep_flush_nbx)(endpoint, &param()));
                [Some(first), (verb == Verb::Put).then(flush)]
            });
            self.serve(&owner)?;
            count(|| {
                while pending.read() > 0 {
                    (ucp.ucp_worker_progress)(worker);
                }
                let requests = requests.into_iter().flatten();
                for request in requests.filter(|request| !request.is_null()) {
                    (ucp.ucp_request_free)(request);
                }
            });
            Ok(())
        })
    }

    /// Lets the owner answer. Loopback delivers inside the call that sends.
    fn serve(&self, lock: &RawLock<'_>) -> Result {
        let (ucp, worker) = (ucx::library()?.as_raw(), self.owner.as_raw(lock)?);
        // SAFETY: the worker is live under its lock.
        while unsafe { (ucp.ucp_worker_progress)(worker) } > 0 {}
        Ok(())
    }
}
