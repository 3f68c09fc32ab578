//! Both engines on the networks that clusters have, with no setting unless a test says so.
//!
//! The server, the client and the router are network namespaces. A layout is a script that runs on
//! the router, in which `server` and `client` run a command on those hosts.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::time::Instant;
use std::{env, fs, thread};

use serde_json::Value;
use support::{Env, provokes_row};

use super::*;

const FUNCTIONS: &str = r#"
server() { nsenter -t $SERVER -n "$@"; }
client() { nsenter -t $CLIENT -n "$@"; }
router() { "$@"; }
# address HOST DEVICE ADDRESS
address() { case $3 in *:*) $1 ip address add $3 dev $2 nodad;; *) $1 ip address add $3 dev $2;; esac; }
# wire HOST DEVICE HOST DEVICE
wire() {
    ip link add $2 netns $(pid $1) type veth peer name $4 netns $(pid $3)
    $1 ip link set $2 up; $3 ip link set $4 up
}
pid() { case $1 in server) echo $SERVER;; client) echo $CLIENT;; router) echo $$;; esac; }
# The hosts share a link, on which the server is 10.9.0.1.
direct() { wire server eth0 client eth0; address server eth0 10.9.0.1/24; address client eth0 10.9.0.2/24; }
# The server is 10.9.0.1 and the client 192.168.7.2, on either side of the router.
routed() {
    wire server eth0 router out; address server eth0 10.9.0.1/24; address router out 10.9.0.254/24
    wire client eth0 router lan; address client eth0 192.168.7.2/24; address router lan 192.168.7.1/24
    server ip route add default via 10.9.0.254; client ip route add default via 192.168.7.1
    echo 1 >/proc/sys/net/ipv4/ip_forward
}
# rule HOST TYPE HOOK RULE
rule() { $1 nft "add table inet t; add chain inet t $3 { type $2 hook $3 priority 0; }; add rule inet t $3 $4"; }
# only HOST PORTS: other hosts can connect to no other port.
only() { rule $1 filter input "iifname != lo tcp flags == syn tcp dport != { $2 } drop"; }
"#;

const ANY: &str = "0.0.0.0:7000";
const SERVER: &str = "10.9.0.1:7000";
const PROXY: &str = "192.168.7.1:80";
const OWN_PORTS: Env = &[("UCX_NET_DEVICES", "eth0")];

struct Cluster {
    server: support::Peer,
    client: support::Peer,
}

impl Cluster {
    fn new(layout: &str) -> Self {
        Self::with([&[], &[]], layout)
    }

    fn with([server, client]: [Env; 2], layout: &str) -> Self {
        let server = support::peer("server", server, host);
        let client = support::peer("client", client, host);
        for (host, other) in [(&server, &client), (&client, &server)] {
            host.send(other.id().to_string());
            host.expect("apart");
        }
        let cluster = Self { server, client };
        cluster.change(layout);
        cluster
    }

    fn change(&self, script: &str) {
        let (server, client) = (self.server.id(), self.client.id());
        // A link carries nothing for a moment after it is set up.
        let settle = "for _ in $(seq 3000); do
            { ip link; server ip link; client ip link; } | grep -q 'eth.*NO-CARRIER' || break; sleep 0.02
        done";
        shell(&format!(
            "SERVER={server} CLIENT={client}\n{FUNCTIONS}\n{script}\n{settle}"
        ));
    }

    fn start(&self, listen: &str) -> &Self {
        self.server.send(format!("start {listen}"));
        self.client.send("start ");
        self.server.expect("");
        self.client.expect("");
        self
    }

    /// The error, or nothing.
    fn connect(&self, addr: &str) -> String {
        self.client.send(format!("connect {addr}"));
        self.client.recv_string()
    }

    /// Has the client pull and push, and returns the transport.
    fn transfer(&self, key: &str) -> String {
        self.server.send(format!("serve {key}"));
        self.client.send(format!("use {key}"));
        let transport = self.client.recv_string();
        self.server.expect("");
        assert!(transport.contains("tcp"), "{transport}");
        transport
    }

    fn works(&self, addr: &str) -> String {
        assert_eq!(self.connect(addr), "");
        self.transfer(addr)
    }

    fn fails(&self, addr: &str, names: &[&str]) -> String {
        let error = self.connect(addr);
        for name in [addr].iter().chain(names) {
            assert!(error.contains(name), "{error:?} does not name {name}");
        }
        error
    }

    /// The report of `xferguard doctor --peer` on the client's host.
    fn doctor(&self, addr: &str) -> Value {
        self.client.send(format!("doctor {addr}"));
        serde_json::from_slice(&self.client.recv()).unwrap()
    }

