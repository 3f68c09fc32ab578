//! The entry point for a fuzzer, which needs no native library.

use super::batch::Batch;
use super::control::{Control, SegmentList};
use super::envelope::{Address, Descriptor, Grant, Hello};

/// Gives `bytes` to every parser, and panics if what one accepts does not survive a round trip.
pub fn fuzz(bytes: &[u8]) {
    macro_rules! round_trip {
        ($($type:ident),*) => {$(
            if let Ok(parsed) = $type::from_bytes(bytes) {
                assert_eq!($type::from_bytes(&parsed.to_bytes()).ok(), Some(parsed));
            }
        )*};
    }
    round_trip!(Address, Descriptor, Hello, Grant);
    if let Ok(parsed) = Control::parse(bytes) {
        let mut written = Vec::new();
        parsed.write(&mut written);
        assert_eq!(written, bytes);
    }
    if let Ok(messages) = Batch(bytes).collect::<memory::Result<Vec<_>>>() {
        let mut written = Vec::with_capacity(bytes.len());
        for (id, header, data) in messages {
            let data = (data.as_ptr(), data.len());
            // SAFETY: the data is a slice, and the vector has the capacity.
            assert!(unsafe { Batch::push(&mut written, bytes.len(), id, header, data) });
        }
        assert_eq!(written, bytes);
    }
    let pool = memory::engine::Geometry::uniform(memory::Layout::paged(1, 4096).with_regions(2));
    if let Ok(list) = SegmentList::parse(bytes)
        && list.iter().all(|segment| pool.contains(segment))
    {
        for segment in list.iter() {
            assert!(segment.region < 2 && segment.offset + segment.len <= 4096);
        }
    }
}

/// One valid message of each kind: the golden bytes of version 2, in order.
pub fn fuzz_seeds() -> Vec<Vec<u8>> {
    let decode = |line: &str| {
        let hex = line.split_once(' ')?.1;
        let pairs = (0..hex.len()).step_by(2);
        pairs
            .map(|at| u8::from_str_radix(&hex[at..at + 2], 16).ok())
            .collect()
    };
    include_str!("version-2.hex")
        .lines()
        .filter_map(decode)
        .collect()
}
