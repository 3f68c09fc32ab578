//! Pulls: the requester names blocks and a destination, and the owner checks and WRITEs them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use memory::engine::wire::{Reader, Writer};
use memory::engine::{RawBuffer, RawPool, Selection};
use memory::{ErrorKind, Location, Result};

use super::{Connection, MAX_OPERATIONS, earlier};
use crate::completions::Ticket;

use crate::engine::context::{Context, InFlightBuffer};
use crate::engine::device;
use crate::engine::job::{Client, Job, RegistrationGuard, SMALL};
use crate::engine::registry;
use crate::format::control::{Message, Verdict};
use crate::info::Transport;
use crate::native::Direction;
use crate::queues::Key;

/// The most bytes in a request. A scattered block takes four on each side, and a range twenty.
const MAX_REQUEST: usize = 64 << 20;
/// Over TCP, copies cost less than a message for each piece at 32 KiB, and more at 64 KiB.
const SMALL_PIECE: usize = 48 << 10;
/// How often a pull looks at the CUDA events that it waits for.
pub(super) const EVENT_POLL: Duration = Duration::from_micros(250);

pub(super) struct Pull {
    pub(super) ticket: Ticket,
    pub(super) in_flight: InFlightBuffer,
    key: Arc<Key>,
    state: PullState,
}

enum PullState {
    /// A CUDA event holds the request for this back.
    Held(Selection),
    /// The owner knows it by this number, and its pool is held.
    Sent(u64),
    Cancelled(u64),
}

impl Connection {
    pub(super) fn start_pull(
        &mut self,
        cx: &mut Context,
        ticket: Ticket,
        buffer: RawBuffer,
        key: Arc<Key>,
        remote: &Selection,
    ) {
        if let (Some((pool, local)), Some(_)) = (buffer.lease(), key.id)
            && local.len() > SMALL
            && is_worth_gathering(local, pool.location(), &key)
        {
            return match self.admit(cx, &key).and(cx.registry.check(pool.id())) {
                Ok(()) => self.start_staged(cx, ticket, buffer, key, remote.clone()),
                Err(error) => cx.refuse(ticket, error, buffer),
            };
        }
        let requested = buffer.is_ready().and_then(|ready| match ready {
            true => self.request_pull(cx, &buffer, &key, remote),
            false => self
                .admit(cx, &key)
                .map(|()| PullState::Held(remote.clone())),
        });
        match requested {
            Ok(state) => self.pulls.push_back(Pull {
                ticket,
                in_flight: InFlightBuffer::new(buffer),
                key,
                state,
            }),
            Err(error) => cx.refuse(ticket, error, buffer),
        }
    }

    fn request_pull(
        &mut self,
        cx: &mut Context,
        buffer: &RawBuffer,
        key: &Key,
        remote: &Selection,
    ) -> Result<PullState> {
        self.admit(cx, key)?;
        let (id, pool) = self.encode_pull(cx, buffer, key, remote)?;
        self.send_pull(cx, id, pool).map(PullState::Sent)
    }

