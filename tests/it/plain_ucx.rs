//! The `ucx` crate with a UCX program in plain C.
#![cfg(feature = "c-peer")]

use std::process::Command;

use support::{PATIENCE, Process, pattern};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use ucx::*;

/// These agree with `tests/c-peer/interop.c`.
const TAG_ECHO: u64 = 1;
const TAG_REGION: u64 = 2;
const TAG_WORKER: u64 = 3;
const TAG_STEP: u64 = 4;
const MESSAGE_ID: u16 = 7;
const SIZES: [usize; 3] = [8, 100_000, 4 << 20];
const STREAM_BYTES: usize = 3 << 20;
const BLOCK: usize = 256 << 10;

#[test]
fn a_c_server_exchanges_every_kind_of_traffic() -> Result<()> {
    for transports in ["all", support::transport()] {
        let (worker, mut c) = (worker(transports)?, c_peer(transports, 0, &["interop"]));
        let line = c.wait_for_line("listening on");
        let port = line.split(' ').next_back().unwrap().trim().parse().unwrap();
        let endpoint = worker
            .connect_plain((support::host(), port).into())
            .wait()?;
        converse(&worker, &endpoint)?;
        c.join();
    }
    Ok(())
}

#[test]
fn a_c_client_exchanges_every_kind_of_traffic() -> Result<()> {
    for transports in ["all", support::transport()] {
        let worker = worker(transports)?;
        let listener = worker.listen(support::any_port())?;
        let mut c = c_peer(transports, listener.local_addr().port(), &["interop"]);
        let incoming = listener.accept().timeout(PATIENCE).wait()?;
        converse(&worker, &incoming.accept_plain().wait()?)?;
        c.join();
    }
    Ok(())
}

#[test]
fn a_c_peer_can_use_any_message_id() -> Result<()> {
    for id in [4095, 0x5645, u16::MAX] {
        let (_c, incoming) = echo(&worker("all")?, &format!("id={id}"))?;
        let endpoint = incoming.accept_plain().wait()?;
        // With id 4,095, these are a goodbye and a tagged message between two users of the crate.
        for (header, len) in [(&[2, 1][..], 0), (&[36; 9], 8), (&[], 4 << 20)] {
            round_trip(&endpoint, id, header, len)?;
        }
    }
    Ok(())
}

#[test]
fn a_c_peer_that_refuses_rendezvous_is_sent_eager_messages() -> Result<()> {
    let worker = worker("all")?;
    let (_c, incoming) = echo(&worker, "rendezvous=no")?;
    let endpoint = incoming.accept_plain().eager_only().wait()?;
    for len in SIZES {
        round_trip(&endpoint, 0, b"header", len)?;
    }

    let (_c, incoming) = echo(&worker, "rendezvous=no")?;
    let endpoint = incoming.accept_plain().wait()?;
    let refused = endpoint.send(0, vec![0; 16 << 20]).timeout(PATIENCE);
    let error = Error::from(refused.wait().unwrap_err());
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    assert!(error.to_string().contains("eager_only"), "{error}");
    support::provokes_row("the peer refused a rendezvous", error);
    round_trip(&endpoint, 0, &[], 8)
}

#[test]
fn a_client_in_error_mode_none_needs_the_unguarded_accept() -> Result<()> {
    let worker = worker(support::transport())?;
    let (mut c, incoming) = echo(&worker, "errors=none")?;
    let error = incoming.accept_plain().wait().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    support::provokes_row("the client is in another error mode", error);
    c.0.wait_for_line("the connection failed");

    let (_c, incoming) = echo(&worker, "errors=none")?;
    // SAFETY: the program runs until the endpoint has closed.
    let endpoint = unsafe { incoming.accept_plain_unguarded() }.wait()?;
    for len in SIZES {
        round_trip(&endpoint, 0, &[], len)?;
    }
    endpoint.close().timeout(PATIENCE).wait()
}

