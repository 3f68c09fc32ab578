//! The two envelopes that users carry from one agent to another.

use std::ops::Range;
use std::sync::Arc;

use memory::engine::wire::{Codec, Format, Reader, Writer, codec};
use memory::engine::{Geometry, RawPool};
use memory::{Access, Layout, Location, Result};

use super::serdes::Entry;
use crate::host::Identity;
use crate::info::{Domains, MemoryKind};
use crate::native::Desc;

pub(crate) const MAX_NAME: usize = 255;
/// The version of the control messages. Metadata has that of its agent, which answers no other.
pub(crate) const PROTOCOL: u16 = 2;
const METADATA: Format = Format {
    tag: *b"NXMD",
    version: PROTOCOL,
    name: "NIXL agent metadata",
    limit: 1 << 20,
};
const DESCRIPTOR: Format = Format {
    tag: *b"NXDS",
    version: 1,
    name: "NIXL export descriptor",
    limit: (1 << 10) + Geometry::MAX_ENCODED,
};

/// What another agent needs to [`connect`](crate::Agent::connect) to one incarnation of this one.
///
/// It names none of the agent's pools.
#[derive(Clone, PartialEq, Eq)]
pub struct Metadata(pub(crate) Arc<AgentInfo>);

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct AgentInfo {
    pub(crate) protocol: u16,
    pub(crate) name: String,
    pub(crate) incarnation: u64,
    pub(crate) process: Identity,
    /// How often it wants to hear from its peers, in milliseconds.
    pub(crate) heartbeat: u32,
    /// The largest message that its UCX sends and takes over TCP.
    pub(crate) tcp_segment: u32,
    pub(crate) backend: String,
    pub(crate) address: Vec<u8>,
    /// Scratch memory that is never read or written. NIXL reveals an endpoint's state only
    /// through a request, and a request must name memory.
    pub(crate) probe_buffer: Keys,
}

/// Names an [`Export`](crate::Export), for a peer to [`import`](crate::Peer::import).
///
/// It holds no address or key. The owner gives those out on import, while the export lasts.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Descriptor {
    pub(crate) owner: String,
    pub(crate) incarnation: u64,
    pub(crate) export: u64,
    pub(crate) access: Access,
    pub(crate) geometry: Geometry,
    pub(crate) location: Location,
}

/// A registered pool as a peer needs it: the address and native key of each region.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Keys {
    pub(crate) geometry: Geometry,
    pub(crate) location: Location,
    /// Whether a peer on the same host can map it through CUDA IPC. Only a GPU pool writes this.
    pub(crate) mappable: bool,
    pub(crate) regions: Vec<(usize, Vec<u8>)>,
}

codec!(struct Identity { boot, pid_namespace, pid, offers_cma });
codec!(struct AgentInfo {
    name, incarnation, process, heartbeat, tcp_segment, backend, address, probe_buffer;
    protocol: PROTOCOL
} checked by Self::check);
codec!(struct Descriptor { owner, incarnation, export, access, geometry, location } checked by Self::check);
memory::serde_as_envelope!(Metadata, Descriptor);

impl AgentInfo {
    fn check(&self) -> Result<(), &str> {
        check_name(&self.name).and(check_name(&self.backend))?;
        if self.probe_buffer.are_served() {
            return Err("its probe buffer has no key");
        }
        self.address.first().map(drop).ok_or("its address is empty")
    }
}

impl Metadata {
    /// Checks and reads what [`to_bytes`](Self::to_bytes) made. Anything else is `Malformed`, or
    /// `Unsupported` if it is of a later version.
    ///
    /// The checksum catches damage, not forgery. UCX parses the address and key in it unchecked, so
    /// connecting with metadata that was altered and given a new checksum can crash the process.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let format = METADATA.or_first_version(bytes);
        Ok(Self(Arc::new(AgentInfo {
            protocol: format.version,
            ..format.decode(bytes)?
        })))
    }

    /// The envelope, to send by any means.
    pub fn to_bytes(&self) -> Vec<u8> {
        METADATA.in_version(self.0.protocol).encode(&*self.0)
    }

    pub(crate) fn check_protocol(&self) -> Result<()> {
        let checked = Reader::new(METADATA.name, &[]).check_version(self.0.protocol, PROTOCOL);
        checked.map_err(|error| error.with_peer(self.name()))
    }

    /// The agent's name.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The random number that tells this incarnation of the agent from others of the same name.
    pub fn incarnation(&self) -> u64 {
        self.0.incarnation
    }
}

