use memory::engine::wire::{Reader, Writer};
use memory::{ErrorKind, Layout, Location};
use proptest::prelude::*;

use super::control::{Frame, MAGIC, Share};
use super::envelope::{Descriptor, Keys, Metadata};
use super::fuzz::{fuzz, fuzz_seeds};
use super::serdes::RawMetadata;

#[test]
fn every_truncation_and_bit_flip_of_an_envelope_is_refused() {
    let seeds = fuzz_seeds();
    let accepted = |bytes: &[u8]| {
        let is_metadata = Metadata::from_bytes(bytes).is_ok();
        (is_metadata, Descriptor::from_bytes(bytes).is_ok())
    };
    for (good, expected) in [(&seeds[0], (true, false)), (&seeds[1], (false, true))] {
        assert_eq!(accepted(good), expected);
        assert_eq!(accepted(&[good, &[0][..]].concat()), (false, false));
        for bit in 0..good.len() * 8 {
            let mut bad = good.clone();
            bad[bit / 8] ^= 1 << (bit % 8);
            assert_eq!(accepted(&bad), (false, false));
            assert_eq!(accepted(&good[..bit / 8]), (false, false));
        }
    }
}

#[test]
fn a_later_version_is_unsupported() {
    let mut later = fuzz_seeds();
    later.iter_mut().for_each(|bytes| bytes[8] += 1);
    for error in [
        Metadata::from_bytes(&later[0]).unwrap_err(),
        Descriptor::from_bytes(&later[1]).unwrap_err(),
        Frame::parse(&later[2]).unwrap_err(),
    ] {
        assert_eq!(error.kind(), ErrorKind::Unsupported);
        assert!(error.to_string().contains("upgrade"), "{error}");
    }
}

#[test]
fn raw_metadata_with_broken_framing_is_malformed() {
    let good = fuzz_seeds().pop().unwrap();
    assert_eq!(RawMetadata::parse(&good).unwrap().to_bytes(), good);
    let mut huge = good.clone();
    huge[16..24].copy_from_slice(&(u64::MAX - 8).to_le_bytes());
    for bad in (0..good.len()).map(|len| &good[..len]).chain([&huge[..]]) {
        let error = RawMetadata::parse(bad).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Malformed);
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 4000,
        failure_persistence: None,
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        ..ProptestConfig::default()
    })]

    #[test]
    fn whatever_parses_after_damage_survives_a_round_trip(
        mut bytes in prop::sample::select(fuzz_seeds()),
        edits in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 0..4),
    ) {
        edits.into_iter().for_each(|(index, byte)| *index.get_mut(&mut bytes) = byte);
        fuzz(&bytes);
    }
}

const METADATA: &str = "584647444e584d4402007d000000010000006111000000000000002200000000000000330000000000000044\
    00000001e8030000000001000300000055435804000000616464720400000000000000100000000000000001\
    0000000000000001000000000000001000000000000000400000000000000000000000000010000000000000\
    030000006b6579ba672bf2";
const DESCRIPTOR: &str = "584647444e58445301004b000000010000006111000000000000005500000000000000010400000000000000\
    1000000000000000010000000000000001000000000000001000000000000000400000000000000000000000\
    0054c37728";
const KEYS: &str = "0400000000000000100000000000000001000000000000000100000000000000100000000000000040000000\
    0000000000000000000010000000000000030000006b6579";
const GPU_KEYS: &str = "0400000000000000100000000000000001000000000000000100000000000000100000000000000040000000\
    000000000102000000010010000000000000030000006b6579";
const SELECTIONS: &str = "0200000001030000000100000000000000000000000100000000000000000000000000000010000000000000\
    0000000000000000000100000000000000000000000000000020000000000000000200000000000000000000\
    0000000000000100000000000000000000000000000010000000000000000000000000000000010000000000\
    000000000000000000002000000000000000";
const ENDS: &str = "1100000000000000010000000000000066000000000000000200000000000000";

/// A change to these bytes is a new version.
#[test]
fn envelopes_and_control_messages_match_their_golden_bytes() {
    let bodies = [
        METADATA,
        "0001000000000000",
        "",
        "6869",
        "05000000000000005500000000000000",
        &format!("050000000000000001{KEYS}00"),
        "0500000000000000",
        "0500000000000000",
        &format!("0600000000000000{KEYS}"),
        "0600000000000000",
        &format!("070000000000000005000000000000000600000000000000{SELECTIONS}"),
        "0700000000000000",
        "070000000000000002",
        "090000000200000001000000ab00000000000000",
        "0300000000000000",
        "0300000000000000",
        "",
    ];
    let messages = (1..)
        .zip(bodies)
        .map(|(kind, body)| format!("584647444e58435402{kind:02x}{ENDS}{body}"));
    let envelopes = [METADATA, DESCRIPTOR].map(String::from);
    let golden = envelopes.into_iter().chain(messages);
    for (golden, bytes) in golden.zip(fuzz_seeds()) {
        assert_eq!(hex(&bytes), golden);
        assert_eq!(Frame::parse(&bytes).is_ok(), bytes.starts_with(MAGIC));
    }
}

#[test]
fn a_gpu_pools_keys_match_their_golden_bytes() {
    let keys = Keys {
        geometry: memory::engine::Geometry::uniform(Layout::paged(4, 16)),
        location: Location::Cuda(2),
        mappable: true,
        regions: vec![(0x1000, b"key".to_vec())],
    };
    let mut bytes = Vec::new();
    Writer::new(&mut bytes).put(&keys);
    assert_eq!(hex(&bytes), GPU_KEYS);
    assert_eq!(Reader::new("keys", &bytes).only::<Keys>().unwrap(), keys);
}

#[test]
fn a_grants_share_matches_its_golden_bytes() {
    let (pid, word) = ([7, 0, 0, 0], |low| [low, 0, 0, 0, 0, 0, 0, 0]);
    let mapped = [&[1][..], &pid, &[9, 0, 0, 0], &word(1), &word(64), &word(2)].concat();
    let process = [&[2][..], &pid, &word(8), &word(1)].concat();
    for golden in [mapped, process] {
        let share = Reader::new("share", &golden).only::<Share>().unwrap();
        assert_eq!(
            matches!(share, Share::Mapped { base: 2, .. }),
            golden[0] == 1
        );
        let mut bytes = Vec::new();
        Writer::new(&mut bytes).put(&share);
        assert_eq!(bytes, golden);
    }
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
