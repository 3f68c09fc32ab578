//! Which ports an exchange opens when nothing says so.

use std::net::IpAddr;

use super::*;

/// Has two network cards, and no `UCX_NET_DEVICES`.
fn on_a_host_with_two_cards() {
    // SAFETY: the process has one thread so far, and the strings end in a NUL.
    unsafe {
        std::env::remove_var("UCX_NET_DEVICES");
        // UCX finds its devices in /sys.
        assert_eq!(libc::unshare(libc::CLONE_NEWNS), 0);
        let sysfs = c"sysfs".as_ptr();
        let mounted = libc::mount(sysfs, c"/sys".as_ptr(), sysfs, 0, std::ptr::null());
        assert_eq!(mounted, 0);
    }
    shell(
        "for n in 0 1; do
           ip link add eth$n type veth peer name far$n; ip address add 10.9.$n.1/24 dev eth$n
           ip link set eth$n up; ip link set far$n up
         done",
    );
}

/// Where anything listens beyond loopback.
fn open_ports() -> Vec<String> {
    let outside = listening().into_iter().filter(|at| !at.ip().is_loopback());
    let mut ports = Vec::from_iter(outside.map(|at| at.to_string()));
    ports.sort();
    ports
}

fn offering(parent: Channel) {
    run(async {
        let ip: IpAddr = parent.recv_string().parse().unwrap();
        let exchange = build(builder("producer").listen((ip, 0))).await;
        parent.send(exchange.local_addr().unwrap().to_string());
        exchange
            .offer("r", filled(&exchange, &[0], 1))
            .await
            .unwrap();
        parent.recv();
    });
}

#[test]
fn no_port_but_the_one_listened_on_is_open_beyond_loopback() {
    fn body() {
        on_a_host_with_two_cards();
        run(async {
            let exchange = build(builder("consumer")).await;
            assert_eq!(listening(), []);
            let (mut producers, mut open) = (Vec::new(), Vec::new());
            for ip in ["127.0.0.1", "0.0.0.0", "10.9.1.1"] {
                let child = support::peer("producer", &[], offering);
                child.send(ip);
                let addr = child.recv_string();
                let peer = exchange
                    .connect(addr.replace("0.0.0.0", "10.9.0.1"))
                    .await
                    .unwrap();
                open.extend((ip != "127.0.0.1").then_some(addr));
                let blocks = exchange.pull([&peer], "r", lease(&exchange, &[0])).await;
                pattern::check(1, &blocks.unwrap().to_vec());
                assert_eq!(open_ports(), open);
                producers.push(child);
            }
            drop(producers);
            exchange.shutdown(PATIENCE).await.unwrap();
            support::eventually_async("the ports close", || listening().is_empty()).await;
        });
    }
    for engine in ["ucx", "nixl"] {
        support::in_network_namespace(&[("ENGINE", engine), (TOKEN, "secret")], body);
    }
}
