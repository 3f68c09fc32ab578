//! What a scenario can do to the simulated network, and ask about it.
//!
//! Workers are numbered in the order in which they are made.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::ops::Range;
use std::time::Duration;

use real::UCS_ERR_ENDPOINT_TIMEOUT;
use sim::clock::now;

pub use crate::network::within;
use crate::network::{Body, Lane, Life, Packet, Phase, first_due, reschedule, with};

/// The most by which one packet or completion is late, outside a stall.
pub const LONGEST_DELAY: Duration = Duration::from_millis(8);
/// The longest that UCX takes to notice that a peer has gone.
pub const KEEPALIVE: Duration = Duration::from_millis(300);

/// How the network of one seed behaves.
#[derive(Clone, Copy, Debug, Default)]
pub struct Settings {
    /// What every connection uses.
    pub transport: Transport,
    /// The packets that an endpoint has on their way before its sends must wait.
    pub window: usize,
    /// The size from which a message goes by rendezvous.
    pub rendezvous_bytes: usize,
    /// One packet or completion in so many is late.
    pub late_one_in: u32,
    /// A put that has had to wait completes once it has left, and not once it has landed.
    pub do_puts_complete_locally: bool,
}

/// The kinds of transport.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Transport {
    /// Everything needs the receiver's progress.
    #[default]
    Tcp,
    /// The owner's card serves puts and gets, until the queue pair has gone.
    Rc,
    /// Puts and gets need nothing of the owner, and no close stops them.
    Shm,
}

/// Call this before the first context is made.
pub fn configure(settings: Settings) {
    with(|network| network.settings = settings);
}

/// Lets the cards serve what is due, and says when they next have work.
pub fn run_cards() -> Option<Duration> {
    with(|network| {
        network.run_cards();
        first_due(&network.cards)
    })
}

/// When a worker's wake-up descriptor becomes readable.
pub fn next_signal(worker: usize) -> Option<Duration> {
    with(|network| network.next_signal(worker))
}

/// Nothing passes from one worker to the other before `until`.
pub fn stall(from: usize, to: usize, until: Duration) {
    with(|network| {
        let end = network.stalls.entry((from, to)).or_default();
        *end = until.max(*end);
        let new_time = |due: Duration, packet: &Packet| {
            let sender = &network.endpoints[packet.from];
            match (sender.worker, sender.remote_worker) == (from, to) {
                true => due.max(until),
                false => due,
            }
        };
        reschedule(&mut network.workers[to].inbox, new_time);
        reschedule(&mut network.cards, new_time);
    });
}

/// Has the transport give up on a worker's connections to another, at some time within `limit`.
pub fn time_out(worker: usize, remote: usize, limit: Duration) {
    with(|network| {
        for endpoint in 0..network.endpoints.len() {
            let each = &network.endpoints[endpoint];
            let is_hit = (each.worker, each.remote_worker) == (worker, remote);
            if let Some(from) = each.peer.filter(|_| is_hit && each.phase == Phase::Open) {
                let (lane, body) = (Lane::Acks, Body::Reset(UCS_ERR_ENDPOINT_TIMEOUT));
                let time = (now() + within(limit), network.next_serial());
                network.endpoints[from].in_flight += 1;
                (network.workers[worker].inbox).insert(time, Packet { from, lane, body });
            }
        }
    });
}

/// The worker's process has died.
pub fn kill(worker: usize) {
    with(|network| network.end_worker(worker, Life::Killed));
}

/// Fails the seed if a peer touches `range` from now on. `why` says what has happened to it.
pub fn forbid(range: Range<usize>, why: &'static str) {
    with(|network| network.forbidden.push((range, why)));
}

/// Whether a live process has a key to `range` with which a put from now on could land.
pub fn has_working_key(range: &Range<usize>) -> bool {
    with(|network| {
        let keys = network.keys.iter().flatten();
        let holders = (keys.filter(|key| key.range.contains(&range.start)))
            .map(|key| &network.endpoints[key.endpoint])
            .filter(|holder| holder.phase == Phase::Open);
        let mut owners = holders.filter_map(|holder| holder.peer);
        owners.any(|owner| network.is_reachable(owner, 1))
    })
}

/// Whether a put to any of `range` is on its way.
pub fn is_put_in_flight(range: &Range<usize>) -> bool {
    with(|network| {
        let inboxes = network.workers.iter().map(|worker| &worker.inbox);
        let mut packets = inboxes.chain([&network.cards]).flatten();
        packets.any(|(_, packet)| {
            matches!(&packet.body, Body::Put { target, .. }
                if target.start < range.end && range.start < target.end)
        })
    })
}

/// Where a worker's connection requests come from.
pub(crate) fn client_address(worker: usize, port: u16) -> SocketAddr {
    (Ipv4Addr::from_bits(0x7f01_0000 | worker as u32), port).into()
}

/// The worker from which a connection request has come.
pub fn client_worker(address: SocketAddr) -> usize {
    match address.ip() {
        IpAddr::V4(ip) => (ip.to_bits() & 0xffff) as usize,
        IpAddr::V6(_) => unreachable!("the network has no IPv6"),
    }
}

/// Whether a worker and its context have gone, and so all that was made from them.
pub fn is_freed(worker: usize) -> bool {
    with(|network| {
        let worker = &network.workers[worker];
        worker.life == Life::Destroyed && !network.contexts[worker.context]
    })
}
