use memory::cuda::engine::DeviceHandle;
use memory::engine::wire::{Codec, Reader, Writer};
use memory::engine::{Segment, ShareHandle};
use memory::{Access, ErrorKind, Layout, Location, Result};
use proptest::prelude::*;
use proptest::test_runner::{Config, TestRng, TestRunner};

use super::fuzz::{fuzz, fuzz_seeds};
use super::service::Service;
use super::*;
use crate::update::{Update, Verb};

const WORKER: u64 = 0x1122_3344_5566_7788;
const DESCRIPTOR: Descriptor = Descriptor {
    context: WORKER,
    export: 1 << 32,
    access: Access::ReadWrite,
    location: Location::Host,
    geometry: memory::engine::Geometry::uniform(Layout::paged(4, 4096)),
};
const ENVELOPES: usize = 6;

fn share(fd: u32, token: u64, len: u64) -> ShareHandle {
    let mut bytes = Vec::new();
    Writer::new(&mut bytes).u32(77).u32(fd).u64(token).u64(len);
    ShareHandle::decode(&mut Reader::new("handle", &bytes)).unwrap()
}

fn grant(address: u64, direct: Option<(ShareHandle, Share)>) -> Grant {
    let (descriptor, key) = (DESCRIPTOR, vec![4, 5]);
    let regions = vec![RegionKey { address, key }];
    Grant {
        descriptor,
        regions,
        direct,
    }
}

fn gpu_grant(address: u64) -> Grant {
    let mut bytes = Vec::new();
    let mut writer = Writer::new(&mut bytes);
    writer.u64(9).u64(10).raw(&[11; 16]);
    writer.u32(1).raw(&[12; 64]).u64(13);
    let handle = DeviceHandle::decode(&DESCRIPTOR.geometry, &mut Reader::new("handle", &bytes));
    let direct = (share(5, 6, 1 << 19), Share::Device(handle.unwrap()));
    let mut grant = grant(address, Some(direct));
    grant.descriptor.location = Location::Cuda(2);
    grant
}

/// Parses `bytes` as the envelope at `index` of the golden file.
fn parse(index: usize, bytes: &[u8]) -> Result<()> {
    match index {
        0 => Address::from_bytes(bytes).map(drop),
        1 => Descriptor::from_bytes(bytes).map(drop),
        2 => Hello::from_bytes(bytes).map(drop),
        _ => Grant::from_bytes(bytes).map(drop),
    }
}

#[test]
fn envelopes_match_their_golden_bytes() {
    let hello = Hello {
        worker: WORKER,
        context: 9,
        connection: 1,
        answers: 2,
        sequence: 3,
        window: 1 << 24,
        segment: 65_536,
        address: vec![1, 2, 3],
    };
    let (worker, native) = (WORKER, vec![1, 2, 3]);
    let (memory, base) = (share(7, 8, 16_384), 0x7000);
    let on_host = (share(5, 6, 1 << 19), Share::Host { memory, base });
    let written = [
        Address::new(worker, native).to_bytes(),
        DESCRIPTOR.to_bytes(),
        hello.to_bytes(),
        grant(base, None).to_bytes(),
        grant(base, Some(on_host)).to_bytes(),
        gpu_grant(base).to_bytes(),
    ];
    assert_eq!(written, fuzz_seeds()[..ENVELOPES]);
    for (index, bytes) in written.iter().enumerate() {
        parse(index, bytes).unwrap();
        fuzz(bytes);
    }
}

