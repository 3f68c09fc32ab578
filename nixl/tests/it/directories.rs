//! Names, sizes and outages in the metadata directories.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::Path;

use nixl::{Directory, ErrorKind, MetadataListener, Wait};
use support::{PATIENCE, Process, TempDir, eventually};

use crate::exchange::any_port;
use crate::rig::*;

/// Runs `body` where etcd's fixed ports are free.
fn with_etcd(body: fn()) {
    if support::etcd().is_some() {
        support::in_network_namespace(&[], body);
    }
}

fn address(member: u16) -> SocketAddr {
    ([127, 0, 0, 1], 2000 + member).into()
}

/// Starts one member of a cluster of `members`, which keeps its data in `data`.
fn spawn(member: u16, members: u16, data: &Path) -> Process {
    let peer_url = |member| format!("http://127.0.0.1:{}", 3000 + member);
    let cluster =
        Vec::from_iter((0..members).map(|member| format!("m{member}={}", peer_url(member))));
    let mut command = support::etcd().unwrap();
    command.arg("--data-dir").arg(data.join(member.to_string()));
    command.args([
        format!("--name=m{member}"),
        format!("--listen-client-urls=http://{}", address(member)),
        format!("--advertise-client-urls=http://{}", address(member)),
        format!("--listen-peer-urls={}", peer_url(member)),
        format!("--initial-advertise-peer-urls={}", peer_url(member)),
        format!("--initial-cluster={}", cluster.join(",")),
    ]);
    Process::spawn("etcd", command)
}

fn wait_for(member: u16) -> Directory {
    let directory = Directory::etcd(address(member));
    eventually("etcd answers", || {
        directory.withdraw("nobody").wait().is_ok()
    });
    directory
}

fn start() -> (Directory, Process, TempDir) {
    let data = TempDir::new();
    let process = spawn(0, 1, data.path());
    (wait_for(0), process, data)
}

#[test]
fn withdrawing_an_agent_leaves_those_whose_names_begin_with_its() {
    with_etcd(|| {
        let (directory, _etcd, _data) = start();
        let labelled = directory.clone().label("pool");
        let others = ["a/0", "a/", "a/0/1", "a0", "a\"},\n"];
        for name in others.into_iter().chain(["a"]) {
            directory.publish(name, name).wait().unwrap();
            labelled.publish(name, name).wait().unwrap();
        }
        directory.withdraw("a").wait().unwrap();
        for directory in [directory, labelled] {
            for name in others {
                let fetched = directory.fetch(name).timeout(PATIENCE / 6).wait();
                assert_eq!(fetched.expect(name), name.as_bytes());
            }
            let gone = directory.fetch("a").timeout(BRIEF).wait();
            assert_eq!(kind(gone), ErrorKind::TimedOut);
        }
    });
}

#[test]
fn a_label_that_would_overwrite_another_key_is_refused() {
    with_etcd(|| {
        let (directory, _etcd, _data) = start();
        for label in ["", "0/metadata", "0/"] {
            let publish = directory.clone().label(label).publish("a", b"bytes");
            assert_eq!(kind(publish.wait()), ErrorKind::InvalidInput);
        }
    });
}

#[test]
fn metadata_that_etcd_finds_too_large_is_a_limit_with_its_remedy() {
    with_etcd(|| {
        let (directory, _etcd, _data) = start();
        directory.publish("a", vec![1; 1 << 20]).wait().unwrap();
        for len in [1600 << 10, 5 << 20] {
            let error = directory.publish("a", vec![2; len]).wait().unwrap_err();
            assert_eq!(error.kind(), ErrorKind::LimitReached, "{error}");
            assert!(error.to_string().contains("--max-request-bytes"), "{error}");
        }
        assert!(directory.fetch("a").wait().unwrap() == vec![1; 1 << 20]);
    });
}

#[test]
fn a_raised_limit_in_etcd_carries_more_up_to_the_gateways_own() {
    if support::etcd().is_none() {
        return;
    }
    support::in_network_namespace(&[("ETCD_MAX_REQUEST_BYTES", "10000000")], || {
        let (directory, _etcd, _data) = start();
        for len in [3 << 20, 5 << 20] {
            directory.publish("a", vec![1; len]).wait().unwrap();
            match directory.fetch("a").wait() {
                Ok(fetched) => assert!(fetched == vec![1; len]),
                Err(error) => assert_eq!((error.kind(), len), (ErrorKind::LimitReached, 5 << 20)),
            }
        }
    });
}

