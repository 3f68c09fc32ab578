//! Listeners, and the connection requests that wait for an answer.

use std::collections::{HashSet, VecDeque};
use std::net::SocketAddr;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use memory::{Error, ErrorKind, Result};

use super::connection::{Listener, Request};
use super::slab::Id;
use super::state::{Operation, State, Step};
use super::table::{Scope, Topic};
use super::ticket::{Output, Ticket};
use crate::native::{self, ConnectionRequest, Pause, RawRequest};

/// A listener rejects requests while this many are unanswered.
const BACKLOG: usize = 1024;
/// The shortest and longest wait between tries to destroy a closed listener.
const RETRY: (Duration, Duration) = (Duration::from_millis(1), Duration::from_secs(2));

/// A request that is to be accepted, and the address that its connection is to keep.
pub(super) type Claimed = (ConnectionRequest, Arc<SocketAddr>);

#[derive(Default)]
struct NextRequest {
    listener: Id,
    request: Option<(Id, SocketAddr)>,
}

fn closed() -> Error {
    Error::new(ErrorKind::Closed, "the listener has been closed")
}

impl State {
    pub fn listen(&mut self, address: SocketAddr) -> Result<(Id, SocketAddr)> {
        self.settings.admit_family(address)?;
        let running = self.native.as_ref().filter(|_| self.stop_by.is_none());
        let worker = running.ok_or_else(Self::stopped)?;
        if !address.ip().to_canonical().is_loopback() {
            worker.open_ports();
        }
        let lingering = |each: &Listener| each.retired.is_some() && each.native.address == address;
        if let Some(id) = self.listeners.select(lingering).pop() {
            self.listeners[id].retired = None;
            return Ok((id, address));
        }
        native::check_descriptors()?;
        let native = native::Listener::new(worker, address, self.listeners.reserve()?.0)?;
        let address = native.address;
        let listener = Listener {
            native,
            queue: VecDeque::new(),
            unanswered: 0,
            retired: None,
        };
        Ok((self.listeners.insert(listener), address))
    }

    /// Rejects what is unanswered: its client would hang, and rejecting it later would crash.
    pub fn close_listener(&mut self, id: Id) {
        for request in self.incoming.select(|request| request.listener == id) {
            self.reject(request);
        }
        if let Some(listener) = self.listeners.get_mut(id)
            && listener.retired.is_none()
        {
            let now = Instant::now();
            listener.queue.clear();
            listener.retired = Some((now, RETRY.0));
            self.operations.notify(Topic::Listener(id));
            self.wake_at(Some(now));
        }
    }

    /// Destroys the closed listeners that no request can reach any more. UCX would give a late one
    /// to the freed listener, so until then they stay, and reject what comes.
    pub fn reap_listeners(&mut self, now: Instant) {
        for id in self.listeners.select(|each| each.retired.is_some()) {
            let listener = &mut self.listeners[id];
            let Some((next, wait)) = &mut listener.retired else {
                continue;
            };
            if *next <= now {
                let clients = self.clients.iter().filter_map(Weak::upgrade);
                let known: HashSet<_> = clients.collect();
                let quiet = || listener.native.is_quiet(|peer| known.contains(&peer));
                if let Some(_pause) = quiet().then(Pause::new).flatten().filter(|_| quiet()) {
                    self.listeners.remove(id);
                    continue;
                }
                *next = now + *wait;
                *wait = RETRY.1.min(*wait * 2);
            }
            let next = *next;
            self.wake_at(Some(next));
        }
    }

    pub fn take_request(&mut self, id: Id, request: RawRequest) {
        let listener = &mut self.listeners[id];
        let native = listener.native.claim(request);
        if listener.retired.is_some() {
            return listener.native.reject(native);
        }
        if listener.unanswered == BACKLOG || self.incoming.reserve().is_err() {
            let peer = native.peer;
            listener.native.reject(native);
            let text = "rejected a connection: too many are unanswered";
            return self.log(move || tracing::warn!(%peer, "{text}"));
        }
        listener.unanswered += 1;
        let request = Request {
            listener: id,
            native,
        };
        listener.queue.push_back(self.incoming.insert(request));
        self.operations.notify(Topic::Listener(id));
    }

    pub fn next_request(&mut self, listener: Id) -> Ticket<(Id, SocketAddr)> {
        self.submit(Ok(Scope::default()), None, |next: &mut NextRequest| {
            next.listener = listener;
        })
    }

    pub(super) fn claim_request(&mut self, id: Id) -> Result<Claimed> {
        let request = self.remove_request(id)?.native;
        let client = Arc::new(request.peer);
        if self.clients.len() == self.clients.capacity() {
            self.clients.retain(|each| each.strong_count() > 0);
        }
        self.clients.push(Arc::downgrade(&client));
        Ok((request, client))
    }

    fn remove_request(&mut self, id: Id) -> Result<Request> {
        let request = self.incoming.remove(id).ok_or_else(closed)?;
        self.listeners[request.listener].unanswered -= 1;
        Ok(request)
    }

    /// Does nothing to a request that has been answered.
    pub fn reject(&mut self, id: Id) {
        if self.incoming.get(id).is_some()
            && let Ok(request) = self.remove_request(id)
        {
            self.listeners[request.listener]
                .native
                .reject(request.native);
            self.wake_driver = true;
        }
    }
}

impl Operation for NextRequest {
    fn advance(&mut self, state: &mut State, me: Id) -> Result<Step> {
        let listener = state.listeners.get_mut(self.listener);
        let listener = listener
            .filter(|each| each.retired.is_none())
            .ok_or_else(closed)?;
        let Some(id) = listener.queue.pop_front() else {
            state.operations.watch(me, Topic::Listener(self.listener));
            return Ok(Step::Wait);
        };
        self.request = Some((id, state.incoming[id].native.peer));
        Ok(Step::Done)
    }

    fn outlives_its_future(&self) -> bool {
        false
    }

    fn retire(&mut self, state: &mut State) {
        if let Some((id, _)) = self.request.take()
            && state.incoming.get(id).is_some()
            && let Some(listener) = state.listeners.get_mut(self.listener)
        {
            listener.queue.push_front(id);
            state.operations.notify(Topic::Listener(self.listener));
        }
    }
}

impl Output<(Id, SocketAddr)> for NextRequest {
    fn output(&mut self) -> (Id, SocketAddr) {
        self.request.take().expect("it succeeded")
    }
}
