//! A connection's own transfers, prepared or not.

use std::sync::Arc;
use std::time::Instant;

use memory::engine::{RawBuffer, RawPool, Selection};
use memory::{ErrorKind, Location, Result};

use super::{Connection, MAX_OPERATIONS, earlier, too_many};
use crate::completions::Ticket;

use crate::engine::context::{Context, InFlightBuffer};
use crate::engine::device::wake_when_ready;
use crate::engine::job::{Backlog, Client, Job, Plan, RegistrationGuard, RemoteSide};
use crate::format::control::{Message, Verdict};
use crate::info::Cost;
use crate::native::Direction;
use crate::queues::{Key, Resource, Token, TransferKind, TransferRequest};

/// The jobs at the front of the queue that may have requests in flight.
const ACTIVE_JOBS: usize = 64;

impl Connection {
    #[inline]
    pub(in crate::engine) fn start(
        &mut self,
        cx: &mut Context,
        ticket: Ticket,
        order: TransferRequest,
    ) {
        let (how, buffer, key, remote) = (order.how, order.buffer, order.key, order.remote);
        wake_when_ready(&cx.queues, &buffer);
        let staged = Self::stages(cx, &buffer, &key);
        let is_direct = self.is_direct(&buffer, &key);
        let taken = match how {
            TransferKind::Pull => return self.start_pull(cx, ticket, buffer, key, &remote),
            TransferKind::Native(Direction::Read)
                if (staged || is_direct) && buffer.lease().is_none() =>
            {
                self.admit(cx, &key)
                    .map(|()| (Direction::Read, RegistrationGuard::None, None))
            }
            TransferKind::Native(direction)
                if self.jobs.len() >= ACTIVE_JOBS && buffer.lease().is_none() =>
            {
                self.admit(cx, &key)
                    .map(|()| (direction, RegistrationGuard::Later, None))
            }
            TransferKind::Native(direction) => self
                .admit(cx, &key)
                .and_then(|()| RegistrationGuard::take(cx, &buffer, direction, &self.remote_agent))
                .map(|hold| (direction, hold, None)),
            TransferKind::Prepared(token) => self
                .take_plan(cx, &key, &token, &buffer)
                .map(|(plan, hold)| (plan.direction, hold, Some((token, plan)))),
        };
        let (direction, hold, plan) = match taken {
            Ok(taken) => taken,
            Err(error) => return cx.refuse(ticket, error, buffer),
        };
        if direction == Direction::Read && staged {
            self.return_plan(plan);
            // SAFETY: nothing has been posted.
            unsafe { hold.release(cx) };
            return self.start_staged(cx, ticket, buffer, key, remote);
        }
        let client = Client::Caller(ticket, InFlightBuffer::new(buffer), hold);
        let mut job = Job::new(client, direction, key, remote, order.is_small);
        job.plan = plan;
        job.is_direct = is_direct && direction == Direction::Read;
        if self.jobs.len() < ACTIVE_JOBS {
            job.advance(cx, &mut self.remote_agent);
        }
        if job.has_settled(cx, &self.remote_agent) && job.has_succeeded() {
            return self.finish(cx, job);
        }
        if self.remote_agent.failure_cause().is_some() {
            self.check(cx);
            let connection = self.info();
            let error = if job.plan.is_some() {
                connection.outlived()
            } else {
                connection.ended()
            };
            job.stop(cx, &error, Verdict::Failed);
        }
        if let Some(grant) = self.grant_of(&job.key) {
            grant.acquire();
        }
        self.jobs.push_back(job);
    }

    /// Whether a read into `buffer` is to be copied from the peer's memory, without NIXL.
    #[inline]
    fn is_direct(&self, buffer: &RawBuffer, key: &Key) -> bool {
        key.guarded
            && (key.id).is_some_and(|id| self.remote_agent.memories.contains_key(&id))
            && buffer.location() == Location::Host
    }

