//! What the metadata listener and requests hold, and how a request is called off.

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};

use nixl::{Directory, ErrorKind, MetadataListener, Wait};
use support::{PATIENCE, Probe, eventually};

use crate::exchange::any_port;
use crate::rig::kind;

fn frame(verb: &[u8], argument: &[u8]) -> Vec<u8> {
    let body = [b"NIXLCOMM:", verb, argument].concat();
    [&(body.len() as u64).to_le_bytes()[..], &body].concat()
}

fn connect(listener: &MetadataListener) -> TcpStream {
    let stream = TcpStream::connect(listener.local_addr()).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream
}

fn fetch(stream: &mut TcpStream) -> io::Result<()> {
    stream.write_all(&frame(b"SEND", b""))?;
    stream.read_exact(&mut frame(b"LOAD", b"metadata"))
}

#[test]
fn a_client_past_the_limit_replaces_the_longest_idle() {
    support::in_network_namespace(&[], || {
        let listener = MetadataListener::bind(any_port(), b"metadata").unwrap();
        let served = |_| {
            let mut stream = connect(&listener);
            fetch(&mut stream).map(|()| stream).unwrap()
        };
        let mut clients = Vec::from_iter((0..256).map(served));
        fetch(&mut clients[0]).unwrap();
        let _newcomer = served(256);
        assert_eq!(clients[1].read(&mut [0]).unwrap(), 0);
        fetch(&mut clients[0]).unwrap();
        fetch(&mut clients[2]).unwrap();
    });
}

#[test]
fn an_announcement_that_finds_the_queue_full_ends_its_connection() {
    for (room, len) in [(1024, 1), (4, 15 << 20)] {
        let mut listener = MetadataListener::bind(any_port(), b"metadata").unwrap();
        let announce = |stream: &mut TcpStream| {
            stream.write_all(&frame(b"LOAD", &vec![1; len]))?;
            fetch(stream)
        };
        let mut stream = connect(&listener);
        stream.set_nodelay(true).unwrap();
        (0..room).for_each(|_| announce(&mut stream).unwrap());
        announce(&mut stream).unwrap_err();
        listener.receive().wait();
        announce(&mut connect(&listener)).unwrap();
    }
}

#[test]
fn requests_share_one_thread_that_ends_with_the_last() {
    support::in_network_namespace(&[], || {
        let silent = TcpListener::bind(any_port()).unwrap();
        let directory = Directory::listener(silent.local_addr().unwrap());
        let before = Probe::this().threads();
        let requests = Vec::from_iter((0..32).map(|_| directory.fetch("a")));
        assert_eq!(Probe::this().threads(), before + 1);
        drop(requests);
        eventually("the thread ends", || Probe::this().threads() == before);
    });
}

#[test]
fn a_cancelled_request_stays_cancelled() {
    let silent = TcpListener::bind(any_port()).unwrap();
    for directory in [Directory::listener, Directory::etcd] {
        let request = directory(silent.local_addr().unwrap()).fetch("a");
        request.cancel();
        assert_eq!(kind(request.timeout(PATIENCE).wait()), ErrorKind::Cancelled);
    }
}

#[test]
fn a_listener_refuses_metadata_that_no_client_would_take() {
    let huge = vec![0; (16 << 20) + 1];
    assert_eq!(
        kind(MetadataListener::bind(any_port(), &huge)),
        ErrorKind::InvalidInput
    );
    let listener = MetadataListener::bind(any_port(), b"metadata").unwrap();
    assert_eq!(kind(listener.set_metadata(&huge)), ErrorKind::InvalidInput);
    fetch(&mut connect(&listener)).unwrap();
}
