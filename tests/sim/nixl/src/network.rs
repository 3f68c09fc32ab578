//! All the agents and the channels between them.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::mem;
use std::time::Duration;

use crate::agent::Agent;
use crate::channel::{Body, Channel, End, EndId, State};

thread_local!(static NETWORK: RefCell<Network> = RefCell::default());

/// What a seed's hosts are like.
#[derive(Clone, Copy, Debug, Default)]
pub struct Setup {
    /// Lanes are RC queue pairs, and not sockets.
    pub has_rdma: bool,
    /// Transfers within a host use `cma`.
    pub has_cma: bool,
    /// The two ends of a socket between hosts see other addresses.
    pub has_nat: bool,
    /// NIXL forgets a peer when a request finds its endpoint failed, as it does before 1.5.
    pub forgets: bool,
    /// The number of lanes between two endpoints.
    pub lanes: usize,
    /// Of a thousand requests, how many complete late.
    pub late: u32,
    /// Of a thousand requests, how many are refused after some of their descriptors.
    pub refused: u32,
}

#[derive(Default)]
pub(crate) struct Network {
    pub(crate) setup: Setup,
    pub(crate) agents: Vec<Agent>,
    pub(crate) channels: Vec<Channel>,
    /// The number of the last registration.
    pub(crate) registrations: usize,
    /// When each pair of agents, the lower first, can reach each other again.
    pub(crate) partitions: BTreeMap<[usize; 2], Duration>,
    pub(crate) refusals: Vec<[usize; 2]>,
}

pub(crate) fn with<T>(call: impl FnOnce(&mut Network) -> T) -> T {
    NETWORK.with_borrow_mut(call)
}

/// Sets what the hosts are like. Only the rates of faults may change later.
pub fn set_up(setup: Setup) {
    with(|network| network.setup = setup);
}

/// Has the RDMA cards serve what has arrived, whether or not their processes run.
pub fn run_cards() {
    with(|network| {
        for id in 0..network.agents.len() * usize::from(network.setup.has_rdma) {
            let agent = &mut network.agents[id];
            for end in &agent.ends {
                network.channels[end.channel].receive(end.side, &mut agent.arrived);
            }
        }
    });
}

/// When a card next has something to do.
pub fn next_event() -> Option<Duration> {
    with(|network| {
        let agents = network.agents.iter().filter(|_| network.setup.has_rdma);
        let ends = agents.flat_map(|agent| &agent.ends);
        let ports = ends.flat_map(|&end| network.ports(end));
        ports.filter_map(|port| port.next_arrival()).min()
    })
}

/// The pairs of agents between which a request has been refused since the last call.
pub fn take_refusals() -> Vec<[usize; 2]> {
    with(|network| mem::take(&mut network.refusals))
}

/// Whether `id` has ever sent to `other` on one channel while it heard from it on another.
pub fn has_unpaired_endpoints(id: usize, other: usize) -> bool {
    with(|network| {
        let ends = network.channels.iter().filter_map(|channel| {
            let [a, b] = &channel.ends;
            [(a, b), (b, a)]
                .into_iter()
                .find(|(near, far)| (near.agent, far.agent) == (id, other))
        });
        let ends = Vec::from_iter(ends.map(|(near, _)| near).enumerate());
        ends.iter().any(|(index, end)| {
            let others = ends.iter().filter(|(each, _)| each != index);
            let mut heard = others.filter_map(|(_, each)| each.heard.as_ref());
            (end.sent.as_ref()).is_some_and(|sent| {
                heard.any(|heard| heard.start <= sent.end && sent.start <= heard.end)
            })
        })
    })
}

impl Network {
    pub(crate) fn end(&mut self, id: EndId) -> &mut End {
        &mut self.channels[id.channel].ends[id.side]
    }

    pub(crate) fn far_agent(&self, id: EndId) -> usize {
        self.channels[id.channel].ends[1 - id.side].agent
    }

    pub(crate) fn ports(&self, id: EndId) -> impl Iterator<Item = &crate::channel::Port> {
        (self.channels[id.channel].lanes.iter()).map(move |lane| &lane[id.side])
    }

    /// Makes an endpoint, or takes over the one that UCX has made for the other side's.
    pub(crate) fn connect(&mut self, id: usize, other: usize) -> EndId {
        let next = self.agents[id].sequences.entry(other).or_default();
        let sequence = mem::replace(next, *next + 1);
        let found = self.agents[id].ends.iter().copied().find(|&end| {
            let channel = &self.channels[end.channel];
            let near = &channel.ends[end.side];
            (self.far_agent(end), channel.sequence) == (other, sequence)
                && !near.is_claimed
                && near.state == State::Sound
        });
        let end = found.unwrap_or_else(|| self.add_channel(id, other, sequence));
        let channel = &mut self.channels[end.channel];
        channel.ends[end.side].is_claimed = true;
        channel.ends[end.side].is_loaded = true;
        for lane in 0..channel.lanes.len() {
            channel.post(end.side, lane, Body::Wireup);
        }
        sim::trace!(
            "{id} makes endpoint {sequence} to {other}, on channel {}",
            end.channel
        );
        end
    }

    fn add_channel(&mut self, id: usize, other: usize, sequence: u32) -> EndId {
        let mut channel = Channel {
            sequence,
            is_rdma: self.setup.has_rdma,
            has_cma: self.setup.has_cma && self.agents[id].host == self.agents[other].host,
            ends: [id, other].map(|agent| End {
                agent,
                ..End::default()
            }),
            lanes: (0..self.setup.lanes).map(|_| Default::default()).collect(),
        };
        if let Some(&until) = self.partitions.get(&[id.min(other), id.max(other)]) {
            (channel.lanes.iter_mut().flatten()).for_each(|port| port.stalled = until);
        }
        let [near, far] = [0, 1].map(|side| EndId {
            channel: self.channels.len(),
            side,
        });
        self.agents[id].ends.push(near);
        if self.agents[other].is_destroyed || self.agents[other].is_killed {
            (0..self.setup.lanes).for_each(|lane| channel.close(far.side, lane, false));
        } else {
            self.agents[other].ends.push(far);
        }
        self.channels.push(channel);
        near
    }

    /// UCX's progress loop.
    pub(crate) fn progress(&mut self, id: usize) {
        let Agent { ends, arrived, .. } = &mut self.agents[id];
        ends.retain(|end| {
            let channel = &mut self.channels[end.channel];
            channel.receive(end.side, arrived);
            channel.handle_failure(end.side);
            (0..channel.lanes.len()).for_each(|lane| channel.send(end.side, lane));
            !channel.is_over(end.side)
        });
    }

    /// Closes the lanes of an agent that has ended.
    pub(crate) fn stop(&mut self, id: usize) {
        for end in mem::take(&mut self.agents[id].ends) {
            let is_far = self.agents[self.far_agent(end)].host != self.agents[id].host;
            let channel = &mut self.channels[end.channel];
            for lane in 0..channel.lanes.len() {
                let lingers = (is_far || !channel.is_rdma) && !sim::one_in(4);
                channel.close(end.side, lane, lingers);
            }
            channel.ends[end.side].outstanding.clear();
        }
    }
}
