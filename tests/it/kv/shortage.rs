//! Too few descriptors or threads.

use std::fs::File;

use futures_util::future::join_all;
use xferguard::ErrorKind;

use super::*;

fn limit_descriptors(value: usize) {
    let resource = libc::RLIMIT_NOFILE;
    let mut limit = libc::rlimit {
        rlim_cur: 0,
        rlim_max: 0,
    };
    // SAFETY: the pointer is valid for both calls.
    unsafe {
        assert_eq!(libc::getrlimit(resource, &mut limit), 0);
        limit.rlim_cur = limit.rlim_max.min(value as u64);
        assert_eq!(libc::setrlimit(resource, &limit), 0);
    }
}

/// Has 100 descriptors to spare, and on each order uses up all but that many.
fn cramped(parent: Channel) {
    run(async {
        let exchange = producer(&parent).await;
        let offer = exchange.offer("r", filled(&exchange, &[0], 1));
        tokio::spawn(
            offer
                .consumers(usize::MAX)
                .lease_duration(Duration::MAX)
                .into_future(),
        );
        limit_descriptors(support::Probe::this().descriptors() + 100);
        let mut files = Vec::new();
        loop {
            parent.send("ready");
            // Starting a crowd of engines can take long on a loaded machine.
            let spare = parent.recv_timeout(3 * PATIENCE).unwrap()[0].into();
            files.extend(std::iter::from_fn(|| File::open("/dev/null").ok()));
            files.truncate(files.len().saturating_sub(spare));
        }
    });
}

async fn pull(exchange: &Exchange, peer: &Peer) {
    let blocks = exchange.pull([peer], "r", lease(exchange, &[0])).await;
    pattern::check(1, &blocks.unwrap().to_vec());
}

#[test]
fn a_server_out_of_descriptors_refuses_newcomers_keeps_its_peers_and_recovers() {
    on_the_network(|| {
        run(async {
            let child = support::peer("producer", &[], cramped);
            let addr = child.recv_string();
            child.expect("ready");
            let (old, new) = (build(builder("old")).await, build(builder("new")).await);
            let peer = old.connect(&addr).await.unwrap();
            let lost = peer.lost();
            // UCX opens a socket for a moment when it first chooses a protocol.
            pull(&old, &peer).await;
            for spare in 0..8 {
                child.send([spare]);
                child.expect("ready");
                let error = new.connect(&addr).await.unwrap_err();
                assert_eq!(error.kind(), ErrorKind::LimitReached, "{error}");
                support::provokes_row("too few file descriptors are free", error);
                pull(&old, &peer).await;
            }
            child.send([u8::MAX]);
            child.expect("ready");
            pull(&new, &new.connect(&addr).await.unwrap()).await;
            assert!(lost.now_or_never().is_none());
        })
    });
}

#[test]
fn a_crowd_is_served_as_far_as_descriptors_go_and_the_rest_is_refused() {
    over_tcp(|| {
        run(async {
            let child = support::peer("producer", &[], cramped);
            let addr = child.recv_string();
            child.expect("ready");
            let mut crowd = Vec::new();
            for index in 0..36 {
                crowd.push(build(builder(&format!("client {index}"))).await);
            }
            let peers = join_all(crowd.iter().map(|client| client.connect(&addr))).await;
            assert!(peers.iter().any(Result::is_ok));
            for (client, peer) in crowd.iter().zip(peers) {
                match peer {
                    Ok(peer) => pull(client, &peer).await,
                    Err(error) => assert_eq!(error.kind(), ErrorKind::LimitReached, "{error}"),
                }
            }
        })
    });
}

#[test]
fn with_no_thread_to_be_had_building_is_a_typed_error() {
    for engine_name in ["ucx", "nixl"] {
        // No stack of this size can be mapped. Root would ignore `RLIMIT_NPROC`.
        let env = [
            ("ENGINE", engine_name),
            ("RUST_MIN_STACK", "1152921504606846976"),
        ];
        support::isolated(&env, || {
            let mut runtime = tokio::runtime::Builder::new_current_thread();
            runtime.enable_all().build().unwrap().block_on(async {
                let pool = Pool::exposed(shape().layout(1)).unwrap();
                let built = builder("x")
                    .listen(support::any_port())
                    .build(engine(), &pool);
                let error = built.await.unwrap_err();
                assert_eq!(error.kind(), ErrorKind::LimitReached);
                assert!(error.to_string().contains("thread"), "{error}");
                let error = xferguard::kv::inspect("localhost:1").await.unwrap_err();
                assert_eq!(error.kind(), ErrorKind::LimitReached);
            });
        });
    }
}
