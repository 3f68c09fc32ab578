//! How endpoints are made and paired, and how they and their workers end.

use std::mem;
use std::net::SocketAddr;
use std::time::Duration;

use real::*;
use sim::clock::now;

use crate::api::handle;
use crate::control::{KEEPALIVE, Transport};
use crate::network::{
    Body, Endpoint, Lane, Life, Network, Packet, Phase, Queue, Reachable, reschedule, within,
};
use crate::requests::Kind;

/// The longest that a closed endpoint's queue pair goes on working.
const DISCARD: Duration = Duration::from_millis(20);

/// What a request may report when its peer has gone.
fn any_loss() -> ucs_status_t {
    match fastrand::u8(..3) {
        0 => UCS_ERR_CONNECTION_RESET,
        1 => UCS_ERR_ENDPOINT_TIMEOUT,
        _ => {
            sim::fault("a loss reported as CANCELED");
            UCS_ERR_CANCELED
        }
    }
}

impl Network {
    pub fn connect(&mut self, worker: usize, address: SocketAddr) -> usize {
        let listener = self.listeners.iter().rfind(|each| each.address == address);
        let remote = listener.expect("somebody has listened there").worker;
        let endpoint = self.new_endpoint(worker, remote, None);
        self.send(endpoint, Lane::Messages, Body::Connect(address));
        endpoint
    }

    /// The n-th endpoint to a worker's address pairs with the n-th that comes back.
    pub fn dial(&mut self, worker: usize, remote: usize) -> usize {
        let count = self.workers[worker].dialled.entry(remote).or_default();
        let sequence = Some(mem::replace(count, *count + 1));
        let stand_in = self.find(worker, remote, sequence, |each| each.on_error.is_none());
        stand_in.unwrap_or_else(|| {
            let endpoint = self.new_endpoint(worker, remote, sequence);
            self.send(endpoint, Lane::Messages, Body::Wireup);
            endpoint
        })
    }

    pub fn take_wireup(&mut self, from: usize) {
        let sender = &self.endpoints[from];
        if sender.peer.is_some() {
            return sim::count("simultaneous connect by address");
        }
        let (worker, remote, sequence) = (sender.remote_worker, sender.worker, sender.sequence);
        if self.workers[worker].life != Life::Running {
            return self.bounce(from, UCS_ERR_UNREACHABLE);
        }
        let expected = self.find(worker, remote, sequence, |each| each.peer.is_none());
        let endpoint = expected.unwrap_or_else(|| self.new_endpoint(worker, remote, sequence));
        self.pair(from, endpoint);
        self.give_handle(endpoint);
        self.open(endpoint);
    }

    pub fn take_connect(&mut self, from: usize, address: SocketAddr) {
        let (worker, remote) = (
            self.endpoints[from].remote_worker,
            self.endpoints[from].worker,
        );
        let found = (self.listeners.iter())
            .position(|each| each.address == address && each.worker == worker && !each.is_destroyed)
            .filter(|_| self.workers[worker].life == Life::Running);
        let Some(listener) = found else {
            return self.bounce(from, UCS_ERR_NOT_CONNECTED);
        };
        let endpoint = self.new_endpoint(worker, remote, None);
        self.pair(from, endpoint);
        self.endpoints[endpoint].phase = Phase::Requested(listener);
        let handler = self.listeners[listener].handler;
        // SAFETY: the listener that was given this handler is live.
        self.callbacks.push(Box::new(move || unsafe {
            handler.cb.unwrap()(handle(endpoint), handler.arg)
        }));
    }

    /// Accepts or rejects a connection request.
    pub fn answer(&mut self, endpoint: usize, accept: bool) {
        let Phase::Requested(listener) = self.endpoints[endpoint].phase else {
            panic!("a connection request is answered twice");
        };
        let is_late = self.listeners[listener].is_destroyed;
        assert!(
            !is_late,
            "a request is answered after its listener has gone"
        );
        if !accept {
            return self.end(endpoint, Phase::Closed(Reachable::No), UCS_ERR_REJECTED);
        }
        self.open(endpoint);
        let Endpoint { worker, held, .. } = &mut self.endpoints[endpoint];
        self.workers[*worker].inbox.append(held);
    }

