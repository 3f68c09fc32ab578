//! What the scenario can do to the network.

use std::time::Duration;

use sim::clock::now;

use crate::channel::{EndId, State};
use crate::network::{Network, with};

/// Ends a process. What it has sent may still arrive.
pub fn kill(process: usize) {
    with(|network| {
        network.agents[process].is_killed = true;
        network.stop(process);
    });
}

/// Lets nothing pass between two processes for `time`.
pub fn partition(a: usize, b: usize, time: Duration) {
    with(|network| {
        let until = network.partitions.entry([a.min(b), a.max(b)]).or_default();
        *until = (now() + time).max(*until);
        let until = *until;
        for end in [network.ends_to(a, b), network.ends_to(b, a)].concat() {
            let ports = network.channels[end.channel].lanes.iter_mut();
            ports.for_each(|lane| lane[end.side].stalled = lane[end.side].stalled.max(until));
        }
    });
}

/// Holds up one lane from `a` to `b`, on the wire or in the sender. False if they have none.
pub fn delay(a: usize, b: usize, time: Duration) -> bool {
    with(|network| {
        let ends = network.ends_to(a, b);
        let (lane, in_sender) = (fastrand::usize(..network.setup.lanes), sim::one_in(3));
        for end in &ends {
            let channel = &mut network.channels[end.channel];
            if in_sender {
                channel.block(end.side, lane, now() + time);
            } else {
                let port = &mut channel.lanes[lane][1 - end.side];
                port.stalled = port.stalled.max(now() + time);
            }
        }
        !ends.is_empty()
    })
}

/// Fails an endpoint from `a` to `b` at `a` alone. False if it has no sound one.
pub fn fail_endpoint(a: usize, b: usize) -> bool {
    with(|network| {
        let mut ends = network.ends_to(a, b);
        ends.retain(|&end| network.end(end).state == State::Sound && !network.end(end).is_broken);
        let Some(end) = fastrand::choice(ends) else {
            return false;
        };
        let channel = &mut network.channels[end.channel];
        channel.ends[end.side].is_broken = true;
        // On RDMA it may be the keepalive that has failed, which has a lane of its own.
        if !channel.is_rdma || fastrand::bool() {
            let lingers = !channel.is_rdma && !sim::one_in(4);
            channel.close(end.side, fastrand::usize(..channel.lanes.len()), lingers);
        }
        true
    })
}

impl Network {
    fn ends_to(&self, id: usize, other: usize) -> Vec<EndId> {
        let ends = self.agents[id].ends.iter().copied();
        ends.filter(|&end| self.far_agent(end) == other).collect()
    }
}
