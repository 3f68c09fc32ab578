//! Notifications: each arrives once, in order, unless its connection ends or its sender is told.

use sim::{count, one_in};

use super::World;
use super::connections::Connection;
use super::operations::{Wait, timeout};
use super::transfers::Expected;
use crate::{Notification, Notifications};

pub(super) struct Sent {
    connection: usize,
    /// The transfer that it follows.
    transfer: Option<Expected>,
    pub(super) status: Status,
    has_arrived: bool,
    /// It must arrive even though its connection has ended.
    is_owed: bool,
}

/// What its sender knows.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Status {
    Awaited,
    Succeeded,
    /// Its future was dropped, so it must arrive or its connection end.
    Dropped,
    /// It has failed, or may have with no harm to its connection.
    Excused,
}

impl World {
    /// The number of a new notification, which is also its first bytes.
    pub(super) fn announce(&mut self, connection: usize, transfer: Option<Expected>) -> usize {
        self.sent.push(Sent {
            connection,
            transfer,
            status: Status::Awaited,
            has_arrived: false,
            is_owed: false,
        });
        self.sent.len() - 1
    }

    pub(super) fn notify(&mut self, connection: usize) {
        if one_in(1500) {
            count("bursts larger than the window");
            (0..5).for_each(|_| self.send(connection, Notification::MAX_BYTES));
        } else if one_in(500) {
            self.send(connection, Notification::MAX_BYTES + 1);
        }
        (0..fastrand::u32(1..4)).for_each(|_| self.send(connection, 8));
    }

    fn send(&mut self, connection: usize, len: usize) {
        let Connection { process, other, .. } = self.connections[connection];
        let number = self.announce(connection, None);
        let mut bytes = vec![0; len];
        bytes[..8].copy_from_slice(&number.to_le_bytes());
        let mut notify = self.peer(connection).notify(bytes);
        let limit = timeout();
        if let Some(limit) = limit {
            notify = notify.timeout(limit);
        }
        let then = move |world: &mut World, result: crate::Result<()>| {
            world.sent[number].resolve(result.is_ok());
            (result.err()).inspect(|error| world.check_error(process, other, error));
        };
        let operation = self.start(
            process,
            other,
            "notification",
            Wait::Bounded.unless(limit),
            notify,
            then,
        );
        operation.delivers = true;
        operation.notification = Some(number);
    }

    pub(super) fn receive(&mut self, id: usize, mut stream: Notifications) {
        let next = async move { (stream.receive().await.map(number), stream) };
        self.start(
            id,
            id,
            "receive",
            Wait::End,
            next,
            move |world, (number, stream)| {
                if let Some(number) = number {
                    world.on_arrival(id, number);
                    world.receive(id, stream);
                }
            },
        );
    }

    fn on_arrival(&mut self, id: usize, number: usize) {
        count("notifications that arrived");
        let sent = &mut self.sent[number];
        let connection = &mut self.connections[sent.connection];
        assert!(
            connection.other == id,
            "notification {number} has gone to another agent"
        );
        assert!(!sent.has_arrived, "notification {number} has arrived twice");
        sent.has_arrived = true;
        match &sent.transfer {
            Some(transfer) => assert!(
                !transfer.is_final || transfer.is_written(&self.offers),
                "notification {number} has arrived before its bytes"
            ),
            None => assert!(
                connection.last_arrived.replace(number) < Some(number),
                "notification {number} has been overtaken"
            ),
        }
    }

    /// The connection has closed in good order.
    pub(super) fn expect_all(&mut self, connection: usize) {
        for sent in self
            .sent
            .iter_mut()
            .filter(|each| each.connection == connection)
        {
            sent.is_owed = sent.status == Status::Succeeded;
        }
    }

    /// A notification that should have arrived, and has not.
    pub(super) fn missing_notification(&self) -> Option<usize> {
        self.sent.iter().enumerate().position(|(number, sent)| {
            let connection = &self.connections[sent.connection];
            let is_open = || !self.processes[connection.process].is_killed && connection.is_open();
            let is_passed = sent.transfer.is_none() && connection.last_arrived > Some(number);
            let is_owed = sent.is_owed && !self.processes[connection.other].is_killed;
            let is_stale = |transfer: &Expected| self.offers[transfer.offer].is_revoked;
            !sent.has_arrived
                && match sent.status {
                    Status::Succeeded => is_passed || is_owed || is_open(),
                    Status::Dropped => is_open() && !sent.transfer.as_ref().is_some_and(is_stale),
                    Status::Awaited | Status::Excused => false,
                }
        })
    }
}

impl Sent {
    pub(super) fn resolve(&mut self, has_succeeded: bool) {
        self.status = if has_succeeded {
            Status::Succeeded
        } else {
            Status::Excused
        };
    }
}

fn number(notification: Notification) -> usize {
    usize::from_le_bytes(*notification.data().first_chunk().unwrap())
}
