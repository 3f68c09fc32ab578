//! Moving bytes is a sign of life. These tests are about TCP, on a link that they slow down.

use std::env;
use std::process::Command;

use support::{Env, PATIENCE, pattern};
use ucx::*;

use crate::common::*;

/// It takes over twice the heartbeat's limit to cross the link.
const LEN: usize = 32 << 20;
const TCP: Env = &[("UCX_TLS", "tcp")];

fn slow_down() {
    let script = "ip link set lo mtu 9000 && \
                  tc qdisc add dev lo root tbf rate 60mbit burst 256k latency 20ms";
    let path = env::var("PATH").unwrap_or_default() + ":/usr/sbin:/sbin";
    let status = Command::new("sh")
        .args(["-c", script])
        .env("PATH", path)
        .status();
    assert!(status.unwrap().success(), "this test needs iproute2");
}

fn hasty() -> Worker {
    builder().heartbeat(BRIEF, BRIEF * 20).build().unwrap()
}

#[test]
fn one_long_message_loses_neither_side_its_peer() {
    support::in_network_namespace(TCP, || {
        slow_down();
        let (from, to) = pair(&hasty(), &hasty());
        let send = from.send(7, vec![0; LEN]);
        assert_eq!(to.receive(7).timeout(PATIENCE).wait().unwrap().len(), LEN);
        let send = from.tag_send(7, send.wait().unwrap());
        to.tag_receive(7, vec![0; LEN]).wait().unwrap();
        send.wait().unwrap();
        assert!(from.error().is_none() && to.error().is_none());
    });
}

fn transfer(path: Path) {
    slow_down();
    let server = Server::new(hasty(), Layout::paged(1, LEN));
    let (endpoint, remote) = server.contact.open(&hasty(), Link::Socket, path);
    let whole = || remote.blocks(&[0]).unwrap();
    let data = endpoint.get(vec![0; LEN], whole()).wait().unwrap();
    pattern::check(SEED, &data);
    endpoint.put(data, whole()).wait().unwrap();
    endpoint.send(ECHO, vec![0]).wait().unwrap();
    endpoint.receive(ECHO).wait().unwrap();
}

#[test]
fn one_long_native_transfer_loses_neither_side_its_peer() {
    support::in_network_namespace(TCP, || transfer(Path::Native));
}

#[test]
fn one_long_served_transfer_loses_neither_side_its_peer() {
    support::in_network_namespace(TCP, || transfer(Path::Served));
}
