use memory::engine::random_id;
use memory::engine::wire::{Format, HEADER_BYTES, Reader, Writer};
use memory::{Access, ErrorKind, Layout, Location};
use proptest::collection::vec;
use proptest::prelude::*;

use crate::common::{kind, seeded};
use crate::reference::layouts;

const KEY: Format = Format {
    tag: *b"TEST",
    version: 1,
    name: "test key",
    limit: 200,
};
const MALFORMED: Option<ErrorKind> = Some(ErrorKind::Malformed);

fn seal(format: &Format, payload: &[u8]) -> Vec<u8> {
    format.seal(|writer| _ = writer.raw(payload))
}

proptest! {
    #![proptest_config(seeded(64))]

    #[test]
    fn every_truncation_extension_and_bit_flip_is_refused(payload in vec(any::<u8>(), 0..=200)) {
        let mut bytes = seal(&KEY, &payload);
        assert_eq!(KEY.open(&bytes).unwrap().rest(), payload);
        assert_eq!(KEY.envelope_bytes(&bytes[..HEADER_BYTES]).unwrap(), bytes.len());
        for len in 0..bytes.len() {
            assert_eq!(kind(KEY.open(&bytes[..len])), MALFORMED);
        }
        for bit in 0..bytes.len() * 8 {
            bytes[bit / 8] ^= 1 << (bit % 8);
            let later = u16::from_le_bytes([bytes[8], bytes[9]]) > 1;
            let expected = if later { Some(ErrorKind::Unsupported) } else { MALFORMED };
            assert_eq!(kind(KEY.open(&bytes)), expected, "bit {bit}");
            bytes[bit / 8] ^= 1 << (bit % 8);
        }
        bytes.push(0);
        assert_eq!(kind(KEY.open(&bytes)), MALFORMED);
    }

    #[test]
    fn values_come_back_as_written(
        numbers in any::<(u8, u16, u32, u64, usize)>(),
        text in ".{0,20}",
        layout in layouts(),
        access in prop::sample::select(&[Access::Read, Access::Write, Access::ReadWrite][..]),
        device in any::<Option<u32>>(),
    ) {
        let location = device.map_or(Location::Host, Location::Cuda);
        let bytes = KEY.seal(|writer| {
            writer.u8(numbers.0).u16(numbers.1).u32(numbers.2).u64(numbers.3).usize(numbers.4);
            writer.bytes(text.as_bytes()).put(&layout).put(&access).put(&location);
        });
        let mut r = KEY.open(&bytes)?;
        assert_eq!((r.u8()?, r.u16()?, r.u32()?, r.u64()?, r.usize()?), numbers);
        assert_eq!((r.str()?, r.get::<Layout>()?, r.get::<Access>()?, r.get::<Location>()?), (&*text, layout, access, location));
        r.finish()?;
    }
}

#[test]
fn version_1_has_these_bytes() {
    let bytes = KEY.seal(|writer| {
        writer
            .u16(0x0102)
            .bytes(b"hi")
            .put(&Access::Write)
            .put(&Location::Cuda(3));
    });
    assert_eq!(
        bytes,
        b"XFGDTEST\x01\0\x0e\0\0\0\x02\x01\x02\0\0\0hi\x02\x01\x03\0\0\0\x91\xdb\x51\x33"
    );
}

#[test]
fn a_layout_has_these_bytes() {
    let layout = Layout::paged(5, 7)
        .with_parts(2)
        .with_regions(3)
        .with_strides(20, 9);
    let mut bytes = Vec::new();
    Writer::new(&mut bytes).put(&layout);
    assert_eq!(
        bytes,
        [5u64, 7, 3, 2, 20, 9].map(u64::to_le_bytes).as_flattened()
    );
}

#[test]
fn an_envelope_of_another_kind_is_refused_by_name() {
    let error = KEY
        .open(&seal(
            &Format {
                tag: *b"ADDR",
                ..KEY
            },
            b"x",
        ))
        .unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Malformed);
    assert_eq!(
        error.to_string(),
        "cannot read the test key: it is an envelope of another kind, ADDR"
    );
}

#[test]
fn a_later_version_is_refused_with_advice_whatever_follows_it() {
    let error = KEY.open(b"XFGDTEST\x02\0").unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    assert_eq!(
        error.to_string(),
        "the test key is in format version 2 and this build reads version 1: upgrade xferguard here"
    );
}

#[test]
fn an_earlier_version_is_refused_with_both_numbers() {
    let later = Format { version: 2, ..KEY };
    assert!(later.open(&seal(&later, b"x")).is_ok());
    let error = later.open(&seal(&KEY, b"x")).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    assert_eq!(
        error.to_string(),
        "the test key is in format version 1 and this build reads version 2: upgrade xferguard at the peer"
    );
}

#[test]
fn an_oversized_envelope_is_refused_from_its_header() {
    let bytes = seal(&Format { limit: 201, ..KEY }, &[0; 201]);
    assert_eq!(kind(KEY.envelope_bytes(&bytes[..HEADER_BYTES])), MALFORMED);
    assert_eq!(kind(KEY.open(&bytes)), MALFORMED);
}

#[test]
fn values_that_mean_nothing_are_malformed() {
    let read = |bytes| Reader::new("value", bytes);
    assert_eq!(kind(read(&[255, 255, 255, 255, 0]).bytes()), MALFORMED);
    assert_eq!(kind(read(&[1, 0, 0, 0, 255]).str()), MALFORMED);
    assert_eq!(kind(read(&[0]).get::<Access>()), MALFORMED);
    assert_eq!(kind(read(&[4]).get::<Access>()), MALFORMED);
    assert_eq!(kind(read(&[2, 0, 0, 0, 0]).get::<Location>()), MALFORMED);
    assert_eq!(kind(read(&[0]).take(usize::MAX)), MALFORMED);
    let mut overlapping = Vec::new();
    Writer::new(&mut overlapping).put(&Layout::paged(2, 8).with_strides(7, 0));
    assert_eq!(
        kind(Reader::new("value", &overlapping).get::<Layout>()),
        MALFORMED
    );
}

#[test]
fn random_ids_do_not_repeat() {
    let ids: std::collections::HashSet<u64> = (0..10_000).map(|_| random_id()).collect();
    assert_eq!(ids.len(), 10_000);
}