    /// Finds what `start` would refuse, for one of a list of so many `runs`.
    pub(in crate::engine) fn admit_run(
        &self,
        cx: &mut Context,
        order: &TransferRequest,
        runs: usize,
    ) -> Result<()> {
        let TransferRequest { buffer, key, .. } = order;
        if let TransferKind::Prepared(token) = &order.how {
            self.plan(cx, key, token)?;
        } else {
            self.admit(cx, key)?;
            (buffer.pool()).map_or(Ok(()), |pool| cx.registry.check(pool.id()))?;
        }
        if self.operations() + runs > MAX_OPERATIONS {
            let text = format!(
                "with the list's {runs} pairs of a lease and a key, more than {MAX_OPERATIONS} operations would wait"
            );
            return Err(self.info().error(ErrorKind::LimitReached, text));
        }
        if let TransferKind::Pull = order.how {
            self.encode_pull(cx, buffer, key, &order.remote)?;
        }
        buffer.is_ready().map(drop)
    }

    #[inline]
    fn operations(&self) -> usize {
        self.jobs.len() + self.pulls.len() + self.stage.reads.len()
    }

    /// The gate before any native call on a caller's behalf.
    #[inline]
    pub(in crate::engine) fn admit(&self, cx: &Context, key: &Key) -> Result<()> {
        let connection = self.info();
        if let Some(error) = self.life.error() {
            return Err(error.clone());
        }
        if let Some(id) = key.id
            && self.keys.get(&id).is_none_or(|it| it.error().is_some())
        {
            return Err(self.revoked());
        }
        if self.operations() >= MAX_OPERATIONS {
            return Err(too_many(connection));
        }
        cx.queues.quarantine.admit()
    }

    /// The fast pass.
    pub(in crate::engine) fn advance(&mut self, cx: &mut Context) {
        let mut index = 0;
        while index < self.jobs.len().min(ACTIVE_JOBS) {
            self.jobs[index].advance(cx, &mut self.remote_agent);
            // A failure waits for the slow pass, which finds out what to call it.
            let job = &self.jobs[index];
            if job.has_settled(cx, &self.remote_agent) && job.has_succeeded() {
                self.finish_at(cx, index);
            } else {
                index += 1;
            }
        }
    }

    pub(super) fn tick_jobs(&mut self, cx: &mut Context) -> Option<Instant> {
        let (mut next, mut index) = (None, 0);
        while let Some(job) = self.jobs.get_mut(index) {
            if let Some(ticket) = job.ticket() {
                let peer = Some(&*self.remote_agent.connection.name);
                next = earlier(next, cx.expire(ticket, peer, "transfer"));
            }
            if self.life.has_ended() {
                job.advance(cx, &mut self.remote_agent);
            }
            if job.has_settled(cx, &self.remote_agent) {
                self.finish_at(cx, index);
                continue;
            }
            if let Some(ticket) = job.ticket() {
                cx.report(ticket, job.len());
            }
            index += 1;
        }
        next
    }

    fn finish_at(&mut self, cx: &mut Context, index: usize) {
        if let Some(job) = self.jobs.remove(index) {
            if let Some(grant) = self.grant_of(&job.key) {
                grant.release();
            }
            self.finish(cx, job);
            cx.dirty |= !self.returning.is_empty() || !self.is_open();
        }
    }

    /// Gives back a buffer that has settled. A failure is the operation's first error, if it has one.
    #[inline]
    pub(super) fn settle(
        &mut self,
        cx: &mut Context,
        ticket: Ticket,
        result: Result<()>,
        buffer: RawBuffer,
    ) {
        let result = result.map_err(|error| cx.calls.error(ticket).cloned().unwrap_or(error));
        if let Some(notif) = cx.settle(ticket, result, buffer) {
            self.queue_notif(cx, notif);
        }
    }

    /// The job has settled.
    #[inline]
    fn finish(&mut self, cx: &mut Context, job: Job) {
        let succeeded = job.has_succeeded();
        self.return_plan(job.plan);
        match job.client {
            Client::Caller(ticket, in_flight, hold) => {
                // SAFETY: the job has settled.
                let buffer = unsafe {
                    hold.release(cx);
                    in_flight.settled()
                };
                let result = (succeeded.then_some(())).ok_or_else(|| self.info().ended());
                self.settle(cx, ticket, result, buffer);
            }
            Client::Peer {
                pull,
                export,
                verdict,
                source,
                hold,
            } => {
                // SAFETY: the job has settled.
                unsafe { hold.release(cx) };
                let verdict = if succeeded {
                    Verdict::Arrived
                } else {
                    verdict.unwrap_or(Verdict::Failed)
                };
                self.remote_agent.send(cx, Message::Done { pull, verdict });
                // While the export still keeps the pool, so that no user code runs here.
                drop(source);
                cx.release_export(export);
            }
        }
    }

