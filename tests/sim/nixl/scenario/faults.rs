//! The faults. Each strikes a process, or what it has with another.

use std::mem;
use std::time::Duration;

use nixl_sys::up_to;
use sim::clock::now;
use sim::{fault, one_in, trace};

use super::notifications::Status;
use super::operations::Operation;
use super::{HEARTBEAT, SILENCE, World};

/// No peer may be lost over a hindrance as short as this.
const SHORT: Duration = SILENCE.saturating_sub(HEARTBEAT.saturating_mul(3));
const LONG: Duration = SILENCE.saturating_mul(2);

pub(super) type Fault = fn(&mut World, usize, usize);

impl World {
    /// A seed's faults, each as often as it is likely. Some are left out, so that others go deeper.
    pub(super) fn choose_faults(&self) -> Vec<Fault> {
        let harmless: [(Fault, usize); 9] = [
            (Self::delay, 20),
            (Self::freeze, 4),
            (Self::freeze_all, 1),
            (Self::partition, 3),
            (Self::drop_future, 20),
            (Self::forget_future, 1),
            (Self::cancel, 10),
            (Self::drop_key, 3),
            (Self::drop_memory, 4),
        ];
        let harmful: [(Fault, usize); 4] = [
            (Self::fail_endpoint, 5),
            (Self::drop_peer, 1),
            (Self::kill_process, 1),
            (Self::end_agent, 1),
        ];
        let mut faults: Vec<Fault> = vec![Self::drop_future];
        let harmful = harmful.into_iter().filter(|_| !self.is_calm);
        for (fault, weight) in harmless.into_iter().chain(harmful) {
            faults.extend([fault].repeat(weight * fastrand::choice([0, 1, 1, 2]).unwrap()));
        }
        faults
    }

    /// How long a hindrance is to last, and whether that may lose a peer.
    fn hinder(&mut self) -> Option<(Duration, bool)> {
        let limit = [SHORT / 10, SHORT / 10, SHORT / 3, SHORT, LONG];
        let time = up_to(fastrand::choice(limit).unwrap());
        // Hindrances add up, unless a heartbeat can pass between them.
        let is_apart = now() > self.hindered.end + HEARTBEAT * 2;
        let since = if is_apart { now() } else { self.hindered.start };
        let until = self.hindered.end.max(now() + time);
        let is_long = until - since > SHORT;
        if is_long && self.is_calm {
            return None;
        }
        self.hindered = since..until;
        Some((time, is_long))
    }

    fn delay(&mut self, id: usize, other: usize) {
        if let Some((time, is_long)) = self.hinder()
            && nixl_sys::delay(id, other, time)
        {
            trace!("a lane from {id} to {other} stalls for {time:?}");
            fault("delay");
            is_long.then(|| self.add_cause(id, other));
        }
    }

    fn partition(&mut self, id: usize, other: usize) {
        if let Some((time, is_long)) = self.hinder() {
            trace!("{id} and {other} are cut off for {time:?}");
            fault("partition");
            nixl_sys::partition(id, other, time);
            is_long.then(|| self.add_cause(id, other));
        }
    }

    fn freeze(&mut self, id: usize, _: usize) {
        if self.processes[id].is_running()
            && let Some((time, is_long)) = self.hinder()
        {
            trace!("{id} is frozen for {time:?}");
            fault("freeze");
            self.processes[id].frozen = now() + time;
            self.processes[id].is_suspect |= is_long;
        }
    }

    /// Nobody is to blame a peer for the time in which nobody ran.
    fn freeze_all(&mut self, _: usize, _: usize) {
        if now() > self.hindered.end + HEARTBEAT * 2 {
            fault("freeze of all processes");
            sim::clock::advance(up_to(LONG * 2));
            self.hindered = now()..now() + HEARTBEAT / 2;
            for process in &mut self.processes {
                process.frozen = now() + up_to(HEARTBEAT / 2);
            }
        }
    }

    fn fail_endpoint(&mut self, id: usize, other: usize) {
        if nixl_sys::fail_endpoint(id, other) {
            trace!("an endpoint from {id} to {other} breaks");
            fault("endpoint failure on one side");
            self.add_cause(id, other);
            if one_in(3) {
                self.reconnect(id, other);
            }
        }
    }

    /// Connects again at once, so that the new connection overtakes the old one's bytes.
    fn reconnect(&mut self, id: usize, other: usize) {
        for _ in 0..2 {
            if self.processes[id].can_act() {
                self.connect(id, other);
            }
            self.run_for(up_to(HEARTBEAT / 10));
        }
    }

