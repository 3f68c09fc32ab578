//! Reads, writes and pulls: plain, prepared or of lists. One that succeeds has moved the right bytes.

use std::cell::RefCell;
use std::fmt::Debug;
use std::future::poll_fn;
use std::pin::Pin;
use std::rc::Rc;
use std::time::Duration;

use sim::{count, one_in};

use super::World;
use super::connections::Connection;
use super::exports::{Offer, READ_BLOCKS, content};
use super::operations::{Wait, timeout};
use super::pools::is_all;
use crate::{
    Buffer, ErrorKind, Exposed, Failure, Lease, Leased, Posted, Prepared, RangeList, RangeTransfer,
    Transfer, Transport,
};

/// What a read's buffer holds beforehand.
const UNREAD: u8 = 255;

/// What a transfer is to move.
#[derive(Clone)]
pub(super) struct Expected {
    pub(super) offer: usize,
    blocks: Vec<u32>,
    /// The byte that it writes, unless it reads.
    written: Option<u8>,
    /// Nothing else will be written to its blocks.
    pub(super) is_final: bool,
}

/// A prepared transfer that is not in flight.
pub(super) struct Plan {
    pub(super) process: usize,
    connection: usize,
    prepared: Prepared<Lease<Exposed>>,
    expected: Expected,
}

/// What the futures of transfers have in common.
trait Started: Future + Unpin + 'static {
    fn timeout(self, limit: Duration) -> Self;
    fn notify(self, bytes: &[u8]) -> Self;
    fn cancel(&self);
}

macro_rules! started {
    ($($type:ident: $buffer:ident),*) => {$(
        impl<B: $buffer> Started for $type<B> {
            fn timeout(self, limit: Duration) -> Self { $type::timeout(self, limit) }
            fn notify(self, bytes: &[u8]) -> Self { $type::notify(self, bytes) }
            fn cancel(&self) { $type::cancel(self) }
        }
    )*};
}

started!(Transfer: Buffer, Posted: Buffer, RangeTransfer: Leased);

impl Expected {
    pub(super) fn is_written(&self, offers: &[Offer]) -> bool {
        let memory = &offers[self.offer].memory;
        (self.written).is_none_or(|byte| self.blocks.iter().all(|&id| memory.holds(id, byte)))
    }

    /// Checks both sides of a transfer that has succeeded.
    fn check(&self, offers: &[Offer], buffer: &[u8]) {
        assert!(
            self.is_written(offers),
            "a write has succeeded without its bytes"
        );
        for (bytes, &id) in buffer
            .chunks(buffer.len() / self.blocks.len())
            .zip(&self.blocks)
        {
            let byte = self.written.unwrap_or(content(self.offer, id));
            assert!(
                is_all(bytes, byte),
                "a transfer has succeeded with the wrong bytes"
            );
        }
    }
}

impl World {
    pub(super) fn transfer(&mut self, connection: usize) {
        let Connection { process, other, .. } = self.connections[connection];
        let Some((offer, key)) = self.connections[connection].keys.last().cloned() else {
            if !self.is_under_way(process, other, "import") {
                self.import(connection);
            }
            return;
        };
        let len = fastrand::choice([1, 1, 1, 2, 2, 2, 3, 5]).unwrap();
        let written = (fastrand::u32(..5) < 2).then(|| fastrand::u8(1..UNREAD));
        let blocks = match written {
            Some(_) => self.offers[offer].take_blocks(len),
            None => Some(fastrand::choose_multiple(0..READ_BLOCKS, len as usize)),
        };
        let Some(blocks) = blocks else {
            return self.connections[connection].keys.clear();
        };
        let (peer, remote) = (self.peer(connection).clone(), key.blocks(&blocks).unwrap());
        let mut expected = Expected {
            offer,
            blocks,
            written,
            is_final: true,
        };
        let read = if peer.transport() == Transport::Tcp {
            "staged read"
        } else {
            "read"
        };
        if one_in(5) {
            let bytes = vec![written.unwrap_or(UNREAD); remote.len()];
            let (what, transfer) = match written {
                Some(_) => ("write", peer.write(bytes, remote)),
                None => (read, peer.read(bytes, remote)),
            };
            return self.follow(
                connection,
                what,
                transfer,
                expected,
                |world, expected, bytes| {
                    expected.check(&world.offers, &bytes);
                },
            );
        }
        let owner = &mut self.processes[process];
        if one_in(5) {
            let (mut leases, mut list) = (Vec::new(), RangeList::new());
            for (index, &id) in expected.blocks.iter().enumerate() {
                let Some(mut lease) = owner.pool.lease(owner.agent.as_ref().unwrap(), 1) else {
                    return;
                };
                lease.fill(written.unwrap_or(UNREAD));
                list.push(
                    (index, 0..lease.len()),
                    (&key, key.block_range(id).unwrap()),
                );
                leases.push(lease);
            }
            let transfer = match written {
                Some(_) => peer.write_ranges(leases, &list),
                None if fastrand::bool() => peer.read_ranges(leases, &list),
                None => peer.pull_ranges(leases, &list),
            };
            let then = |world: &mut World, expected: Expected, leases: Vec<Lease<Exposed>>| {
                let bytes: Vec<_> = leases.iter().map(Lease::to_vec).collect();
                expected.check(&world.offers, &bytes.concat());
            };
            return self.follow(connection, "range list", transfer, expected, then);
        }
        let Some(mut lease) = owner
            .pool
            .lease(owner.agent.as_ref().unwrap(), len as usize)
        else {
            return;
        };
        if one_in(12) {
            expected.is_final = false;
            let prepared = match written {
                Some(_) => peer.prepare_write(lease, remote),
                None => peer.prepare_read(lease, remote),
            };
            return prepared.into_iter().for_each(|prepared| {
                self.post(Plan {
                    process,
                    connection,
                    prepared,
                    expected: expected.clone(),
                })
            });
        }
        lease.fill(written.unwrap_or(UNREAD));
        let (what, transfer) = match written {
            Some(_) => ("write", peer.write(lease, remote)),
            None if fastrand::bool() => (read, peer.read(lease, remote)),
            None => ("pull", peer.pull(lease, remote)),
        };
        self.follow(
            connection,
            what,
            transfer,
            expected,
            |world, expected, lease| {
                expected.check(&world.offers, &lease.to_vec());
            },
        );
    }

