//! What must come about once the faults have ended.

use std::time::Duration;

use nixl_sys::{Setup, system};
use sim::clock::now;
use sim::{count, trace};

use super::operations::Wait;
use super::{HEARTBEAT, World};

/// What has not happened within this time never will.
const PATIENCE: Duration = Duration::from_secs(2);

impl World {
    /// Runs until there is nothing to complain of.
    fn run_until(&mut self, complaint: fn(&mut Self) -> Option<String>) {
        let limit = now() + PATIENCE;
        while let Some(complaint) = complaint(self) {
            assert!(now() < limit, "{complaint}");
            self.run_for(HEARTBEAT);
        }
    }

    /// Every operation resolves, every notification arrives, and every buffer is accounted for.
    pub(super) fn settle(&mut self) {
        trace!("the faults end");
        nixl_sys::set_up(Setup {
            late: 0,
            refused: 0,
            ..self.setup
        });
        self.run_for(self.hindered.end.saturating_sub(now()));
        self.run_until(|world| {
            let killed = |id: usize| world.processes[id].is_killed;
            world.plans.retain(|plan| killed(plan.process));
            let missing = |number| format!("notification {number} is lost");
            (world.hung_operation())
                .or_else(|| world.missing_notification().map(missing))
                .or_else(|| world.held_memory())
        });
        for index in 0..self.connections.len() {
            let connection = &self.connections[index];
            match connection.peer.as_ref().and_then(|peer| peer.error()) {
                Some(error) => self.check_error(connection.process, connection.other, &error),
                None if self.is_calm => count("connections that outlasted a calm seed"),
                None => {}
            }
        }
    }

    /// Whether the engine is sure to find out that `other` has let go of the memory of `id`.
    fn has_proof(&mut self, id: usize, other: usize) -> bool {
        let has_ended = self.processes[other].thread.is_none();
        let is_near = system::host(id) == system::host(other);
        let is_paired = !nixl_sys::has_unpaired_endpoints(id, other);
        let has_other_way = if self.is_neighbour(id, other) {
            !has_ended
        } else if self.setup.has_rdma {
            !is_paired
        } else {
            // A live peer's goodbye can be lost on sockets that are not this side's endpoint's.
            (self.setup.has_nat && !is_near) || !(is_paired || has_ended)
        };
        id == other || !has_other_way || self.count_causes(id, other) == 0
    }

    fn has_all_proofs(&mut self, id: usize) -> bool {
        (0..self.processes.len()).all(|other| self.has_proof(id, other))
    }

    fn hung_operation(&mut self) -> Option<String> {
        (0..self.operations.len()).find_map(|index| {
            let operation = &self.operations[index];
            let (id, other, what) = (operation.process, operation.other, operation.what);
            let must_end = match operation.wait {
                _ if self.processes[id].thread.is_none() => true,
                Wait::Bounded | Wait::Within(_) => true,
                Wait::Proof if id == other => self.has_all_proofs(id),
                Wait::Proof => self.has_proof(id, other),
                Wait::End => false,
            };
            must_end.then(|| format!("{id}'s {what} with {other} hangs"))
        })
    }

    fn held_memory(&mut self) -> Option<String> {
        (0..self.processes.len()).find_map(|id| {
            let (has_proof, process) = (self.has_all_proofs(id), &self.processes[id]);
            let agent = process.agent.as_ref().filter(|_| process.is_up())?;
            let is_out = !process.pool.lent.is_empty() && !process.has_forgotten;
            match agent.quarantined().operations() {
                0 if is_out => Some(format!("{id} has lost blocks that are in no quarantine")),
                1.. if has_proof => Some(format!("{id}'s quarantine does not empty")),
                _ => None,
            }
        })
    }

    /// Every agent ends, and every pool is freed that no neighbour or forgotten future keeps.
    pub(super) fn end(&mut self) {
        for id in 0..self.processes.len() {
            let process = &self.processes[id];
            if process.is_killed {
                continue;
            }
            let quarantined = process.agent.as_ref().map(|agent| agent.quarantined());
            if quarantined.is_some_and(|held| !held.is_empty()) {
                count("agents that ended with a quarantine");
            }
            if process.is_up() && (process.has_forgotten || fastrand::bool()) {
                self.shut_down(id);
            }
            self.drop_handles(id);
        }
        self.run_until(|world| {
            let running = world
                .processes
                .iter()
                .position(|each| each.thread.is_some());
            (running.map(|id| format!("{id}'s agent does not end")))
                .or_else(|| world.hung_operation())
        });
        self.check_pools();
        for id in 0..self.processes.len() {
            let has_neighbour = (0..self.processes.len()).any(|other| self.is_neighbour(id, other));
            let process = &mut self.processes[id];
            if process.is_killed || process.has_forgotten {
                continue;
            }
            process.pool.pool = None;
            let offers = self.offers.iter().filter(|offer| offer.process == id);
            for memory in offers
                .map(|offer| &offer.memory)
                .chain([&process.pool.memory])
            {
                assert!(memory.is_freed() || has_neighbour, "{id} has leaked a pool");
                count(if memory.is_freed() {
                    "pools freed"
                } else {
                    "pools kept for a neighbour"
                });
            }
        }
    }
}
