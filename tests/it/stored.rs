//! What users may have stored still opens whole. `tests/stored` holds what the releases wrote, so a
//! failure here is fixed in the code, never by writing a sample again.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::path::{Path, PathBuf};

use nixl::{
    Access, Agent, Backend, Directory, Layout, Location, Metadata, Pool, StorageSource, Wait,
    Window,
};
use support::{PATIENCE, Process, TempDir, eventually, pattern};

const PLAIN: Layout = Layout::paged(16, 4096);
const STRIDED: Layout = Layout::paged(8, 96)
    .with_parts(2)
    .with_regions(3)
    .with_strides(512, 128);
const DESCRIPTORS: [(&str, Layout, Access, Location); 3] = [
    ("plain", PLAIN, Access::Read, Location::Host),
    ("strided", STRIDED, Access::ReadWrite, Location::Host),
    ("gpu", PLAIN, Access::Write, Location::Cuda(0)),
];

fn path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("tests/stored")
        .join(name)
}

fn sample(name: &str) -> Vec<u8> {
    fs::read(path(name)).unwrap()
}

#[test]
fn ucx_addresses_open() {
    // UCX 1.22 with its defaults, TCP alone, its second address format and CUDA; then UCX 1.13, and
    // this crate's second protocol.
    for kind in ["default", "tcp", "v2", "gpu", "1.13", "protocol-2"] {
        let stored = sample(&format!("ucx-address-{kind}"));
        let address = ucx::Address::from_bytes(&stored).expect(kind);
        // The header, the worker's id and a length come before, and the checksum after.
        assert_eq!(address.as_raw(), &stored[26..stored.len() - 4], "{kind}");
        assert_eq!(address.to_bytes(), stored, "{kind}");
    }
}

#[test]
fn ucx_descriptors_open() {
    for (kind, layout, access, location) in DESCRIPTORS {
        let stored = sample(&format!("ucx-descriptor-{kind}"));
        let opened = ucx::Descriptor::from_bytes(&stored).expect(kind);
        assert_eq!(*opened.layout(), layout);
        assert_eq!((opened.access(), opened.location()), (access, location));
        assert_eq!(opened.to_bytes(), stored, "{kind}");
    }
}

#[test]
fn nixl_descriptors_open() {
    for (kind, layout, access, location) in DESCRIPTORS {
        let stored = sample(&format!("nixl-descriptor-{kind}"));
        let opened = nixl::Descriptor::from_bytes(&stored).expect(kind);
        assert_eq!(*opened.layout(), layout);
        assert_eq!((opened.access(), opened.location()), (access, location));
        assert_eq!(opened.to_bytes(), stored, "{kind}");
    }
}

/// The tensors have 100, 0 and 4,097 bytes.
#[test]
fn descriptors_of_tensor_sets_open() {
    let stored = ["ucx", "nixl"].map(|engine| sample(&format!("{engine}-descriptor-tensors")));
    let ucx = ucx::Descriptor::from_bytes(&stored[0]).unwrap();
    let nixl = nixl::Descriptor::from_bytes(&stored[1]).unwrap();
    for (id, range) in (0..).zip([0..100, 100..100, 100..4197]) {
        assert_eq!(ucx.block_range(id).unwrap(), range);
        assert_eq!(nixl.block_range(id).unwrap(), range);
    }
    assert_eq!([ucx.to_bytes(), nixl.to_bytes()], stored);
}

#[test]
fn nixl_metadata_opens() {
    for (kind, incarnation) in [
        ("default", 0xb2e7_d8c5_4435_73e5),
        ("tcp", 0xb2dc_2a5e_20b8_58b5),
        ("gpu", 0xcd45_9bc1_d6c7_f9a1),
        ("protocol-2", 0xb337_ba52_d0ae_9a24),
    ] {
        let stored = sample(&format!("nixl-metadata-{kind}"));
        let opened = Metadata::from_bytes(&stored).expect(kind);
        assert_eq!(opened.name(), "prefill-0");
        assert_eq!(opened.incarnation(), incarnation);
        assert_eq!(opened.to_bytes(), stored, "{kind}");
    }
}