    pub(super) fn repost(&mut self, id: usize) {
        if let Some(index) = self.plans.iter().position(|plan| plan.process == id) {
            let plan = self.plans.remove(index);
            self.post(plan);
        }
    }

    fn post(&mut self, plan: Plan) {
        let Plan {
            process,
            connection,
            mut prepared,
            mut expected,
        } = plan;
        expected.written = expected.written.map(|byte| byte % 250 + 1);
        (prepared.buffer_mut()).fill(expected.written.unwrap_or(UNREAD));
        let then = move |world: &mut World,
                         expected: Expected,
                         prepared: Prepared<Lease<Exposed>>| {
            expected.check(&world.offers, &prepared.buffer().to_vec());
            for id in prepared.buffer().ids() {
                let block = world.processes[process].pool.memory.block(id);
                sim::ledger::assert_idle(block.start, block.len(), "a prepared transfer came back");
            }
            if world.processes[process].agent.is_some() && !one_in(4) {
                world.plans.push(Plan {
                    process,
                    connection,
                    prepared,
                    expected,
                });
            }
        };
        self.follow(
            connection,
            "prepared transfer",
            prepared.post(),
            expected,
            then,
        );
    }

    /// Waits for a transfer, and then for its buffer. Dropping that is what has it checked.
    fn follow<T: Debug + 'static, B: Debug + 'static>(
        &mut self,
        connection: usize,
        what: &'static str,
        mut transfer: impl Started<Output = Result<T, Failure<B>>>,
        expected: Expected,
        on_success: impl FnOnce(&mut World, Expected, T) + 'static,
    ) {
        let Connection { process, other, .. } = self.connections[connection];
        let limit = timeout();
        if let Some(limit) = limit {
            transfer = transfer.timeout(limit);
        }
        let notification = one_in(4).then(|| self.announce(connection, Some(expected.clone())));
        if let Some(number) = notification {
            transfer = transfer.notify(&number.to_le_bytes());
        }
        let delivers = notification.is_some() || expected.written.is_some();
        let then = move |world: &mut World, result: Result<T, Failure<B>>| {
            notification.inspect(|&number| world.sent[number].resolve(result.is_ok()));
            match result {
                Ok(output) => {
                    count(what);
                    count("transfers that succeeded");
                    on_success(world, expected, output);
                }
                Err(failure) => world.on_failure(connection, expected.offer, failure),
            }
        };
        let transfer = Rc::new(RefCell::new(transfer));
        let polled = transfer.clone();
        let future = poll_fn(move |context| Pin::new(&mut *polled.borrow_mut()).poll(context));
        let operation = self.start(
            process,
            other,
            what,
            Wait::Bounded.unless(limit),
            future,
            then,
        );
        operation.cancel = Some(Box::new(move || transfer.borrow().cancel()));
        operation.delivers = delivers;
        operation.notification = notification;
    }

    fn on_failure<B: Debug + 'static>(
        &mut self,
        connection: usize,
        offer: usize,
        failure: Failure<B>,
    ) {
        let Connection { process, other, .. } = self.connections[connection];
        self.check_error(process, other, failure.error());
        count(match failure.kind() {
            ErrorKind::PeerLost => "transfers that lost their peer",
            ErrorKind::TimedOut => "transfers that timed out",
            ErrorKind::Cancelled => "transfers that were cancelled",
            ErrorKind::Stale => "transfers that were stale",
            _ => "transfers that failed otherwise",
        });
        if failure.kind() == ErrorKind::Stale {
            (self.connections[connection].keys).retain(|(each, _)| *each != offer);
        }
        let Err(failure) = failure.try_buffer() else {
            return;
        };
        let then = move |world: &mut World, buffer: Option<B>| {
            // Only a neighbour can outlast the agent.
            assert!(
                buffer.is_some() || world.is_neighbour(process, other),
                "a buffer has been lost"
            );
            count(match buffer {
                Some(_) => "buffers back from quarantine",
                None => "buffers kept for good",
            });
        };
        self.start(
            process,
            other,
            "wait for a buffer",
            Wait::Proof,
            failure.buffer(),
            then,
        );
    }
}
