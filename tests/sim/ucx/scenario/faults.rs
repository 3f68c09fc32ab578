//! What goes wrong for a process. The simulated library adds faults of its own.

use std::any::Any;
use std::mem;
use std::time::Duration;

use fake_ucx::control::{self, LONGEST_DELAY, Transport};
use sim::clock::now;

use super::Action;
use super::jobs::{Job, Role};
use super::messages::any_channel;
use super::process::{DRAIN, HEARTBEAT, Process, SILENCE};
use super::world::{World, pick, within};
use crate::Path;

/// Each fault's weight among the actions, and in one of how many seeds it is used.
pub const FAULTS: [(u32, u32, Action); 21] = [
    (4, 2, World::cancel_future),
    (2, 2, World::cancel_long_put),
    (8, 2, World::drop_receive),
    (6, 2, World::drop_future),
    (1, 3, World::forget_future),
    (2, 2, World::drop_key),
    (1, 2, World::drop_export),
    (1, 3, World::drop_registration),
    (1, 4, World::drop_endpoint),
    (1, 16, World::drop_listener),
    (1, 4, World::close),
    (1, 4, World::abort),
    (2, 2, World::stutter),
    (1, 3, World::pause_all),
    (1, 4, World::freeze),
    (1, 4, World::partition),
    (4, 2, World::strand_holder),
    (2, 3, World::close_on_frozen_receiver),
    (1, 5, World::kill),
    (1, 8, World::exit),
    (1, 8, World::shut_down_and_restart),
];

/// How long a peer may be held up within one heartbeat limit, and still be sure not to be lost. The
/// rest goes to the interval, a tick before and after it, and a late packet each way.
const TOLERATED: Duration = SILENCE
    .saturating_sub(HEARTBEAT.saturating_mul(3))
    .saturating_sub(LONGEST_DELAY.saturating_mul(2));

/// A time in which a process, or its link to one peer, stood still.
pub struct Stall {
    pub end: Duration,
    /// What a peer may count of it as silence.
    silence: Duration,
}

fn long_enough_to_be_lost() -> Duration {
    SILENCE + within(SILENCE)
}

impl World {
    fn any_job(&self, process: usize, wanted: impl Fn(&Job) -> bool) -> Option<usize> {
        pick(&self.processes[process].jobs, wanted)
    }

    fn cancel_future(&mut self, process: usize) {
        if let Some(job) = self.any_job(process, |job| job.cancel.is_some()) {
            self.cancel(process, job);
        }
    }

    /// One that fills its window of requests is cancelled with part of it posted.
    fn cancel_long_put(&mut self, process: usize) {
        let Some((key, endpoint)) = self.any_key(process) else {
            return;
        };
        let job = self.processes[process].jobs.len();
        self.put_with(&key, &endpoint, self.shape.most);
        if job < self.processes[process].jobs.len() {
            self.cancel(process, job);
        }
    }

    fn drop_receive(&mut self, process: usize) {
        // One that has just started may have matched a message already.
        self.receive(process);
        let is_receive = |job: &Job| matches!(job.role, Role::Receive(_));
        let jobs = &self.processes[process].jobs;
        let latest = jobs.iter().rposition(is_receive).filter(|_| fastrand::bool());
        if let Some(job) = latest.or_else(|| self.any_job(process, is_receive)) {
            sim::fault("dropped receive");
            self.drop_job(process, job);
        }
    }

    fn drop_future(&mut self, process: usize) {
        let Some(job) = self.any_job(process, |job| job.role != Role::Watch) else {
            return;
        };
        sim::fault("dropped future");
        let was_listening = self.processes[process].jobs[job].role == Role::Accept;
        self.drop_job(process, job);
        if was_listening {
            self.accept(process);
        }
    }

    /// A forgotten receive or connect would keep its message or connection, as it should.
    fn forget_future(&mut self, process: usize) {
        let is_transfer = |job: &Job| matches!(job.role, Role::Send(_) | Role::Put(_) | Role::Get);
        if let Some(job) = self.any_job(process, is_transfer) {
            sim::fault("forgotten future");
            let process = &mut self.processes[process];
            let job = process.jobs.remove(job);
            process.pool.forgotten += job.blocks;
            mem::forget(job);
        }
    }

