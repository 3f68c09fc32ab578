//! A pair of UCX endpoints, and the sockets or queue pairs between them.
//!
//! A socket is read only while its owner calls NIXL. A queue pair is served by the card.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::time::Duration;
use std::{ptr, slice};

use sim::clock::now;
use sim::ledger::Access;

use crate::up_to;

/// An ordinary packet's time on the wire, at most.
const LATENCY: Duration = Duration::from_micros(300);
/// How long one side may take to learn that the other has closed a lane, or to discard its own.
const SLOW: Duration = Duration::from_millis(60);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct EndId {
    pub(crate) channel: usize,
    pub(crate) side: usize,
}

pub(crate) struct Channel {
    /// UCX pairs the endpoints that have the same one.
    pub(crate) sequence: u32,
    pub(crate) is_rdma: bool,
    pub(crate) has_cma: bool,
    pub(crate) ends: [End; 2],
    pub(crate) lanes: Vec<[Port; 2]>,
}

#[derive(Default)]
pub(crate) struct End {
    pub(crate) agent: usize,
    /// NIXL has made this endpoint. Until then it is UCX's own.
    pub(crate) is_claimed: bool,
    pub(crate) is_loaded: bool,
    pub(crate) state: State,
    /// The next progress will fail it.
    pub(crate) is_broken: bool,
    pub(crate) requests: usize,
    /// The number of the last operation.
    pub(crate) posted: u64,
    /// Those that have not ended, with their accesses to this side's memory.
    pub(crate) outstanding: BTreeMap<u64, Vec<Access>>,
    /// The first operation that its failure cut off.
    pub(crate) first_lost: Option<u64>,
    /// The times of its first and last notification, each way.
    pub(crate) sent: Option<Range<Duration>>,
    pub(crate) heard: Option<Range<Duration>>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum State {
    #[default]
    Sound,
    /// It has failed, but its queue pairs work until the first progress after this time.
    Discarding(Duration),
    Failed,
}

/// One side of a lane.
#[derive(Default)]
pub(crate) struct Port {
    /// Nothing more arrives or leaves. What has arrived may yet be read.
    is_cut: bool,
    pub(crate) is_closed: bool,
    unsent: VecDeque<Packet>,
    incoming: VecDeque<Packet>,
    /// Nothing arrives before this time.
    pub(crate) stalled: Duration,
    pub(crate) last_received: Duration,
}

struct Packet {
    /// When it can leave, and then when it arrives.
    due: Duration,
    operation: u64,
    body: Body,
}

pub(crate) enum Body {
    Wireup,
    Notif(Vec<u8>),
    Put(Run),
    Get(Run),
    Ack,
    Reset,
}

/// Some of a request's descriptors.
pub(crate) struct Run {
    pub(crate) pieces: Vec<Piece>,
    /// A put's bytes, once they have left.
    pub(crate) bytes: Vec<u8>,
    pub(crate) remote: Vec<Access>,
}

#[derive(Clone, Copy)]
pub(crate) struct Piece {
    pub(crate) local: usize,
    pub(crate) remote: usize,
    pub(crate) len: usize,
}

impl End {
    pub(crate) fn is_discarding(&self) -> bool {
        matches!(self.state, State::Discarding(_))
    }

    pub(crate) fn is_transferring(&self) -> bool {
        self.outstanding.values().any(|local| !local.is_empty())
    }
}

impl Port {
    pub(crate) fn is_accepting(&self) -> bool {
        !self.is_cut
    }

    pub(crate) fn next_arrival(&self) -> Option<Duration> {
        Some(self.incoming.front()?.due.max(self.stalled))
    }

    pub(crate) fn next_departure(&self) -> Option<Duration> {
        Some(self.unsent.front().filter(|_| !self.is_cut)?.due)
    }
}

impl Channel {
    /// Starts an operation, and returns its number.
    pub(crate) fn post(&mut self, side: usize, lane: usize, body: Body) -> u64 {
        let end = &mut self.ends[side];
        if let Body::Notif(_) = body {
            end.sent.get_or_insert(now()..now()).end = now();
        }
        end.posted += 1;
        let operation = end.posted;
        end.outstanding.insert(operation, Vec::new());
        // Now and then the lane has no room.
        let wait = sim::one_in(8).then(|| up_to(LATENCY));
        self.lanes[lane][side].unsent.push_back(Packet {
            due: now() + wait.unwrap_or_default(),
            operation,
            body,
        });
        self.send(side, lane);
        operation
    }

    /// Keeps what is posted next in this process until `time`.
    pub(crate) fn block(&mut self, side: usize, lane: usize, time: Duration) {
        self.lanes[lane][side].unsent.push_back(Packet {
            due: time,
            operation: 0,
            body: Body::Ack,
        });
    }

    pub(crate) fn send(&mut self, side: usize, lane: usize) {
        while (self.lanes[lane][side].next_departure()).is_some_and(|due| due <= now()) {
            let mut packet = self.lanes[lane][side].unsent.pop_front().unwrap();
            match &mut packet.body {
                Body::Put(run) => run.read_source(),
                // A flush waits for no answer to these.
                Body::Notif(_) if !self.is_rdma => {
                    self.ends[side].outstanding.remove(&packet.operation);
                }
                _ => {}
            }
            self.transmit(side, lane, packet.operation, packet.body);
        }
    }

    fn transmit(&mut self, side: usize, lane: usize, operation: u64, body: Body) {
        let is_slow = matches!(body, Body::Reset) && sim::one_in(if self.is_rdma { 2 } else { 3 });
        let due = now() + up_to(if is_slow { SLOW } else { LATENCY });
        let far = &mut self.lanes[lane][1 - side];
        if far.is_accepting() {
            far.incoming.push_back(Packet {
                due,
                operation,
                body,
            });
        }
    }

