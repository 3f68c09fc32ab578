//! Pools that UCX has been told about.

use std::ops::Deref;
use std::sync::Arc;

use memory::engine::raw_pool;
use memory::{Host, Place, Pool, Private, Result, Visibility};

use crate::engine::Handle;
use crate::native::Mapped;
use crate::worker::Worker;

/// A pool that is registered with a worker. It dereferences to the pool, and clones share it.
///
/// Transfers of the pool's leases on any worker of the context use the registration, and so need
/// not register memory themselves.
/// The memory is unregistered when the last clone, export and transfer have gone.
#[doc(alias = "ucp_mem_h", alias = "ucp_mem_unmap")]
pub struct Registration<V: Visibility = Private, P: Place = Host> {
    pub(crate) inner: Arc<Registered>,
    pool: Pool<V, P>,
}

pub(crate) struct Registered {
    pub mapped: Arc<Mapped>,
    pub handle: Arc<Handle>,
}

impl Worker {
    /// Registers a pool. With RDMA hardware this pins every page, and takes as long as that does.
    ///
    /// # Errors
    /// Whatever UCX reports, such as for device memory where it has no support for that.
    #[doc(alias = "ucp_mem_map")]
    pub fn register<V: Visibility, P: Place>(
        &self,
        pool: &Pool<V, P>,
    ) -> Result<Registration<V, P>> {
        let mapped = self.handle.shared.register(raw_pool(pool))?;
        let handle = self.handle.clone();
        Ok(Registration {
            inner: Arc::new(Registered { mapped, handle }),
            pool: pool.clone(),
        })
    }
}

impl Drop for Registered {
    fn drop(&mut self) {
        let pool = self.mapped.pool().id();
        self.handle.shared.lock().unregister(pool);
    }
}

impl<V: Visibility, P: Place> Deref for Registration<V, P> {
    type Target = Pool<V, P>;

    fn deref(&self) -> &Pool<V, P> {
        &self.pool
    }
}

impl<V: Visibility, P: Place> Clone for Registration<V, P> {
    fn clone(&self) -> Self {
        Self {
            inner: self.inner.clone(),
            pool: self.pool.clone(),
        }
    }
}

memory::impl_debug!(Registration<V: Visibility, P: Place>, |it| pool = it.pool);
