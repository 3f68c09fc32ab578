//! What the operating system would say of processes and sockets.
//!
//! An agent's set of sockets has the agent's number.

use std::os::fd::RawFd;
use std::time::Duration;

use sim::clock::now;

use crate::agent::Agent;
use crate::channel::{Piece, Run};
use crate::network::with;
use crate::request::accesses;

/// A socket's number has room for this many lanes.
const LANES: usize = 4;

/// Starts a process on `host`, which the next agent will belong to.
pub fn spawn(host: u64) -> usize {
    let agent = Agent {
        host,
        ..Agent::default()
    };
    with(|network| network.agents.push(agent));
    newest()
}

/// The process that was started last.
pub fn newest() -> usize {
    with(|network| network.agents.len() - 1)
}

/// The process's host.
pub fn host(process: usize) -> u64 {
    with(|network| network.agents[process].host)
}

/// Whether the process has been killed.
pub fn has_exited(process: usize) -> bool {
    with(|network| network.agents[process].is_killed)
}

/// Whether the hosts have RDMA cards.
pub fn has_rdma() -> bool {
    with(|network| network.setup.has_rdma)
}

/// Sets or clears the process's beacon.
pub fn set_beacon(process: usize, is_lit: bool) {
    with(|network| network.agents[process].has_beacon = is_lit);
}

/// Whether its beacon is set. A kill leaves it so.
pub fn has_beacon(process: usize) -> bool {
    with(|network| network.agents[process].has_beacon)
}

/// The living process that has registered the memory at `address`.
pub fn owner_of(address: usize) -> Option<usize> {
    let has_it = |agent: &Agent| {
        !agent.is_killed && (agent.registrations.values()).any(|desc| desc.address == address)
    };
    with(|network| network.agents.iter().position(has_it))
}

/// Copies from the process's memory as `cma` does, unless it has been killed. Each piece has a local
/// address, a remote one and a length.
pub fn read_process(process: usize, pieces: impl Iterator<Item = (usize, usize, usize)>) -> bool {
    let pieces = Vec::from_iter(pieces.map(|(local, remote, len)| Piece { local, remote, len }));
    let (is_killed, is_destroyed) = with(|network| {
        let owner = &network.agents[process];
        (owner.is_killed, owner.is_destroyed)
    });
    drop(accesses(&pieces, |piece| piece.local, "a read"));
    let mut run = Run {
        pieces,
        bytes: Vec::new(),
        remote: Vec::new(),
    };
    if is_killed {
        return false;
    } else if is_destroyed {
        sim::fault("direct read of an ended agent gives zeros");
        run.get_zeros();
    } else {
        run.remote = accesses(&run.pieces, |piece| piece.remote, "a peer's read");
        run.get();
    }
    true
}

/// When a socket of the process is next readable, or has room for what waits.
pub fn next_traffic(process: usize) -> Option<Duration> {
    with(|network| {
        let ends = network.agents[process].ends.iter();
        let sockets = ends.filter(|_| !network.setup.has_rdma);
        let ports = sockets.flat_map(|&end| network.ports(end));
        (ports.flat_map(|port| port.next_arrival().into_iter().chain(port.next_departure()))).min()
    })
}

/// The open sockets in a set.
pub fn members(set: RawFd) -> Vec<RawFd> {
    with(|network| {
        let ends = network.agents[set as usize].ends.iter();
        let mut sockets = Vec::new();
        for &end in ends.filter(|_| !network.setup.has_rdma) {
            let open = network
                .ports(end)
                .enumerate()
                .filter(|(_, port)| !port.is_closed);
            sockets.extend(
                open.map(|(lane, _)| ((end.channel * LANES + lane) * 2 + end.side) as RawFd),
            );
        }
        sockets
    })
}

/// A number for the socket's two addresses, unless its connection has ended.
pub fn addresses(socket: RawFd) -> Option<u64> {
    let (channel, lane, side) = locate(socket);
    with(|network| {
        let channel = &network.channels[channel];
        let [a, b] = channel
            .ends
            .each_ref()
            .map(|end| network.agents[end.agent].host);
        let is_translated = network.setup.has_nat && a != b;
        let number = if is_translated { socket } else { socket & !1 };
        (!channel.lanes[lane][side].is_closed).then_some(number as u64)
    })
}

/// Whether UCX has yet to close the socket.
pub fn is_open(socket: RawFd) -> bool {
    let (channel, lane, side) = locate(socket);
    with(|network| !network.channels[channel].lanes[lane][side].is_closed)
}

/// Shuts the socket down in both directions.
pub fn shut_down(socket: RawFd) {
    let (channel, lane, side) = locate(socket);
    sim::trace!("side {side} of channel {channel} cuts lane {lane}");
    with(|network| network.channels[channel].cut(side, lane));
}

/// How long ago the socket last received bytes.
pub fn silence(socket: RawFd) -> Duration {
    let (channel, lane, side) = locate(socket);
    with(|network| {
        let port = &network.channels[channel].lanes[lane][side];
        let unread = port.next_arrival().filter(|&time| time <= now());
        now() - unread.unwrap_or(port.last_received)
    })
}

fn locate(socket: RawFd) -> (usize, usize, usize) {
    let socket = socket as usize;
    (socket / 2 / LANES, socket / 2 % LANES, socket % 2)
}

/// The engine mixes this into its random numbers.
#[unsafe(no_mangle)]
extern "C" fn getpid() -> libc::pid_t {
    1
}

/// There is no other thread to yield to, and the call would take a fifth of a seed's time.
#[unsafe(no_mangle)]
extern "C" fn sched_yield() -> libc::c_int {
    0
}
