//! Byte streams.

mod lifetime;

use std::{io, thread};

use support::{PATIENCE, pattern};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;
use ucx::*;

use crate::common::*;
use crate::partner::Partner;

fn cause(error: io::Error) -> ErrorKind {
    error.downcast::<Error>().unwrap().kind()
}

#[test]
fn bytes_come_back_in_order_and_then_the_end() {
    for (link, busy) in [
        (Link::Socket, false),
        (Link::Address, false),
        (Link::Socket, true),
    ] {
        let partner = Partner::start(&builder().busy_poll(busy).build().unwrap(), link, &[]);
        partner.ask("echo", 0, 0);
        let (mut reader, mut writer) = tokio::io::split(partner.endpoint.stream().unwrap());
        let writing = thread::spawn(move || {
            let (mut random, data) = (fastrand::Rng::with_seed(1), pattern::bytes(1, 8 << 20));
            let mut rest = &data[..];
            while !rest.is_empty() {
                let len = random
                    .usize(..1 << random.clone().u32(1..19))
                    .min(rest.len());
                writer.write_all(&rest[..len]).wait().unwrap();
                rest = &rest[len..];
            }
            writer.shutdown().wait().unwrap();
            assert_eq!(
                cause(writer.write(b"late").wait().unwrap_err()),
                ErrorKind::Closed
            );
        });
        let mut echoed = Vec::new();
        assert_eq!(reader.read_to_end(&mut echoed).wait().unwrap(), 8 << 20);
        pattern::check(1, &echoed);
        writing.join().unwrap();
        partner.finish();
    }
}

#[tokio::test]
async fn a_writer_waits_for_its_reader_and_a_timed_out_call_has_done_nothing() {
    let partner = Partner::start(
        &builder().own_thread(true).build().unwrap(),
        Link::Socket,
        &[],
    );
    let mut stream = partner.endpoint.stream().unwrap();
    let data = pattern::bytes(1, 3 << 19);
    stream.write_all(&data[..1 << 20]).await.unwrap();
    assert!(timeout(BRIEF, stream.write(b"never")).await.is_err());
    assert!(timeout(BRIEF, stream.read(&mut [0; 8])).await.is_err());
    let mut arrived = partner.ask("read", 0, 1 << 20);
    timeout(PATIENCE, stream.write_all(&data[1 << 20..]))
        .await
        .unwrap()
        .unwrap();
    arrived.extend(partner.ask("read", 0, 1 << 19));
    assert!(arrived == data);
    partner.finish();
}

#[test]
fn a_dead_peers_bytes_are_read_and_then_its_loss_and_not_an_end() {
    for link in LINKS {
        let mut partner = Partner::start(&worker(), link, &[]);
        partner.ask("write", 1, 1000);
        // This comes after the bytes.
        partner.ask("send", 1, 0);
        partner.endpoint.tag_probe(1).wait().unwrap();
        partner.process.kill();
        partner.endpoint.lost().wait();
        let (mut stream, mut bytes) = (partner.endpoint.stream().unwrap(), Vec::new());
        let error = stream.read_to_end(&mut bytes).wait().unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::ConnectionReset);
        assert!(bytes == pattern::bytes(1, 1000));
        assert_eq!(
            cause(stream.write(b"x").wait().unwrap_err()),
            ErrorKind::PeerLost
        );
        assert_eq!(
            cause(stream.shutdown().wait().unwrap_err()),
            ErrorKind::PeerLost
        );
    }
}

#[test]
fn a_frozen_peer_fails_a_waiting_reader_and_writer() {
    let worker = builder().heartbeat(BRIEF, BRIEF * 30).build().unwrap();
    let mut partner = Partner::start(&worker, Link::Socket, &[]);
    let (mut reader, mut writer) = tokio::io::split(partner.endpoint.stream().unwrap());
    partner.process.freeze();
    let writing = thread::spawn(move || writer.write_all(&vec![0; 4 << 20]).wait());
    assert_eq!(
        cause(reader.read_u8().wait().unwrap_err()),
        ErrorKind::PeerLost
    );
    assert_eq!(
        cause(writing.join().unwrap().unwrap_err()),
        ErrorKind::PeerLost
    );
}

#[test]
fn an_endpoint_has_one_stream() {
    let (endpoint, _accepted) = pair(&worker(), &worker());
    let _stream = endpoint.stream().unwrap();
    assert_eq!(kind(endpoint.stream()), ErrorKind::Busy);
}

#[test]
fn a_plain_peer_that_runs_too_far_ahead_is_disconnected() {
    let (client, server) = (worker(), builder().receive_queue(1 << 20).build().unwrap());
    let listener = server.listen(any_port()).unwrap();
    let connect = client.connect_plain(listener.local_addr());
    let accept = listener.accept().wait().unwrap().accept_plain();
    let (mut writer, accepted) = (
        connect.wait().unwrap().stream().unwrap(),
        accept.wait().unwrap(),
    );
    let _ = writer.write_all(&pattern::bytes(1, 4 << 20)).wait();
    assert_eq!(
        accepted.lost().timeout(PATIENCE).wait().kind(),
        ErrorKind::LimitReached
    );
    let mut bytes = Vec::new();
    let error = accepted
        .stream()
        .unwrap()
        .read_to_end(&mut bytes)
        .wait()
        .unwrap_err();
    assert_eq!(cause(error), ErrorKind::LimitReached);
    assert!((1 << 19..=1 << 20).contains(&bytes.len()));
    assert!(bytes == pattern::bytes(1, 4 << 20)[..bytes.len()]);
}