#[test]
fn a_waiting_fetch_outlasts_a_restart_of_etcd() {
    with_etcd(|| {
        let (directory, mut etcd, data) = start();
        let mut fetch = directory.fetch("a").timeout(PATIENCE);
        until_asked_again(address(0));
        etcd.kill();
        let before = refused_connections();
        eventually("it has tried again", || refused_connections() > before + 1);
        assert!(is_pending(&mut fetch));
        let _etcd = spawn(0, 1, data.path());
        wait_for(0).publish("a", b"bytes").wait().unwrap();
        assert_eq!(fetch.wait().unwrap(), b"bytes");
    });
}

#[test]
fn a_cluster_is_reached_past_a_member_that_is_silent_or_dead() {
    with_etcd(|| {
        // It never joins, so the other two have the leader between them.
        let silent = TcpListener::bind(address(0)).unwrap();
        let data = TempDir::new();
        let _members = [1, 2].map(|member| spawn(member, 3, data.path()));
        let last = wait_for(2);
        let cluster = Directory::etcd_cluster((0..3).map(address));
        cluster.publish("a", b"bytes").wait().unwrap();
        drop(silent);
        assert_eq!(cluster.fetch("a").wait().unwrap(), b"bytes");
        cluster.withdraw("a").wait().unwrap();
        assert_eq!(
            kind(last.fetch("a").timeout(BRIEF).wait()),
            ErrorKind::TimedOut
        );
        assert_eq!(
            kind(Directory::etcd_cluster([]).fetch("a").wait()),
            ErrorKind::InvalidInput
        );
    });
}

/// In this network namespace.
fn refused_connections() -> u64 {
    let table = std::fs::read_to_string("/proc/net/snmp").unwrap();
    let mut rows = table.lines().filter(|row| row.starts_with("Tcp:"));
    let [names, values] = [(); 2].map(|()| rows.next().unwrap().split(' '));
    let failed = names.zip(values).find(|&(name, _)| name == "AttemptFails");
    failed.unwrap().1.parse().unwrap()
}

/// Returns once a fetch has found nothing in `etcd`, and has asked again.
pub fn until_asked_again(etcd: SocketAddr) {
    let before = ranges_served(etcd);
    eventually("the fetch is waiting", || ranges_served(etcd) > before + 1);
}

/// From etcd's own metrics.
fn ranges_served(etcd: SocketAddr) -> u64 {
    let mut socket = TcpStream::connect(etcd).unwrap();
    socket.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
    let mut metrics = String::new();
    socket.read_to_string(&mut metrics).unwrap();
    let counter = r#"grpc_server_handled_total{grpc_code="OK",grpc_method="Range""#;
    let line = metrics.lines().find(|line| line.starts_with(counter));
    line.unwrap().rsplit(' ').next().unwrap().parse().unwrap()
}

#[test]
fn one_agents_metadata_under_anothers_name_is_a_mismatch() {
    let agent = builder("a", transport()).build().unwrap();
    let metadata = agent.metadata().unwrap().to_bytes();
    let listener = MetadataListener::bind(any_port(), &metadata).unwrap();
    let directory = Directory::listener(listener.local_addr());
    assert_eq!(kind(directory.fetch("b").wait()), ErrorKind::Mismatch);
    assert_eq!(directory.fetch("a").wait().unwrap(), metadata);
}

/// NIXL's listener splits a message wherever it finds its prefix.
#[test]
fn text_that_a_listener_would_take_for_a_command_is_refused() {
    let listener = MetadataListener::bind(any_port(), b"metadata").unwrap();
    let (directory, text) = (
        Directory::listener(listener.local_addr()),
        "aNIXLCOMM:INVLb",
    );
    assert_eq!(
        kind(directory.withdraw(text).wait()),
        ErrorKind::InvalidInput
    );
    assert_eq!(
        kind(directory.publish("a", text).wait()),
        ErrorKind::InvalidInput
    );
}