    fn kill_process(&mut self, id: usize, _: usize) {
        if !self.processes[id].is_killed {
            fault("kill");
            self.kill(id);
        }
    }

    fn end_agent(&mut self, id: usize, other: usize) {
        let process = &self.processes[id];
        if !process.can_act() || !process.is_up() {
            return;
        }
        if process.has_forgotten || !one_in(3) {
            fault("shutdown under load");
            self.shut_down(id);
        } else {
            fault("all handles dropped");
            self.drop_handles(id);
        }
        self.carry_on(other, id);
    }

    /// Has `id` go on with `other` before it can have heard what has become of that.
    fn carry_on(&mut self, id: usize, other: usize) {
        if fastrand::bool() {
            self.delay(other, id);
        }
        if self.processes[other]
            .thread_due()
            .is_some_and(|due| due <= now())
        {
            self.processes[other].step();
        }
        for _ in 0..fastrand::u32(..6) {
            if self.processes[id].can_act()
                && let Some(connection) = self.connection(id, other)
            {
                self.transfer(connection);
            }
            self.run_for(up_to(HEARTBEAT / 100));
        }
    }

    /// One of the process's futures, or of the other's if it has none.
    fn choose_future(&self, id: usize, other: usize) -> Option<usize> {
        // Too many of these would leave little to transfer, or no connection open at the end.
        let (spares_setup, spares_deliveries) = (!one_in(4), self.is_calm && !one_in(20));
        let is_spared = |operation: &Operation| match operation.what {
            "receive" => true,
            "connect" => spares_setup || self.is_calm,
            "import" => spares_setup,
            _ => operation.delivers && spares_deliveries,
        };
        [id, other].into_iter().find_map(|id| {
            let operations = self.operations.iter().enumerate();
            let suitable = operations.filter(|(_, each)| each.process == id && !is_spared(each));
            let indexes = Vec::from_iter(suitable.map(|(index, _)| index));
            fastrand::choice(indexes).filter(|_| self.processes[id].is_running())
        })
    }

    fn drop_future(&mut self, id: usize, other: usize) {
        let Some(index) = self.choose_future(id, other) else {
            return;
        };
        let operation = self.operations.remove(index);
        trace!(
            "{} drops its {} with {}",
            operation.process, operation.what, operation.other
        );
        fault("dropped future");
        if operation.delivers {
            self.add_cause(operation.process, operation.other);
        }
        if let Some(number) = operation.notification
            && self.sent[number].status == Status::Awaited
        {
            self.sent[number].status = Status::Dropped;
        }
    }

    fn forget_future(&mut self, id: usize, other: usize) {
        if let Some(index) = self.choose_future(id, other)
            && let process = &mut self.processes[self.operations[index].process]
            && process.is_up()
        {
            let operation = self.operations.remove(index);
            trace!("{} forgets its {}", operation.process, operation.what);
            fault("forgotten future");
            process.has_forgotten = true;
            mem::forget(operation);
        }
    }

    fn cancel(&mut self, id: usize, other: usize) {
        if let Some(index) = self.choose_future(id, other)
            && let operation = &self.operations[index]
            && let Some(cancel) = &operation.cancel
        {
            trace!("{} cancels a {}", operation.process, operation.what);
            fault("cancelled transfer");
            cancel();
            (operation.notification).inspect(|&number| self.sent[number].resolve(false));
        }
    }

    fn drop_key(&mut self, id: usize, other: usize) {
        if self.processes[id].can_act()
            && let Some(connection) = self.connection(id, other)
            && self.connections[connection].keys.pop().is_some()
        {
            fault("dropped key");
        }
    }

    fn drop_memory(&mut self, id: usize, _: usize) {
        if !self.processes[id].can_act() {
            return;
        }
        if fastrand::bool() && self.processes[id].pool.deregister() {
            fault("dropped registration");
        } else if let Some(offer) = self.offer(id)
            && self.offers[offer].export.take().is_some()
        {
            fault("dropped export");
            self.offers[offer].is_revoked = true;
        }
    }

    fn drop_peer(&mut self, id: usize, other: usize) {
        if self.processes[id].can_act()
            && let Some(connection) = self.connection(id, other)
        {
            trace!("{id} drops its peer {other}");
            fault("dropped peer");
            self.connections[connection].peer = None;
            self.add_cause(id, other);
        }
    }
}
