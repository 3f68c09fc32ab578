//! The pools of an exchange's groups, which need not all be of one type.

use memory::engine::{RawPool, raw_pool};
use nixl::Transport;

use crate::{Access, Exposed, Layout, Place, Pool, Result};

pub(in crate::kv) trait AnyPool: Send + Sync {
    fn raw(&self) -> &RawPool;

    fn layout(&self) -> &Layout;

    fn free_blocks(&self) -> usize;

    fn export_to_ucx(&self, worker: &ucx::Worker) -> Result<UcxExport>;

    fn export_to_nixl(&self, agent: &nixl::Agent) -> Result<NixlExport>;
}

pub(in crate::kv) struct UcxExport {
    pub export: ucx::Export,
    _registration: Box<dyn Send + Sync>,
}

pub(in crate::kv) struct NixlExport {
    pub export: nixl::Export,
    /// Tells what carries transfers between this pool and a peer's. It holds the registration.
    pub transport_to: Box<dyn Fn(&nixl::RemoteKey) -> Transport + Send + Sync>,
}

impl<P: Place> AnyPool for Pool<Exposed, P> {
    fn raw(&self) -> &RawPool {
        raw_pool(self)
    }

    fn layout(&self) -> &Layout {
        self.layout()
    }

    fn free_blocks(&self) -> usize {
        self.free_blocks()
    }

    fn export_to_ucx(&self, worker: &ucx::Worker) -> Result<UcxExport> {
        let registration = worker.register(self)?;
        Ok(UcxExport {
            export: registration.export(Access::Read)?,
            _registration: Box::new(registration),
        })
    }

    fn export_to_nixl(&self, agent: &nixl::Agent) -> Result<NixlExport> {
        let registration = agent.register(self)?;
        Ok(NixlExport {
            export: registration.export(Access::Read)?,
            transport_to: Box::new(move |key| key.transport_with(&registration)),
        })
    }
}
