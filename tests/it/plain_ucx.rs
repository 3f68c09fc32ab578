//! The `ucx` crate with a UCX program in plain C. Each does every kind of traffic to the other.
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
        let (worker, mut c) = (worker(transports)?, c_peer(transports, 0));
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
        let mut c = c_peer(transports, listener.local_addr().port());
        let incoming = listener.accept().timeout(PATIENCE).wait()?;
        converse(&worker, &incoming.accept_plain().wait()?)?;
        c.join();
    }
    Ok(())
}

fn worker(transports: &str) -> Result<Worker> {
    let context = Context::builder()
        .devices([support::devices()])
        .transports([transports])
        .build()?;
    context.worker().heartbeat(PATIENCE / 2, PATIENCE).build()
}

fn c_peer(transports: &str, port: u16) -> Process {
    let mut command = Command::new(env!("XFERGUARD_C_PEER"));
    command.args([
        "interop",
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
