//! Metadata through a listener and through etcd, between agents of this crate.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};

use nixl::{Announcement, Directory, ErrorKind, Metadata, MetadataListener, Wait};
use support::{PATIENCE, Process, TempDir, eventually, pattern};

use crate::directories::until_asked_again;
use crate::rig::*;

pub fn any_port() -> SocketAddr {
    ([127, 0, 0, 1], 0).into()
}

/// A real etcd. Its ports are fixed, so it is for a network namespace of the test's own.
pub struct Etcd {
    pub process: Process,
    pub address: SocketAddr,
    _data: TempDir,
}

impl Etcd {
    pub fn start() -> Option<Self> {
        let (mut command, data) = (support::etcd()?, TempDir::new());
        let (address, url) = (([127, 0, 0, 1], 2379).into(), "http://127.0.0.1:2379");
        command.arg("--data-dir").arg(data.path()).args([
            "--listen-client-urls",
            url,
            "--advertise-client-urls",
            url,
        ]);
        let process = Process::spawn("etcd", command);
        eventually("etcd answers", || {
            Directory::etcd(address).withdraw("nobody").wait().is_ok()
        });
        Some(Self {
            process,
            address,
            _data: data,
        })
    }
}

#[test]
fn a_listener_gives_its_metadata_and_queues_what_it_is_told() {
    let [server, client] =
        ["server", "client"].map(|name| builder(name, transport()).build().unwrap());
    let mut listener =
        MetadataListener::bind(any_port(), &server.metadata().unwrap().to_bytes()).unwrap();
    let directory = Directory::listener(listener.local_addr());
    let metadata = Metadata::from_bytes(&directory.fetch("server").wait().unwrap()).unwrap();
    assert_eq!(client.connect(&metadata).wait().unwrap().name(), "server");

    let large = pattern::bytes(1, 3 << 20);
    directory.publish("client", large.clone()).wait().unwrap();
    directory.withdraw("client").wait().unwrap();
    assert!(listener.receive().wait() == Announcement::Published(large));
    assert_eq!(
        listener.receive().wait(),
        Announcement::Withdrawn("client".into())
    );

    listener
        .set_metadata(&server.raw_metadata([]).unwrap())
        .unwrap();
    assert_eq!(kind(directory.fetch("another").wait()), ErrorKind::Mismatch);
}

#[test]
fn silent_and_babbling_clients_are_hung_up_on_and_stall_nobody() {
    let listener = MetadataListener::bind(any_port(), b"metadata").unwrap();
    let half = [&100u64.to_le_bytes()[..], b"NIXLCOMM:LOAD"].concat();
    let unknown = [&13u64.to_le_bytes()[..], b"NIXLCOMM:WHAT"].concat();
    let clients = [&[][..], &[0xFF; 16], &[0; 16], &half, &unknown].map(|bytes| {
        let mut stream = TcpStream::connect(listener.local_addr()).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.write_all(bytes).map(|()| stream).unwrap()
    });
    assert_eq!(
        Directory::listener(listener.local_addr())
            .fetch("any")
            .wait()
            .unwrap(),
        b"metadata"
    );
    clients
        .into_iter()
        .for_each(|mut stream| assert_eq!(stream.read(&mut [0]).unwrap(), 0));
}

#[test]
fn an_exchange_fails_when_its_server_is_absent_silent_or_foreign() {
    support::in_network_namespace(&[], || {
        for directory in [Directory::listener, Directory::etcd] {
            let server = TcpListener::bind(any_port()).unwrap();
            let directory = directory(server.local_addr().unwrap());
            let fetch = directory.fetch("a");
            let (mut stream, _) = server.accept().unwrap();
            assert!(stream.read(&mut [0; 1024]).unwrap() > 0);
            stream.write_all(b"220 a mail server is ready\r\n").unwrap();
            drop(stream);
            assert_eq!(kind(fetch.wait()), ErrorKind::Malformed);
            assert_eq!(
                kind(directory.publish("a", b"bytes").timeout(BRIEF).wait()),
                ErrorKind::TimedOut
            );
            drop(server);
            assert_eq!(kind(directory.fetch("a").wait()), ErrorKind::Refused);
            assert_eq!(kind(directory.withdraw("a").wait()), ErrorKind::Refused);
        }
    });
}

#[test]
fn etcd_holds_metadata_until_it_is_withdrawn_and_a_frozen_one_times_out() {
    if support::etcd().is_none() {
        return;
    }
    support::in_network_namespace(&[], || {
        let mut etcd = Etcd::start().unwrap();
        let directory = Directory::etcd(etcd.address);
        let (labelled, bytes) = (
            directory.clone().label("layer 1"),
            pattern::bytes(2, 100_000),
        );
        let mut early = directory.fetch("a").timeout(support::PATIENCE);
        until_asked_again(etcd.address);
        assert!(is_pending(&mut early));
        directory.publish("a", bytes.clone()).wait().unwrap();
        labelled.publish("a", b"partial").wait().unwrap();
        directory.publish("ab", b"another").wait().unwrap();
        assert!(early.wait().unwrap() == bytes);
        assert_eq!(labelled.fetch("a").wait().unwrap(), b"partial");

        directory.withdraw("a").wait().unwrap();
        assert_eq!(
            kind(labelled.fetch("a").timeout(BRIEF).wait()),
            ErrorKind::TimedOut
        );
        assert_eq!(directory.fetch("ab").wait().unwrap(), b"another");
        etcd.process.freeze();
        assert_eq!(
            kind(directory.fetch("ab").timeout(BRIEF).wait()),
            ErrorKind::TimedOut
        );
    });
}

#[test]
fn a_dropped_listeners_port_is_free_at_once() {
    support::in_network_namespace(&[], || {
        for _ in 0..50 {
            MetadataListener::bind(([127, 0, 0, 1], 5555).into(), b"metadata").unwrap();
        }
    });
}