    /// Returns the error and the remedy.
    fn doctor_fails(&self, addr: &str, step: &str, names: &[&str]) -> String {
        let report = self.doctor(addr);
        let text = format!("{} {}", report["error"], report["remedy"]);
        let is_named = names.iter().all(|name| text.contains(name));
        assert!(report["failed_step"] == step && is_named, "{report}");
        text
    }
}

/// Passes on the connections to [`PROXY`], and shows `tamper` what passes.
fn start_proxy(tamper: fn(&mut [u8])) {
    let listener = TcpListener::bind(PROXY).unwrap();
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let server = TcpStream::connect(SERVER).unwrap();
            let back = (server.try_clone().unwrap(), client.try_clone().unwrap());
            for (mut from, mut to) in [(client, server), back] {
                thread::spawn(move || {
                    let mut bytes = [0; 8192];
                    while let Ok(len @ 1..) = from.read(&mut bytes) {
                        tamper(&mut bytes[..len]);
                        _ = to.write_all(&bytes[..len]);
                    }
                    _ = to.shutdown(Shutdown::Both);
                });
            }
        }
    });
}

/// A host of its own, which does as its parent says.
fn host(parent: Channel) {
    // SAFETY: the call takes no pointers.
    let apart = unsafe { libc::unshare(libc::CLONE_NEWNET | libc::CLONE_NEWNS) };
    assert_eq!(apart, 0);
    // UCX finds its devices in /sys, and tells hosts apart by their boot ids.
    shell(
        "mount --make-rprivate /; mount -t sysfs sysfs /sys; ip link set lo up
         mount -t tmpfs tmpfs /dev/shm; cat /proc/sys/kernel/random/uuid >/dev/shm/boot
         mount --bind /dev/shm/boot /proc/sys/kernel/random/boot_id",
    );
    // Nor may it map the other's memory.
    shell(&format!(
        "mount -t tmpfs tmpfs /proc/{}",
        parent.recv_string()
    ));
    if let Ok(hosts) = env::var("HOSTS") {
        fs::write("/dev/shm/hosts", hosts).unwrap();
        shell("mount --bind /dev/shm/hosts /etc/hosts");
    }
    parent.send("apart");
    let seconds =
        |name| env::var(name).map_or(PATIENCE, |it| Duration::from_secs(it.parse().unwrap()));
    let ids = Vec::from_iter(0..BLOCKS as u32 / 2);
    let others = Vec::from_iter(BLOCKS as u32 / 2..BLOCKS as u32);
    run(async {
        let (mut exchanges, mut peers) = (Vec::new(), Vec::new());
        loop {
            let order = parent.recv_string();
            let (verb, argument) = order.split_once(' ').unwrap();
            let (pulled, pushed) = (format!("pull {argument}"), format!("push {argument}"));
            let mut answer = String::new();
            match (verb, exchanges.last(), peers.last()) {
                ("start", ..) => {
                    let builder = match argument.parse::<SocketAddr>() {
                        Ok(addr) => builder("server").listen(addr),
                        Err(_) => builder("client"),
                    };
                    let builder = builder.timeout(seconds("DEADLINE"));
                    exchanges.push(build(builder.heartbeat(BRIEF, seconds("SILENCE"))).await);
                }
                ("connect", Some(exchange), _) => {
                    let (started, deadline) = (Instant::now(), seconds("DEADLINE"));
                    match exchange.connect(argument).await {
                        Ok(peer) => peers.push(peer),
                        Err(error) => answer = error.to_string(),
                    }
                    let is_the_deadline = answer.contains(&format!("within {deadline:?}"));
                    assert!(is_the_deadline || started.elapsed() < deadline, "{answer}");
                }
                ("doctor", ..) => {
                    let timeout = seconds("DEADLINE").as_secs();
                    let options = format!("--peer {argument} --timeout {timeout}");
                    answer = crate::doctor::report(&[], &options).to_string();
                }
                ("serve", Some(exchange), _) => {
                    let offer = exchange.offer(&pulled, filled(exchange, &ids, 1));
                    let receive = exchange.receive(&pushed, lease(exchange, &others));
                    let (offered, blocks) = tokio::join!(offer, receive);
                    offered.unwrap();
                    pattern::check(2, &blocks.unwrap().to_vec());
                    all_free(exchange).await;
                }
                ("use", Some(exchange), Some(peer)) => {
                    let blocks = exchange.pull([peer], &pulled, lease(exchange, &ids)).await;
                    pattern::check(1, &blocks.unwrap().to_vec());
                    let blocks = filled(exchange, &others, 2);
                    exchange.push(peer, &pushed, blocks).await.unwrap();
                    all_free(exchange).await;
                    answer = peer.route().unwrap().transport().into();
                }
                ("await", _, Some(peer)) => {
                    let is_due = || peer.route().is_some() == (argument == "link");
                    support::eventually_async(&order, is_due).await;
                }
                _ => panic!("{order}"),
            }
            parent.send(answer);
        }
    });
}