    /// Leaves a pull's selections in `cx`, and returns its key's number and its destination's pool.
    pub(super) fn encode_pull<'a>(
        &self,
        cx: &mut Context,
        buffer: &'a RawBuffer,
        key: &Key,
        remote: &Selection,
    ) -> Result<(u64, &'a RawPool)> {
        let (Some(id), Some((pool, local))) = (key.id, buffer.lease()) else {
            return Err(self.info().error(
                ErrorKind::Unsupported,
                "a plain NIXL agent serves no pulls: read from it",
            ));
        };
        cx.selections.clear();
        for side in [remote, local] {
            side.encode(0..side.len(), &mut Writer::new(&mut cx.selections));
        }
        if cx.selections.len() > MAX_REQUEST {
            cx.selections = Vec::new();
            return Err(self.info().error(
                ErrorKind::LimitReached,
                "a pull names at most 8 million scattered blocks, or 1.6 million ranges: split it",
            ));
        }
        Ok((id, pool))
    }

    /// Asks for the selections in `cx` to be written to `pool`, and returns the pull's number. The
    /// caller goes on to release the pool.
    pub(super) fn send_pull(&mut self, cx: &mut Context, key: u64, pool: &RawPool) -> Result<u64> {
        let target = cx.registry.acquire(pool.id())?.serial;
        if !self.announced.contains(&target) {
            let backend = self.peer.as_ref().map_or("", |peer| &peer.0.backend);
            let mut keys = registry::keys(&cx.native, backend, pool)
                .inspect_err(|_| cx.release_pool(pool.id()))?;
            keys.mappable = device::is_mappable(cx, pool);
            self.remote_agent.send(cx, Message::Target { target, keys });
            self.announced.insert(target);
        }
        let selections = std::mem::take(&mut cx.selections);
        let pull = cx.next_id();
        let request = Message::Pull {
            pull,
            key,
            target,
            selections: &selections,
        };
        self.remote_agent.send(cx, request);
        cx.selections = selections;
        cx.active = true;
        Ok(pull)
    }

    pub(super) fn tick_pulls(&mut self, cx: &mut Context) -> Option<Instant> {
        if self.has_let_go() {
            self.settle_pulls(cx);
        }
        let mut next = self.send_held_pulls(cx);
        for pull in &mut self.pulls {
            let peer = Some(&*self.remote_agent.connection.name);
            next = earlier(next, cx.expire(pull.ticket, peer, "pull"));
            if let (PullState::Sent(id), Some(_)) = (&pull.state, cx.calls.error(pull.ticket)) {
                self.remote_agent.send(cx, Message::Cancel { pull: *id });
                pull.state = PullState::Cancelled(*id);
                cx.report(pull.ticket, pull.in_flight.buffer().len());
            }
        }
        next
    }

    /// Requests the pulls whose events have happened, and says when to look at the rest.
    fn send_held_pulls(&mut self, cx: &mut Context) -> Option<Instant> {
        let is_held = |pull: &Pull| matches!(pull.state, PullState::Held(_));
        if !self.pulls.iter().any(is_held) {
            return None;
        }
        for mut pull in std::mem::take(&mut self.pulls) {
            if let PullState::Held(remote) = &pull.state {
                let (buffer, error) = (
                    pull.in_flight.buffer(),
                    cx.calls.error(pull.ticket).cloned(),
                );
                let ready = error.map_or_else(|| buffer.is_ready(), Err);
                let request = |ready: bool| {
                    ready
                        .then(|| self.request_pull(cx, buffer, &pull.key, remote))
                        .transpose()
                };
                match ready.and_then(request) {
                    Ok(None) => {}
                    Ok(Some(sent)) => pull.state = sent,
                    Err(error) => {
                        self.settle_pull(cx, pull, Err(error));
                        continue;
                    }
                }
            }
            self.pulls.push_back(pull);
        }
        self.pulls.iter().any(is_held).then(|| cx.now + EVENT_POLL)
    }

    /// The peer has let go of all our memory.
    pub(super) fn settle_pulls(&mut self, cx: &mut Context) {
        while let Some(pull) = self.pulls.pop_front() {
            self.settle_pull(cx, pull, Err(self.info().ended()));
        }
    }

    pub(super) fn on_done(&mut self, cx: &mut Context, id: u64, verdict: Verdict) {
        let index = self.pulls.iter().position(
            |pull| matches!(pull.state, PullState::Sent(it) | PullState::Cancelled(it) if it == id),
        );
        let result =
            refusal(verdict).map_or(Ok(()), |(kind, cause)| Err(self.info().error(kind, cause)));
        match index.and_then(|index| self.pulls.remove(index)) {
            Some(pull) => self.settle_pull(cx, pull, result),
            None => self.on_chunk(cx, id, result),
        }
        cx.dirty |= !self.is_open();
    }

    /// The owner has said that it will write no more, or is proved unable to.
    fn settle_pull(&mut self, cx: &mut Context, pull: Pull, result: Result<()>) {
        if let (PullState::Sent(_) | PullState::Cancelled(_), Some((pool, _))) =
            (&pull.state, pull.in_flight.buffer().lease())
        {
            cx.release_pool(pool.id());
        }

        // SAFETY: only the owner knew of the buffer, and no write of its can land any more.
        let buffer = unsafe { pull.in_flight.settled() };
        self.settle(cx, pull.ticket, result, buffer);
    }

    /// Nothing that a requester sends is trusted to be in range, permitted or still exported.
    pub(super) fn serve(
        &mut self,
        cx: &mut Context,
        pull: u64,
        key: u64,
        target: u64,
        selections: &[u8],
    ) -> Result<(), Verdict> {
        if !self.is_open() {
            // Our goodbye will answer it, and with the right error.
            return Ok(());
        }
        let id = *self.grants.get(&key).ok_or(Verdict::Stale)?;
        let export = cx.registry.exports.get_mut(&id).ok_or(Verdict::Stale)?;
        if !export.access.can_read() {
            return Err(Verdict::Forbidden);
        }
        if self.jobs.len() >= MAX_OPERATIONS {
            return Err(Verdict::Overloaded);
        }
        let target = self.targets.get(&target).ok_or(Verdict::Failed)?;
        let reader = &mut Reader::new("pull", selections);
        let source =
            Selection::decode(&export.keys.geometry, reader).map_err(|_| Verdict::OutOfRange)?;
        let destination =
            Selection::decode(&target.geometry, reader).map_err(|_| Verdict::OutOfRange)?;
        if reader.finish().is_err() || source.len() != destination.len() {
            return Err(Verdict::OutOfRange);
        }
        if !export.life.grant() {
            return Err(Verdict::Stale);
        }
        let (pool, is_small) = (export.exposure.pool().clone(), source.len() <= SMALL);
        let gathers = destination.flat_offset().is_some()
            && is_worth_gathering(&source, pool.location(), target);
        let client = Client::Peer {
            pull,
            export: id,
            hold: match gathers {
                true => RegistrationGuard::copied(None),
                false => RegistrationGuard::kept(&cx.registry, &pool),
            },
            source: (pool, source),
            verdict: None,
        };
        let job = Job::new(
            client,
            Direction::Write,
            target.clone(),
            destination,
            is_small,
        );
        self.jobs.push_back(job);
        Ok(())
    }

    /// Stops the pulls being served for which `chosen(pull, export)` holds.
    pub(super) fn stop_serving(
        &mut self,
        cx: &mut Context,
        verdict: Verdict,
        chosen: impl Fn(u64, u64) -> bool,
    ) {
        for job in &mut self.jobs {
            if let Client::Peer {
                pull,
                export,
                verdict: stopped,
                ..
            } = &mut job.client
                && chosen(*pull, *export)
            {
                stopped.get_or_insert(verdict);
                cx.dirty = true;
            }
        }
    }

    /// Tells the peer of targets whose registration has ended.
    pub(in crate::engine) fn forget_target(&mut self, cx: &mut Context, target: u64) {
        if self.announced.remove(&target) && self.is_open() {
            self.remote_agent.send(cx, Message::Forget { target });
        }
    }
}

/// Whether copying `selection` costs less than the message that each of its pieces would be, between
/// memory at `local` and the pool of `key`.
fn is_worth_gathering(selection: &Selection, local: Location, key: &Key) -> bool {
    let len = selection.len();
    key.transport == Transport::Tcp
        && (local, key.location) == (Location::Host, Location::Host)
        && (selection.segments(0..len).nth(len.div_ceil(SMALL_PIECE))).is_some()
}

fn refusal(verdict: Verdict) -> Option<(ErrorKind, &'static str)> {
    use ErrorKind::*;
    Some(match verdict {
        Verdict::Arrived => return None,
        Verdict::Cancelled => (PeerLost, "the owner ended the connection during the pull"),
        Verdict::Stale => (Stale, "the owner has revoked this export"),
        Verdict::Forbidden => (Forbidden, "the export does not permit reading"),
        Verdict::OutOfRange => (OutOfRange, "the owner found the pull out of range"),
        Verdict::Overloaded => (LimitReached, "the owner has too many pulls waiting"),
        Verdict::Failed => (Native, "the owner could not write the destination"),
    })
}
