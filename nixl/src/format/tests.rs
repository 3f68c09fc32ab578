use memory::ErrorKind;
use proptest::prelude::*;

use super::envelope::{Descriptor, Metadata};
use super::fuzz::{fuzz, fuzz_seeds};
use super::serdes::Blob;

#[test]
fn every_truncation_and_bit_flip_of_an_envelope_is_refused() {
    let seeds = fuzz_seeds();
    let accepted = |bytes: &[u8]| {
        (
            Metadata::from_bytes(bytes).is_ok(),
            Descriptor::from_bytes(bytes).is_ok(),
        )
    };
    for (good, expected) in [(&seeds[0], (true, false)), (&seeds[1], (false, true))] {
        assert_eq!(accepted(good), expected);
        assert_eq!(accepted(&[good, &[0][..]].concat()), (false, false));
        for bit in 0..good.len() * 8 {
            let mut bad = good.clone();
            bad[bit / 8] ^= 1 << (bit % 8);
            assert_eq!(
                [accepted(&bad), accepted(&good[..bit / 8])],
                [(false, false); 2]
            );
        }
    }
}

#[test]
fn a_later_version_is_unsupported() {
    let mut bytes = fuzz_seeds().swap_remove(0);
    bytes[8] = 2;
    assert_eq!(
        Metadata::from_bytes(&bytes).unwrap_err().kind(),
        ErrorKind::Unsupported
    );
}

#[test]
fn raw_metadata_with_broken_framing_is_malformed() {
    let good = fuzz_seeds().pop().unwrap();
    assert_eq!(Blob::parse(&good).unwrap().to_bytes(), good);
    let mut huge = good.clone();
    huge[16..24].copy_from_slice(&(u64::MAX - 8).to_le_bytes());
    for bad in (0..good.len()).map(|len| &good[..len]).chain([&huge[..]]) {
        assert_eq!(Blob::parse(bad).unwrap_err().kind(), ErrorKind::Malformed);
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