    pub(in crate::engine) fn prepare(
        &mut self,
        cx: &mut Context,
        direction: Direction,
        (pool, local): (&RawPool, &Selection),
        key: &Key,
        remote: &Selection,
    ) -> Result<u64> {
        self.admit(cx, key)?;
        let is_native = !cx.registry.acquire(pool.id())?.is_copied && !key.served;
        let mut plan = Plan {
            direction,
            pool: pool.id(),
            local: local.clone(),
            requests: Vec::new(),
            is_scattered: false,
        };
        let (mut done, mut result, mut backlog) = (0, Ok(()), Backlog::default());
        while is_native && done < local.len() && result.is_ok() {
            let far = RemoteSide {
                remote_agent: &self.remote_agent,
                key,
                direction,
                segments: remote.segments(done..local.len()),
                backlog: Some(&mut backlog),
            };
            result = far
                .request_for_pool(cx, pool, local.segments(done..local.len()))
                .map(|(request, bytes, count)| {
                    plan.is_scattered |= count > 1;
                    plan.requests.push((request, bytes));
                    done += bytes;
                });
        }
        let id = cx.next_id();
        self.plans.insert(id, Some(Box::new(plan)));
        result
            .map(|()| id)
            .inspect_err(|_| self.release_plan(cx, id))
    }

    #[inline]
    fn take_plan(
        &mut self,
        cx: &Context,
        key: &Key,
        token: &Token,
        buffer: &RawBuffer,
    ) -> Result<(Box<Plan>, RegistrationGuard)> {
        let plan = self.plan(cx, key, token)?;
        let same =
            |(pool, local): &(&RawPool, &Selection)| pool.id() == plan.pool && plan.is_for(local);
        let Some((pool, _)) = buffer.lease().filter(same) else {
            let text = "the buffer is not the one that the transfer was prepared for";
            return Err(self.info().error(ErrorKind::Mismatch, text));
        };
        let plan = self.plans.get_mut(&plan_id(token)).and_then(Option::take);
        let plan = plan.ok_or_else(|| self.info().outlived())?;
        Ok((plan, RegistrationGuard::kept(&cx.registry, pool)))
    }

    #[inline]
    fn return_plan(&mut self, taken: Option<(Arc<Token>, Box<Plan>)>) {
        if let Some((token, plan)) = taken
            && let Some(place) = self.plans.get_mut(&plan_id(&token))
        {
            *place = Some(plan);
        }
    }

    #[inline]
    pub(in crate::engine) fn plan(&self, cx: &Context, key: &Key, token: &Token) -> Result<&Plan> {
        let plan = self.plans.get(&plan_id(token)).filter(|_| self.is_open());
        let plan = plan
            .and_then(Option::as_deref)
            .ok_or_else(|| self.info().outlived())?;
        self.admit(cx, key).map(|()| plan)
    }

    pub(in crate::engine) fn estimate(
        &mut self,
        cx: &mut Context,
        key: &Key,
        token: &Token,
    ) -> Result<Cost> {
        self.check(cx);
        let mut total = Cost::default();
        for (request, _) in &self.plan(cx, key, token)?.requests {
            // SAFETY: the connection is open, and its endpoint has just been found sound.
            let cost = unsafe { cx.native.estimate(request) }?;
            total.duration += cost.duration;
            total.margin += cost.margin;
        }
        Ok(total)
    }

    /// A plan is in the table only while none of its requests is in flight.
    pub(in crate::engine) fn release_plan(&mut self, cx: &mut Context, id: u64) {
        if let Some(plan) = self.plans.remove(&id).flatten() {
            plan.requests
                .into_iter()
                .for_each(|(request, _)| cx.native.release(request));
            cx.release_pool(plan.pool);
        }
    }
}

fn plan_id(token: &Token) -> u64 {
    match token.resource {
        Resource::Plan { plan, .. } => plan,
        _ => 0,
    }
}