    fn drop_key(&mut self, process: usize) {
        let keys = &mut self.processes[process].keys;
        if let Some(key) = pick(keys, |_| true) {
            sim::fault("dropped key");
            keys.remove(key);
        }
    }

    fn drop_export(&mut self, process: usize) {
        let own = pick(&self.exports, |it| it.process == process && it.handle.is_some());
        if let Some(export) = own {
            sim::fault("dropped export");
            self.exports[export].handle = None;
        }
    }

    /// Or makes it anew.
    fn drop_registration(&mut self, process: usize) {
        let process = &mut self.processes[process];
        match process.registration.take() {
            Some(_) => sim::fault("dropped registration"),
            None => process.registration = process.worker().register(process.pool.pool()).ok(),
        }
    }

    fn drop_endpoint(&mut self, process: usize) {
        if let Some((link, _)) = self.any_link(process) {
            sim::trace!("process {process}: drops link {link}");
            sim::fault("dropped endpoint");
            self.trouble(process, self.links[link].peer);
            self.links[link].endpoint = None;
        }
    }

    fn abort(&mut self, process: usize) {
        if let Some((link, endpoint)) = self.any_link(process) {
            sim::trace!("process {process}: aborts link {link}");
            sim::fault("aborted endpoint");
            self.trouble(process, self.links[link].peer);
            endpoint.abort();
        }
    }

    fn drop_listener(&mut self, process: usize) {
        if self.processes[process].listener.take().is_some() {
            sim::fault("dropped listener");
            self.trouble_all(process);
        }
    }

    /// Stops a process, or one direction of a link, for less than a peer would mind.
    fn stutter(&mut self, process: usize) {
        let time = within(TOLERATED / 2);
        let peer = self.any_peer(process).filter(|_| fastrand::bool());
        let recent = self.stalls.iter().filter(|it| it.end + SILENCE > now());
        if recent.map(|it| it.silence).sum::<Duration>() + time > TOLERATED {
            return;
        }
        match peer {
            Some(_) => sim::fault("short partition"),
            None => sim::fault("short freeze"),
        }
        self.stall(process, peer, time, time);
    }

    /// The machine stands still. Nobody was there to hear a peer, so nobody may count it lost.
    fn pause_all(&mut self, _: usize) {
        let recent = self.stalls.iter().filter(|it| it.end + SILENCE > now());
        if recent.count() > 0 || !sim::one_in(4) {
            return;
        }
        sim::fault("freeze of every process");
        let time = long_enough_to_be_lost();
        for process in 0..self.processes.len() {
            self.stall(process, None, time, HEARTBEAT);
        }
    }

    fn freeze(&mut self, process: usize) {
        if sim::one_in(2) {
            sim::fault("long freeze");
            let time = long_enough_to_be_lost();
            self.stall(process, None, time, time);
        }
    }

    fn partition(&mut self, process: usize) {
        let Some(peer) = self.any_peer(process).filter(|_| sim::one_in(2)) else {
            return;
        };
        sim::fault("long partition");
        let time = long_enough_to_be_lost();
        let does_transport_give_up = self.transport != Transport::Shm && fastrand::bool();
        for (from, to) in [(process, peer), (peer, process)] {
            self.stall(from, Some(to), time, time);
            if does_transport_give_up {
                control::time_out(from, to, time);
            }
        }
    }

    /// Cuts a holder off with native puts on their way, while its owner revokes the export.
    fn strand_holder(&mut self, process: usize) {
        let Some((key, endpoint)) = self.any_key(process) else {
            return;
        };
        let owner = &self.processes[self.links[key.link].peer];
        if key.key.path() != Path::Native || !owner.is_up() || owner.frozen_until > now() {
            return;
        }
        sim::fault("partition of a holder");
        let time = long_enough_to_be_lost();
        let owner = owner.id;
        self.stall(process, Some(owner), time, time);
        if fastrand::bool() {
            self.stall(owner, Some(process), time, time);
        }
        (0..3).for_each(|_| self.put_with(&key, &endpoint, 2));
        self.revoke_export(key.export);
    }

