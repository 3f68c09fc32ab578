//! The LIBFABRIC backend, over libfabric's `tcp` provider.

use nixl::{Access, Agent, Backend, Descriptor, Metadata, Transport, Wait};
use support::PATIENCE;

use crate::rig::*;

fn agent(name: &str) -> Agent {
    let builder = builder(name, TCP).backend(Backend::new("LIBFABRIC"));
    builder.build().unwrap()
}

/// An owner of two blocks, which ends at the first notification.
fn owner() -> (support::Peer, Metadata, Descriptor) {
    let process = support::peer("owner", &[], |parent| {
        let agent = agent("owner");
        let local = exposed(&agent, 2);
        let mut lease = local.lease_all().unwrap();
        lease.write(0, &contents(0..2)).unwrap();
        let export = local.export(Access::ReadWrite).unwrap();
        parent.send(agent.metadata().unwrap().to_bytes());
        parent.send(export.descriptor().to_bytes());
        let notification = agent.notifications().receive().wait().unwrap();
        parent.send(notification.sender());
        parent.send(lease.to_vec());
        agent.shutdown(PATIENCE).wait().unwrap();
    });
    let metadata = Metadata::from_bytes(&process.recv()).unwrap();
    let descriptor = Descriptor::from_bytes(&process.recv()).unwrap();
    (process, metadata, descriptor)
}

#[test]
fn libfabric_connects_transfers_and_reconnects_under_one_name() {
    let Some(folder) = support::libfabric() else {
        return;
    };
    let [nixl, libraries] = ["nixl", "lib"].map(|part| folder.join(part));
    let env = [
        ("NIXL_PREFIX", nixl.to_str().unwrap()),
        ("LD_LIBRARY_PATH", libraries.to_str().unwrap()),
        ("FI_PROVIDER", "tcp"),
    ];
    support::in_network_namespace(&env, || {
        // The provider has no use for loopback.
        support::shell(
            "ip link add near type veth peer name far && ip address add 10.7.0.1/24 dev near",
        );
        support::shell("ip link set near up && ip link set far up");
        let client = agent("client");
        for _life in 0..2 {
            let (mut process, metadata, descriptor) = owner();
            let connect = || {
                let peer = client.connect(&metadata).timeout(PATIENCE).wait().unwrap();
                let remote = peer.import(&descriptor).wait().unwrap();
                (peer, remote)
            };
            for way in [Way::Read, Way::Pull] {
                let (peer, remote) = connect();
                assert_eq!(peer.backend(), "LIBFABRIC");
                assert_eq!(peer.transport(), Transport::Unknown);
                let local = exposed(&client, 2);
                let blocks = remote.blocks(&[1, 0]).unwrap();
                let lease = way.start(&peer, local.lease_all().unwrap(), blocks);
                assert!(lease.timeout(PATIENCE).wait().unwrap().to_vec() == contents([1, 0]));
                peer.close().wait().unwrap();
            }
            let (peer, remote) = connect();
            let write = peer.write(contents([7]), remote.blocks(&[1]).unwrap());
            write.notify("written").timeout(PATIENCE).wait().unwrap();
            process.expect("client");
            assert!(process.recv() == contents([0, 7]));
            process.join();
        }
    });
}
