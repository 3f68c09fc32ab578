//! What others can see of a worker's process: its children, other hosts and stray callers.

use std::fs;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::process::{Command, Stdio};
use std::time::Duration;

use support::{PATIENCE, Probe, shell};
use ucx::*;

use crate::common::*;

#[test]
fn a_child_process_does_not_hide_its_parents_death() {
    support::on_loopback(&[("UCX_TLS", "tcp")], || {
        let mut owner = support::peer("owner", &[], |parent| {
            let server = Server::new(worker(), Layout::paged(4, BLOCK));
            server.contact.send(|bytes| parent.send(bytes));
            parent.expect("spawn");
            // It reads the channel, and so lives until the test ends.
            let child = Command::new("cat").stdout(Stdio::null()).spawn();
            parent.send(child.unwrap().id().to_string());
            std::thread::sleep(PATIENCE);
        });
        let contact = Contact::receive(|| owner.recv());
        let deaf = builder()
            .heartbeat(Duration::MAX, Duration::MAX)
            .build()
            .unwrap();
        let endpoints = LINKS.map(|link| contact.connect(&deaf, link));
        owner.send("spawn");
        let child = owner.recv_string().parse().unwrap();
        owner.kill();
        for endpoint in endpoints {
            assert_eq!(
                endpoint.lost().timeout(PATIENCE).wait().kind(),
                ErrorKind::PeerLost
            );
        }
        assert!(Probe::of(child).descriptors() > 0);
    });
}

#[test]
fn stray_callers_of_a_listener_are_hung_up_on_and_never_reach_ucx() {
    support::on_loopback(&[], || {
        let server = worker();
        let listener = server.listen(any_port()).unwrap();
        let probes: [&[u8]; 7] = [
            b"GET /healthz HTTP/1.1\r\nHost: node\r\nUser-Agent: kube-probe/1.30\r\n\r\n",
            b"SSH-2.0-OpenSSH_9.2\r\n",
            b"help\r\n",
            &[0; 16],
            &[0; 64],
            &[0xff; 16],
            &[&[1][..], &[0; 63]].concat(),
        ];
        for probe in probes {
            let mut caller = TcpStream::connect(listener.local_addr()).unwrap();
            caller.set_read_timeout(Some(PATIENCE)).unwrap();
            caller.write_all(probe).unwrap();
            match caller.read(&mut [0]) {
                Ok(len) => assert_eq!(len, 0),
                Err(error) => assert_eq!(error.kind(), std::io::ErrorKind::ConnectionReset),
            }
        }
        let connect = worker().connect(listener.local_addr());
        let first = listener.accept().wait().unwrap().accept();
        assert!(connect.wait().is_ok() && first.wait().is_ok());
    });
}

/// The ports that listen on 10.9.0.1.
fn outer_ports() -> Vec<u16> {
    let table = fs::read_to_string("/proc/self/net/tcp").unwrap();
    let port = |line: &str| {
        let fields = Vec::from_iter(line.split_whitespace());
        let port = fields[1]
            .strip_prefix("0100090A:")
            .filter(|_| fields[3] == "0A")?;
        u16::from_str_radix(port, 16).ok()
    };
    table.lines().filter_map(port).collect()
}

/// A host at the other end of a link, which says whether it can connect to a port.
fn other_host() -> support::Peer {
    let host = support::peer("other host", &[], |parent| {
        // SAFETY: the call takes no pointer.
        assert_eq!(unsafe { libc::unshare(libc::CLONE_NEWNET) }, 0);
        parent.send(std::process::id().to_string());
        parent.expect("linked");
        shell("ip addr add 10.9.0.2/24 dev far; ip link set far up");
        parent.send("up");
        loop {
            let address: SocketAddr = parent.recv_string().parse().unwrap();
            parent.send([TcpStream::connect_timeout(&address, BRIEF * 3)
                .is_ok()
                .into()]);
        }
    });
    let id = host.recv_string();
    shell(&format!(
        "ip link add near type veth peer name far netns {id}; \
         ip addr add 10.9.0.1/24 dev near; ip link set near up"
    ));
    host.send("linked");
    host.expect("up");
    host
}

#[test]
fn other_hosts_reach_no_port_of_a_worker_that_has_only_used_loopback() {
    support::in_network_namespace(&[("UCX_TLS", "tcp")], || {
        // UCX finds its devices in sysfs.
        // SAFETY: the call takes no pointer.
        assert_eq!(unsafe { libc::unshare(libc::CLONE_NEWNS) }, 0);
        shell("mount --make-rprivate /; mount -t sysfs sysfs /sys");
        let host = other_host();
        let reaches = |port| {
            host.send(format!("10.9.0.1:{port}"));
            host.recv() == [1]
        };
        let control = std::net::TcpListener::bind("10.9.0.1:0").unwrap();
        support::eventually("the link is up", || {
            reaches(control.local_addr().unwrap().port())
        });
        drop(control);
        let context = Context::builder().devices(["all"]).build().unwrap();
        let openings: [fn(&Worker); 3] = [
            |worker| drop(worker.address()),
            |worker| drop(worker.listen("0.0.0.0:0".parse().unwrap())),
            |worker| drop(worker.connect("10.9.0.2:1".parse().unwrap())),
        ];
        let client = context.worker().build().unwrap();
        for open in openings {
            let others = outer_ports();
            let server = context.worker().build().unwrap();
            let port = outer_ports()
                .into_iter()
                .find(|port| !others.contains(port))
                .unwrap();
            let (from, to) = pair(&client, &server);
            drop(from.send(7, vec![0; 2 << 20]));
            to.receive(7).timeout(PATIENCE).wait().unwrap();
            assert!(!reaches(port));
            open(&server);
            support::eventually("the port opens", || reaches(port));
        }
    });
}

#[test]
fn a_worker_that_may_not_filter_hangs_up_on_other_hosts_until_it_gives_its_address() {
    support::in_network_namespace(&[("UCX_TLS", "tcp"), ("UCX_NET_DEVICES", "rail0")], || {
        let mut far = support::peer("far", &[], |parent| {
            support::become_far_host(&parent);
            let port = parent.recv_string().parse().unwrap();
            // An earlier kernel lets anyone filter, and then nothing answers.
            if let Ok(mut socket) = std::net::TcpStream::connect_timeout(&port, 10 * BRIEF) {
                assert_eq!(std::io::Read::read(&mut socket, &mut [0]).unwrap(), 0);
            }
            parent.send("kept out");
            let address = Address::from_bytes(&parent.recv()).unwrap();
            let worker = Context::new().unwrap().worker().build().unwrap();
            worker.connect_to(&address).wait().unwrap();
        });
        let _devices = support::link_to_far_host(&far);
        // As on a load balancer's host, where a socket can have another host's address.
        fs::write("/proc/sys/net/ipv4/ip_nonlocal_bind", "1").unwrap();
        let (mut header, none) = ([0x2008_0522_u32, 0], [[0_u32; 3]; 2]);
        // SAFETY: these are the layouts of the call's third version. It drops every capability.
        let dropped = unsafe { libc::syscall(libc::SYS_capset, &mut header, &none) };
        assert_eq!(dropped, 0);
        let worker = Context::new().unwrap().worker().build().unwrap();
        far.send(worker.contact().1[0].to_string());
        far.expect("kept out");
        far.send(worker.address().unwrap().to_bytes());
        far.join();
    });
}
