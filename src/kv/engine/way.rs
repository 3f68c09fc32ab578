//! A route in a few fixed words, which can travel to the peer and label a metric.

use memory::engine::wire::{Codec, Reader, Writer, codec};
use ucx::Path;

use crate::{Location, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::kv) struct Way {
    pub path: Path,
    pub medium: Medium,
}

/// The kind of transport that carries a read's bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::kv) enum Medium {
    Unknown,
    Rdma,
    Tcp,
    /// A copy from the peer's memory, which is mapped here.
    Mapped,
    Cma,
    CudaIpc,
    Test,
    /// The exchange's own TCP connection.
    Control,
}

/// A path travels as its position here.
const PATHS: [Path; 3] = [Path::Direct, Path::Native, Path::Served];

codec!(enum Medium {
    0 => Unknown,
    1 => Rdma,
    2 => Tcp,
    3 => Mapped,
    4 => Cma,
    5 => CudaIpc,
    6 => Test,
    7 => Control,
});

impl Way {
    pub const INLINE: Self = Self {
        path: Path::Served,
        medium: Medium::Control,
    };

    pub(super) fn of_ucx(key: &ucx::RemoteKey, lanes: &[ucx::Transport]) -> Self {
        let has = |families: &[&str]| {
            let mut names = lanes.iter().map(ucx::Transport::name);
            names.any(|name| families.iter().any(|family| name.starts_with(family)))
        };
        let (path, is_on_host) = (key.path(), key.location() == Location::Host);
        let medium = match path {
            Path::Direct => Medium::Mapped,
            Path::Native if !is_on_host && has(&["cuda_ipc"]) => Medium::CudaIpc,
            _ if has(&["rc", "dc", "ud", "srd"]) => Medium::Rdma,
            Path::Native if is_on_host && has(&["cma"]) => Medium::Cma,
            _ if has(&["tcp"]) => Medium::Tcp,
            _ => Medium::Unknown,
        };
        Self { path, medium }
    }

    pub(super) fn of_nixl(path: Path, transport: nixl::Transport) -> Self {
        let medium = match transport {
            nixl::Transport::Rdma => Medium::Rdma,
            nixl::Transport::Tcp => Medium::Tcp,
            nixl::Transport::Cma => Medium::Cma,
            nixl::Transport::CudaIpc => Medium::CudaIpc,
            _ => Medium::Unknown,
        };
        Self { path, medium }
    }

    #[cfg(feature = "metrics")]
    pub fn path_name(self) -> &'static str {
        ["direct", "native", "served"][self.path_index()]
    }

    fn path_index(self) -> usize {
        let index = PATHS.iter().position(|&path| path == self.path);
        index.expect("every path is listed")
    }
}

#[cfg(feature = "metrics")]
impl Medium {
    pub fn name(self) -> &'static str {
        match self {
            Self::Unknown => "unknown",
            Self::Rdma => "rdma",
            Self::Tcp => "tcp",
            Self::Mapped => "mapped",
            Self::Cma => "cma",
            Self::CudaIpc => "cuda_ipc",
            Self::Test => "test",
            Self::Control => "control",
        }
    }
}

impl Codec<'_> for Way {
    fn encode(&self, writer: &mut Writer<'_>) {
        writer.u8(self.path_index() as u8).put(&self.medium);
    }

    fn decode(reader: &mut Reader<'_>) -> Result<Self> {
        let path = PATHS.get(usize::from(reader.u8()?));
        Ok(Self {
            path: *path.ok_or_else(|| reader.malformed("it names an unknown path"))?,
            medium: reader.get()?,
        })
    }
}
