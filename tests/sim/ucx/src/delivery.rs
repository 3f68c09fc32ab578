//! What happens when a packet arrives.

use std::ops::Range;
use std::time::Duration;

use real::*;

use crate::api::handle;
use crate::network::{Body, Descriptor, Lane, Network, Packet, Payload, Phase, pop_due};
use crate::requests::{Kind, read, write};

/// A message's data.
enum Data {
    Eager(Vec<u8>),
    Rendezvous { descriptor: usize, len: usize },
}

impl Network {
    /// Delivers the packets that are due and need no progress.
    pub fn run_cards(&mut self) {
        while let Some((time, packet)) = pop_due(&mut self.cards) {
            self.deliver(time, packet);
        }
    }

    /// Takes one packet or completion that is due, and says whether there was any.
    pub fn progress(&mut self, worker: usize) -> bool {
        let worker = &mut self.workers[worker];
        let completion_first = fastrand::bool();
        if !completion_first && let Some((time, packet)) = pop_due(&mut worker.inbox) {
            self.deliver(time, packet);
        } else if let Some((_, (request, status))) = pop_due(&mut worker.completions) {
            self.complete(request, status);
        } else if let Some((time, packet)) = pop_due(&mut worker.inbox) {
            self.deliver(time, packet);
        } else {
            return false;
        }
        true
    }

    fn deliver(&mut self, time: (Duration, u64), packet: Packet) {
        let (from, to) = (packet.from, self.endpoints[packet.from].peer);
        if let Some(to) = to.filter(|&to| matches!(self.endpoints[to].phase, Phase::Requested(_))) {
            self.endpoints[to].held.insert(time, packet);
            return;
        }
        self.endpoints[from].in_flight -= 1;
        if self.is_lost(&packet) {
            return sim::trace!("  endpoint {from}: {} is lost", packet.body.name());
        }
        sim::trace!(
            "  worker {} to {}, endpoint {from} to {to:?}: {}",
            self.endpoints[from].worker,
            self.endpoints[from].remote_worker,
            packet.body.name()
        );
        match (packet.body, to) {
            (Body::Connect(address), _) => self.take_connect(from, address),
            (Body::Wireup, _) => self.take_wireup(from),
            (body, Some(to)) if self.endpoints[to].phase == Phase::Open => {
                self.take(to, packet.lane, body)
            }
            (body @ (Body::Put { .. } | Body::Get { .. } | Body::Flush(_)), Some(to))
                if packet.lane == Lane::Memory && self.is_reachable(to, 0) =>
            {
                if !matches!(body, Body::Flush(_)) {
                    sim::fault("an access lands after a forced close");
                }
                self.take(to, packet.lane, body)
            }
            _ => {}
        }
    }

    /// An endpoint that has ended loses the tail of each lane.
    fn is_lost(&mut self, packet: &Packet) -> bool {
        let sender = &mut self.endpoints[packet.from];
        let is_lent = match &packet.body {
            Body::Reset(_) => return false,
            Body::Eager { payload, .. } | Body::Put { payload, .. } => {
                matches!(payload, Payload::Lent(_))
            }
            _ => false,
        };
        let lane = &mut sender.lanes[packet.lane as usize];
        if sender.phase != Phase::Open && !lane.is_cut && (is_lent || sim::one_in(4)) {
            sim::fault("packets are lost with their endpoint");
            lane.is_cut = true;
        }
        lane.is_cut
    }

