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

/// Runs `body` with these lines in a `ucx.conf`.
fn with_file(lines: &str, env: support::Env, body: fn()) {
    let folder = support::TempDir::new();
    std::fs::write(folder.path().join("ucx.conf"), lines).unwrap();
    let folder = [("UCX_CONFIG_DIR", folder.path().to_str().unwrap())];
    support::on_loopback(&[&folder, env].concat(), body);
}

/// The error has the kind and the words that `EXPECTED` lists.
fn is_refused() {
    let error = Context::new().and_then(|context| context.worker().build());
    let error = format!("{:?}", error.unwrap_err());
    for words in std::env::var("EXPECTED").unwrap().split('|') {
        assert!(error.contains(words), "{error}");
    }
}

#[test]
fn settings_that_reach_nobody_are_refused_by_name() {
    for (name, value, expected) in [
        ("UCX_NET_DEVICES", "mlx5_9:1", "Unsupported|no transport"),
        ("UCX_NET_DEVICES", "", "Unsupported|no transport"),
        ("UCX_TLS", "rc,sm,self", "Unsupported|no transport"),
        ("UCX_TLS", "^tcp", "Unsupported|no transport"),
        ("UCX_TLS", "sm, tcp", "Unsupported|no transport"),
        ("UCX_TLS", "TCP", "Unsupported"),
        ("UCX_TCP_AF_PRIO", "ipv4", "invalid address family"),
        ("UCX_RNDV_THRESH", "soon", "InvalidInput|Invalid value"),
        ("UCX_TCP_MAX_IOV", "many", "InvalidInput|Invalid value"),
        ("UCX_TCP_TX_SEG_SIZE", "1m", "InvalidInput|segment size"),
        ("UCX_PROTOS", "^am/*", "Unsupported|leaves out am/"),
    ] {
        let expected = format!("{name}={value}|{expected}");
        let env = [
            (name, value),
            ("UCX_PROTO_ENABLE", "y"),
            ("EXPECTED", &expected),
        ];
        support::on_loopback(&env, is_refused);
    }
}

#[test]
fn a_hazard_in_a_file_is_refused_unless_the_environment_outranks_it() {
    for (line, expected) in [
        ("UCX_MM_ERROR_HANDLING = Yes", "MM_ERROR_HANDLING"),
        ("UCX_MEM_MMAP_HOOK_MODE=Reloc", "can hang"),
        ("UCX_TCP_RX_SEG_SIZE=8K", "from 64k"),
        ("UCX_TLS=sm", "UCX_TLS=sm from a ucx.conf"),
    ] {
        with_file(line, &[("EXPECTED", expected)], is_refused);
    }
    // UCX has no variable of the second name.
    let env = [("UCX_MM_ERROR_HANDLING", "NO"), ("UCX_ERROR_HANDLING", "y")];
    with_file("UCX_MM_ERROR_HANDLING=y", &env, || {
        Context::new().unwrap();
    });
}

#[test]
fn a_file_outranks_the_crates_defaults_and_peers_hear_of_its_segment() {
    let lines = "UCX_TCP_TX_SEG_SIZE=1K\nUCX_TCP_RX_SEG_SIZE=256kB\nUCX_TLS=tcp";
    with_file(lines, &[], || {
        let filed = worker();
        assert!(filed.max_header() <= 1024);
        let with_segment = |size: &str| {
            let context = context_builder().set("TCP_RX_SEG_SIZE", size);
            context.build().unwrap().worker().build().unwrap()
        };
        for size in ["262144", " +256K", "256kbytes"] {
            pair(&with_segment(size), &filed);
        }
        let (smaller, address) = (with_segment("64k"), filed.address().unwrap());
        let connect = smaller.connect_to(&address).timeout(PATIENCE);
        assert_eq!(kind(connect.wait()), ErrorKind::Mismatch);
    });
}

#[test]
fn a_transports_setting_is_taken_by_its_full_name_or_refused() {
    support::on_loopback(&[], || {
        let context = context_builder().set("SELF_NUM_DEVICES", "3");
        let context = context.build().unwrap();
        let own = context.transports().iter().filter(|it| it.name() == "self");
        assert_eq!(own.count(), 3);
        for (name, value) in [
            // It is in a table that several transports share.
            ("POSIX_FIFO_SIZE", "3"),
            ("TCP_MAX_IOV", "many"),
            ("TCP_R?_SEG_SIZE", "1m"),
        ] {
            let context = context_builder().set(name, value).build();
            let error = context.and_then(|it| it.worker().build()).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::InvalidInput, "{error}");
            assert!(error.to_string().contains(name), "{error}");
        }
    });
}

/// `nixl` must know the transports before its UCX starts.
#[test]
fn a_list_of_transports_is_read_as_this_ucx_reads_it() {
    support::on_loopback(&[], || {
        let found = |list: &str| context_builder().set("TLS", list).build().unwrap();
        let has =
            |context: &Context, name: &str| context.transports().iter().any(|it| it.name() == name);
        let all = found("all");
        for list in [
            "^all",
            "^tcp",
            "^sm",
            "^mm",
            "^shm,tcp",
            "^ib",
            "shm",
            "mm",
            "self,all",
            ",tcp,,cma",
            "\\tcp",
            "self,\\sm",
            "self,TCP",
            "self, tcp",
            "^self, tcp",
        ] {
            let context = found(list);
            for name in ["tcp", "cma"].into_iter().filter(|name| has(&all, name)) {
                let allows = memory::engine::config::allows(Some(list), name);
                assert_eq!(allows, has(&context, name), "{name} in {list}");
            }
        }
    });
}

