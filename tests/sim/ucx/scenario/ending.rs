//! The end of a seed: nothing hangs, no message is missing, and all is freed or in quarantine.

use std::time::Duration;

use fake_ucx::control::{self, KEEPALIVE};
use sim::clock::now;

use super::jobs::{Job, Role};
use super::messages::{CHANNELS, Sent};
use super::process::{DRAIN, HEARTBEAT, Process, SILENCE};
use super::world::{World, pick, within};

/// Long enough for anything to end, once nothing is held up.
const PATIENCE: Duration = Duration::from_secs(3);

impl World {
    pub fn end(&mut self) {
        self.impatience = u32::MAX;
        self.recover_from_stalls();
        self.deliver_everything();
        let frozen = pick(&self.processes, Process::is_up).filter(|_| sim::one_in(3));
        if let Some(frozen) = frozen {
            self.abandon_work_with(frozen);
        }
        for process in self.up() {
            match fastrand::bool() {
                _ if Some(process) == frozen => {}
                true => self.shut_down(process),
                false => self.drop_everything(process),
            }
        }
        if let Some(frozen) = frozen {
            self.run_while(DRAIN + Duration::from_secs(1), |world| {
                world.unresolved(|job| job.role == Role::Shutdown)
            });
            self.processes[frozen].frozen_until = now();
            match fastrand::bool() {
                true => self.kill_process(frozen),
                false => self.drop_everything(frozen),
            }
        }
        self.run_while(PATIENCE, |world| world.unresolved(|_| true));
        self.free_everything();
    }

    pub fn shut_down(&mut self, process: usize) {
        self.trouble_all(process);
        let worker = self.processes[process].worker.take().expect("it is up");
        let shutdown = worker.shutdown(within(DRAIN));
        let label = ("a shutdown", Role::Shutdown);
        self.spawn(process, label, shutdown, move |world, result| match result {
            Ok(()) => {
                sim::count("shutdown succeeded");
                let is_empty = worker.quarantined().is_empty();
                assert!(is_empty, "a worker has shut down with buffers in quarantine");
            }
            Err(error) => world.failed(&error),
        });
    }

    fn up(&self) -> Vec<usize> {
        let up = self.processes.iter().filter(|it| it.is_up());
        up.map(|it| it.id).collect()
    }

    fn unresolved(&self, is_expected_to_end: impl Fn(&Job) -> bool) -> Option<String> {
        self.processes.iter().find_map(|process| {
            let job = process.jobs.iter().find(|job| is_expected_to_end(job))?;
            Some(format!("{} of process {} hangs", job.name, process.id))
        })
    }

    fn drop_jobs(&mut self, process: usize, is_dropped: impl Fn(&Job) -> bool) {
        while let Some(job) = self.processes[process].jobs.iter().position(&is_dropped) {
            self.drop_job(process, job);
        }
    }

    fn recover_from_stalls(&mut self) {
        let last = self.stalls.iter().map(|stall| stall.end).max();
        self.run_until(last.unwrap_or_default());
    }

    fn deliver_everything(&mut self) {
        for process in self.up() {
            self.drop_jobs(process, |job| matches!(job.role, Role::Receive(_)));
            (0..CHANNELS.len()).for_each(|channel| self.keep_receiving(process, channel));
        }
        self.run_while(PATIENCE, |world| {
            let is_missing = |it: &Sent| it.is_due() && world.links[it.link].is_open();
            let missing = world.messages.iter().position(is_missing);
            let text = |number| format!("message {number} is lost on an open connection");
            missing.map(text).or_else(|| {
                world.unresolved(|job| !matches!(job.role, Role::Receive(_) | Role::Accept | Role::Watch))
            })
        });
        for link in &self.links {
            if !self.is_troubled(link.process, link.peer) {
                sim::count("connection outlived delays that had to be tolerated");
            }
        }
    }

    /// Freezes a process with work in flight to it, and has its peers drop that work.
    fn abandon_work_with(&mut self, frozen: usize) {
        sim::fault("freeze past the peers' end");
        self.stall(frozen, None, PATIENCE, PATIENCE);
        let others = Vec::from_iter(self.up().into_iter().filter(|&it| it != frozen));
        for &process in &others {
            for _ in 0..8 {
                self.send(process);
                self.get(process);
                self.put(process);
            }
            self.drop_jobs(process, |_| true);
        }
        self.run_until(now() + DRAIN + HEARTBEAT + within(SILENCE));
        for process in others.into_iter().map(|id| &self.processes[id]) {
            let (lent, counted) = (process.pool.lent_bytes(), process.worker().quarantined());
            assert!(lent <= counted.bytes(), "{lent} bytes are held, and {counted:?} counted");
            if lent > 0 {
                sim::count("held blocks were counted in quarantine");
            }
        }
    }

    fn free_everything(&mut self) {
        self.context = None;
        for process in 0..self.processes.len() {
            self.drop_everything(process);
        }
        self.run_while(PATIENCE + KEEPALIVE, |world| {
            let running = world.processes.iter().find(|it| it.driver.is_some())?;
            Some(format!("the driver of process {} still runs", running.id))
        });
        for process in self.processes.iter().filter(|it| !it.is_dead) {
            let id = process.id;
            assert!(control::is_freed(id), "process {id} has leaked its worker or context");
            assert!(process.pool.lent_bytes() == 0, "process {id} has leaked blocks");
        }
        self.exports.iter().for_each(|it| it.check_unchanged());
    }
}