    /// A receiver wakes to several messages and the end of their connection, all at once.
    fn close_on_frozen_receiver(&mut self, process: usize) {
        let Some((link, endpoint)) = self.any_link(process) else {
            return;
        };
        let peer = self.links[link].peer;
        if !self.processes[peer].is_up() || self.processes[peer].frozen_until > now() {
            return;
        }
        sim::fault("freeze of a receiver");
        let channel = any_channel();
        self.receive_on(peer, channel);
        self.trouble_all(peer);
        self.stall(peer, None, DRAIN + HEARTBEAT, DRAIN + HEARTBEAT);
        (0..4).for_each(|_| self.send_on(link, &endpoint, channel));
        self.links[link].endpoint = None;
    }

    pub fn stall(&mut self, process: usize, peer: Option<usize>, time: Duration, silence: Duration) {
        sim::trace!("process {process}: stalls for {time:?}, towards {peer:?}");
        let end = now() + time;
        match peer {
            Some(peer) => control::stall(process, peer, end),
            None => {
                let frozen_until = &mut self.processes[process].frozen_until;
                *frozen_until = end.max(*frozen_until);
            }
        }
        match peer {
            _ if silence <= TOLERATED => {}
            Some(peer) => self.trouble(process, peer),
            None => self.trouble_all(process),
        }
        self.stalls.push(Stall { end, silence });
    }

    /// Whether a process may stop now, and be replaced.
    fn may_restart(&self) -> bool {
        self.processes.len() < Process::MOST && sim::one_in(3)
    }

    fn restart(&mut self) {
        sim::fault("restart");
        self.start_process();
    }

    fn kill(&mut self, _: usize) {
        // A frozen process can be killed too.
        if let Some(process) = pick(&self.processes, Process::is_up).filter(|_| self.may_restart()) {
            self.kill_process(process);
            self.restart();
        }
    }

    pub fn kill_process(&mut self, process: usize) {
        // One worker of a context cannot die alone.
        if self.context.is_some() {
            return self.drop_everything(process);
        }
        sim::trace!("process {process}: dies");
        sim::fault("kill");
        self.trouble_all(process);
        let dead = &mut self.processes[process];
        dead.is_dead = true;
        // The kernel would unmap the peers' pools.
        dead.keys.retain(|it| it.key.path() != Path::Direct);
        control::kill(process);
        let jobs = mem::take(&mut dead.jobs);
        mem::forget((jobs, dead.driver.take(), self.take_handles(process)));
    }

    fn exit(&mut self, process: usize) {
        if self.may_restart() {
            sim::fault("drop of every handle");
            self.drop_everything(process);
            self.restart();
        }
    }

    fn shut_down_and_restart(&mut self, process: usize) {
        if self.may_restart() {
            self.shut_down(process);
            self.restart();
        }
    }

    /// Drops a process's handles and futures in a random order.
    pub fn drop_everything(&mut self, process: usize) {
        sim::trace!("process {process}: drops everything");
        self.trouble_all(process);
        let mut all = self.take_handles(process);
        let jobs = self.processes[process].jobs.drain(..);
        all.extend(jobs.map(|job| Box::new(job) as Box<dyn Any>));
        fastrand::shuffle(&mut all);
    }

    fn take_handles(&mut self, id: usize) -> Vec<Box<dyn Any>> {
        let process = &mut self.processes[id];
        let mut handles: Vec<Box<dyn Any>> = vec![
            Box::new(process.worker.take()),
            Box::new(process.listener.take()),
            Box::new(process.registration.take()),
            Box::new(mem::take(&mut process.keys)),
        ];
        for link in self.links.iter_mut().filter(|it| it.process == id) {
            handles.push(Box::new(link.endpoint.take()));
        }
        for export in self.exports.iter_mut().filter(|it| it.process == id) {
            handles.push(Box::new(export.handle.take()));
        }
        handles
    }
}
