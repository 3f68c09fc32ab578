//! NIXL's own Python agent, in both roles. Its listener binds every interface, and its etcd has
//! fixed ports, so each test has a network namespace to itself.

use std::io::{PipeWriter, Write};

use nixl::{
    Access, Agent, Announcement, Directory, ErrorKind, Export, Exposed, Layout, Location,
    MetadataListener, Peer, Registration, RemoteKey, Wait,
};
use support::{PATIENCE, Process, in_network_namespace, pattern};

use crate::exchange::{Etcd, any_port};
use crate::rig::*;

const BLOCKS: usize = 4;
const PORT: u16 = 5555;

/// The Python agent, and an agent of this crate with one exported pool.
struct Pair {
    python: Process,
    input: PipeWriter,
    commands: usize,
    memory: usize,
    agent: Agent,
    local: Registration<Exposed>,
    export: Export,
}

impl Pair {
    fn start(port: u16, etcd: Option<&Etcd>) -> Self {
        let (mut command, (output, input)) = (support::python(), std::io::pipe().unwrap());
        command
            .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/agent.py"))
            .arg(port.to_string())
            .stdin(output);
        command.envs(etcd.map(|etcd| ("NIXL_ETCD_ENDPOINTS", format!("http://{}", etcd.address))));
        let agent = builder("rust", CMA).build().unwrap();
        let local = exposed(&agent, BLOCKS);
        let export = local.export(Access::ReadWrite).unwrap();
        let mut pair = Self {
            python: Process::spawn("python", command),
            input,
            commands: 0,
            memory: 0,
            agent,
            local,
            export,
        };
        pair.allocate();
        pair
    }

    fn tell(&mut self, command: &str) -> String {
        writeln!(self.input, "{command}").unwrap();
        self.commands += 1;
        self.python.wait_for_line(&format!("{}> ", self.commands))
    }

    fn allocate(&mut self) {
        self.memory = self
            .tell(&format!("allocate {}", BLOCKS * BLOCK))
            .parse()
            .unwrap();
    }

    fn metadata(&self) -> Vec<u8> {
        self.agent.raw_metadata([&self.export]).unwrap()
    }

    fn connect(&self, metadata: &[u8]) -> Peer {
        // SAFETY: the Python agent made it, and it came over loopback.
        unsafe { self.agent.connect_raw(metadata) }
            .timeout(PATIENCE)
            .wait()
            .unwrap()
    }

    fn import(&self, peer: &Peer) -> nixl::Result<RemoteKey> {
        // SAFETY: the Python agent keeps its memory registered for as long as it lives.
        unsafe { peer.import_raw(Layout::paged(BLOCKS, BLOCK), Location::Host, &[self.memory]) }
    }

