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

fn open_addresses() -> Vec<String> {
    let mut addresses: Vec<_> = listening().iter().map(|at| at.ip().to_string()).collect();
    addresses.sort();
    addresses.dedup();
    addresses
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
fn ports_open_only_on_the_networks_that_were_listened_on_or_dialled() {
    fn body() {
        on_a_host_with_two_cards();
        run(async {
            let exchange = build(builder("consumer")).await;
            assert_eq!(open_addresses(), [""; 0]);
            let mut producers = Vec::new();
            for (ip, open) in [
                ("127.0.0.1", &["127.0.0.1"][..]),
                ("10.9.1.1", &["10.9.1.1", "127.0.0.1"]),
                ("10.9.0.1", &["10.9.0.1", "10.9.1.1", "127.0.0.1"]),
            ] {
                let child = support::peer("producer", &[], offering);
                child.send(ip);
                let peer = exchange.connect(child.recv_string()).await.unwrap();
                let blocks = exchange.pull([&peer], "r", lease(&exchange, &[0])).await;
                pattern::check(1, &blocks.unwrap().to_vec());
                assert_eq!(open_addresses(), open);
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