#[test]
fn a_workers_only_endpoint_receives_messages_that_name_no_sender() -> Result<()> {
    for busy_poll in [false, true] {
        let worker = builder("all")?.busy_poll(busy_poll).build()?;
        // One client after another, whose echoes come after their receives and before them.
        for receives_first in [true, false] {
            let (mut c, incoming) = echo(&worker, "reply=no")?;
            let endpoint = incoming.accept_plain().wait()?;
            let receive = || endpoint.receive(0).timeout(PATIENCE);
            let early = receives_first.then(|| [receive(), receive(), receive()]);
            drop([1, 2].map(|byte| endpoint.send(0, vec![byte])));
            await_echoes(&endpoint)?;
            if receives_first {
                round_trip(&endpoint, 0, b"header", 4 << 20)?;
            }
            c.0.kill();
            endpoint.lost().timeout(PATIENCE).wait();
            let receives = early.unwrap_or_else(|| [receive(), receive(), receive()]);
            let echoes = receives.map(|each| each.wait().unwrap().into_vec());
            assert_eq!(echoes, [vec![1], vec![2], vec![]]);
            assert_eq!(receive().wait().unwrap_err().kind(), ErrorKind::PeerLost);
        }
    }
    Ok(())
}

#[test]
fn a_message_that_another_peer_can_have_sent_is_left_for_the_worker() -> Result<()> {
    let worker = worker("all")?;
    let (_c, incoming) = echo(&worker, "reply=no")?;
    let first = incoming.accept_plain().wait()?;
    round_trip(&first, 0, &[], 8)?;
    let is_refused = |receive: Receive| -> Result<()> {
        let error = receive.timeout(PATIENCE).wait().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unsupported);
        support::provokes_row("came without UCP_AM_SEND_FLAG_REPLY", error);
        assert!(worker.receive(0).wait()?.sender().is_none());
        Ok(())
    };

    let (mut c, incoming) = echo(&worker, "reply=no")?;
    let second = incoming.accept_plain().wait()?;
    let waiting = first.receive(0);
    await_echoes(&second)?;
    is_refused(waiting)?;

    // What the second has left behind does not become the first's.
    await_echoes(&second)?;
    c.0.kill();
    second.lost().timeout(PATIENCE).wait();
    await_echoes(&first)?;
    is_refused(first.receive(0))?;
    assert!(first.receive(0).timeout(PATIENCE).wait()?.is_empty());

    worker.address()?;
    await_echoes(&first)?;
    is_refused(first.receive(0))
}

#[test]
fn an_only_peer_that_overruns_the_queue_with_no_name_is_disconnected() -> Result<()> {
    let worker = builder("all")?.receive_queue(16 << 10).build()?;
    let (_c, incoming) = echo(&worker, "reply=no")?;
    let endpoint = incoming.accept_plain().wait()?;
    (0..100).for_each(|index| drop(endpoint.send(0, vec![index; 1000])));
    let error = endpoint.lost().timeout(PATIENCE).wait();
    assert_eq!(error.kind(), ErrorKind::LimitReached);
    let kept = std::iter::from_fn(|| Some(endpoint.receive(0).wait().ok()?.data()[0]));
    assert_eq!(Vec::from_iter(kept), Vec::from_iter(0..15));
    Ok(())
}

