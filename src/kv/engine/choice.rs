use ucx::Path;

use crate::kv::identity::EngineKind;
use crate::{Error, ErrorKind, Result};

/// What moves an exchange's blocks.
///
/// An engine of the exchange's own opens ports only on the networks that the exchange listens on or
/// dials into, unless `UCX_NET_DEVICES` names the devices.
///
/// To tune it, or to share it with other exchanges and other traffic, make one
/// [from](From) your own [`ucx::Worker`] or [`nixl::Agent`].
#[derive(Clone, Debug)]
pub struct Engine {
    pub(super) source: Source,
    pub(super) path: Option<Path>,
    /// What a worker of the exchange's own is made from.
    pub(super) context: ucx::ContextBuilder,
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

    /// Like [`ucx`](Self::ucx), with these settings. The exchange replaces `NET_DEVICES` among them,
    /// unless it listens on every address or `UCX_NET_DEVICES` is set.
    pub fn ucx_with(context: ucx::ContextBuilder) -> Self {
        Self {
            context,
            ..Self::ucx()
        }
    }

    /// A NIXL agent of the exchange's own.
    pub fn nixl() -> Self {
        Self::new(Source::Nixl(None))
    }

    /// Reads from every peer on this path. By default each peer gets the fastest path on which this
    /// process's death cannot harm it.
    ///
    /// With NIXL, `Native` is a READ, `Served` is a WRITE by the owner, and `Direct` is `Unsupported`.
    /// Over TCP, a reader that dies on the `Native` path can abort the owner. With UCX such a pull is
    /// `Unsupported`, unless the worker is from [`ucx::ContextBuilder::allow_unguarded`].
    #[must_use]
    pub fn with_path(mut self, path: Path) -> Self {
        self.path = Some(path);
        self
    }

    fn new(source: Source) -> Self {
        Self {
            source,
            path: None,
            context: ucx::Context::builder(),
        }
    }

    /// Whether the exchange starts it, and so ends it.
    pub(super) fn is_own(&self) -> bool {
        matches!(self.source, Source::Ucx(None) | Source::Nixl(None))
    }

    /// Finds what can be known to be wrong before it starts. This loads its library.
    pub(super) fn check(&self) -> Result<()> {
        match self.source {
            Source::Ucx(_) => ucx::library().map(drop),
            Source::Nixl(_) if self.path == Some(Path::Direct) => Err(Error::new(
                ErrorKind::Unsupported,
                "NIXL has no direct path: use UCX, or another path",
            )),
            Source::Nixl(_) => nixl::library().map(drop),
        }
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
