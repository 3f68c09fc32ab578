//! Addresses, descriptors, greetings, grants and control messages.

#![no_main]
// Only `cargo fuzz` builds the crate's entry points.
#![cfg_attr(not(fuzzing), allow(dead_code))]

use memory::engine::wire::{Format, Writer};
use memory::{Access, Layout, Location};

#[cfg(fuzzing)]
libfuzzer_sys::fuzz_target!(init: fuzz::sow(seeds()), |bytes: &[u8]| {
    use ucx::fuzz::{address, control, descriptor, grant, hello};
    for parser in [address, descriptor, hello, grant, control] {
        parser(bytes);
    }
});

/// One of each, as `docs/formats-ucx.md` lays them out.
fn seeds() -> Vec<Vec<u8>> {
    let seal = |tag: &[u8; 4], payload: &dyn Fn(&mut Writer<'_>)| {
        Format {
            tag: *tag,
            name: "seed",
            limit: usize::MAX,
        }
        .seal(payload)
    };
    let descriptor = |writer: &mut Writer<'_>| {
        writer
            .u64(1)
            .u64(2)
            .access(Access::Read)
            .location(Location::Host);
        writer.layout(&Layout::paged(4, 16));
    };
    let mut seeds = vec![
        seal(b"UADR", &|writer| _ = writer.u64(1).bytes(b"address")),
        seal(b"UDSC", &descriptor),
        seal(b"UHLO", &|writer| {
            _ = writer
                .u64(1)
                .u64(2)
                .u64(0)
                .u32(0)
                .u64(4096)
                .u32(8192)
                .bytes(b"address")
        }),
    ];
    // No way to map the pool, shared memory, and the IPC handle of one region of a GPU.
    let device = [&[1; 56][..], &1_u32.to_le_bytes(), &[1; 72]].concat();
    for (way, share) in [(0, &[][..]), (1, &[1; 56]), (2, &device)] {
        seeds.push(seal(b"UGRT", &|writer| {
            descriptor(writer);
            writer.u64(0x1000).bytes(b"key").u8(way).raw(share);
        }));
    }
    // A control message is its kind and fixed fields, and ones are valid in all of them.
    let lengths = [0, 1, 0, 0, 8, 16, 16, 9, 8, 8, 8, 24, 17, 41, 17];
    seeds.extend(
        (1..)
            .zip(lengths)
            .map(|(kind, len)| [vec![kind], vec![1; len]].concat()),
    );
    for (kind, len) in [(32, 0), (33, 4), (35, 17)] {
        seeds.push([vec![kind], vec![1; len]].concat());
    }
    seeds.push([&[34][..], &[1; 17], &[8], &[1; 16]].concat());
    seeds
}