#[test]
fn the_address_family_is_read_in_any_spelling() {
    support::on_loopback(&[("UCX_TCP_AF_PRIO", "INET6,")], || {
        // Some releases pass over the IPv6 loopback address.
        let context = context();
        let has_tcp = context.transports().iter().any(|it| it.name() == "tcp");
        let listener = context.worker().build().unwrap().listen(any_port());
        let refusal = listener.err().map(|error| error.kind());
        assert_eq!(refusal, has_tcp.then_some(ErrorKind::Unsupported));
    });
}

#[test]
fn settings_with_which_ucx_crashes_or_corrupts_are_refused_by_name() {
    support::on_loopback(&[], || {
        for (name, value) in [
            ("ALLOC_PRIO", "huge"),
            ("ALLOC_PRIO", "md:sysv,thp"),
            ("ALLOC", "mmap,heap"),
            ("SYSV_ALLOC", "heap,md"),
            ("SEG_SIZE", "16"),
            ("MM_SEG_SIZE", "66k"),
            ("POSIX_SEG_SIZE", "64k"),
            ("SYSV_SEG_SIZE", "inf"),
            ("XPMEM_SEG_SIZE", "16"),
            ("MM_FIFO_ELEM_SIZE", "70000"),
            ("CMA_SEG_SIZE", "0"),
            ("SCOPY_TX_QUOTA", "0"),
        ] {
            let error = context_builder().set(name, value).build().unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Unsupported, "{error}");
            for words in [format!("{name}={value} from"), format!(": {name} must")] {
                assert!(error.to_string().contains(&words), "{error}");
            }
        }
    });
    let env = [(
        "EXPECTED",
        "Unsupported|UCX_MM_SEG_SIZE=66k from a ucx.conf",
    )];
    with_file("UCX_MM_SEG_SIZE=66k", &env, || {
        is_refused();
        context_builder().set("MM_SEG_SIZE", "8k").build().unwrap();
    });
}

/// Sends messages that all differ, several at a time, and checks each.
fn echo(context: ContextBuilder, lengths: impl Fn(&Worker) -> Vec<(usize, usize)>) {
    let context = context.build().unwrap();
    let [client, server] = [0; 2].map(|_| context.worker().build().unwrap());
    let (near, far) = pair(&client, &server);
    let messages = Vec::from_iter((0..).zip(lengths(&client)));
    let sends = Vec::from_iter(messages.iter().map(|&(seed, (header, data))| {
        near.send_with_header(0, &pattern::bytes(seed, header), pattern::bytes(seed, data))
    }));
    for (seed, lengths) in messages {
        let message = far.receive(0).timeout(PATIENCE).wait().unwrap();
        assert_eq!((message.header().len(), message.data().len()), lengths);
        pattern::check(seed, message.header());
        pattern::check(seed, message.data());
    }
    sends.into_iter().for_each(|send| _ = send.wait().unwrap());
}

#[test]
fn a_setting_of_a_transport_that_is_left_out_is_harmless() {
    let env = [("UCX_MM_SEG_SIZE", "1M"), ("UCX_CMA_SEG_SIZE", "0")];
    support::on_loopback(&env, || {
        for list in ["tcp", "^sm"] {
            echo(context_builder().set("TLS", list), |_| vec![(0, 1 << 18)]);
        }
        for list in ["tcp,mm", "^posix,sysv,xpmem"] {
            let error = context_builder().set("TLS", list).build().unwrap_err();
            assert!(error.to_string().contains("SEG_SIZE must"), "{error}");
        }
    });
}

#[test]
fn the_largest_sizes_of_shared_memory_carry_every_byte() {
    let env = [("UCX_MM_ERROR_HANDLING", "y"), ("UCX_RNDV_THRESH", "inf")];
    support::on_loopback(&env, || {
        for name in ["MM_SEG_SIZE", "MM_FIFO_ELEM_SIZE"] {
            let context = context_builder().set(name, "65535");
            let lengths = (65_400..65_600).step_by(8).chain([1 << 18]);
            echo(context, |_| lengths.clone().map(|len| (0, len)).collect());
        }
    });
}

/// UCX copies the header of a zero-copy message to a buffer of `SEG_SIZE`, unchecked.
#[test]
fn the_largest_header_fits_the_buffer_that_ucx_copies_it_to() {
    let env = [("UCX_TLS", "tcp"), ("UCX_RNDV_THRESH", "inf"), PERTURB[0]];
    support::on_loopback(&env, || {
        for context in [context_builder(), context_builder().set("SEG_SIZE", "256")] {
            println!("case {context:?}");
            echo(context, |worker| vec![(worker.max_header(), 1 << 18); 64]);
        }
    });
}
