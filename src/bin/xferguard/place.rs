//! Where `--memory` puts the blocks, and how the command gets at them there.

use xferguard::cuda::Gpu;
use xferguard::{Device, Exposed, Host, Layout, Lease, Place, Pool, Result};

/// A pool, and a lease of all its blocks.
pub type Filled<P> = (Pool<Exposed, P>, Lease<Exposed, P>);

pub trait Home: Place + Sized {
    /// Fails if this machine has no such memory.
    fn check() -> Result<()>;

    fn pool(layout: Layout) -> Result<Pool<Exposed, Self>>;

    /// Moves a pool's contents here.
    async fn take(filled: Filled<Host>) -> Result<Filled<Self>>;

    async fn clear(blocks: Lease<Exposed, Self>) -> Result<Lease<Exposed, Self>>;

    /// The same bytes, where the processor can read them.
    async fn on_host(blocks: Lease<Exposed, Self>) -> Result<Lease<Exposed>>;
}

impl Home for Host {
    fn check() -> Result<()> {
        Ok(())
    }

    fn pool(layout: Layout) -> Result<Pool<Exposed>> {
        Pool::exposed(layout)
    }

    async fn take(filled: Filled<Host>) -> Result<Filled<Host>> {
        Ok(filled)
    }

    async fn clear(mut blocks: Lease<Exposed>) -> Result<Lease<Exposed>> {
        blocks.fill(0);
        Ok(blocks)
    }

    async fn on_host(blocks: Lease<Exposed>) -> Result<Lease<Exposed>> {
        Ok(blocks)
    }
}

impl Home for Device {
    fn check() -> Result<()> {
        gpu().map(drop)
    }

    fn pool(layout: Layout) -> Result<Pool<Exposed, Device>> {
        gpu()?.pool(layout)
    }

    async fn take((host, blocks): Filled<Host>) -> Result<Filled<Device>> {
        let pool = Self::pool(*host.layout())?;
        let (_, blocks) = gpu()?.copy(blocks, pool.lease_all()?).await?;
        Ok((pool, blocks))
    }

    async fn clear(blocks: Lease<Exposed, Device>) -> Result<Lease<Exposed, Device>> {
        Ok(gpu()?.copy(vec![0; blocks.len()], blocks).await?.1)
    }

    async fn on_host(blocks: Lease<Exposed, Device>) -> Result<Lease<Exposed>> {
        let host = Pool::exposed(Layout::paged(1, blocks.len()))?;
        Ok(gpu()?.copy(blocks, host.lease_all()?).await?.1)
    }
}

/// The first that `CUDA_VISIBLE_DEVICES` names.
fn gpu() -> Result<Gpu> {
    Gpu::new(0)
}