    fn take(&mut self, to: usize, lane: Lane, body: Body) {
        match body {
            Body::Connect(_) | Body::Wireup => unreachable!("these need no endpoint"),
            Body::Connected => self.endpoints[to].is_connected = true,
            Body::Reset(status) => self.fail(to, status),
            Body::Eager {
                id,
                header_len,
                payload,
            } => {
                let mut header = self.take_payload(to, payload);
                let data = header.split_off(header_len);
                self.announce(to, id, header, Data::Eager(data));
            }
            Body::Rendezvous {
                id,
                header,
                send,
                len,
            } => {
                let (endpoint, descriptor) = (to, self.descriptors.len());
                self.descriptors.push(Some(Descriptor {
                    endpoint,
                    send,
                    len,
                }));
                self.announce(to, id, header, Data::Rendezvous { descriptor, len });
            }
            Body::Fetch { send, receive } => {
                let bytes = self
                    .pending(send)
                    .expect("its endpoint is open")
                    .call
                    .bytes();
                let data = Body::Data {
                    request: receive,
                    bytes,
                    send: Some(send),
                };
                self.send(to, Lane::Memory, data);
            }
            Body::Put { target, payload } => {
                self.check_access(&target);
                write(&[target], &self.take_payload(to, payload));
            }
            Body::Get { source, request } => self.take_get(to, &source, request),
            Body::Data {
                request: id,
                bytes,
                send,
            } => {
                let request = self.pending(id).expect("its endpoint is open");
                write(&request.call.spans, &bytes);
                request.received = bytes.len();
                self.complete_after(Duration::ZERO, id, UCS_OK);
                if let Some(send) = send {
                    self.send(to, Lane::Messages, Body::Ack(send));
                }
            }
            Body::Flush(request) => self.send(to, lane, Body::Ack(request)),
            Body::Ack(request) => self.take_ack(to, request),
        }
    }

    fn take_get(&mut self, to: usize, source: &Range<usize>, request: u64) {
        self.check_access(source);
        let data = Body::Data {
            request,
            bytes: read(source).to_vec(),
            send: None,
        };
        self.send(to, Lane::Memory, data);
    }

    fn take_ack(&mut self, to: usize, id: u64) {
        let request = self.pending(id).expect("its endpoint is open");
        if request.awaited > 1 {
            request.awaited -= 1;
            return;
        }
        if let Kind::Flush(covered) = request.kind {
            let flushed = &mut self.endpoints[to].flushed;
            *flushed = covered.max(*flushed);
        }
        self.complete_after(Duration::ZERO, id, UCS_OK);
    }

    fn take_payload(&mut self, to: usize, payload: Payload) -> Vec<u8> {
        match payload {
            Payload::Copied(bytes) => bytes,
            Payload::Lent(request) => {
                self.send(to, Lane::Acks, Body::Ack(request));
                self.requests[&request].call.bytes()
            }
        }
    }

    /// Calls the handler of an active message.
    fn announce(&mut self, to: usize, id: usize, header: Vec<u8>, data: Data) {
        let (callback, argument) = self.workers[self.endpoints[to].worker].handlers[id];
        let reply_ep = handle(self.give_handle(to));
        self.callbacks.push(Box::new(move || {
            let (start, len, flag, expected) = match &data {
                Data::Eager(bytes) => (bytes.as_ptr().cast_mut().cast(), bytes.len(), 0, UCS_OK),
                &Data::Rendezvous { descriptor, len } => (
                    handle(descriptor),
                    len,
                    UCP_AM_RECV_ATTR_FLAG_RNDV,
                    UCS_INPROGRESS,
                ),
            };
            let param = ucp_am_recv_param_t {
                recv_attr: (UCP_AM_RECV_ATTR_FIELD_REPLY_EP | flag).into(),
                reply_ep,
            };
            let (callback, head) = (callback.unwrap(), header.as_ptr().cast());
            // SAFETY: the worker that was given this handler is live, and so are the bytes.
            let status = unsafe { callback(argument, head, header.len(), start, len, &param) };
            assert_eq!(
                status, expected,
                "that answer to a message is not simulated"
            );
        }));
    }
}

impl Body {
    fn name(&self) -> &'static str {
        match self {
            Self::Connect(_) => "connect",
            Self::Wireup => "wireup",
            Self::Connected => "connected",
            Self::Reset(_) => "reset",
            Self::Eager { .. } => "eager message",
            Self::Rendezvous { .. } => "rendezvous message",
            Self::Fetch { .. } => "fetch",
            Self::Put { .. } => "put",
            Self::Get { .. } => "get",
            Self::Data { .. } => "data",
            Self::Flush(_) => "flush",
            Self::Ack(_) => "ack",
        }
    }
}
