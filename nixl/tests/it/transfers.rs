//! Bytes arrive, by every route and from every kind of buffer.

use bytes::Bytes;
use nixl::{Access, Backend, ErrorKind, Layout, Pool, Transport, Wait, Window};
use support::{PATIENCE, eventually, pattern};

use crate::rig::*;

#[test]
fn scattered_blocks_arrive_by_read_write_and_pull() {
    for tls in [CMA, transport()] {
        let (
            owner,
            Client {
                local,
                peer,
                remote,
                ..
            },
        ) = pair(tls, 1024);
        let mut random = fastrand::Rng::with_seed(1);
        for count in [1, 2, 700] {
            let mut ids = || {
                let mut ids: Vec<u32> = (0..1024).collect();
                random.shuffle(&mut ids);
                ids.split_off(1024 - count)
            };
            for way in [Way::Read, Way::Pull] {
                let (from, mut lease) = (ids(), local.lease(&ids()).unwrap());
                lease.fill(0);
                let lease = way
                    .start(&peer, lease, remote.blocks(&from).unwrap())
                    .timeout(PATIENCE)
                    .wait()
                    .unwrap();
                assert!(
                    lease.to_vec() == contents(from),
                    "{way:?} of {count} over {tls}"
                );
            }
        }
        let mut lease = local.lease(&[9, 4]).unwrap();
        lease.write(0, &contents([5000, 5001])).unwrap();
        peer.write(lease, remote.blocks(&[700, 3]).unwrap())
            .wait()
            .unwrap();
        assert!(
            [
                owner.ask("block 700"),
                owner.ask("block 3"),
                owner.ask("block 4")
            ]
            .concat()
                == contents([5000, 5001, 4])
        );
        owner.finish();
    }
}

#[test]
fn a_key_is_one_sided_over_cma_and_not_over_tcp() {
    support::on_loopback(&[], || {
        let (_owner, client) = pair(CMA, 1);
        assert_eq!(
            (client.peer.transport(), client.remote.is_one_sided()),
            (Transport::Cma, true)
        );
        for (ours, theirs) in [(TCP, TCP), (CMA, TCP), (TCP, CMA)] {
            let owner = Owner::start(theirs, 1);
            assert!(
                !owner.client(builder("client", ours)).remote.is_one_sided(),
                "{ours} to {theirs}"
            );
        }
        // With its ceiling raised, TCP is rated as fast as anything.
        let owner = Owner::start(TCP, 1);
        assert!(
            !owner
                .client(builder("client", CMA).set("TCP_MAX_BW", "auto"))
                .remote
                .is_one_sided()
        );
    });
}

#[test]
fn vectors_boxes_and_bytes_need_no_pool() {
    for tls in [CMA, transport()] {
        let (owner, Client { peer, remote, .. }) = pair(tls, 8);
        let read = peer
            .read(vec![0; 100_001], remote.slice(7..100_008).unwrap())
            .wait()
            .unwrap();
        assert!(read == contents(0..4)[7..100_008]);
        let boxed = peer
            .read(Box::<[u8]>::from([0; 3]), remote.slice(0..3).unwrap())
            .wait()
            .unwrap();
        assert_eq!(*boxed, contents([0])[..3]);
        let parts = peer
            .read(
                vec![vec![0; 5], vec![], vec![0; BLOCK - 5]],
                remote.blocks(&[6]).unwrap(),
            )
            .wait()
            .unwrap();
        assert!(parts.concat() == contents([6]));

        // The same bytes twice in one transfer, and in two at once.
        let half = Bytes::from(pattern::bytes(77, BLOCK / 2));
        let writes = [1, 2].map(|id| {
            peer.write(
                vec![half.clone(), Bytes::new(), half.clone()],
                remote.blocks(&[id]).unwrap(),
            )
        });
        writes
            .into_iter()
            .for_each(|write| drop(write.wait().unwrap()));
        assert!([owner.ask("block 1"), owner.ask("block 2")].concat() == half.repeat(4));
    }
}

#[test]
fn empty_transfers_succeed_until_the_peer_is_lost() {
    let (mut owner, client) = pair(transport(), 1);
    let empty = |way: Way| {
        way.start(
            &client.peer,
            client.local.lease(&[]).unwrap(),
            client.remote.blocks(&[]).unwrap(),
        )
        .wait()
    };
    WAYS.into_iter()
        .for_each(|way| assert!(empty(way).unwrap().is_empty()));
    assert!(
        client
            .peer
            .write(Vec::<u8>::new(), client.remote.slice(9..9).unwrap())
            .wait()
            .unwrap()
            .is_empty()
    );
    owner.process.kill();
    client.peer.lost().wait();
    WAYS.into_iter()
        .for_each(|way| assert_eq!(kind(empty(way)), ErrorKind::PeerLost));
}