#[test]
#[rustfmt::skip]
fn control_messages_match_their_golden_bytes() {
    let mut list = Vec::new();
    SegmentList::push(&mut list, Segment { region: 1, len: 2, offset: 3 });
    let segments = SegmentList::parse(&list).unwrap();
    let update = Update { verb: Verb::from_number(1).unwrap(), bytes: 8, operand: 3, expected: 4 };
    let messages = [
        Control::Hello,
        Control::Goodbye { drained: true },
        Control::Ping,
        Control::Pong,
        Control::Credit { bytes: 1 },
        Control::Import { key: 1, export: 2 },
        Control::Grant { key: 1, holder: 2 },
        Control::Deny { key: 1, refusal: Refusal::Stale },
        Control::Waive { holder: 1 },
        Control::Revoke { key: 1 },
        Control::Release { holder: 1 },
        Control::Read { ticket: 1, holder: 2, offset: 3 },
        Control::Data { ticket: 1, offset: 2, whole: true },
        Control::Write { ticket: 1, holder: 2, total: 3, last: true, segments },
        Control::Done { ticket: 1, bytes: 2, refusal: Some(Refusal::OutOfRange) },
        Control::Service(Service::Stream),
        Control::Service(Service::StreamCredit { bytes: 1 }),
        Control::Service(Service::Atomic { ticket: 1, holder: 2, update }),
        Control::Service(Service::Fetched { ticket: 1, value: 2, refusal: None }),
    ];
    let golden = &fuzz_seeds()[ENVELOPES..];
    let parsed: Vec<_> = golden.iter().map(|bytes| Control::parse(bytes).unwrap()).collect();
    assert_eq!(parsed, messages);
    golden.iter().for_each(|bytes| fuzz(bytes));
    assert_eq!(tag_header(0x0102), [36, 2, 1, 0, 0, 0, 0, 0, 0]);
    assert!(golden.iter().all(|bytes| header_tag(bytes).is_none()));
}

#[test]
fn a_batch_matches_its_golden_bytes_and_is_refused_if_cut_within_a_message() {
    let golden = [2, 1, 1, 2, 7, 8, 9, 3, 0, 0, 0];
    let parse = |bytes| Batch(bytes).collect::<Result<Vec<_>>>();
    let messages: [(u16, &[u8], &[u8]); 2] = [(0x0102, &[7], &[8, 9]), (3, &[], &[])];
    assert_eq!(parse(&golden).unwrap(), messages);
    fuzz(&golden);
    for len in (1..golden.len()).filter(|&len| len != 7) {
        let error = parse(&golden[..len]).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Malformed);
    }
    assert_eq!(BATCH_HEADER, [38]);
}

#[test]
fn every_truncation_extension_and_flipped_bit_of_an_envelope_is_refused() {
    for (index, good) in fuzz_seeds().into_iter().take(ENVELOPES).enumerate() {
        for len in 0..good.len() {
            let error = parse(index, &good[..len]).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Malformed);
        }
        assert!(parse(index, &[&good[..], &[0]].concat()).is_err());
        for bit in 0..good.len() * 8 {
            let mut bad = good.clone();
            bad[bit / 8] ^= 1 << (bit % 8);
            assert!(parse(index, &bad).is_err(), "bit {bit} of envelope {index}");
        }
    }
}

#[test]
fn foreign_oversized_and_later_envelopes_are_refused() {
    let golden = fuzz_seeds();
    let refusal = |bytes: &[u8]| Address::from_bytes(bytes).unwrap_err().kind();
    let address = |native| Address::new(1, native).to_bytes();
    assert_eq!(refusal(&golden[1]), ErrorKind::Malformed);
    assert_eq!(refusal(&address(vec![0; 64 << 10])), ErrorKind::Malformed);
    assert_eq!(refusal(&address(Vec::new())), ErrorKind::Malformed);
    for (index, mut later) in golden.into_iter().take(ENVELOPES).enumerate() {
        later[8] += 1;
        let error = parse(index, &later).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unsupported);
        assert!(error.to_string().contains("upgrade"), "{error}");
    }
    assert!(Grant::from_bytes(&grant(u64::MAX - 8, None).to_bytes()).is_err());
}

#[test]
fn damaged_control_messages_never_panic_a_parser() {
    let golden = fuzz_seeds();
    let damage = (ENVELOPES..golden.len(), any::<[u8; 2]>(), 0..64_usize);
    let config = Config {
        failure_persistence: None,
        ..Config::with_cases(4096)
    };
    let rng = TestRng::deterministic_rng(config.rng_algorithm);
    let result = TestRunner::new_with_rng(config, rng).run(&damage, |(index, [at, byte], len)| {
        let mut bytes = golden[index].clone();
        let at = usize::from(at) % bytes.len();
        bytes[at] = byte;
        fuzz(&bytes);
        bytes.resize(len, byte);
        fuzz(&bytes);
        Ok(())
    });
    result.unwrap();
}
