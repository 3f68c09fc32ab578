//! Requests: the memory that they hold, how they start, and how they complete.

use std::ffi::c_void;
use std::ops::Range;
use std::time::Duration;
use std::{ptr, slice};

use real::*;
use sim::clock::now;
use sim::ledger::Access;

use crate::control::Transport;
use crate::network::{Body, Lane, Network, Payload, Phase, Reachable, within};

/// The room that a request has for its user.
pub const USER_BYTES: usize = 64;
/// Anything longer is sent from its own buffer, and so never completes inside its call.
const COPIED_BYTES: usize = 2048;
/// The crate's own, by which its batches are counted.
const BATCH_HEADER: [u8; 1] = [38];

pub struct Request {
    pub kind: Kind,
    pub worker: usize,
    pub endpoint: Option<usize>,
    pub call: Call,
    pub accesses: Vec<Access>,
    /// The answers that it still waits for. At zero its completion has been queued.
    pub awaited: u8,
    pub received: usize,
    pointer: *mut c_void,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Send,
    Rendezvous,
    Fetch,
    Put,
    Get,
    /// It covers this many of its endpoint's packets.
    Flush(u64),
    WorkerFlush,
}

/// The arguments of a call that may make a request.
pub struct Call {
    pub param: ucp_request_param_t,
    /// A message's header comes first.
    pub spans: Vec<Range<usize>>,
    /// The array that describes a vectored buffer.
    pub elements: Option<Range<usize>>,
    pub memory: Option<usize>,
    pub key: Option<usize>,
}

/// What a request's pointer points to.
#[repr(C)]
pub struct Slot {
    user: [u8; USER_BYTES],
    pub is_complete: bool,
    pub is_freed: bool,
}

pub fn status_pointer(status: ucs_status_t) -> ucs_status_ptr_t {
    ptr::without_provenance_mut(status as isize as usize)
}

pub fn read(span: &Range<usize>) -> &[u8] {
    if span.is_empty() {
        return &[];
    }
    // SAFETY: the ledger or the list of forbidden ranges has failed the seed if this was freed.
    unsafe { slice::from_raw_parts(ptr::with_exposed_provenance(span.start), span.len()) }
}

pub fn write(spans: &[Range<usize>], mut bytes: &[u8]) {
    for span in spans.iter().filter(|span| !span.is_empty()) {
        let len = span.len().min(bytes.len());
        let target = ptr::with_exposed_provenance_mut(span.start);
        // SAFETY: as in `read`.
        unsafe { ptr::copy(bytes.as_ptr(), target, len) };
        bytes = &bytes[len..];
    }
    assert!(bytes.is_empty(), "the buffer is shorter than the data");
}

impl Call {
    pub fn len(&self) -> usize {
        self.spans.iter().map(Range::len).sum()
    }

    pub fn bytes(&self) -> Vec<u8> {
        self.spans.iter().map(read).collect::<Vec<_>>().concat()
    }

    fn has(&self, attribute: u32) -> bool {
        self.param.op_attr_mask & attribute != 0
    }

    fn has_flag(&self, flag: u32) -> bool {
        self.has(UCP_OP_ATTR_FIELD_FLAGS) && self.param.flags & flag != 0
    }
}

impl Kind {
    fn name(self) -> &'static str {
        match self {
            Self::Send => "a send",
            Self::Rendezvous => "a rendezvous send",
            Self::Fetch => "a rendezvous receive",
            Self::Put => "a put",
            Self::Get => "a get",
            Self::Flush(_) | Self::WorkerFlush => "a flush",
        }
    }
}

