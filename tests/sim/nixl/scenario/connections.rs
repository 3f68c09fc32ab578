//! Connecting and closing.

use sim::{count, one_in};

use super::World;
use super::operations::{Wait, timeout};
use crate::{Peer, RemoteKey, Transport};

/// What one connect has given. Several may stand for one connection of the engine's.
pub(super) struct Connection {
    pub(super) process: usize,
    pub(super) other: usize,
    pub(super) peer: Option<Peer>,
    /// Each with the number of its offer.
    pub(super) keys: Vec<(usize, RemoteKey)>,
    /// The last of its notifications without a transfer that has arrived.
    pub(super) last_arrived: Option<usize>,
}

impl Connection {
    pub(super) fn is_open(&self) -> bool {
        (self.peer.as_ref()).is_some_and(|peer| peer.error().is_none())
    }
}

impl World {
    /// The newest open connection from `id` to `other`, or now and then any.
    pub(super) fn connection(&self, id: usize, other: usize) -> Option<usize> {
        let any = one_in(30);
        self.connections.iter().rposition(|each| {
            (each.process, each.other) == (id, other)
                && each.peer.is_some()
                && (any || each.is_open())
        })
    }

    pub(super) fn is_under_way(&self, id: usize, other: usize, what: &str) -> bool {
        (self.operations.iter())
            .any(|each| (each.process, each.other, each.what) == (id, other, what))
    }

    pub(super) fn connect(&mut self, id: usize, other: usize) {
        if self.is_under_way(id, other, "connect") && !one_in(10) {
            return;
        }
        let agent = self.processes[id].agent.as_ref().unwrap();
        let mut connect = agent.connect(&self.processes[other].metadata);
        let limit = timeout().filter(|_| !self.is_calm);
        if let Some(limit) = limit {
            connect = connect.timeout(limit);
            self.add_cause(id, other);
        }
        let then = move |world: &mut World, result| match result {
            Ok(peer) => world.keep_peer(id, other, peer),
            Err(error) => world.check_error(id, other, &error),
        };
        self.start(
            id,
            other,
            "connect",
            Wait::Bounded.unless(limit),
            connect,
            then,
        )
        .delivers = true;
    }

    fn keep_peer(&mut self, id: usize, other: usize, peer: Peer) {
        count(match peer.transport() {
            Transport::Cma => "connects over cma",
            Transport::Rdma => "connects over RDMA",
            _ => "connects over TCP",
        });
        if self.processes[id].agent.is_some() {
            self.connections.push(Connection {
                process: id,
                other,
                peer: Some(peer),
                keys: Vec::new(),
                last_arrived: None,
            });
            self.import(self.connections.len() - 1);
        }
    }

    pub(super) fn close(&mut self, connection: usize) {
        let Connection { process, other, .. } = self.connections[connection];
        let close = self.peer(connection).close();
        self.add_cause(process, other);
        let then = move |world: &mut World, result: crate::Result<()>| {
            count(if result.is_ok() {
                "closes that drained"
            } else {
                "closes that failed"
            });
            if result.is_ok() && world.count_causes(process, other) == 1 {
                world.expect_all(connection);
            }
        };
        self.start(process, other, "close", Wait::Bounded, close, then);
    }

    pub(super) fn watch(&mut self, connection: usize) {
        let Connection { process, other, .. } = self.connections[connection];
        let lost = self.peer(connection).lost();
        let then = move |world: &mut World, error| world.check_error(process, other, &error);
        self.start(process, other, "wait for a loss", Wait::End, lost, then);
    }

    pub(super) fn peer(&self, connection: usize) -> &Peer {
        self.connections[connection].peer.as_ref().unwrap()
    }
}