    /// Takes the packets that have arrived, and adds the notifications among them to `arrived`.
    pub(crate) fn receive(&mut self, side: usize, arrived: &mut Vec<(usize, Vec<u8>)>) {
        for lane in 0..self.lanes.len() {
            while (self.lanes[lane][side].next_arrival()).is_some_and(|due| due <= now()) {
                let port = &mut self.lanes[lane][side];
                let Packet {
                    operation, body, ..
                } = port.incoming.pop_front().unwrap();
                port.last_received = now();
                let mut answers = !port.is_cut;
                match body {
                    Body::Wireup => {}
                    Body::Notif(bytes) => {
                        arrived.push((self.ends[1 - side].agent, bytes));
                        self.ends[side].heard.get_or_insert(now()..now()).end = now();
                        answers &= self.is_rdma;
                    }
                    Body::Put(run) => {
                        if self.ends[side].state != State::Sound {
                            sim::count("writes that landed at a failed endpoint");
                        }
                        run.write_target();
                    }
                    Body::Get(run) => run.get(),
                    Body::Ack => {
                        self.ends[side].outstanding.remove(&operation);
                        continue;
                    }
                    Body::Reset => {
                        self.close(side, lane, true);
                        continue;
                    }
                }
                if answers {
                    self.transmit(side, lane, operation, Body::Ack);
                }
            }
        }
    }

    /// Closes a socket, or takes a queue pair down. If `lingers`, its writes on the wire still land.
    pub(crate) fn close(&mut self, side: usize, lane: usize, lingers: bool) {
        let port = &mut self.lanes[lane][side];
        if port.is_closed {
            return;
        }
        port.is_closed = true;
        port.unsent.clear();
        port.incoming.clear();
        self.ends[side].is_broken = true;
        self.stop_accepting(side, lane);
        let sent = &mut self.lanes[lane][1 - side].incoming;
        if !lingers {
            sent.retain(|packet| matches!(packet.body, Body::Reset));
        }
        sent.retain(|packet| !matches!(packet.body, Body::Get(_)));
    }

    /// Shuts a socket down. UCX comes to its end after whatever the kernel had taken already.
    pub(crate) fn cut(&mut self, side: usize, lane: usize) {
        let port = &mut self.lanes[lane][side];
        if port.is_cut {
            return;
        }
        (port.incoming).truncate(fastrand::usize(..=port.incoming.len()));
        port.incoming.push_back(Packet {
            due: now(),
            operation: 0,
            body: Body::Reset,
        });
        self.stop_accepting(side, lane);
    }

    fn stop_accepting(&mut self, side: usize, lane: usize) {
        if std::mem::replace(&mut self.lanes[lane][side].is_cut, true) {
            return;
        }
        // A queue pair learns of it from its retries or its keepalive.
        self.transmit(side, lane, 0, Body::Reset);
        for packet in &mut self.lanes[lane][1 - side].unsent {
            if let Body::Put(run) | Body::Get(run) = &mut packet.body {
                run.remote.clear();
            }
        }
    }

    /// What UCX does about a failure, in its progress loop. Its other sockets stay open.
    pub(crate) fn handle_failure(&mut self, side: usize) {
        let end = &mut self.ends[side];
        if end.state == State::Sound && end.is_broken {
            sim::trace!("an endpoint of {} has failed", end.agent);
            end.first_lost = Some(*end.outstanding.keys().next().unwrap_or(&(end.posted + 1)));
            // UCX's own endpoints send nothing that could fill a queue.
            let is_full = self.is_rdma && end.is_claimed && fastrand::bool();
            end.state = State::Discarding(now() + up_to(SLOW) * u32::from(is_full));
            for packet in self
                .lanes
                .iter_mut()
                .flat_map(|lane| lane[side].unsent.drain(..))
            {
                end.outstanding.remove(&packet.operation);
            }
        }
        if matches!(end.state, State::Discarding(time) if time <= now()) {
            end.state = State::Failed;
            end.outstanding.clear();
            for lane in 0..self.lanes.len() * usize::from(self.is_rdma) {
                self.close(side, lane, false);
            }
        }
    }

    /// Whether nothing can happen at this end any more.
    pub(crate) fn is_over(&self, side: usize) -> bool {
        self.ends[side].state == State::Failed && self.lanes.iter().all(|lane| lane[side].is_closed)
    }
}

impl Run {
    pub(crate) fn read_source(&mut self) {
        for piece in &self.pieces {
            let source = ptr::with_exposed_provenance(piece.local);
            // SAFETY: the seed has failed if this memory was freed.
            (self.bytes).extend(unsafe { slice::from_raw_parts(source, piece.len) });
        }
    }

    pub(crate) fn write_target(&self) {
        let mut bytes = self.bytes.as_ptr();
        for piece in &self.pieces {
            // SAFETY: as above, and there are bytes for every piece.
            unsafe {
                bytes.copy_to(ptr::with_exposed_provenance_mut(piece.remote), piece.len);
                bytes = bytes.add(piece.len);
            }
        }
    }

    pub(crate) fn get(&self) {
        for piece in &self.pieces {
            let source = ptr::with_exposed_provenance::<u8>(piece.remote);
            // SAFETY: as above.
            unsafe { source.copy_to(ptr::with_exposed_provenance_mut(piece.local), piece.len) };
        }
    }

    pub(crate) fn get_zeros(&self) {
        for piece in &self.pieces {
            // SAFETY: as above.
            unsafe {
                ptr::with_exposed_provenance_mut::<u8>(piece.local).write_bytes(0, piece.len)
            };
        }
    }
}
