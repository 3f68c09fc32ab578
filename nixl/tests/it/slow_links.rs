//! Links on which bytes, heartbeats and news of a peer's end are slow to arrive.

use std::time::Duration;

use nixl::{Access, Descriptor, ErrorKind, Metadata, Transport, Wait};
use support::{PATIENCE, Probe, eventually, shell};

use crate::rig::*;

#[test]
fn a_peer_is_not_lost_while_its_bytes_arrive() {
    support::in_network_namespace(&[], || {
        let [owner, client] = ["owner", "client"].map(|name| {
            let limit = Duration::from_secs(1);
            let builder = builder(name, TCP).heartbeat(limit / 10, limit);
            builder.build().unwrap()
        });
        let (source, local) = (exposed(&owner, 96), exposed(&client, 96));
        source.lease_all().unwrap().fill(7);
        let export = source.export(Access::ReadWrite).unwrap();
        let peer = client.connect(&owner.metadata().unwrap()).wait().unwrap();
        let remote = peer.import(export.descriptor()).wait().unwrap();
        // Each transfer takes two and a half times the limit.
        shell("ip link set lo mtu 9000");
        shell("tc qdisc add dev lo root tbf rate 10mbit burst 64k latency 20ms");
        for way in [Way::Pull, Way::Write] {
            let blocks = remote.slice(0..96 * BLOCK).unwrap();
            let transfer = way.start(&peer, local.lease_all().unwrap(), blocks);
            assert!(transfer.timeout(PATIENCE).wait().unwrap().to_vec() == [7; 96 * BLOCK]);
        }
        peer.close().wait().unwrap();
    });
}

fn received_on_slow_rail() -> usize {
    let devices = std::fs::read_to_string("/proc/net/dev").unwrap();
    let mut counts = devices.split_once("rail0:").unwrap().1.split_whitespace();
    counts.next().unwrap().parse().unwrap()
}

#[test]
fn no_byte_of_a_killed_owner_lands_from_a_second_rail_once_the_buffer_is_back() {
    support::in_network_namespace(&[("UCX_NET_DEVICES", "rail0,rail1")], || {
        let mut owner = support::peer("owner", &[], |parent| {
            support::become_far_host(&parent);
            shell("tc qdisc add dev rail0 root tbf rate 2mbit burst 16k latency 2s");
            let agent = builder("far", TCP).build().unwrap();
            let source = exposed(&agent, 256);
            source.lease_all().unwrap().fill(42);
            let export = source.export(Access::Read).unwrap();
            parent.send(agent.metadata().unwrap().to_bytes());
            parent.send(export.descriptor().to_bytes());
            parent.recv();
        });
        let _links = support::link_to_far_host(&owner);
        let agent = builder("near", TCP).build().unwrap();
        let (local, probe) = (exposed(&agent, 256), Probe::this());
        let descriptors = probe.at_rest().descriptors();
        let metadata = Metadata::from_bytes(&owner.recv()).unwrap();
        let peer = agent.connect(&metadata).timeout(PATIENCE).wait().unwrap();
        let descriptor = Descriptor::from_bytes(&owner.recv()).unwrap();
        let remote = peer.import(&descriptor).wait().unwrap();

        let blocks = remote.slice(0..256 * BLOCK).unwrap();
        let before = received_on_slow_rail();
        let mut pull = peer.pull(local.lease_all().unwrap(), blocks);
        eventually("blocks are crossing the slow rail", || {
            received_on_slow_rail() > before + 4 * BLOCK
        });
        catch_up(&agent);
        assert!(is_pending(&mut pull));
        owner.kill();
        let failure = pull.wait().unwrap_err();
        assert_eq!(failure.kind(), ErrorKind::PeerLost);
        let mut lease = failure.buffer().wait().unwrap();
        assert!(lease.to_vec().contains(&42));
        lease.fill(0);
        eventually("UCX has closed every socket", || {
            probe.descriptors() <= descriptors
        });
        assert!(!lease.to_vec().contains(&42));
    });
}

#[test]
fn a_cma_copy_from_an_agent_that_has_ended_fails_though_no_socket_says_so() {
    support::in_network_namespace(&[], || {
        for way in [Way::Read, Way::Write] {
            let [owner, client] =
                ["owner", "client"].map(|name| builder(name, CMA).build().unwrap());
            let (source, local) = (exposed(&owner, 1), exposed(&client, 1));
            let export = source.export(Access::ReadWrite).unwrap();
            let peer = client.connect(&owner.metadata().unwrap()).wait().unwrap();
            assert_eq!(peer.transport(), Transport::Cma);
            let remote = peer.import(export.descriptor()).wait().unwrap();
            let copy = || {
                way.start(
                    &peer,
                    local.lease_all().unwrap(),
                    remote.blocks(&[0]).unwrap(),
                )
            };
            copy().wait().unwrap();
            shell("ip link set lo down");
            assert_eq!(
                kind(owner.shutdown(Duration::ZERO).wait()),
                ErrorKind::TimedOut
            );
            drop((source, export));
            assert_eq!(kind(copy().timeout(PATIENCE).wait()), ErrorKind::PeerLost);
            shell("ip link set lo up");
        }
    });
}