/// `tests/c-peer/echo.c` as a client, and the listener that it has called.
struct Echo(Process, #[expect(dead_code)] Listener);

fn echo(worker: &Worker, option: &str) -> Result<(Echo, Incoming)> {
    let listener = worker.listen(support::any_port())?;
    let c = c_peer("all", listener.local_addr().port(), &["echo", option]);
    let incoming = listener.accept().timeout(PATIENCE).wait()?;
    Ok((Echo(c, listener), incoming))
}

fn round_trip(endpoint: &Endpoint, id: u16, header: &[u8], len: usize) -> Result<()> {
    let reply = endpoint.receive(id).timeout(PATIENCE);
    let send = endpoint.send_with_header(id, header, pattern::bytes(1, len));
    let (data, reply) = (send.timeout(PATIENCE).wait()?, reply.wait()?);
    assert_eq!((reply.id(), reply.header()), (id, header));
    assert!(reply.data() == data && reply.sender().as_ref() == Some(endpoint));
    Ok(())
}

/// Sends an empty message, and returns once its echo has arrived.
fn await_echoes(endpoint: &Endpoint) -> Result<()> {
    endpoint.send(0, Vec::<u8>::new()).wait()?;
    receive(endpoint, 0).map(drop)
}

fn worker(transports: &str) -> Result<Worker> {
    builder(transports)?.build()
}

fn builder(transports: &str) -> Result<WorkerBuilder> {
    let context = Context::builder()
        .devices([support::devices()])
        .transports([transports])
        .build()?;
    Ok(context.worker().heartbeat(PATIENCE / 2, PATIENCE))
}

fn c_peer(transports: &str, port: u16, mode: &[&str]) -> Process {
    let mut command = Command::new(env!("XFERGUARD_C_PEER"));
    command.args(mode).args([
        &format!("port={port}"),
        &format!("host={}", support::host()),
    ]);
    command
        .env("UCX_NET_DEVICES", support::devices())
        .env("UCX_TLS", transports);
    if support::on_verbs() {
        // It was linked with the UCX that the build found, which may have no verbs.
        command.env(
            "LD_LIBRARY_PATH",
            library().unwrap().path().parent().unwrap(),
        );
    }
    Process::spawn("c-peer", command)
}

fn receive(endpoint: &Endpoint, tag: u64) -> Result<Vec<u8>> {
    Ok(endpoint
        .tag_receive_vec(tag)
        .timeout(PATIENCE)
        .wait()?
        .into_buffer())
}

fn converse(worker: &Worker, endpoint: &Endpoint) -> Result<()> {
    for (seed, len) in (0..).zip(SIZES) {
        let expected = endpoint
            .tag_receive(TAG_ECHO, vec![0; len])
            .timeout(PATIENCE);
        let data = endpoint
            .tag_send_sync(TAG_ECHO, pattern::bytes(seed, len))
            .wait()?;
        assert!(expected.wait()?.into_buffer() == data);
        assert!(receive(endpoint, TAG_ECHO)? == data);
    }

    let (mut stream, mut echoed) = (endpoint.stream()?, vec![0; STREAM_BYTES]);
    stream
        .write_all(&pattern::bytes(3, STREAM_BYTES))
        .wait()
        .unwrap();
    stream.read_exact(&mut echoed).wait().unwrap();
    pattern::check(3, &echoed);

    for (seed, len) in (4..).zip(SIZES) {
        let send = endpoint.send_with_header(MESSAGE_ID, b"header", pattern::bytes(seed, len));
        let reply = endpoint.receive(MESSAGE_ID).timeout(PATIENCE).wait()?;
        assert_eq!(reply.header(), b"header");
        assert!(reply.data() == send.wait()?);
    }

    lend_memory(worker, endpoint)?;
    use_memory(worker, endpoint)?;
    endpoint.tag_send(TAG_STEP, Vec::<u8>::new()).wait()?;
    assert_eq!(
        endpoint.lost().timeout(PATIENCE).wait().kind(),
        ErrorKind::PeerLost
    );
    Ok(())
}

/// The C program copies the first block to the second, and changes two words of the third.
fn lend_memory(worker: &Worker, endpoint: &Endpoint) -> Result<()> {
    let pool = worker.register(&Pool::exposed(Layout::paged(3, BLOCK))?)?;
    let mut expected = pattern::bytes(8, 3 * BLOCK);
    pool.lease_all()?.write(0, &expected)?;
    let export = pool.export(Access::ReadWrite)?;
    let region = &export.raw_regions()?[0];
    endpoint
        .tag_send(TAG_REGION, region.address().to_ne_bytes().to_vec())
        .wait()?;
    endpoint
        .tag_send(TAG_REGION, region.key().to_vec())
        .wait()?;
    endpoint
        .tag_send(TAG_WORKER, worker.address()?.as_raw().to_vec())
        .wait()?;

    let (wide, narrow) = (receive(endpoint, TAG_STEP)?, receive(endpoint, TAG_STEP)?);
    assert_eq!([&wide[..], &narrow].concat(), expected[2 * BLOCK..][..12]);
    let sum = u64::from_ne_bytes(wide.try_into().unwrap()).wrapping_add(5);
    expected.copy_within(..BLOCK, BLOCK);
    expected[2 * BLOCK..][..8].copy_from_slice(&sum.to_ne_bytes());
    expected[2 * BLOCK + 8..][..4].copy_from_slice(&6_u32.to_ne_bytes());
    assert!(pool.lease_all()?.to_vec() == expected);
    Ok(())
}

fn use_memory(worker: &Worker, endpoint: &Endpoint) -> Result<()> {
    let address = u64::from_ne_bytes(receive(endpoint, TAG_REGION)?.try_into().unwrap());
    let regions = [RawRegion::new(address, receive(endpoint, TAG_REGION)?)];
    // SAFETY: the program packed the key for a region of this size, which it never unmaps.
    let import = |endpoint: &Endpoint| unsafe {
        endpoint.import_raw(Layout::paged(3, BLOCK), Access::ReadWrite, &regions)
    };
    let remote = import(endpoint)?;
    let data = endpoint
        .put(pattern::bytes(9, 2 * BLOCK), remote.blocks(&[2, 1])?)
        .wait()?;
    assert!(
        endpoint
            .get(vec![0; 2 * BLOCK], remote.blocks(&[2, 1])?)
            .wait()?
            == data
    );

    if library()?.version() >= ucx::Version::new(1, 16, 0) {
        let refused = endpoint
            .atomic(&remote.slice(0..8)?, Atomic::Add(1_u64))
            .wait();
        assert_eq!(refused.unwrap_err().kind(), ErrorKind::Unsupported);
    }
    // SAFETY: the address is whole, and the program runs until it is told that this has closed.
    let unguarded =
        unsafe { worker.connect_to_raw_unguarded(&receive(endpoint, TAG_WORKER)?) }.wait()?;
    let words = import(&unguarded)?;
    let (wide, narrow) = (words.slice(0..8)?, words.slice(8..12)?);
    let steps = [
        (Atomic::Add(0b1100), 0),
        (Atomic::Or(0b0110), 0b1100),
        (Atomic::And(0b0111), 0b1110),
        (Atomic::Xor(0b0011), 0b0110),
        (Atomic::Swap(1 << 40), 0b0101),
        (
            Atomic::CompareSwap {
                expected: 1,
                new: 2,
            },
            1_u64 << 40,
        ),
    ];
    for (operation, before) in steps {
        assert_eq!(
            unguarded
                .atomic(&wide, operation)
                .timeout(PATIENCE)
                .wait()?,
            before
        );
    }
    let swap = Atomic::CompareSwap {
        expected: 0,
        new: u32::MAX,
    };
    assert_eq!(unguarded.atomic(&narrow, swap).wait()?, 0);
    assert_eq!(unguarded.atomic(&narrow, Atomic::Add(8)).wait()?, u32::MAX);
    let expected = [
        &(1_u64 << 40).to_ne_bytes()[..],
        &7_u32.to_ne_bytes(),
        &[0; 4],
    ]
    .concat();
    assert_eq!(
        endpoint.get(vec![9; 16], remote.slice(0..16)?).wait()?,
        expected
    );
    unguarded.close().wait()
}
