//! The state of every simulated worker, and the packets between them.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::c_void;
use std::mem;
use std::net::SocketAddr;
use std::ops::Range;
use std::time::Duration;

use real::*;
use sim::clock::now;
use sim::ledger::Access;

use crate::control::{LONGEST_DELAY, Settings, Transport};
use crate::requests::Request;

thread_local!(static NETWORK: RefCell<Network> = RefCell::default());

/// Handles are indexes into these tables. A freed one leaves its place, so that its use is noticed.
#[derive(Default)]
pub struct Network {
    pub settings: Settings,
    pub contexts: Vec<bool>,
    pub memory: Vec<Option<Range<usize>>>,
    pub workers: Vec<Worker>,
    pub listeners: Vec<Listener>,
    pub endpoints: Vec<Endpoint>,
    /// The endpoint behind each `ucp_ep_h`. These handles alone are reused.
    pub handles: Vec<Option<usize>>,
    pub keys: Vec<Option<Key>>,
    pub descriptors: Vec<Option<Descriptor>>,
    pub requests: BTreeMap<u64, Request>,
    /// The packets that need no progress of their receiver.
    pub cards: Queue<Packet>,
    /// Until when nothing passes from one worker to another.
    pub stalls: BTreeMap<(usize, usize), Duration>,
    /// Memory that no peer may touch any more, and why.
    pub forbidden: Vec<(Range<usize>, &'static str)>,
    /// These run when the network is no longer borrowed, since they may call it.
    pub callbacks: Vec<Box<dyn FnOnce()>>,
    serial: u64,
}

/// By the time when each is due, and then in order.
pub type Queue<T> = BTreeMap<(Duration, u64), T>;

#[derive(Default)]
pub struct Worker {
    pub life: Life,
    pub context: usize,
    pub inbox: Queue<Packet>,
    pub completions: Queue<(u64, ucs_status_t)>,
    pub handlers: Vec<(ucp_am_recv_callback_t, *mut c_void)>,
    pub progresses: u64,
    /// The handles of its endpoints that have gone.
    pub spare_handles: Vec<usize>,
    /// A key was destroyed under a request, so the next progress would crash.
    pub has_dangling_key: bool,
    /// How many endpoints it has made to each worker's address.
    pub dialled: BTreeMap<usize, u32>,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Life {
    #[default]
    Running,
    Destroyed,
    Killed,
}

pub struct Listener {
    pub worker: usize,
    pub address: SocketAddr,
    pub handler: ucp_listener_conn_handler_t,
    pub is_destroyed: bool,
}

pub struct Endpoint {
    pub worker: usize,
    pub remote_worker: usize,
    pub peer: Option<usize>,
    pub phase: Phase,
    /// Its place among the endpoints between two workers, if it was made by address.
    pub sequence: Option<u32>,
    pub handle: Option<usize>,
    /// Absent from a stand-in, which UCX has made for a peer that came first.
    pub on_error: Option<ucp_err_handler_t>,
    pub is_connected: bool,
    pub lanes: [LaneState; 3],
    /// Packets on their way, the number ever sent, and how many of those a flush has covered.
    pub in_flight: usize,
    pub sent: u64,
    pub flushed: u64,
    /// What came before it was accepted.
    pub held: Queue<Packet>,
    /// The buffers of a closed peer that it still has keys to.
    pub loans: Vec<Access>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Phase {
    /// A connection request to this listener.
    Requested(usize),
    Open,
    Failed,
    Closed(Reachable),
}

/// For how long a peer's puts and gets still land after a forced close.
#[derive(Clone, Copy, PartialEq)]
pub enum Reachable {
    No,
    ToProgress(u64),
    Until(Duration),
    Always,
}

/// Each lane keeps its order, and overtakes the others.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Lane {
    Messages,
    Memory,
    Acks,
}

#[derive(Clone, Copy, Default)]
pub struct LaneState {
    last_due: Duration,
    /// A packet was lost when the endpoint ended, so all later ones are.
    pub is_cut: bool,
}

pub struct Key {
    pub endpoint: usize,
    pub range: Range<usize>,
}

/// A rendezvous message whose data is still with the request `send`.
pub struct Descriptor {
    pub endpoint: usize,
    pub send: u64,
    pub len: usize,
}

pub struct Packet {
    pub from: usize,
    pub lane: Lane,
    pub body: Body,
}

pub enum Body {
    Connect(SocketAddr),
    Wireup,
    Connected,
    Reset(ucs_status_t),
    Eager {
        id: usize,
        header_len: usize,
        payload: Payload,
    },
    Rendezvous {
        id: usize,
        header: Vec<u8>,
        send: u64,
        len: usize,
    },
    Fetch {
        send: u64,
        receive: u64,
    },
    Put {
        target: Range<usize>,
        payload: Payload,
    },
    Get {
        source: Range<usize>,
        request: u64,
    },
    /// The answer to a get, or to the fetch of `send`.
    Data {
        request: u64,
        bytes: Vec<u8>,
        send: Option<u64>,
    },
    Flush(u64),
    Ack(u64),
}

pub enum Payload {
    Copied(Vec<u8>),
    /// It is read from this request's memory when the packet arrives.
    Lent(u64),
}

/// Calls `act` on the network, and then the callbacks that it has queued.
pub fn with<T>(act: impl FnOnce(&mut Network) -> T) -> T {
    let (result, callbacks) =
        NETWORK.with_borrow_mut(|network| (act(network), mem::take(&mut network.callbacks)));
    callbacks.into_iter().for_each(|callback| callback());
    result
}

/// A random time up to `longest`.
pub fn within(longest: Duration) -> Duration {
    Duration::from_micros(fastrand::u64(..=longest.as_micros() as u64))
}

pub fn first_due<T>(queue: &Queue<T>) -> Option<Duration> {
    queue.first_key_value().map(|(&(due, _), _)| due)
}

pub fn pop_due<T>(queue: &mut Queue<T>) -> Option<((Duration, u64), T)> {
    let first = queue.first_entry()?;
    (first.key().0 <= now()).then(|| first.remove_entry())
}

/// Changes when packets are due. `new_time` must keep each lane in order.
pub fn reschedule(queue: &mut Queue<Packet>, new_time: impl Fn(Duration, &Packet) -> Duration) {
    let moved = |((due, serial), packet)| ((new_time(due, &packet), serial), packet);
    *queue = mem::take(queue).into_iter().map(moved).collect();
}

impl Network {
    pub fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    /// Now and then, counts a fault and returns how much later it makes something.
    pub fn lateness(&self, fault: &'static str) -> Duration {
        if !sim::one_in(self.settings.late_one_in) {
            return Duration::ZERO;
        }
        sim::fault(fault);
        within(LONGEST_DELAY)
    }