    /// Each side reads, writes and notifies the other.
    fn exercise(&mut self, peer: &Peer) {
        assert_eq!((peer.name(), peer.incarnation()), ("python", None));
        let (remote, size) = (self.import(peer).unwrap(), BLOCKS * BLOCK);
        let counting = Vec::from_iter((0..size).map(|index| (index % 251) as u8));
        let read = peer
            .read(vec![0; 2 * BLOCK], remote.blocks(&[3, 0]).unwrap())
            .notify([1])
            .wait()
            .unwrap();
        assert!(read == [&counting[3 * BLOCK..], &counting[..BLOCK]].concat());
        let written = peer
            .write(pattern::bytes(1, size), remote.slice(0..size).unwrap())
            .notify([2])
            .wait()
            .unwrap();
        assert!(self.tell("contents") == hex(&written));
        peer.notify([0, 0xFF]).wait().unwrap();
        assert_eq!(
            kind(
                peer.pull(
                    self.local.lease(&[0]).unwrap(),
                    remote.blocks(&[0]).unwrap()
                )
                .wait()
            ),
            ErrorKind::Unsupported
        );

        let mut notifications = self.agent.notifications();
        let mut notified = |bytes: &[u8]| {
            let notification = notifications.receive().wait().unwrap();
            assert_eq!(
                (notification.sender(), notification.data()),
                ("python", bytes)
            );
        };
        let mut lease = self.local.lease_all().unwrap();
        self.tell(&format!("transfer WRITE {}", address(&self.local)));
        notified(b"WRITE");
        pattern::check(1, &lease.to_vec());
        lease.write(0, &pattern::bytes(2, size)).unwrap();
        self.tell(&format!("transfer READ {}", address(&self.local)));
        notified(b"READ");
        assert!(self.tell("contents") == hex(&lease.to_vec()));
        self.tell("notify 00ff00");
        notified(&[0, 0xFF, 0]);

        // A heartbeat would come before the last of these.
        catch_up(&self.agent);
        peer.notify([3]).wait().unwrap();
        assert_eq!(self.tell("notifications 4"), "01,02,00ff,03");
    }
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn unhex(text: &str) -> Vec<u8> {
    (0..text.len())
        .step_by(2)
        .map(|index| u8::from_str_radix(&text[index..index + 2], 16).unwrap())
        .collect()
}

#[test]
fn python_and_rust_transfer_with_metadata_passed_by_hand() {
    for tls in [CMA, TCP] {
        in_network_namespace(&[("UCX_TLS", tls)], || {
            let mut pair = Pair::start(0, None);
            pair.tell(&format!("load {}", hex(&pair.metadata())));
            let metadata = unhex(&pair.tell("metadata"));
            let peer = pair.connect(&metadata);
            pair.exercise(&peer);

            pair.allocate();
            assert_eq!(kind(pair.import(&peer)), ErrorKind::OutOfRange);
            // SAFETY: the Python agent has just made it.
            unsafe { peer.load_raw(&unhex(&pair.tell("metadata"))) }.unwrap();
            let remote = pair.import(&peer).unwrap();
            assert_eq!(
                peer.read(vec![0; 3], remote.slice(250..253).unwrap())
                    .wait()
                    .unwrap(),
                [250, 0, 1]
            );

            // SAFETY: its framing is broken, so it never reaches NIXL.
            let truncated = unsafe { pair.agent.connect_raw(&metadata[..metadata.len() - 1]) };
            assert_eq!(kind(truncated.wait()), ErrorKind::Malformed);
            pair.python.kill();
            assert_eq!(
                peer.lost().timeout(PATIENCE).wait().kind(),
                ErrorKind::PeerLost
            );
        });
    }
}

#[test]
fn python_and_rust_transfer_with_metadata_through_pythons_listener() {
    in_network_namespace(&[], || {
        let mut pair = Pair::start(PORT, None);
        let directory = Directory::listener(([127, 0, 0, 1], PORT).into());
        directory.publish("rust", pair.metadata()).wait().unwrap();
        let peer = pair.connect(&directory.fetch("python").wait().unwrap());
        pair.exercise(&peer);
        directory.withdraw("rust").wait().unwrap();
        pair.tell("knows False");
    });
}

#[test]
fn fetches_leave_no_descriptors_in_pythons_listener() {
    in_network_namespace(&[], || {
        let pair = Pair::start(PORT, None);
        let fetch = || {
            let directory = Directory::listener(([127, 0, 0, 1], PORT).into());
            directory.fetch("python").wait().unwrap();
        };
        // Its thread has started once it has answered.
        fetch();
        let before = pair.python.probe().descriptors();
        (0..10).for_each(|_| fetch());
        support::eventually("the listener has closed its sockets", || {
            pair.python.probe().descriptors() <= before
        });
    });
}

#[test]
fn python_and_rust_transfer_with_metadata_through_our_listener() {
    in_network_namespace(&[], || {
        let mut pair = Pair::start(PORT, None);
        let mut listener = MetadataListener::bind(any_port(), &pair.metadata()).unwrap();
        let port = listener.local_addr().port();
        pair.tell(&format!("fetch {port}"));
        pair.tell(&format!("publish {port}"));
        let Announcement::Published(metadata) = listener.receive().wait() else {
            panic!("no metadata came")
        };
        let peer = pair.connect(&metadata);
        pair.exercise(&peer);
        pair.tell(&format!("withdraw {port}"));
        assert_eq!(
            listener.receive().wait(),
            Announcement::Withdrawn("python".into())
        );
    });
}

#[test]
fn python_and_rust_transfer_with_metadata_through_etcd() {
    if support::etcd().is_none() {
        return;
    }
    in_network_namespace(&[], || {
        let etcd = Etcd::start().unwrap();
        let (mut pair, directory) = (Pair::start(0, Some(&etcd)), Directory::etcd(etcd.address));
        directory.publish("rust", pair.metadata()).wait().unwrap();
        pair.tell("fetch");
        pair.tell("publish");
        let peer = pair.connect(&directory.fetch("python").wait().unwrap());
        pair.exercise(&peer);
        directory.withdraw("rust").wait().unwrap();
        pair.tell("knows False");
    });
}

#[test]
fn notifications_to_a_frozen_plain_peer_are_bounded_and_a_close_waits_for_them() {
    in_network_namespace(&[("UCX_TLS", TCP)], || {
        let mut pair = Pair::start(0, None);
        let metadata = unhex(&pair.tell("metadata"));
        let (peer, large) = (pair.connect(&metadata), vec![0; 1 << 20]);
        pair.python.freeze();
        (0..3).for_each(|_| peer.notify(&large).wait().unwrap());
        let mut fourth = peer.notify(&large);
        catch_up(&pair.agent);
        assert!(is_pending(&mut fourth));
        pair.python.resume();
        fourth.timeout(PATIENCE).wait().unwrap();

        pair.python.freeze();
        peer.notify(&large).wait().unwrap();
        let mut close = peer.close();
        catch_up(&pair.agent);
        assert!(is_pending(&mut close));
        pair.python.resume();
        close.wait().unwrap();
        pair.agent.shutdown(PATIENCE).wait().unwrap();
        assert_eq!(pair.tell("count 5"), "5");
    });
}
