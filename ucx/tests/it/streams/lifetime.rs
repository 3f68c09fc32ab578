//! Dropping a stream loses nothing that was written, and holds nobody up.

use support::pattern;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use ucx::*;

use crate::common::*;
use crate::partner::Partner;

#[test]
fn bytes_written_before_every_handle_is_dropped_still_arrive() {
    for link in LINKS {
        let Partner {
            mut process,
            endpoint,
        } = Partner::start(&worker(), link, &[]);
        process.freeze();
        endpoint
            .stream()
            .unwrap()
            .write_all(&pattern::bytes(1, 1 << 20))
            .wait()
            .unwrap();
        drop(endpoint);
        process.resume();
        process.send(format!("read 0 {}", 1 << 20));
        pattern::check(1, &process.recv());
    }
}

#[test]
fn a_dropped_stream_ends_for_its_peer_and_discards_what_follows() {
    let partner = Partner::start(&worker(), Link::Socket, &[]);
    let mut stream = partner.endpoint.stream().unwrap();
    stream.write_all(&vec![0; 1 << 20]).wait().unwrap();
    partner.ask("drop", 0, 0);
    assert_eq!(stream.read(&mut [0; 8]).wait().unwrap(), 0);
    stream.write_all(&vec![0; 4 << 20]).wait().unwrap();
    stream.flush().wait().unwrap();
    partner.finish();
}
