//! A process with one agent, from its start to its end.

use std::mem;
use std::time::Duration;

use nixl_sys::{system, up_to};
use sim::clock::now;
use sim::{count, fault, trace};

use super::operations::Wait;
use super::pools::LocalPool;
use super::thread::Thread;
use super::{DRAIN, HEARTBEAT, SILENCE, World};
use crate::{Agent, Metadata};

pub(super) struct Process {
    id: usize,
    name: usize,
    /// `None` once it has dropped its handles.
    pub(super) agent: Option<Agent>,
    pub(super) metadata: Metadata,
    pub(super) thread: Option<Thread>,
    pub(super) pool: LocalPool,
    /// It does not run before this time.
    pub(super) frozen: Duration,
    pub(super) is_killed: bool,
    pub(super) is_shut_down: bool,
    /// It has forgotten a future, and with that perhaps a buffer or a handle.
    pub(super) has_forgotten: bool,
    /// Something has happened to it that may end any of its connections.
    pub(super) is_suspect: bool,
}

impl Process {
    /// Whether its agent takes work.
    pub(super) fn is_up(&self) -> bool {
        !self.is_killed && !self.is_shut_down && self.agent.is_some()
    }

    pub(super) fn is_running(&self) -> bool {
        !self.is_killed && self.frozen <= now()
    }

    pub(super) fn can_act(&self) -> bool {
        self.is_running() && self.agent.is_some()
    }

    pub(super) fn thread_due(&self) -> Option<Duration> {
        Some(self.thread.as_ref()?.due().max(self.frozen))
    }

    pub(super) fn step(&mut self) {
        if self.thread.take_if(|thread| !thread.step()).is_some() {
            trace!("{}'s agent has been destroyed", self.id);
        }
    }
}

impl World {
    pub(super) fn start_process(&mut self, name: usize, host: u64) {
        let id = system::spawn(host);
        trace!("{id} starts as agent{name}, on host {host}");
        let transports = if self.setup.has_cma { "all" } else { "^cma" };
        let agent = Agent::builder(format!("agent{name}"))
            .set("TLS", transports)
            // Otherwise the real limit on locked memory would count.
            .set("NET_DEVICES", "lo")
            .heartbeat(HEARTBEAT, SILENCE)
            .drain_timeout(DRAIN)
            .build()
            .unwrap();
        let stream = agent.notifications();
        self.processes.push(Process {
            id,
            name,
            metadata: agent.metadata().unwrap(),
            agent: Some(agent),
            thread: Some(Thread::take()),
            pool: LocalPool::new(self.shape),
            frozen: Duration::ZERO,
            is_killed: false,
            is_shut_down: false,
            has_forgotten: false,
            is_suspect: false,
        });
        self.latest[name] = id;
        self.receive(id, stream);
    }

    /// Whether `other` can reach the memory of `id` with no connection, and even with no agent.
    pub(super) fn is_neighbour(&self, id: usize, other: usize) -> bool {
        self.setup.has_cma && id != other && system::host(id) == system::host(other)
    }

    pub(super) fn restart(&mut self, id: usize) {
        fault("restart");
        self.start_process(self.processes[id].name, system::host(id));
    }

    pub(super) fn kill(&mut self, id: usize) {
        trace!("{id} is killed");
        let process = &mut self.processes[id];
        process.is_killed = true;
        process.is_suspect = true;
        mem::forget(process.thread.take());
        (self.operations.extract_if(.., |each| each.process == id)).for_each(mem::forget);
        nixl_sys::kill(id);
    }

    pub(super) fn shut_down(&mut self, id: usize) {
        let process = &mut self.processes[id];
        process.is_shut_down = true;
        process.is_suspect = true;
        let limit = up_to(DRAIN) * u32::from(fastrand::bool());
        let shutdown = process.agent.as_ref().unwrap().shutdown(limit);
        self.start(
            id,
            id,
            "shutdown",
            Wait::Bounded,
            shutdown,
            move |world, result| {
                assert!(
                    world.processes[id].thread.is_none(),
                    "a shutdown has resolved early"
                );
                count(match result {
                    Ok(()) => "shutdowns that drained",
                    Err(_) => "shutdowns that timed out",
                });
            },
        );
    }

    /// Drops the agent and all else that keeps it running, apart from futures.
    pub(super) fn drop_handles(&mut self, id: usize) {
        trace!("{id} drops its handles");
        let process = &mut self.processes[id];
        process.is_suspect = true;
        process.agent = None;
        process.pool.deregister();
        self.plans.retain(|plan| plan.process != id);
        for connection in self
            .connections
            .iter_mut()
            .filter(|each| each.process == id)
        {
            connection.peer = None;
            connection.keys.clear();
        }
        for offer in self.offers.iter_mut().filter(|each| each.process == id) {
            offer.export = None;
            offer.is_revoked = true;
        }
    }
}