#[test]
fn a_nixl_agent_of_the_first_protocol_is_refused_by_name() {
    let metadata = Metadata::from_bytes(&sample("nixl-metadata-tcp")).unwrap();
    let agent = Agent::builder("decode").build().unwrap();
    let error = agent.connect(&metadata).wait().unwrap_err();
    assert_eq!(error.kind(), nixl::ErrorKind::Unsupported);
    let text = error.to_string();
    assert!(
        text.contains("version 1") && text.contains("version 2"),
        "{text}"
    );
}

/// The files are blocks 5, 0 and 6 of a pool that held pattern 1.
#[test]
fn offloaded_files_load_into_the_same_places() {
    let agent = Agent::builder("files").backend(Backend::new("POSIX"));
    let agent = agent.build().unwrap();
    let block_bytes = STRIDED.block_bytes();
    let original = pattern::bytes(1, STRIDED.blocks() * block_bytes);
    let load = |name, window, is_stored: fn(usize, usize) -> bool| {
        let pool = agent.register(&Pool::new(STRIDED).unwrap()).unwrap();
        let mut lease = pool.lease(&[5, 0, 6]).unwrap();
        lease.set_window(window).unwrap();
        let len = sample(name).len();
        let source = StorageSource::file(File::open(path(name)).unwrap(), len);
        let storage = agent.register_storage(source).unwrap();
        let read = storage.read(lease, 0..len).timeout(PATIENCE);
        let mut lease = read.wait().unwrap();

        lease.set_window(Window::all()).unwrap();
        for (block, found) in lease.ids().zip(lease.to_vec().chunks(block_bytes)) {
            let wanted = &original[block as usize * block_bytes..];
            for (at, &byte) in found.iter().enumerate() {
                let stored = is_stored(at / STRIDED.part_bytes(), at % STRIDED.part_bytes());
                let wanted = if stored { wanted[at] } else { 0 };
                assert_eq!(byte, wanted, "{name}: byte {at} of block {block}");
            }
        }
    };
    load("offloaded-blocks", Window::all(), |_, _| true);
    let window = Window::all().parts(1..4).runs(8..24, 32, 3);
    load("offloaded-window", window, |part, byte| {
        (1..4).contains(&part) && (8..24).contains(&(byte % 32))
    });
}

/// `etcd.jsonl` has every key that three calls of `publish` left in an empty etcd.
#[test]
fn what_was_published_to_etcd_is_fetched() {
    if support::etcd().is_none() {
        return;
    }
    support::in_network_namespace(&[], || {
        let (mut command, data) = (support::etcd().unwrap(), TempDir::new());
        command.arg("--data-dir").arg(data.path());
        let _etcd = Process::spawn("etcd", command);
        let address = SocketAddr::from(([127, 0, 0, 1], 2379));
        let etcd = Directory::etcd(address);
        eventually("etcd answers", || etcd.withdraw("nobody").wait().is_ok());
        for entry in fs::read_to_string(path("etcd.jsonl")).unwrap().lines() {
            let mut socket = TcpStream::connect(address).unwrap();
            socket.set_read_timeout(Some(PATIENCE)).unwrap();
            let head = format!(
                "POST /v3/kv/put HTTP/1.0\r\nContent-Length: {}",
                entry.len()
            );
            write!(socket, "{head}\r\n\r\n{entry}").unwrap();
            let mut answer = String::new();
            socket.read_to_string(&mut answer).unwrap();
            assert!(answer.starts_with("HTTP/1.0 200"), "{answer}");
        }

        for (directory, agent, name) in [
            (etcd.clone(), "prefill-0", "nixl-metadata-default"),
            (
                etcd.clone().label("pool"),
                "prefill-0",
                "nixl-descriptor-plain",
            ),
            (etcd.namespace("/cluster"), "prefill-1", "nixl-raw-metadata"),
        ] {
            let fetched = directory.fetch(agent).timeout(PATIENCE).wait();
            assert_eq!(fetched.expect(name), sample(name));
        }
    });
}
