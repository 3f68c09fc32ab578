use ucx::Path;

use crate::kv::identity::EngineKind;

/// What moves an exchange's blocks.
///
/// To tune it, or to share it with other exchanges and other traffic, make one
/// [from](From) your own [`ucx::Worker`] or [`nixl::Agent`].
#[derive(Clone, Debug)]
pub struct Engine {
    pub(super) source: Source,
    pub(super) path: Option<Path>,
}

/// `None` has the exchange start its own.
#[derive(Clone, Debug)]
pub(super) enum Source {
    Ucx(Option<ucx::Worker>),
    Nixl(Option<nixl::Agent>),
}

impl Engine {
    /// A UCX worker of the exchange's own, on a thread of its own.
    pub fn ucx() -> Self {
        Self::new(Source::Ucx(None))
    }

    /// A NIXL agent of the exchange's own.
    pub fn nixl() -> Self {
        Self::new(Source::Nixl(None))
    }

    /// Reads from every peer on this path. By default each peer gets the fastest path on which this
    /// process's death cannot harm it.
    ///
    /// With NIXL, `Native` is a READ, `Served` is a WRITE by the owner, and `Direct` is `Unsupported`.
    /// Over TCP, a reader that dies on the `Native` path can abort the owner, with either engine.
    #[must_use]
    pub fn with_path(mut self, path: Path) -> Self {
        self.path = Some(path);
        self
    }

    fn new(source: Source) -> Self {
        Self { source, path: None }
    }

    pub(in crate::kv) fn kind(&self) -> EngineKind {
        match self.source {
            Source::Ucx(_) => EngineKind::Ucx,
            Source::Nixl(_) => EngineKind::Nixl,
        }
    }
}

impl From<ucx::Worker> for Engine {
    fn from(worker: ucx::Worker) -> Self {
        Self::new(Source::Ucx(Some(worker)))
    }
}

impl From<nixl::Agent> for Engine {
    fn from(agent: nixl::Agent) -> Self {
        Self::new(Source::Nixl(Some(agent)))
    }
}