    pub fn give_handle(&mut self, endpoint: usize) -> usize {
        let Endpoint { worker, handle, .. } = &mut self.endpoints[endpoint];
        *handle.get_or_insert_with(|| {
            let spare = self.workers[*worker].spare_handles.pop();
            let reused = spare.filter(|_| fastrand::bool());
            let handle = reused.inspect(|_| sim::fault("reused endpoint address"));
            let handle = handle.unwrap_or_else(|| {
                self.handles.push(None);
                self.handles.len() - 1
            });
            self.handles[handle] = Some(endpoint);
            handle
        })
    }

    /// UCX has found that the peer is gone. Puts and flushes end before the error callback, and
    /// the other requests after it.
    pub fn fail(&mut self, endpoint: usize, status: ucs_status_t) {
        self.end(endpoint, Phase::Failed, UCS_ERR_CONNECTION_RESET);
        let Some(handler) = self.endpoints[endpoint].on_error else {
            return self.take_handle(endpoint);
        };
        for (id, kind) in self.pending_on(endpoint) {
            match kind {
                Kind::Flush(_) if fastrand::bool() => {
                    sim::fault("a flush succeeds just before the error callback");
                    self.complete(id, UCS_OK);
                }
                Kind::Flush(_) | Kind::Put => self.complete(id, any_loss()),
                _ => self.complete_after(Duration::ZERO, id, any_loss()),
            }
        }
        let raw = handle(self.give_handle(endpoint));
        // SAFETY: the endpoint that was given this handler is not closed.
        self.callbacks.push(Box::new(move || unsafe {
            handler.cb.unwrap()(handler.arg, raw, status)
        }));
    }

    /// A forced close. It returns at once, and the transport lets go later.
    pub fn close(&mut self, endpoint: usize) {
        self.take_handle(endpoint);
        let closed = &mut self.endpoints[endpoint];
        if closed.phase == Phase::Failed {
            closed.phase = Phase::Closed(Reachable::No);
            return;
        }
        let (by_address, transport) = (closed.sequence.is_some(), self.settings.transport);
        let (progresses, discard) = (self.workers[closed.worker].progresses, within(DISCARD));
        let reachable = match transport {
            Transport::Tcp if !by_address => {
                Reachable::ToProgress(progresses + fastrand::u64(1..3))
            }
            Transport::Rc => Reachable::Until(now() + discard),
            Transport::Tcp | Transport::Shm => Reachable::Always,
        };
        let live_peer = (closed.peer).filter(|&peer| self.endpoints[peer].phase == Phase::Open);
        self.end(endpoint, Phase::Closed(reachable), UCS_ERR_CONNECTION_RESET);
        match reachable {
            Reachable::ToProgress(_) => self.hurry_accesses(endpoint, now()),
            Reachable::Until(_) => self.hurry_accesses(endpoint, now() + within(discard)),
            Reachable::No | Reachable::Always => {}
        }
        for (id, kind) in self.pending_on(endpoint) {
            sim::count("request in flight at a forced close");
            match (transport, kind, live_peer) {
                (Transport::Tcp, Kind::Send, _) if by_address => {
                    panic!("a TCP endpoint made by address is closed in the middle of a message")
                }
                (Transport::Shm, Kind::Rendezvous | Kind::Fetch, Some(peer)) => {
                    let request = self.pending(id).expect("it was listed");
                    let mut lent = mem::take(&mut request.accesses);
                    self.endpoints[peer].loans.append(&mut lent);
                    self.complete_after(Duration::ZERO, id, UCS_ERR_CANCELED);
                }
                // It ends when the peer's endpoint does, and a get writes its buffer then.
                (Transport::Shm, _, Some(_)) if fastrand::bool() => {
                    sim::fault("a request outlasts its forced close")
                }
                (_, Kind::Flush(_), _) if fastrand::bool() => {
                    sim::fault("a flush succeeds after a forced close");
                    self.complete_after(discard, id, UCS_OK);
                }
                _ if sim::one_in(4) => self.complete(id, UCS_ERR_CANCELED),
                _ => self.complete_after(within(discard), id, UCS_ERR_CANCELED),
            }
        }
    }

