//! Entry points for fuzzers, one for each parser. None needs the native library.
//!
//! Each panics if bytes that it accepts do not survive being written and read again.

use crate::wire::{Address, Control, Descriptor, Grant, Hello, SegmentList};

macro_rules! envelopes {
    ($($name:ident: $type:ident,)*) => {$(
        #[doc = concat!("Parses a `", stringify!($type), "` envelope.")]
        pub fn $name(bytes: &[u8]) {
            if let Ok(parsed) = $type::from_bytes(bytes) {
                assert_eq!($type::from_bytes(&parsed.to_bytes()).ok(), Some(parsed));
            }
        }
    )*};
}

envelopes! {
    address: Address,
    descriptor: Descriptor,
    hello: Hello,
    grant: Grant,
}

/// Parses the header of a control message, and the list of segments that is a read's data.
pub fn control(bytes: &[u8]) {
    if let Ok(parsed) = Control::parse(bytes) {
        let mut written = Vec::new();
        parsed.write(&mut written);
        assert_eq!(written, bytes);
    }
    if let Ok(list) = SegmentList::parse(bytes)
        && list.fits(2, 4096)
    {
        assert!(list.bytes() <= SegmentList::MAX * 4096);
        assert!(
            list.iter()
                .all(|each| each.region < 2 && each.offset + each.len <= 4096)
        );
    }
}