    pub fn stalled_until(&self, from: usize) -> Duration {
        let endpoint = &self.endpoints[from];
        let stall = self.stalls.get(&(endpoint.worker, endpoint.remote_worker));
        stall.copied().unwrap_or_default()
    }

    pub fn send(&mut self, from: usize, lane: Lane, body: Body) {
        self.send_after(Duration::ZERO, from, lane, body);
    }

    pub fn send_after(&mut self, wait: Duration, from: usize, lane: Lane, body: Body) {
        let latency = within(Duration::from_micros(200)) + self.lateness("delayed packet");
        let due = (now() + wait + latency).max(self.stalled_until(from));
        let serial = self.next_serial();
        let endpoint = &mut self.endpoints[from];
        let last_due = &mut endpoint.lanes[lane as usize].last_due;
        *last_due = due.max(*last_due);
        let key = (*last_due, serial);
        endpoint.in_flight += 1;
        let is_one_sided = self.settings.transport != Transport::Tcp
            && endpoint.is_connected
            && matches!(
                body,
                Body::Put { .. } | Body::Get { .. } | Body::Fetch { .. } | Body::Flush(_)
            );
        let receiver = &mut self.workers[endpoint.remote_worker];
        let queue = match is_one_sided || receiver.life != Life::Running {
            true => &mut self.cards,
            false => &mut receiver.inbox,
        };
        queue.insert(key, Packet { from, lane, body });
    }

    /// Whether a put or get of its peer's lands at this endpoint, after so many more `progresses`.
    pub fn is_reachable(&self, endpoint: usize, progresses: u64) -> bool {
        let Endpoint { worker, phase, .. } = self.endpoints[endpoint];
        let worker = &self.workers[worker];
        let is_running = worker.life == Life::Running;
        match phase {
            Phase::Open => true,
            Phase::Closed(Reachable::ToProgress(last)) => {
                is_running && worker.progresses + progresses <= last
            }
            Phase::Closed(Reachable::Until(end)) => is_running && now() < end,
            // `cma` needs nothing of the owner but its process.
            Phase::Closed(Reachable::Always) => match self.settings.transport {
                Transport::Shm => worker.life != Life::Killed,
                _ => is_running,
            },
            Phase::Closed(Reachable::No) | Phase::Failed | Phase::Requested(_) => false,
        }
    }

    /// When a worker's next progress has something to do, and shows that on its descriptor.
    pub fn next_signal(&self, worker: usize) -> Option<Duration> {
        let worker = &self.workers[worker];
        let completion =
            first_due(&worker.completions).filter(|_| self.settings.transport != Transport::Shm);
        first_due(&worker.inbox).into_iter().chain(completion).min()
    }
}

impl Worker {
    pub fn has_work(&self) -> bool {
        let times = [first_due(&self.inbox), first_due(&self.completions)];
        times.into_iter().flatten().any(|due| due <= now())
    }
}
