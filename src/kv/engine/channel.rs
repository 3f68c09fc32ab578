use std::time::Duration;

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
        match self {
            Self::Ucx(_, key) if key.path() == Path::Direct => Route {
                path: Path::Direct,
                transport: "mapped memory".into(),
            },
            Self::Ucx(endpoint, key) => {
                let names: Vec<_> = endpoint
                    .transports()
                    .iter()
                    .map(ToString::to_string)
                    .collect();
                Route {
                    path: key.path(),
                    transport: names.join(","),
                }
            }
            Self::Nixl(_, _, path, transport) => Route {
                path: *path,
                transport: transport.to_string(),
            },
        }
    }

    /// The engine keeps `piece` until nothing can write it, even if this future is dropped.
    pub async fn read<P: Place>(
        &self,
        piece: Piece<Exposed, P>,
        ids: &[u32],
        window: Window,
        timeout: Duration,
    ) -> Result<()> {
        match self {
            Self::Ucx(endpoint, key) => {
                endpoint
                    .get(piece, key.blocks(ids)?.window(window)?)
                    .timeout(timeout)
                    .await?
            }
            Self::Nixl(peer, key, path, _) => {
                let blocks = key.blocks(ids)?.window(window)?;
                let transfer = if *path == Path::Native {
                    peer.read(piece, blocks)
                } else {
                    peer.pull(piece, blocks)
                };
                transfer.timeout(timeout).await?
            }
        };
        Ok(())
    }

    pub async fn lost(&self) -> Error {
        match self {
            Self::Ucx(endpoint, _) => endpoint.lost().await,
            Self::Nixl(peer, ..) => peer.lost().await,
        }
    }
}