#[test]
fn windows_pair_layouts_that_differ() {
    let (
        _owner,
        Client {
            agent,
            peer,
            remote,
            ..
        },
    ) = pair(transport(), 4);
    let layout = Layout::paged(8, 512).with_parts(2).with_regions(4);
    let local = agent.register(&Pool::exposed(layout).unwrap()).unwrap();
    let whole = contents([2, 0]);
    let expected: Vec<u8> = whole
        .chunks(1024)
        .flat_map(|run| &run[64..192])
        .copied()
        .collect();
    for way in [Way::Read, Way::Pull] {
        let blocks = remote
            .blocks(&[2, 0])
            .unwrap()
            .window(Window::all().runs(64..192, 1024, 32))
            .unwrap();
        let mut lease = local.lease(&[5, 1]).unwrap();
        lease.fill(0);
        assert!(way.start(&peer, lease, blocks).wait().unwrap().to_vec() == expected);
    }
}

#[test]
fn bad_transfers_are_refused_and_keep_their_buffer() {
    let (
        owner,
        Client {
            agent,
            local,
            peer,
            remote,
        },
    ) = pair(CMA, 4);
    let [_, read_only, write_only] = owner
        .descriptors
        .each_ref()
        .map(|descriptor| peer.import(descriptor).wait().unwrap());
    let refused = |way: Way, lease, blocks: nixl::Result<_>| {
        let failure = way.start(&peer, lease, blocks.unwrap()).wait().unwrap_err();
        (failure.kind(), failure.try_buffer().is_ok())
    };
    let one = || local.lease(&[0]).unwrap();
    assert_eq!(
        refused(Way::Write, one(), read_only.blocks(&[1])),
        (ErrorKind::Forbidden, true)
    );
    assert_eq!(
        refused(Way::Read, one(), write_only.blocks(&[1])),
        (ErrorKind::Forbidden, true)
    );
    assert_eq!(
        refused(Way::Pull, one(), write_only.blocks(&[1])),
        (ErrorKind::Forbidden, true)
    );
    assert_eq!(kind(remote.blocks(&[4])), ErrorKind::OutOfRange);
    assert_eq!(kind(remote.slice(1..4 * BLOCK + 1)), ErrorKind::OutOfRange);
    let unregistered = Pool::exposed(Layout::paged(1, BLOCK)).unwrap();
    drop(agent.register(&unregistered).unwrap());
    for way in WAYS {
        assert_eq!(
            refused(way, one(), remote.blocks(&[1, 2])),
            (ErrorKind::Mismatch, true)
        );
        assert_eq!(
            refused(way, unregistered.lease_all().unwrap(), remote.blocks(&[1])),
            (ErrorKind::InvalidInput, true)
        );
    }
    assert!(owner.ask("block 1") == contents([1]));
}

#[test]
fn a_transfers_notification_follows_its_bytes() {
    for tls in [CMA, transport()] {
        let (owner, client) = pair(tls, 512);
        for blocks in [1, 512] {
            let ids: Vec<u32> = (512 - blocks..512).collect();
            let mut lease = client.local.lease(&ids).unwrap();
            lease.fill(blocks as u8);
            // The notification goes even with nobody left to poll for it.
            drop(
                client
                    .peer
                    .write(lease, client.remote.blocks(&ids).unwrap())
                    .notify(b"written\0\xff"),
            );
            assert_eq!(owner.ask("notification"), b"written\0\xff");
            assert!(owner.ask("block 511") == [blocks as u8; BLOCK]);
            eventually("the lease is back", || client.local.free_blocks() == 512);
        }
        let refused = client.peer.write(vec![0; 1], client.all()).notify(b"never");
        assert_eq!(kind(refused.wait()), ErrorKind::Mismatch);
        client.start(Way::Pull).notify(b"pulled").wait().unwrap();
        assert_eq!(owner.ask("notification"), b"pulled");
    }
}

