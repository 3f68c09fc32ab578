//! CUDA IPC mappings, below the engines.

use std::sync::mpsc::channel;

use memory::cuda::engine::{DeviceHandle, DeviceMapping, DeviceShare, Extent, start_copy};
use memory::engine::Geometry;
use memory::engine::wire::{Reader, Writer};
use memory::engine::{Selection, raw_pool};
use memory::{ErrorKind, Exposed, Layout, Location, Result};
use support::{eventually, pattern};

use crate::harness::{filled, gpu, on_gpu};

const LAYOUT: Layout = Layout::paged(1024, 64 << 10).with_regions(4);
const SIZE: usize = 256 << 20;

fn share() -> (DeviceShare, Vec<u8>) {
    let pool = gpu().pool::<Exposed>(LAYOUT).unwrap();
    filled(pool.lease(&[1000, 3]).unwrap(), 1);
    let (share, mut bytes) = (DeviceShare::new(raw_pool(&pool)).unwrap(), Vec::new());
    share.handle().encode(&mut Writer::new(&mut bytes));
    (share, bytes)
}

fn owner() -> support::Peer {
    support::peer("owner", &[], |parent| {
        let (_share, bytes) = share();
        parent.send(bytes);
        parent.recv();
    })
}

fn open(bytes: &[u8], layout: Layout) -> Result<DeviceMapping> {
    let handle = DeviceHandle::decode(
        &Geometry::uniform(layout),
        &mut Reader::new("handle", bytes),
    )?;
    let (sender, opened) = channel();
    DeviceMapping::open(&handle, &Geometry::uniform(layout), move |mapping| {
        sender.send(mapping).unwrap()
    });
    opened.recv().unwrap()
}

fn check(mapping: &DeviceMapping) {
    let blocks = Selection::blocks(&LAYOUT, &[1000, 3]).unwrap();
    let mut bytes = vec![0; blocks.len()];
    let source = mapping
        .extent(Location::Host, &blocks, 0..bytes.len())
        .unwrap();
    let target = Extent::of_spans(Location::Host, [(bytes.as_mut_ptr(), bytes.len())]);
    let (sender, ended) = channel();
    // SAFETY: the mapping and the vector are left alone until the copy has ended.
    unsafe { start_copy(&gpu(), source, target, move |end| sender.send(end).unwrap()) }.unwrap();
    ended.recv().unwrap().unwrap();
    pattern::check(1, &bytes);
}

#[test]
fn a_handle_opened_twice_stays_mapped_until_both_are_dropped() {
    on_gpu(&[], || {
        let before = gpu().free_bytes().unwrap();
        let mut owner = owner();
        let bytes = owner.recv();
        let [first, second] = [(); 2].map(|()| open(&bytes, LAYOUT).unwrap());
        drop(first);
        // This comes after the unmapping, on the same thread.
        drop(open(&bytes, LAYOUT).unwrap());
        owner.kill();

        check(&second);
        assert!(gpu().free_bytes().unwrap() < before - SIZE / 2);
        drop(second);
        eventually("the memory to return", || {
            gpu().free_bytes().unwrap() > before - SIZE / 4
        });
        assert_eq!(open(&bytes, LAYOUT).unwrap_err().kind(), ErrorKind::Native);
    });
}

#[test]
fn a_handle_opens_in_its_owners_process_and_keeps_the_pool() {
    on_gpu(&[], || {
        let before = gpu().free_bytes().unwrap();
        let (share, bytes) = share();
        let mapping = open(&bytes, LAYOUT).unwrap();
        drop(share);
        assert!(open(&bytes, LAYOUT).is_err());
        check(&mapping);
        drop(mapping);
        eventually("the memory to return", || {
            gpu().free_bytes().unwrap() > before - SIZE / 4
        });
    });
}

#[test]
fn a_handle_of_another_host_or_layout_is_refused() {
    on_gpu(&[], || {
        let owner = owner();
        let mut bytes = owner.recv();
        let refusal = |bytes: &[u8], layout| open(bytes, layout).unwrap_err().kind();
        assert_eq!(refusal(&bytes, LAYOUT.with_parts(2)), ErrorKind::Malformed);
        assert_eq!(
            refusal(&bytes, LAYOUT.with_regions(3)),
            ErrorKind::Malformed
        );
        for len in 0..bytes.len() {
            assert_eq!(refusal(&bytes[..len], LAYOUT), ErrorKind::Malformed);
        }
        bytes[0] ^= 1;
        assert_eq!(refusal(&bytes, LAYOUT), ErrorKind::Unsupported);
    });
}

#[test]
fn a_handle_matches_its_golden_bytes() {
    let fields: [&[u8]; 6] = [
        &[1; 8],
        &[2; 8],
        &[3; 16],
        &[1, 0, 0, 0],
        &[4; 64],
        &[0, 1, 0, 0, 0, 0, 0, 0],
    ];
    let (golden, mut written) = (fields.concat(), Vec::new());
    let mut reader = Reader::new("handle", &golden);
    let handle =
        DeviceHandle::decode(&Geometry::uniform(Layout::paged(1, 1)), &mut reader).unwrap();
    reader.finish().unwrap();
    handle.encode(&mut Writer::new(&mut written));
    assert_eq!(written, golden);
}
