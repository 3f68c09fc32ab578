use std::time::Duration;

use futures_util::future::Either;
use ucx::Path;

use crate::{Error, Exposed, Piece, Place, Result, Window};

/// How blocks come from one peer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Route {
    path: Path,
    transport: String,
}

/// The engine's connection to one peer, and the key to its pool.
#[derive(Clone)]
pub(in crate::kv) enum Channel {
    Ucx(ucx::Endpoint, ucx::RemoteKey),
    Nixl(nixl::Peer, nixl::RemoteKey, Path, nixl::Transport),
}

/// A read that the engine has begun.
pub(in crate::kv) type Read<P> =
    Either<ucx::Transfer<Piece<Exposed, P>>, nixl::Transfer<Piece<Exposed, P>>>;

impl Route {
    /// The data path.
    pub fn path(&self) -> Path {
        self.path
    }

    /// What carries the bytes, as text for reports.
    pub fn transport(&self) -> &str {
        &self.transport
    }
}

impl Channel {
    pub fn route(&self) -> Route {
        let (path, transport) = match self {
            Self::Ucx(_, key) if key.path() == Path::Direct => (key.path(), "mapped memory".into()),
            Self::Ucx(endpoint, key) => {
                let names = Vec::from_iter(endpoint.transports().iter().map(ToString::to_string));
                (key.path(), names.join(","))
            }
            Self::Nixl(_, _, path, transport) => (*path, transport.to_string()),
        };
        Route { path, transport }
    }

    /// The engine keeps `piece` until nothing can write it, even if the read is dropped.
    pub fn read<P: Place>(
        &self,
        piece: Piece<Exposed, P>,
        ids: &[u32],
        window: Window,
        timeout: Duration,
    ) -> Result<Read<P>> {
        Ok(match self {
            Self::Ucx(endpoint, key) => {
                let blocks = key.blocks(ids)?.window(window)?;
                Either::Left(endpoint.get(piece, blocks).timeout(timeout))
            }
            Self::Nixl(peer, key, path, _) => {
                let blocks = key.blocks(ids)?.window(window)?;
                let transfer = match path {
                    Path::Native => peer.read(piece, blocks),
                    _ => peer.pull(piece, blocks),
                };
                Either::Right(transfer.timeout(timeout))
            }
        })
    }

    pub async fn lost(&self) -> Error {
        match self {
            Self::Ucx(endpoint, _) => endpoint.lost().await,
            Self::Nixl(peer, ..) => peer.lost().await,
        }
    }
}
