//! The checksummed envelopes: two that users carry, and two that hold what C will parse.

use std::fmt;
use std::ops::Range;

use memory::cuda::engine::DeviceHandle;
use memory::engine::wire::{Format, Reader, codec};
use memory::engine::{Geometry, Process, ShareHandle};
use memory::{Access, Layout, Location, Result};

/// The version of all that travels on a connection. Users store descriptors, so those have a
/// version of their own. An address has that of its worker, which would not answer any other.
const PROTOCOL: u16 = 2;

const ADDRESS: Format = Format {
    tag: *b"UADR",
    version: PROTOCOL,
    name: "UCX worker address",
    limit: 64 << 10,
};
const DESCRIPTOR: Format = Format {
    tag: *b"UDSC",
    version: 1,
    name: "UCX descriptor",
    limit: 22 + Geometry::MAX_ENCODED,
};
const HELLO: Format = Format {
    tag: *b"UHLO",
    version: PROTOCOL,
    name: "peer's greeting",
    limit: 65 << 10,
};
const GRANT: Format = Format {
    tag: *b"UGRT",
    version: PROTOCOL,
    name: "peer's keys",
    limit: 16 << 20,
};

/// How to reach one incarnation of a worker, in a form that can travel by any means.
#[derive(Clone, PartialEq, Eq)]
#[doc(alias = "ucp_address_t")]
pub struct Address {
    pub(crate) worker: u64,
    pub(crate) native: Vec<u8>,
    protocol: u16,
}

/// Names one export of one incarnation of a context, in a form that can travel by any means.
///
/// It holds no key or address. The owner hands those out when a peer imports it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Descriptor {
    pub(crate) context: u64,
    pub(crate) export: u64,
    pub(crate) access: Access,
    pub(crate) location: Location,
    pub(crate) geometry: Geometry,
}

/// The first message from each side of a connection.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Hello {
    pub worker: u64,
    pub context: u64,
    /// The sender's name for the connection.
    pub connection: u64,
    /// The receiver's name for it, if the sender made its end in answer to a greeting, or else 0.
    pub answers: u64,
    /// How many endpoints the sender had made to the receiver's address before this one.
    pub sequence: u32,
    /// The credit for messages that the receiver starts with.
    pub window: u64,
    /// The sender's TCP receive segment.
    pub segment: u32,
    /// The sender's worker address, or nothing on a connection made through a listener.
    pub address: Vec<u8>,
}

/// The owner's answer to an import.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Grant {
    pub descriptor: Descriptor,
    pub regions: Vec<RegionKey>,
    /// The owner's revocation table and its memory, if a process on its host may map them.
    pub direct: Option<(ShareHandle, Share)>,
}

/// One region as the native path names it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct RegionKey {
    pub address: u64,
    pub key: Vec<u8>,
}

/// How to map a pool.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Share {
    /// One piece of shared memory, which the owner has at `base`, holds every region.
    Host { memory: ShareHandle, base: u64 },
    /// CUDA IPC handles.
    Device(DeviceHandle),
    /// It cannot be mapped, but the kernel can read it.
    Process(Process),
}

codec!(struct Address { worker, native; protocol: PROTOCOL } checked by Self::check);
codec!(struct Descriptor { context, export, access, location, geometry });
codec!(struct Hello { worker, context, connection, answers, sequence, window, segment, address } checked by Self::check);
codec!(struct RegionKey { address, key });
memory::serde_as_envelope!(Address, Descriptor);

impl Address {
    pub(crate) fn new(worker: u64, native: Vec<u8>) -> Self {
        Self {
            worker,
            native,
            protocol: PROTOCOL,
        }
    }

    /// The worker's incarnation. For the exchange.
    #[doc(hidden)]
    pub fn incarnation(&self) -> u64 {
        self.worker
    }

    fn check(&self) -> Result<(), &str> {
        self.native
            .first()
            .map(drop)
            .ok_or("its native part is empty")
    }

    pub(crate) fn check_protocol(&self) -> Result<()> {
        Reader::new(ADDRESS.name, &[]).check_version(self.protocol, PROTOCOL)
    }

