use std::sync::Arc;
use std::time::Duration;

use futures_util::future::Either;
use ucx::Path;

use super::test_wire::{TestRead, TestWire};
use super::way::{Medium, Way};
use crate::{Error, Exposed, Location, Piece, Place, Result, Window};

/// How blocks come from one peer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Route {
    path: Path,
    transport: String,
}

/// The engine's connection to one peer, and a key to each of its groups' pools.
#[derive(Clone)]
pub(in crate::kv) enum Channel {
    /// With the device that its TCP is really on, if that is not what UCX says.
    Ucx(ucx::Endpoint, Arc<[ucx::RemoteKey]>, Option<String>),
    Nixl((nixl::Agent, nixl::Peer), Arc<[NixlKey]>),
    Test(Arc<TestWire>),
}

pub(super) type NixlKey = (nixl::RemoteKey, Path, nixl::Transport);

/// A read that the engine has begun.
pub(in crate::kv) type Read<P> = Either<
    ucx::Transfer<Piece<Exposed, P>>,
    Either<nixl::Transfer<Piece<Exposed, P>>, TestRead<P>>,
>;

impl Route {
    /// The data path.
    pub fn path(&self) -> Path {
        self.path
    }

    /// What carries the bytes, as text for reports.
    pub fn transport(&self) -> &str {
        &self.transport
    }

    pub(in crate::kv) fn inline() -> Self {
        Self {
            path: Way::INLINE.path,
            transport: "the tcp control connection".into(),
        }
    }
}

impl Channel {
    /// That of the first group.
    pub fn route(&self) -> Route {
        let (path, transport) = match self {
            Self::Ucx(_, keys, _) if keys[0].path() == Path::Direct => {
                (Path::Direct, "mapped memory".into())
            }
            Self::Ucx(endpoint, keys, device) => {
                let name = |lane: &ucx::Transport| match device {
                    Some(device) if lane.name() == "tcp" => format!("tcp/{device}"),
                    _ => lane.to_string(),
                };
                let names = Vec::from_iter(endpoint.transports().iter().map(name));
                (keys[0].path(), names.join(","))
            }
            Self::Nixl(_, keys) => (keys[0].1, keys[0].2.to_string()),
            Self::Test(_) => (Path::Served, "test network".into()),
        };
        Route { path, transport }
    }

    pub fn way(&self, group: usize) -> Way {
        match self {
            Self::Ucx(endpoint, keys, _) => Way::of_ucx(&keys[group], &endpoint.transports()),
            Self::Nixl(_, keys) => Way::of_nixl(keys[group].1, keys[group].2),
            Self::Test(_) => Way {
                path: Path::Served,
                medium: Medium::Test,
            },
        }
    }

    /// Where the peer's pool is.
    pub fn location(&self, group: usize) -> Location {
        match self {
            Self::Ucx(_, keys, _) => keys[group].location(),
            Self::Nixl(_, keys) => keys[group].0.location(),
            Self::Test(_) => Location::Host,
        }
    }

    /// The engine keeps `piece` until nothing can write it, even if the read is dropped.
    pub fn read<P: Place>(
        &self,
        group: usize,
        piece: Piece<Exposed, P>,
        ids: &[u32],
        window: Window,
        timeout: Duration,
    ) -> Result<Read<P>> {
        Ok(match self {
            Self::Ucx(endpoint, keys, _) => {
                let blocks = keys[group].blocks(ids)?.window(window)?;
                Either::Left(endpoint.get(piece, blocks).timeout(timeout))
            }
            Self::Nixl((_, peer), keys) => {
                let (key, path, _) = &keys[group];
                let blocks = key.blocks(ids)?.window(window)?;
                let transfer = match path {
                    Path::Native => peer.read(piece, blocks),
                    _ => peer.pull(piece, blocks),
                };
                Either::Right(Either::Left(transfer.timeout(timeout)))
            }
            Self::Test(wire) => Either::Right(Either::Right(wire.read(group, piece, ids, window)?)),
        })
    }

    pub async fn lost(&self) -> Error {
        match self {
            Self::Ucx(endpoint, ..) => endpoint.lost().await,
            Self::Nixl((_, peer), _) => peer.lost().await,
            Self::Test(wire) => wire.lost().await,
        }
    }
}