impl Network {
    pub fn post_message(&mut self, from: usize, id: usize, mut call: Call) -> ucs_status_ptr_t {
        if let Some(refusal) = self.refuse(from) {
            return refusal;
        }
        let header_len = call.spans[0].len();
        let len = call.len() - header_len;
        let is_long = len >= self.settings.rendezvous_bytes;
        if call.has_flag(UCP_AM_SEND_FLAG_EAGER)
            || !(is_long || call.has_flag(UCP_AM_SEND_FLAG_RNDV))
        {
            if read(&call.spans[0]) == BATCH_HEADER {
                sim::count("batch of messages sent");
            }
            let eager = |payload| Body::Eager {
                id,
                header_len,
                payload,
            };
            return self.post_bytes(from, Kind::Send, call, eager);
        }
        if call.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) {
            return status_pointer(UCS_ERR_NO_RESOURCE);
        }
        sim::count("rendezvous sent");
        let header = read(&call.spans[0]).to_vec();
        call.spans.remove(0);
        let (send, pointer) = self.start(Kind::Rendezvous, from, call);
        let body = Body::Rendezvous {
            id,
            header,
            send,
            len,
        };
        self.send_counted(from, Lane::Messages, body);
        pointer
    }

    pub fn post_put(&mut self, from: usize, address: usize, call: Call) -> ucs_status_ptr_t {
        let target = self.check_key(from, address, &call);
        if let Some(refusal) = self.refuse(from) {
            return refusal;
        }
        if self.copies_inside_the_call(from) {
            self.check_access(&target);
            write(&[target], &call.bytes());
            return ptr::null_mut();
        }
        self.post_bytes(from, Kind::Put, call, |payload| Body::Put {
            target,
            payload,
        })
    }

    pub fn post_get(&mut self, from: usize, address: usize, call: Call) -> ucs_status_ptr_t {
        let source = self.check_key(from, address, &call);
        if let Some(refusal) = self.refuse(from) {
            return refusal;
        }
        if self.copies_inside_the_call(from) {
            self.check_access(&source);
            write(&call.spans, read(&source));
            return ptr::null_mut();
        }
        if call.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) {
            return status_pointer(UCS_ERR_NO_RESOURCE);
        }
        let (request, pointer) = self.start(Kind::Get, from, call);
        self.send_counted(from, Lane::Memory, Body::Get { source, request });
        pointer
    }

    pub fn post_fetch(&mut self, descriptor: usize, call: Call) -> ucs_status_ptr_t {
        let descriptor = (self.descriptors[descriptor].take()).expect("a descriptor is used twice");
        let (from, send) = (descriptor.endpoint, descriptor.send);
        assert!(call.len() >= descriptor.len, "the buffer is too short");
        let (receive, pointer) = self.start(Kind::Fetch, from, call);
        match self.endpoints[from].phase {
            Phase::Open => self.send(from, Lane::Memory, Body::Fetch { send, receive }),
            _ => self.complete(receive, UCS_ERR_CANCELED),
        }
        pointer
    }

    pub fn decline(&mut self, descriptor: usize) {
        let descriptor = (self.descriptors[descriptor].take()).expect("a descriptor is used twice");
        sim::count("rendezvous declined");
        let (from, ack) = (descriptor.endpoint, Body::Ack(descriptor.send));
        if self.endpoints[from].phase == Phase::Open {
            self.send(from, Lane::Messages, ack);
        }
    }

    pub fn post_flush(&mut self, from: usize, call: Call) -> ucs_status_ptr_t {
        if let Some(refusal) = self.refuse(from) {
            return refusal;
        }
        let endpoint = &self.endpoints[from];
        if endpoint.is_connected && endpoint.flushed == endpoint.sent {
            return ptr::null_mut();
        }
        let (id, pointer) = self.start(Kind::Flush(endpoint.sent), from, call);
        self.send(from, Lane::Messages, Body::Flush(id));
        self.send(from, Lane::Memory, Body::Flush(id));
        pointer
    }

    /// It waits only for the queue pairs of closed endpoints to go.
    pub fn post_worker_flush(&mut self, worker: usize, call: Call) -> ucs_status_ptr_t {
        let own = self.endpoints.iter().filter(|each| each.worker == worker);
        let ends = own.filter_map(|each| match each.phase {
            Phase::Closed(Reachable::Until(end)) => end.checked_sub(now()),
            _ => None,
        });
        let Some(wait) = ends.max() else {
            return ptr::null_mut();
        };
        sim::count("worker flush waited for a queue pair");
        let (id, pointer) = self.insert(Kind::WorkerFlush, worker, None, call);
        self.complete_after(wait, id, UCS_OK);
        pointer
    }

    fn post_bytes(
        &mut self,
        from: usize,
        kind: Kind,
        call: Call,
        body: impl FnOnce(Payload) -> Body,
    ) -> ucs_status_ptr_t {
        let endpoint = &self.endpoints[from];
        let has_room = endpoint.is_connected && endpoint.in_flight < self.settings.window;
        let (payload, pointer) = if has_room && call.len() <= COPIED_BYTES {
            (Payload::Copied(call.bytes()), ptr::null_mut())
        } else if call.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) {
            return status_pointer(UCS_ERR_NO_RESOURCE);
        } else if kind == Kind::Put && self.settings.do_puts_complete_locally {
            let bytes = call.bytes();
            let (id, pointer) = self.start(kind, from, call);
            self.complete_at(now() + within(Duration::from_micros(100)), id, UCS_OK);
            (Payload::Copied(bytes), pointer)
        } else {
            let (id, pointer) = self.start(kind, from, call);
            (Payload::Lent(id), pointer)
        };
        let lane = match kind {
            Kind::Put => Lane::Memory,
            _ => Lane::Messages,
        };
        self.send_counted(from, lane, body(payload));
        pointer
    }

    /// Sends a packet that the next flush must cover.
    fn send_counted(&mut self, from: usize, lane: Lane, body: Body) {
        self.endpoints[from].sent += 1;
        self.send(from, lane, body);
    }

    fn refuse(&self, from: usize) -> Option<ucs_status_ptr_t> {
        let endpoint = &self.endpoints[from];
        (endpoint.phase == Phase::Failed).then(|| {
            assert!(endpoint.is_connected, "a post to a refused endpoint");
            status_pointer(UCS_ERR_CONNECTION_RESET)
        })
    }

    fn copies_inside_the_call(&self, from: usize) -> bool {
        self.settings.transport == Transport::Shm
            && (self.endpoints[from].peer).is_some_and(|peer| self.is_reachable(peer, 0))
            && fastrand::bool()
    }

    fn check_key(&self, from: usize, address: usize, call: &Call) -> Range<usize> {
        let key = call.key.and_then(|key| self.keys[key].as_ref());
        let key = key.expect("a transfer with a key that was destroyed");
        let range = address..address + call.len();
        assert!(key.endpoint == from, "the key is another endpoint's");
        let is_covered = key.range.start <= range.start && range.end <= key.range.end;
        assert!(is_covered, "the key does not cover the transfer");
        range
    }

    /// A peer is about to read or write `range`.
    pub fn check_access(&self, range: &Range<usize>) {
        for (forbidden, why) in &self.forbidden {
            let overlaps = forbidden.start.max(range.start) < forbidden.end.min(range.end);
            assert!(!overlaps, "a peer's access has landed after {why}");
        }
    }

    fn start(&mut self, kind: Kind, endpoint: usize, call: Call) -> (u64, ucs_status_ptr_t) {
        self.insert(kind, self.endpoints[endpoint].worker, Some(endpoint), call)
    }

    fn insert(
        &mut self,
        kind: Kind,
        worker: usize,
        endpoint: Option<usize>,
        call: Call,
    ) -> (u64, ucs_status_ptr_t) {
        let slot = Slot {
            user: [0; USER_BYTES],
            is_complete: false,
            is_freed: false,
        };
        // It is never freed, so that a second `ucp_request_free` is noticed.
        let pointer = Box::into_raw(Box::new(slot)).cast();
        let spans = call.spans.iter().chain(&call.elements);
        let access = |span: &Range<usize>| Access::new(span.start, span.len(), kind.name());
        let request = Request {
            kind,
            worker,
            endpoint,
            accesses: spans.map(access).collect(),
            call,
            awaited: if matches!(kind, Kind::Flush(_)) { 2 } else { 1 },
            received: 0,
            pointer,
        };
        let id = self.next_serial();
        self.requests.insert(id, request);
        (id, pointer)
    }

    /// A request whose outcome is still open.
    pub fn pending(&mut self, id: u64) -> Option<&mut Request> {
        self.requests.get_mut(&id).filter(|each| each.awaited > 0)
    }

    pub fn pending_on(&self, endpoint: usize) -> Vec<(u64, Kind)> {
        let requests = self.requests.iter();
        (requests.filter(|(_, each)| each.endpoint == Some(endpoint) && each.awaited > 0))
            .map(|(&id, each)| (id, each.kind))
            .collect()
    }

    /// Completes a request in a progress after `wait`, or later still.
    pub fn complete_after(&mut self, wait: Duration, id: u64, status: ucs_status_t) {
        self.complete_at(now() + wait + self.lateness("late completion"), id, status);
    }

    fn complete_at(&mut self, due: Duration, id: u64, status: ucs_status_t) {
        let request = self.pending(id).expect("a request completes once");
        request.awaited = 0;
        let worker = request.worker;
        let completions = &mut self.workers[worker].completions;
        completions.insert((due, id), (id, status));
    }

    /// Completes a request before the current call returns.
    pub fn complete(&mut self, id: u64, status: ucs_status_t) {
        let request = self.requests.remove(&id).expect("a request completes once");
        let Request {
            kind,
            pointer,
            received,
            ..
        } = request;
        sim::trace!(
            "  worker {}: {} ends with status {status}",
            request.worker,
            kind.name()
        );
        if status != UCS_OK && matches!(kind, Kind::Get | Kind::Fetch) {
            write(&request.call.spans, &vec![0xee; request.call.len()]);
        }
        let (param, has_callback) = (
            request.call.param,
            request.call.has(UCP_OP_ATTR_FIELD_CALLBACK),
        );
        // SAFETY: the slot is never freed, and the caller gave the callback of this kind of request.
        self.callbacks.push(Box::new(move || unsafe {
            (*pointer.cast::<Slot>()).is_complete = true;
            match kind {
                _ if !has_callback => {}
                Kind::Fetch => {
                    param.cb.recv_am.unwrap()(pointer, status, received, param.user_data)
                }
                _ => param.cb.send.unwrap()(pointer, status, param.user_data),
            }
        }));
    }
}