    /// The address in a versioned envelope with a checksum.
    pub fn to_bytes(&self) -> Vec<u8> {
        ADDRESS.in_version(self.protocol).encode(self)
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote.
    ///
    /// The checksum catches damage, not forgery. UCX parses the address unchecked, so connecting
    /// to one that was altered and given a new checksum can crash the process.
    ///
    /// # Errors
    /// `Malformed` for anything else, and `Unsupported` for a later version of the format.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let format = ADDRESS.or_first_version(bytes);
        Ok(Self {
            protocol: format.version,
            ..format.decode(bytes)?
        })
    }

    /// The address as UCX packs it, for a peer written in C.
    pub fn as_raw(&self) -> &[u8] {
        &self.native
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Address({:016x})", self.worker)
    }
}

impl Descriptor {
    /// The descriptor in a versioned envelope with a checksum.
    pub fn to_bytes(&self) -> Vec<u8> {
        DESCRIPTOR.encode(self)
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote.
    ///
    /// # Errors
    /// `Malformed` for anything else, and `Unsupported` for a later version of the format.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        DESCRIPTOR.decode(bytes)
    }

    /// How the exported memory divides into blocks.
    pub fn layout(&self) -> &Layout {
        self.geometry.layout()
    }

    /// Where a block is among the pool's bytes, counted block by block, or `OutOfRange`.
    pub fn block_range(&self, id: u32) -> Result<Range<usize>> {
        self.geometry.block_range(id)
    }

    /// What holders may do.
    pub fn access(&self) -> Access {
        self.access
    }

    /// Where the memory is, on its owner's machine.
    pub fn location(&self) -> Location {
        self.location
    }
}

impl Hello {
    pub fn to_bytes(&self) -> Vec<u8> {
        HELLO.encode(self)
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        HELLO.decode(bytes)
    }

    /// Whether `bytes` are meant as a greeting, of any version.
    pub fn is_in(bytes: &[u8]) -> bool {
        bytes.get(4..8) == Some(&HELLO.tag)
    }

    fn check(&self) -> Result<(), &str> {
        let is_possible = (1..1 << 62).contains(&self.window);
        is_possible
            .then_some(())
            .ok_or("its receive queue has an impossible size")
    }
}

impl Grant {
    pub fn to_bytes(&self) -> Vec<u8> {
        GRANT.seal(|writer| {
            writer.put(&self.descriptor);
            for region in &self.regions {
                writer.put(region);
            }
            match &self.direct {
                None => _ = writer.u8(0),
                Some((revocations, Share::Host { memory, base })) => {
                    writer.u8(1).put(revocations).put(memory).u64(*base);
                }
                Some((revocations, Share::Process(process))) => {
                    writer.u8(3).put(revocations).put(process);
                }
                Some((revocations, Share::Device(handle))) => {
                    handle.encode(writer.u8(2).put(revocations));
                }
            }
        })
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let mut reader = GRANT.open(bytes)?;
        let descriptor: Descriptor = reader.get()?;
        let mut regions = Vec::new();
        for index in 0..descriptor.geometry.regions() {
            let region: RegionKey = reader.get()?;
            let len = descriptor.geometry.region_bytes(index) as u64;
            if region.key.is_empty() || region.address.checked_add(len).is_none() {
                return Err(reader.malformed("a region wraps round or has no key"));
            }
            regions.push(region);
        }
        let direct = match reader.u8()? {
            0 => None,
            1 => {
                let (revocations, memory, base) = (reader.get()?, reader.get()?, reader.u64()?);
                Some((revocations, Share::Host { memory, base }))
            }
            2 => {
                let revocations = reader.get()?;
                let handle = DeviceHandle::decode(&descriptor.geometry, &mut reader)?;
                Some((revocations, Share::Device(handle)))
            }
            3 => Some((reader.get()?, Share::Process(reader.get()?))),
            // A way of mapping that this build lacks leaves the other paths.
            _ => {
                reader.rest();
                None
            }
        };
        reader.finish()?;
        Ok(Self {
            descriptor,
            regions,
            direct,
        })
    }
}
