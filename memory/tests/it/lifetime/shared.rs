use std::fs::{self, File};
use std::process::Command;

use memory::engine::wire::{Codec, Reader, Writer};
use memory::engine::{ShareHandle, SharedMemory, raw_pool};
use memory::{ErrorKind, Layout, Pool};
use support::{Channel, Probe, isolated, pattern, peer};

use crate::common::kind;

const LEN: usize = (2 << 20) + 4096;

fn encode(memory: &SharedMemory) -> Vec<u8> {
    let mut bytes = Vec::new();
    memory.handle().encode(&mut Writer::new(&mut bytes));
    bytes
}

fn open(handle: &[u8], writable: bool) -> memory::Result<SharedMemory> {
    SharedMemory::open(
        &ShareHandle::decode(&mut Reader::new("handle", handle))?,
        writable,
    )
}

fn with_bytes(memory: &SharedMemory, body: impl FnOnce(&mut [u8])) {
    // SAFETY: the mapping is writable, and its owner is waiting for a message or dead.
    body(unsafe { std::slice::from_raw_parts_mut(memory.start().as_ptr(), memory.size()) });
}

/// Shares a pool of pattern 1, checks for pattern 2 on request, and abandons the pool on another.
fn owner(parent: Channel) {
    let pool = Pool::exposed(Layout::paged(1, LEN)).unwrap();
    pool.lease_all()
        .unwrap()
        .write(0, &pattern::bytes(1, LEN))
        .unwrap();
    parent.send(encode(raw_pool(&pool).shared().unwrap()));
    parent.expect("check");
    pattern::check(2, &pool.lease_all().unwrap().to_vec());
    drop(raw_pool(&pool).expose());
    drop(pool);
    parent.send("dropped");
    parent.expect("exit");
}

#[test]
fn two_processes_share_a_pool_and_a_mapping_outlives_it() {
    let mut owner = peer("owner", &[], owner);
    let handle = owner.recv();
    let memory = open(&handle, true).unwrap();
    with_bytes(&memory, |bytes| {
        pattern::check(1, bytes);
        pattern::fill(2, bytes);
    });
    owner.send("check");
    owner.expect("dropped");
    assert_eq!(kind(open(&handle, false)), Some(ErrorKind::NotFound));
    with_bytes(&memory, |bytes| pattern::check(2, bytes));
    owner.send("exit");
    owner.join();
}

#[test]
fn a_mapping_outlives_its_killed_creator() {
    let mut owner = peer("owner", &[], owner);
    let handle = owner.recv();
    let memory = open(&handle, true).unwrap();
    owner.kill();
    with_bytes(&memory, |bytes| pattern::check(1, bytes));
    assert_eq!(kind(open(&handle, false)), Some(ErrorKind::NotFound));
}

#[test]
fn a_stale_handle_does_not_open_what_took_its_descriptor() {
    isolated(&[], || {
        let stale = encode(&SharedMemory::create(LEN).unwrap());
        let successor = SharedMemory::create(LEN).unwrap();
        assert_eq!(encode(&successor)[..8], stale[..8]);
        assert_eq!(kind(open(&stale, true)), Some(ErrorKind::NotFound));
    });
}

#[test]
fn a_handle_cannot_map_more_than_there_is() {
    let memory = SharedMemory::create(4096).unwrap();
    let mut handle = encode(&memory);
    for len in [0, 8192, u64::MAX] {
        handle[16..].copy_from_slice(&len.to_le_bytes());
        assert_eq!(kind(open(&handle, false)), Some(ErrorKind::NotFound));
    }
}

#[test]
fn shared_memory_cannot_shrink_under_a_reader() {
    let memory = SharedMemory::create(LEN).unwrap();
    let descriptor = Reader::new("handle", &encode(&memory)[4..]).u32().unwrap();
    let file = File::options()
        .write(true)
        .open(format!("/proc/self/fd/{descriptor}"));
    let error = file.unwrap().set_len(0).unwrap_err();
    assert_eq!(error.raw_os_error(), Some(libc::EPERM));
}

#[test]
fn a_read_only_mapping_is_not_writable() {
    let memory = SharedMemory::create(4096).unwrap();
    let reader = open(&encode(&memory), false).unwrap();
    let start = format!("{:x}-", reader.start().addr());
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let line = maps.lines().find(|line| line.starts_with(&start)).unwrap();
    assert!(line.contains(" r--s "), "{line}");
}

#[test]
fn a_program_that_the_owner_starts_inherits_no_descriptor() {
    let _pool = Pool::exposed(Layout::paged(1, 4096)).unwrap();
    let output = Command::new("ls")
        .args(["-l", "/proc/self/fd"])
        .output()
        .unwrap();
    let listing = String::from_utf8(output.stdout).unwrap();
    assert!(
        listing.contains("->") && !listing.contains("memfd:xferguard"),
        "{listing}"
    );
}

#[test]
fn sharing_leaves_no_descriptor_or_mapping_behind() {
    isolated(&[], || {
        let before = Probe::this().descriptors();
        let memory = SharedMemory::create(LEN).unwrap();
        let opened = open(&encode(&memory), true).unwrap();
        assert_eq!(Probe::this().descriptors(), before + 1);
        drop((memory, opened));
        assert_eq!(Probe::this().descriptors(), before);
        assert!(!format!("{:?}", Probe::this().mapped_files()).contains("memfd:"));
    });
}
