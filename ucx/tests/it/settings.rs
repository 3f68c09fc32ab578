//! Settings at their limits.

use std::time::Duration;

use support::{PATIENCE, pattern};
use ucx::*;

use crate::common::*;

/// RoCE on Ethernet's usual MTU leaves a worker as little room for a header.
#[test]
fn a_scattered_served_put_fits_a_transport_with_small_headers() {
    support::on_loopback(PERTURB, put_through_small_headers);
}

fn put_through_small_headers() {
    let context = context_builder()
        .set("TCP_TX_SEG_SIZE", "1k")
        .build()
        .unwrap();
    let worker = context.worker().build().unwrap();
    assert!(worker.max_header() <= 1024);
    let server = Server::new(builder().build().unwrap(), Layout::paged(1024, 64));
    let (endpoint, remote) = server.contact.open(&worker, Link::Socket, Path::Served);
    let ids: Vec<u32> = (0..1024).step_by(2).collect();
    let (blocks, bytes) = (remote.blocks(&ids).unwrap(), pattern::bytes(2, 512 * 64));
    endpoint.put(bytes, blocks).wait().unwrap();
    pattern::check(2, &server.pool.lease(&ids).unwrap().to_vec());
}

#[test]
fn transports_with_no_room_for_a_header_are_refused() {
    support::on_loopback(&[], || {
        let tiny = context_builder().set("TCP_TX_SEG_SIZE", "128");
        let context = tiny.set("TCP_MAX_IOV", "1").build().unwrap();
        let error = context.worker().build().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
        assert!(error.to_string().contains("headers"), "{error}");
    });
}

#[test]
fn extreme_settings_are_refused_or_work() {
    let contexts = [
        context_builder().rails(u8::MAX),
        context_builder().rendezvous_threshold(0),
        context_builder().rendezvous_threshold(usize::MAX),
        context_builder().keepalive(Duration::ZERO),
        context_builder().keepalive(Duration::MAX),
    ];
    let contexts = contexts.into_iter().filter_map(|each| {
        let refused = |error: Error| assert_eq!(error.kind(), ErrorKind::InvalidInput);
        each.build().map_err(refused).ok()
    });
    let workers = contexts.map(|context| context.worker()).chain([
        builder().heartbeat(Duration::MAX, Duration::MAX),
        builder().drain_timeout(Duration::MAX),
        builder().spin(Duration::ZERO).receive_queue(1024),
        builder().spin(Duration::MAX).quarantine_limit(0),
    ]);
    for builder in workers {
        println!("case {builder:?}");
        let worker = builder.build().unwrap();
        let (near, far) = pair(&worker, &worker);
        for len in [0, 1, 1 << 20] {
            let send = near.send(0, pattern::bytes(SEED, len));
            let message = far.receive(0).timeout(PATIENCE).wait().unwrap();
            assert_eq!(message.data(), send.timeout(Duration::MAX).wait().unwrap());
        }
        worker.shutdown(Duration::MAX).wait().unwrap();
    }
}

#[test]
fn tcp_segments_with_which_a_plain_peer_overruns_or_is_overrun_are_refused() {
    support::on_loopback(&[("UCX_TLS", "tcp")], || {
        let segment = |bytes| context_builder().tcp_segment(bytes).build();
        assert_eq!(kind(segment(8 << 10)), ErrorKind::InvalidInput);
        let bare = context_builder().set("RX_SEG_SIZE", "1m");
        assert_eq!(kind(bare.build()), ErrorKind::Unsupported);
        let (large, usual) = (
            segment(1 << 20).unwrap().worker().build().unwrap(),
            worker(),
        );
        let listener = usual.listen(any_port()).unwrap();
        let connect = large.connect_plain(listener.local_addr()).timeout(BRIEF);
        assert_eq!(kind(connect.wait()), ErrorKind::Unsupported);
        let listener = large.listen(any_port()).unwrap();
        let connect = usual.connect_plain(listener.local_addr());
        let accept = listener.accept().wait().unwrap().accept_plain();
        assert_eq!(kind(accept.wait()), ErrorKind::Unsupported);
        assert_eq!(kind(connect.wait()), ErrorKind::Refused);
    });
}

#[test]
fn the_hook_mode_in_which_ucx_hangs_is_refused() {
    support::isolated(&[("UCX_MEM_MMAP_HOOK_MODE", "reloc")], || {
        assert_eq!(kind(Context::new()), ErrorKind::Unsupported);
    });
}

#[test]
fn what_lets_a_peers_death_abort_or_block_ucx_needs_an_unsafe_call() {
    support::on_loopback(&[("UCX_TLS", "tcp")], || {
        for name in [
            "MM_ERROR_HANDLING",
            "POSIX_ERROR_HANDLING",
            "SYSV_ERROR_HANDLING",
        ] {
            let shared_memory = Context::builder().set(name, "Y");
            assert_eq!(kind(shared_memory.build()), ErrorKind::Unsupported);
        }
        let server = Server::new(worker(), Layout::paged(4, BLOCK));
        let guarded = Context::new().unwrap().worker().build().unwrap();
        let (endpoint, remote) = server.contact.open(&guarded, Link::Socket, Path::Native);
        let block = || remote.blocks(&[0]).unwrap();
        let transfers = [
            endpoint.get(vec![0; BLOCK], block()),
            endpoint.put(vec![0; BLOCK], block()),
        ];
        assert_eq!(
            transfers.map(|each| kind(each.wait())),
            [ErrorKind::Unsupported; 2]
        );
        assert!(endpoint.error().is_none());
    });
}
