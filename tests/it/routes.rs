//! Peers that a host has no route to, or had none to for a while.

use std::time::Duration;

use support::{Channel, PATIENCE, shell};
use xferguard::{Result, Wait, nixl, ucx};

/// The least of either engine that connects by address.
enum Node {
    Ucx(ucx::Worker),
    Nixl(nixl::Agent),
}

impl Node {
    fn start(name: &str) -> Self {
        match std::env::var("ENGINE").unwrap().as_str() {
            "ucx" => Self::Ucx(ucx::Context::new().unwrap().worker().build().unwrap()),
            _ => Self::Nixl(nixl::Agent::builder(name).build().unwrap()),
        }
    }

    fn address(&self) -> Vec<u8> {
        match self {
            Self::Ucx(worker) => worker.address().unwrap().to_bytes(),
            Self::Nixl(agent) => agent.metadata().unwrap().to_bytes(),
        }
    }

    fn connect(&self, address: &[u8], limit: Duration) -> Result<()> {
        match self {
            Self::Ucx(worker) => {
                let connect = worker.connect_to(&ucx::Address::from_bytes(address)?);
                connect.timeout(limit).wait().map(drop)
            }
            Self::Nixl(agent) => {
                let connect = agent.connect(&nixl::Metadata::from_bytes(address)?);
                connect.timeout(limit).wait().map(drop)
            }
        }
    }
}

/// Runs each script that it is sent, and then answers.
fn far_host(parent: Channel) {
    support::become_far_host(&parent);
    let node = Node::start("far");
    parent.send(node.address());
    loop {
        shell(&parent.recv_string());
        parent.send("done");
    }
}

fn with_each_engine(body: fn()) {
    for engine in ["ucx", "nixl"] {
        let env = [
            ("ENGINE", engine),
            ("UCX_TLS", "tcp"),
            ("UCX_NET_DEVICES", "rail0"),
        ];
        support::in_network_namespace(&env, body);
    }
}

#[test]
fn a_caller_that_cannot_be_called_back_crashes_nobody() {
    with_each_engine(|| {
        let far = support::peer("far", &[], far_host);
        let _links = support::link_to_far_host(&far);
        let (address, node) = (far.recv(), Node::start("near"));
        // The kernel answers over the other link, which UCX may not use.
        shell("echo 0 | tee /proc/sys/net/ipv4/conf/*/rp_filter >/dev/null");
        far.send(
            "echo 0 | tee /proc/sys/net/ipv4/conf/*/rp_filter >/dev/null
             ip route add 10.9.0.1/32 dev rail1",
        );
        far.expect("done");
        // UCX 1.13 looks at no route, and so connects.
        _ = node.connect(&address, Duration::from_secs(1));
        far.send("ip route delete 10.9.0.1/32");
        far.expect("done");
        Node::start("later").connect(&address, PATIENCE).unwrap();
    });
}

#[test]
fn a_peer_that_had_no_route_at_the_first_attempt_is_reached_once_it_has() {
    with_each_engine(|| {
        let far = support::peer("far", &[], far_host);
        let _links = support::link_to_far_host(&far);
        let (address, node) = (far.recv(), Node::start("near"));
        shell("ip route delete 10.9.0.0/24");
        node.connect(&address, Duration::from_secs(1)).unwrap_err();
        shell("ip route add 10.9.0.0/24 dev rail0");
        node.connect(&address, PATIENCE).unwrap();
    });
}