memory::impl_debug!(
    Metadata,
    |it| name = it.name(),
    incarnation = it.incarnation()
);

impl Descriptor {
    /// Checks and reads what [`to_bytes`](Self::to_bytes) made. Anything else is `Malformed`, or
    /// `Unsupported` if it is of a later version.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        DESCRIPTOR.decode(bytes)
    }

    /// The envelope, to send by any means.
    pub fn to_bytes(&self) -> Vec<u8> {
        DESCRIPTOR.encode(self)
    }

    fn check(&self) -> Result<(), &str> {
        check_name(&self.owner)
    }

    /// What holders may do.
    pub fn access(&self) -> Access {
        self.access
    }

    /// The pool's layout.
    pub fn layout(&self) -> &Layout {
        self.geometry.layout()
    }

    /// Where a block is among the pool's bytes, counted block by block, or `OutOfRange`.
    pub fn block_range(&self, id: u32) -> Result<Range<usize>> {
        self.geometry.block_range(id)
    }

    /// Where the pool is.
    pub fn location(&self) -> Location {
        self.location
    }
}

impl Codec<'_> for Keys {
    fn decode(reader: &mut Reader<'_>) -> Result<Self> {
        let (geometry, location) = (reader.get::<Geometry>()?, reader.get::<Location>()?);
        let mappable = location != Location::Host && reader.flag()?;
        let mut regions = Vec::<(_, Vec<_>)>::new();
        for index in 0..geometry.regions() {
            let (address, key) = (reader.usize()?, reader.bytes()?);
            let is_served = regions.first().map_or(key, |(_, first)| first).is_empty();
            if key.is_empty() != is_served
                || address.checked_add(geometry.region_bytes(index)).is_none()
            {
                return Err(reader.malformed("a region wraps round or has no key"));
            }
            regions.push((address, key.to_vec()));
        }
        Ok(Self {
            geometry,
            location,
            mappable,
            regions,
        })
    }

    fn encode(&self, writer: &mut Writer<'_>) {
        writer.put(&self.geometry).put(&self.location);
        if self.location != Location::Host {
            writer.u8(self.mappable.into());
        }
        for (address, key) in &self.regions {
            writer.usize(*address).bytes(key);
        }
    }
}

impl Keys {
    /// For a pool that is not registered, and so can only be pulled from.
    pub(crate) fn served(pool: &RawPool) -> Self {
        let starts = pool.regions().iter().map(|it| it.start.addr().get());
        Self {
            geometry: pool.geometry().clone(),
            location: pool.location(),
            mappable: false,
            regions: starts.map(|start| (start, Vec::new())).collect(),
        }
    }

    pub(crate) fn are_served(&self) -> bool {
        self.regions.iter().any(|(_, key)| key.is_empty())
    }

    /// The UCX domains that every region is registered with.
    pub(crate) fn domains(&self) -> Domains {
        let regions = self.regions.iter().map(|(_, key)| Domains::of_key(key));
        regions.fold(Domains::ALL, Domains::shared_with)
    }

    pub(crate) fn entries(&self, backend: &str) -> Vec<Entry> {
        let (backend, (kind, device)) = (Arc::<str>::from(backend), place(self.location));
        let entry = |(index, (address, key)): (usize, &(usize, Vec<u8>))| Entry {
            backend: backend.clone(),
            kind,
            span: Desc {
                address: *address,
                len: self.geometry.region_bytes(index),
                device,
            },
            key: key.clone(),
        };
        self.regions.iter().enumerate().map(entry).collect()
    }
}

/// NIXL's kind and device number for a location.
#[inline]
pub(crate) fn place(location: Location) -> (MemoryKind, u64) {
    match location {
        Location::Cuda(ordinal) => (MemoryKind::Vram, ordinal.into()),
        _ => (MemoryKind::Dram, 0),
    }
}

fn check_name(name: &str) -> Result<(), &str> {
    is_name(name)
        .then_some(())
        .ok_or("a name is empty, too long or has a NUL")
}

pub(crate) fn is_name(name: &str) -> bool {
    (1..=MAX_NAME).contains(&name.len()) && !name.contains('\0')
}
