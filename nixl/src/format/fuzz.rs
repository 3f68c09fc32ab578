//! The entry point for fuzzing, and one valid sample of everything that is parsed.

use std::sync::Arc;

use memory::engine::wire::{Reader, Writer};
use memory::engine::{Geometry, Selection};
use memory::{Access, Layout, Location};

use super::control::{End, Frame, Message, Verdict};
use super::envelope::{AgentInfo, Descriptor, Keys, Metadata};
use super::metadata;
use super::serdes::RawMetadata;
use crate::host::Identity;

/// Gives `bytes` to every parser. It panics only on a bug.
pub fn fuzz(bytes: &[u8]) {
    if let Ok(metadata) = Metadata::from_bytes(bytes) {
        let again = Metadata::from_bytes(&metadata.to_bytes());
        assert_eq!(again.ok(), Some(metadata));
    }
    if let Ok(descriptor) = Descriptor::from_bytes(bytes) {
        let again = Descriptor::from_bytes(&descriptor.to_bytes());
        assert_eq!(again.ok(), Some(descriptor));
    }
    control(bytes);
    if let Ok(blob) = RawMetadata::parse(bytes) {
        assert_eq!(RawMetadata::parse(&blob.to_bytes()).ok(), Some(blob));
    }
    if let Ok(Some((command, len))) = metadata::Command::parse(bytes) {
        assert_eq!(command.to_bytes(), bytes[..len]);
    }
    _ = metadata::etcd_entries(bytes);
}

/// The metadata, the descriptor, each control message in the order of its kind, a listener's frame,
/// an answer of etcd, and NIXL's metadata.
pub fn fuzz_seeds() -> Vec<Vec<u8>> {
    let (layout, location, access) = (Layout::paged(4, 16), Location::Host, Access::Read);
    let keys = || Keys {
        geometry: Geometry::uniform(layout),
        location,
        mappable: false,
        regions: vec![(0x1000, b"key".to_vec())],
    };
    let metadata = Metadata(Arc::new(AgentInfo {
        protocol: super::envelope::PROTOCOL,
        name: "a".into(),
        incarnation: 0x11,
        process: Identity {
            boot: 0x22,
            pid_namespace: 0x33,
            pid: 0x44,
            offers_cma: true,
        },
        heartbeat: 1000,
        tcp_segment: 64 << 10,
        backend: "UCX".into(),
        address: b"addr".to_vec(),
        probe_buffer: keys(),
    }));
    let descriptor = Descriptor {
        owner: "a".into(),
        incarnation: 0x11,
        export: 0x55,
        access,
        geometry: Geometry::uniform(layout),
        location,
    };
    let mut selections = Vec::new();
    for ids in [[3, 1], [0, 1]] {
        let selection = Selection::blocks(&layout, &ids).expect("the blocks are in range");
        selection.encode(0..selection.len(), &mut Writer::new(&mut selections));
    }
    let (key, target, pull) = (5, 6, 7);
    let messages = [
        Message::Hello(metadata.clone()),
        Message::Heartbeat { consumed: 0x100 },
        Message::Goodbye,
        Message::Notify(b"hi"),
        Message::Import { key, export: 0x55 },
        Message::Grant {
            key,
            access,
            keys: keys(),
            share: None,
        },
        Message::Revoke { key },
        Message::Release { key },
        Message::Target {
            target,
            keys: keys(),
        },
        Message::Forget { target },
        Message::Pull {
            pull,
            key,
            target,
            selections: &selections,
        },
        Message::Cancel { pull },
        Message::Done {
            pull,
            verdict: Verdict::Stale,
        },
        Message::Ready {
            beacon: 9,
            sequence: 2,
            sockets: vec![0xab],
        },
        Message::Ping(3),
        Message::Pong(3),
        Message::Severed,
    ];
    let mut seeds = vec![metadata.to_bytes(), descriptor.to_bytes()];
    let end = |incarnation, session| End {
        incarnation,
        session,
    };
    let (from, to) = (end(0x11, 1), end(0x66, 2));
    for message in messages {
        let mut bytes = Vec::new();
        Frame { from, to, message }.write(&mut bytes);
        seeds.push(bytes);
    }
    seeds.push(metadata::Command::Load(b"blob").to_bytes());
    seeds.push(b"HTTP/1.0 200 OK\r\n\r\n{\"header\":{},\"kvs\":[{\"value\":\"YQ==\"}]}".to_vec());
    let raw = RawMetadata {
        name: "a".into(),
        addresses: vec![("UCX".into(), b"addr".to_vec())],
        entries: keys().entries("UCX"),
    };
    seeds.push(raw.to_bytes());
    seeds
}

/// Parses a control message, and a pull's selections as its owner would.
fn control(bytes: &[u8]) {
    let Ok(frame) = Frame::parse(bytes) else {
        return;
    };
    let mut again = Vec::new();
    frame.write(&mut again);
    assert_eq!(Frame::parse(&again).ok().as_ref(), Some(&frame));
    if let Message::Pull { selections, .. } = frame.message {
        let layout = Layout::paged(64, 96).with_parts(2).with_regions(3);
        let reader = &mut Reader::new("pull", selections);
        while let Ok(selection) = Selection::decode(&Geometry::uniform(layout), reader) {
            for segment in selection.segments(0..selection.len()).take(4096) {
                assert!(segment.region < 3);
                assert!(segment.offset + segment.len <= layout.region_bytes());
            }
        }
    }
}