#[test]
fn a_prepared_transfer_is_posted_again_and_again() {
    for (tls, blocks) in [(CMA, 1), (transport(), 1), (CMA, 300), (transport(), 300)] {
        let owner = Owner::start(tls, 600);
        let Client {
            local,
            peer,
            remote,
            ..
        } = owner.client(builder("client", tls).telemetry(true));
        let ids: Vec<u32> = (0..blocks).map(|index| 2 * index).collect();
        let mut write = peer
            .prepare_write(local.lease(&ids).unwrap(), remote.blocks(&ids).unwrap())
            .unwrap();
        let odd: Vec<u32> = ids.iter().map(|id| id + 1).collect();
        let mut read = peer
            .prepare_read(local.lease(&odd).unwrap(), remote.blocks(&ids).unwrap())
            .unwrap();
        assert!(!read.estimate().unwrap().duration.is_zero());
        for round in 1..4 {
            write.buffer_mut().fill(round);
            write = write.post().notify([round]).wait().unwrap();
            assert_eq!(owner.ask("notification"), [round]);
            read = read.post().wait().unwrap();
            assert!(read.buffer().to_vec() == vec![round; ids.len() * BLOCK]);
        }
        let telemetry = read.telemetry().unwrap();
        assert_eq!(
            (telemetry.bytes, telemetry.descriptors),
            (u64::from(blocks) * BLOCK as u64, blocks.into())
        );

        // Its requests point at the old blocks, which somebody else may now lease.
        *read.buffer_mut() = write.into_buffer();
        assert_eq!(kind(read.post().wait()), ErrorKind::Mismatch);
    }
}

#[test]
fn telemetry_is_unsupported_unless_it_is_asked_for() {
    let (_owner, client) = pair(CMA, 1);
    let read = client
        .peer
        .prepare_read(client.local.lease_all().unwrap(), client.all())
        .unwrap();
    assert_eq!(
        kind(read.post().wait().unwrap().telemetry()),
        ErrorKind::Unsupported
    );
    assert_eq!(
        kind(client.peer.prepare_read(vec![0; BLOCK], client.all())),
        ErrorKind::InvalidInput
    );
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn many_tasks_share_one_peer() {
    let (_owner, client) = pair(transport(), 256);
    let tasks = (0..256).map(|id| {
        let (local, peer, remote) = (
            client.local.clone(),
            client.peer.clone(),
            client.remote.clone(),
        );
        tokio::spawn(async move {
            for way in [Way::Read, Way::Pull, Way::Write, Way::Read] {
                let lease = way
                    .start(
                        &peer,
                        local.lease(&[id]).unwrap(),
                        remote.blocks(&[255 - id]).unwrap(),
                    )
                    .await
                    .unwrap();
                assert!(lease.to_vec() == contents([255 - id]));
            }
        })
    });
    for task in tasks.collect::<Vec<_>>() {
        task.await.unwrap();
    }
}

#[test]
fn an_agent_transfers_to_itself() {
    let agent = builder("alone", CMA)
        .backend(Backend::new("UCX"))
        .backend(Backend::new("POSIX"))
        .build()
        .unwrap();
    let local = exposed(&agent, 3);
    local.lease(&[0]).unwrap().fill(8);
    let export = local.export(Access::Read).unwrap();
    let peer = agent
        .connect(&agent.metadata().unwrap())
        .timeout(PATIENCE)
        .wait()
        .unwrap();
    let remote = peer.import(export.descriptor()).wait().unwrap();
    assert_eq!(peer.backend(), "UCX");
    for (id, way) in [(1, Way::Read), (2, Way::Pull)] {
        let lease = way
            .start(
                &peer,
                local.lease(&[id]).unwrap(),
                remote.blocks(&[0]).unwrap(),
            )
            .wait()
            .unwrap();
        assert!(lease.to_vec() == [8; BLOCK]);
    }
    peer.close().wait().unwrap();
}

#[test]
fn no_request_parameter_harms_a_transfer() {
    if !has_nixl_1_5() {
        return support::skip("this NIXL has no request parameters");
    }
    let owner = Owner::start(transport(), 4);
    let parameters: [&[u8]; 3] = [b"worker_id=0", b"worker_id=99", b"\xff\0worker_id="];
    for (index, parameter) in parameters.into_iter().enumerate() {
        let backend = Backend::new("UCX").request_parameter(parameter);
        let client =
            owner.client(builder(&format!("client {index}"), transport()).backend(backend));
        let blocks = client.remote.blocks(&[3, 1]).unwrap();
        let read = client.peer.read(vec![0; 2 * BLOCK], blocks);
        assert!(read.timeout(PATIENCE).wait().unwrap() == contents([3, 1]));
    }
}