macro_rules! layouts {
    ($($(#[$doc:meta])* fn $name:ident() $body:block)*) => {$(
        $(#[$doc])*
        #[test]
        fn $name() {
            for engine in ["ucx", "nixl"] {
                support::in_network_namespace(&[("ENGINE", engine), (TOKEN, "secret")], || {
                    // SAFETY: the process has one thread.
                    unsafe { env::remove_var("UCX_NET_DEVICES") };
                    $body
                });
            }
        }
    )*};
}

layouts! {
    fn a_service_address_and_a_masquerade() {
        let cluster = Cluster::new(
            "routed
             rule router nat prerouting 'ip daddr 10.96.0.10 tcp dport 80 dnat ip to 10.9.0.1:7000'",
        );
        cluster.start(ANY).works("10.96.0.10:80");
        cluster.change("rule router nat postrouting 'oifname out masquerade random'");
        cluster.works(SERVER);
    }

    /// Each container is behind its own host, so both have the same address.
    fn a_published_port_between_containers_with_one_address() {
        let cluster = Cluster::new(
            "wire server eth0 router out; wire client eth0 router lan
             address router out 172.17.0.1/24; address router lan 172.18.0.1/24
             address server eth0 172.17.0.2/32; address client eth0 172.17.0.2/32
             address client eth0 172.18.0.2/24
             server ip route add default via 172.17.0.1 dev eth0 onlink
             client ip route add default via 172.18.0.1 src 172.18.0.2
             echo 1 >/proc/sys/net/ipv4/ip_forward
             rule router nat prerouting 'tcp dport 30700 dnat ip to 172.17.0.2:7000'
             rule router nat postrouting masquerade
             rule router filter forward 'tcp flags == syn tcp dport != 7000 drop'",
        );
        cluster.start(ANY).works("172.18.0.1:30700");
    }

    fn a_service_that_spreads_connections_over_servers() {
        let cluster = Cluster::new(
            "routed
             rule router nat prerouting 'tcp dport 80 dnat ip to 10.9.0.1:numgen inc mod 2 map { 0: 7000, 1: 7001 }'",
        );
        // The client's first connection reaches the last that was started.
        cluster.start("0.0.0.0:7001").start(ANY).works("10.96.0.10:80");
    }

    /// As Docker's proxy, a service mesh or `ssh -L` has it, with no route between the hosts.
    fn a_proxy() {
        let cluster = Cluster::new("routed; echo 0 >/proc/sys/net/ipv4/ip_forward");
        start_proxy(|_| {});
        cluster.start(ANY).works(PROXY);
        assert_eq!(cluster.doctor(PROXY)["verified"], true);
    }

    fn second_addresses_and_labels() {
        let cluster = Cluster::new(
            "wire server eth0 client eth0
             address server eth0 10.7.0.1/24; address client eth0 10.8.0.2/24
             server ip address add 10.9.0.1/24 dev eth0 label eth0:1; address client eth0 10.9.0.2/24",
        );
        let transport = cluster.start(SERVER).works(SERVER);
        assert!(["tcp/eth0", "tcp"].contains(&&*transport), "{transport}");
    }

    /// UCX leaves out bridges, link-local addresses and all but one address of `lo`.
    fn addresses_on_a_bridge_on_loopback_and_of_link_scope() {
        let cluster = Cluster::new(
            "wire server eth0 client eth0; address client eth0 10.9.0.2/24
             server ip link add br0 type bridge; server ip link set eth0 master br0
             server ip link set br0 up; address server br0 10.9.0.1/24
             address server lo 10.200.0.1/32; client ip route add 10.200.0.1 via 10.9.0.1
             address server br0 169.254.7.1/24; address client eth0 169.254.7.2/24",
        );
        cluster.start(ANY);
        for addr in [SERVER, "10.200.0.1:7000", "169.254.7.1:7000"] {
            cluster.works(addr);
        }
    }

    /// As Calico and Cilium make them, on an overlay that has a smaller MTU.
    fn pods_with_host_routes() {
        let cluster = Cluster::new(
            "wire server eth0 router out; wire client eth0 router lan
             address server eth0 10.9.0.1/32; address client eth0 10.244.3.7/32
             address router out 10.0.0.1/32; address router lan 10.0.0.1/32
             for host in server client; do $host ip route add default via 10.0.0.1 dev eth0 onlink; done
             ip route add 10.9.0.1 dev out mtu 1400; ip route add 10.244.3.7 dev lan mtu 1400
             echo 1 >/proc/sys/net/ipv4/ip_forward",
        );
        cluster.start(ANY).works(SERVER);
    }

    fn a_firewalled_second_card_and_equal_docker_addresses() {
        let cluster = Cluster::new(
            "direct; wire server eno1 client eno1
             address server eno1 198.51.100.1/24; address client eno1 198.51.100.2/24
             for host in server client; do
                 rule $host filter input 'iifname eno1 drop'
                 wire $host docker0 $host container; address $host docker0 172.17.0.1/16
             done",
        );
        cluster.start(ANY).works(SERVER);
    }

    fn ipv6_alone() {
        let cluster = Cluster::new(
            "wire server eth0 client eth0
             address server eth0 fd00:9::1/64; address client eth0 fd00:9::2/64",
        );
        cluster.start("[::]:7000").works("[fd00:9::1]:7000");
    }

    fn both_families_of_which_one_may_lead_nowhere() {
        let hosts = [("HOSTS", "fd00:9::1 prefill\n10.9.0.1 prefill\n")];
        let layout = "direct; address server eth0 fd00:9::1/64; address client eth0 fd00:9::2/64";
        let cluster = Cluster::with([&[], &hosts], layout);
        cluster.start("[::]:7000").works("[fd00:9::1]:7000");
        for family in ["ipv6", "ipv4"] {
            cluster.change(&format!(
                "server nft flush ruleset
                 rule server filter input 'iifname eth0 meta nfproto {family} tcp flags == syn drop'"
            ));
            assert_eq!(cluster.connect("prefill:7000"), "");
            cluster.transfer(family);
        }
    }

    fn one_open_port() {
        let cluster = Cluster::new("direct; only server 7000; only client 1");
        cluster.start(ANY).works(SERVER);
    }

    fn a_network_that_comes_up_late() {
        let cluster = Cluster::new("");
        cluster.start(ANY).fails(SERVER, &["unreachable"]);
        cluster.doctor_fails(SERVER, "control port", &["unreachable", "routes"]);
        cluster.fails("prefill.invalid:7000", &["lookup"]);
        cluster.doctor_fails("prefill.invalid:7000", "name", &["name server"]);
        cluster.change("direct");
        cluster.works(SERVER);
    }

    fn a_client_whose_address_changes() {
        let cluster = Cluster::with([&[("SILENCE", "4")]; 2], "direct");
        cluster.start(ANY).works(SERVER);
        cluster.change("client ip address flush dev eth0");
        cluster.client.send("await loss");
        cluster.client.expect("");
        cluster.change("address client eth0 10.9.0.3/24");
        cluster.client.send("await link");
        cluster.client.expect("");
        cluster.transfer("again");
    }

    fn named_devices_on_either_side_and_a_range_of_ports() {
        let range = ("UCX_TCP_PORT_RANGE", "7100-7199");
        let (named, plain): (Env, Env) = (&[OWN_PORTS[0], range], &[range]);
        for sides in [[named, plain], [plain, named]] {
            let layout = "direct; only server 7000,7100-7199; only client 7100-7199";
            Cluster::with(sides, layout).start(ANY).works(SERVER);
        }
    }

    fn named_devices_with_a_service_address_and_with_ipv6() {
        let cluster = Cluster::with(
            [OWN_PORTS; 2],
            "routed; address server eth0 10.9.0.7/24
             rule router nat prerouting 'tcp dport 80 dnat ip to 10.9.0.7:7000'",
        );
        cluster.start(ANY).works("10.96.0.10:80");
        let cluster = Cluster::with(
            [OWN_PORTS; 2],
            "wire server eth0 client eth0
             address server eth0 fd00:9::1/64; address client eth0 fd00:9::2/64",
        );
        cluster.start("[::]:7000").works("[fd00:9::1]:7000");
    }

    fn a_closed_or_filtered_port_is_named() {
        let cluster = Cluster::with([&[], &[("DEADLINE", "1")]], "direct; only server 1");
        let error = cluster.start(ANY).fails(SERVER, &["firewall"]);
        provokes_row("or a firewall drops the connection", error);
        cluster.doctor_fails(SERVER, "control port", &["within 1s", "firewall"]);
        let cluster = Cluster::new("direct");
        cluster.start("127.0.0.1:7000").fails(SERVER, &["refused"]);
        cluster.doctor_fails(SERVER, "control port", &["refused", "nothing listens"]);
    }

    fn a_limit_of_one_connection_is_named() {
        let cluster = Cluster::new(
            "direct
             rule server filter input 'tcp flags == syn tcp dport 7000 numgen inc mod 1000 != 0 reject with tcp reset'",
        );
        let error = cluster.start(ANY).fails(SERVER, &["further connection to 10.9.0.1:7000"]);
        provokes_row("for data, does not get through", error);
        cluster.change(
            "server nft flush ruleset
             rule server filter input 'tcp flags == syn numgen inc mod 1000 > 1 reject with tcp reset'",
        );
        cluster.doctor_fails(SERVER, "data connection", &["six connections"]);
    }

    fn a_service_that_never_picks_the_same_server_again_is_named() {
        let cluster = Cluster::new(
            "routed
             rule router nat prerouting 'tcp dport 80 numgen inc mod 10000 0 dnat ip to 10.9.0.1:7000'
             rule router nat prerouting 'tcp dport 80 dnat ip to 10.9.0.1:7001'",
        );
        cluster.start("0.0.0.0:7001").start(ANY);
        let error = cluster.fails("10.96.0.10:80", &["10.96.0.10:80", "load balancer"]);
        provokes_row("reached other servers", error);
    }

    /// The router has a smaller MTU towards one host, and its ICMP messages about that are lost.
    fn a_black_hole_for_large_packets_is_named() {
        let layout = "routed; rule router filter output 'icmp type destination-unreachable drop'";
        let cluster = Cluster::with([&[], &[("DEADLINE", "1")]], layout);
        cluster.start(ANY);
        for (to_client, to_server) in [(1400, 1500), (1500, 1400)] {
            cluster.change(&format!(
                "ip route replace 192.168.7.0/24 dev lan mtu lock {to_client}
                 ip route replace 10.9.0.0/24 dev out mtu lock {to_server}"
            ));
            // On a loaded machine, the deadline may pass at an earlier step.
            let mut error = String::new();
            support::eventually("the MTU is blamed", || {
                error = cluster.fails(SERVER, &[]);
                error.contains("MTU")
            });
            provokes_row("answers small packets and not large ones", error);
            support::eventually("doctor blames the MTU", || {
                let report = cluster.doctor(SERVER);
                report["failed_step"] == "data connection"
                    && report["remedy"].to_string().contains("lower the MTU")
            });
        }
    }

    fn doctor_names_a_network_that_cuts_or_changes_data() {
        let cluster = Cluster::new("routed");
        start_proxy(|bytes| {
            for index in [1000_u64, 2000, 3000] {
                let word = index.wrapping_mul(0x9e37_79b9_7f4a_7c15).to_le_bytes();
                relay::find(bytes, &word).inspect(|&at| bytes[at] ^= 1);
            }
        });
        let error = cluster.start(ANY).doctor_fails(PROXY, "verified transfer", &[]);
        provokes_row("are not those that were sent", error);
        cluster.change("rule router filter forward 'ct bytes > 100000 reject with tcp reset'");
        cluster.doctor_fails(SERVER, "verified transfer", &["data stops"]);
    }

    fn named_devices_behind_a_firewall_are_named() {
        let env: Env = &[OWN_PORTS[0], ("SILENCE", "2")];
        let cluster = Cluster::with([env; 2], "direct; only server 7000; only client 1");
        cluster.start(ANY).fails(SERVER, &["UCX_NET_DEVICES=eth0", "UCX_TCP_PORT_RANGE"]);
        cluster.doctor_fails(SERVER, "data connection", &["UCX_NET_DEVICES=eth0"]);
    }

    fn a_named_device_that_leads_elsewhere_is_named() {
        let env: Env = &[("UCX_NET_DEVICES", "lo"), ("SILENCE", "2")];
        let cluster = Cluster::with([env, &env[1..]], "direct");
        let error = cluster.start(ANY).fails(SERVER, &["the peer has set UCX_NET_DEVICES", "beyond loopback"]);
        provokes_row("but the engines have not connected", error);
    }

    fn named_devices_of_two_families_are_named() {
        let v4: Env = &[OWN_PORTS[0], ("SILENCE", "2")];
        let v6: Env = &[v4[0], v4[1], ("UCX_TCP_AF_PRIO", "inet6")];
        let cluster = Cluster::with([v6, v4], "direct; address server eth0 fd00:9::1/64");
        let error = cluster.start(ANY).fails(SERVER, &["UCX_NET_DEVICES"]);
        match env::var("ENGINE").unwrap().as_str() {
            "ucx" => provokes_row("one side's UCX is at", error),
            _ => provokes_row("the two share no transport", error),
        }
    }
}
