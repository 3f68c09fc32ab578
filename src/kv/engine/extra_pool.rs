//! A pool that is no group's, on a connection that has been made already.

use ucx::Path;

use super::channel::Channel;
use super::pool::AnyPool;
use crate::{Error, ErrorKind, Exposed, Pool, Result};

/// Keeps a pool registered, and exported for reading.
pub(in crate::kv) type Exported = Box<dyn Send + Sync>;

impl Channel {
    /// Lets the peer read `pool`, with the descriptor that this returns. It blocks.
    pub fn export(&self, pool: &Pool<Exposed>) -> Result<(Vec<u8>, Exported)> {
        match self {
            Self::Ucx(endpoint, ..) => {
                let ours = pool.export_to_ucx(&endpoint.worker())?;
                Ok((ours.export.descriptor().to_bytes(), Box::new(ours)))
            }
            Self::Nixl((agent, _), _) => {
                let ours = pool.export_to_nixl(agent)?;
                Ok((ours.export.descriptor().to_bytes(), Box::new(ours)))
            }
            Self::Test(_) => Err(no_engine()),
        }
    }

    /// A channel whose one group is the peer's pool of `descriptor`, to be read into `pool`. Its path
    /// is the served one if this channel's is, and else the fastest that is safe.
    pub async fn import(
        &self,
        descriptor: &[u8],
        pool: &Pool<Exposed>,
    ) -> Result<(Self, Exported)> {
        let is_served = self.route().path() == Path::Served;
        match self {
            Self::Ucx(endpoint, _, device) => {
                let ours = pool.export_to_ucx(&endpoint.worker())?;
                let import = endpoint.import(&ucx::Descriptor::from_bytes(descriptor)?);
                let key = match is_served {
                    true => import.path(Path::Served).await?,
                    false => import.await?,
                };
                let channel = Self::Ucx(endpoint.clone(), [key].into(), device.clone());
                Ok((channel, Box::new(ours)))
            }
            Self::Nixl((agent, peer), _) => {
                let ours = pool.export_to_nixl(agent)?;
                let descriptor = nixl::Descriptor::from_bytes(descriptor)?;
                let key = peer.import(&descriptor).await?;
                let transport = (ours.transport_to)(&key);
                let path = match is_served || !transport.is_one_sided() {
                    true => Path::Served,
                    false => Path::Native,
                };
                let keys = [(key, path, transport)].into();
                Ok((
                    Self::Nixl((agent.clone(), peer.clone()), keys),
                    Box::new(ours),
                ))
            }
            Self::Test(_) => Err(no_engine()),
        }
    }
}

fn no_engine() -> Error {
    let text = "a test network moves only the pools of its groups";
    Error::new(ErrorKind::Unsupported, text)
}