    /// Destroys or kills a worker. Its requests get no callback.
    pub fn end_worker(&mut self, worker: usize, life: Life) {
        for endpoint in 0..self.endpoints.len() {
            let each = &self.endpoints[endpoint];
            if each.worker == worker && matches!(each.phase, Phase::Open | Phase::Requested(_)) {
                self.end(
                    endpoint,
                    Phase::Closed(Reachable::No),
                    UCS_ERR_CONNECTION_RESET,
                );
            }
        }
        let before = self.requests.len();
        self.requests.retain(|_, each| each.worker != worker);
        if life == Life::Destroyed && self.requests.len() < before {
            sim::fault("no callback at a worker's destruction");
        }
        let worker = &mut self.workers[worker];
        worker.life = life;
        worker.completions.clear();
        self.cards.append(&mut worker.inbox);
    }

    /// Lets the peer's puts and gets that are on their way arrive by `time`, the worst moment.
    fn hurry_accesses(&mut self, endpoint: usize, time: Duration) {
        let Endpoint { worker, peer, .. } = self.endpoints[endpoint];
        let new_time = |due: Duration, packet: &Packet| match Some(packet.from) == peer
            && packet.lane == Lane::Memory
        {
            true => due.min(time),
            false => due,
        };
        reschedule(&mut self.workers[worker].inbox, new_time);
        reschedule(&mut self.cards, new_time);
    }

    /// Takes an endpoint out of service, and lets its peer find that out.
    fn end(&mut self, endpoint: usize, phase: Phase, status: ucs_status_t) {
        let ended = &mut self.endpoints[endpoint];
        ended.phase = phase;
        ended.loans.clear();
        ended.held.clear();
        let peer = ended.peer;
        // With no socket to break, only UCX's keepalive notices.
        let wait = match ended.sequence.is_some() && self.settings.transport != Transport::Tcp {
            true => within(KEEPALIVE),
            false => Duration::ZERO,
        };
        self.send_after(wait, endpoint, Lane::Messages, Body::Reset(status));
        if let Some(peer) = peer.filter(|&peer| self.endpoints[peer].handle.is_none()) {
            for (id, _) in self.pending_on(peer) {
                self.complete_after(Duration::ZERO, id, UCS_ERR_CANCELED);
            }
        }
    }

    /// Fails an endpoint that has found nobody to pair with.
    fn bounce(&mut self, from: usize, status: ucs_status_t) {
        let sender = &self.endpoints[from];
        let nobody = self.new_endpoint(sender.remote_worker, sender.worker, None);
        self.pair(from, nobody);
        self.end(nobody, Phase::Closed(Reachable::No), status);
    }

    fn open(&mut self, endpoint: usize) {
        self.endpoints[endpoint].phase = Phase::Open;
        self.endpoints[endpoint].is_connected = true;
        self.send(endpoint, Lane::Messages, Body::Connected);
    }

    fn pair(&mut self, first: usize, second: usize) {
        self.endpoints[first].peer = Some(second);
        self.endpoints[second].peer = Some(first);
    }

    fn take_handle(&mut self, endpoint: usize) {
        let Endpoint { worker, handle, .. } = &mut self.endpoints[endpoint];
        if let Some(handle) = handle.take() {
            self.handles[handle] = None;
            self.workers[*worker].spare_handles.push(handle);
        }
    }

    fn find(
        &self,
        worker: usize,
        remote: usize,
        sequence: Option<u32>,
        is_wanted: impl Fn(&Endpoint) -> bool,
    ) -> Option<usize> {
        self.endpoints.iter().position(|each| {
            (each.worker, each.remote_worker, each.sequence) == (worker, remote, sequence)
                && each.phase == Phase::Open
                && is_wanted(each)
        })
    }

    fn new_endpoint(&mut self, worker: usize, remote: usize, sequence: Option<u32>) -> usize {
        self.endpoints.push(Endpoint {
            worker,
            remote_worker: remote,
            peer: None,
            phase: Phase::Open,
            sequence,
            handle: None,
            on_error: None,
            is_connected: false,
            lanes: Default::default(),
            in_flight: 0,
            sent: 0,
            flushed: 0,
            held: Queue::new(),
            loans: Vec::new(),
        });
        self.endpoints.len() - 1
    }
}
