use memory::engine::config::Variables;
use ucx::Path;

use super::test_network::TestNetwork;
use crate::kv::identity::EngineKind;
use crate::{Error, ErrorKind, Result};

/// What moves an exchange's blocks.
///
/// An engine of the exchange's own needs no port but the exchange's, unless `UCX_NET_DEVICES` names
/// the devices.
///
/// To tune it, or to share it with other exchanges and other traffic, make one
/// [from](From) your own [`ucx::Worker`] or [`nixl::Agent`]. For tests, make one from a [`TestNetwork`].
#[derive(Clone, Debug)]
pub struct Engine {
    pub(super) library: Library,
    pub(super) path: Option<Path>,
    pub(super) unguarded: bool,
}

/// `None` has the exchange start its own.
#[derive(Clone, Debug)]
pub(super) enum Library {
    Ucx(Option<ucx::Worker>),
    Nixl(Option<nixl::Agent>),
    Test(TestNetwork),
}

impl Engine {
    /// A UCX worker of the exchange's own, on a thread of its own.
    pub fn ucx() -> Self {
        Self::new(Library::Ucx(None))
    }

    /// A NIXL agent of the exchange's own.
    pub fn nixl() -> Self {
        Self::new(Library::Nixl(None))
    }

    /// Reads from every peer on this path. By default each peer gets the fastest path on which this
    /// process's death cannot harm it.
    ///
    /// With NIXL, `Native` is a READ, `Served` is a WRITE by the owner, and `Direct` is `Unsupported`.
    /// Where UCX would emulate `Native`, as over TCP, it takes [`allow_unguarded`](Self::allow_unguarded).
    #[must_use]
    pub fn with_path(mut self, path: Path) -> Self {
        self.path = Some(path);
        self
    }

    /// Allows a forced `Native` path that UCX emulates, which is otherwise `Unsupported`. Your own
    /// worker needs [`ucx::ContextBuilder::allow_unguarded`] instead.
    ///
    /// # Safety
    /// You accept that this process's death during a pull can abort the producer.
    #[must_use]
    #[expect(unsafe_code)]
    pub unsafe fn allow_unguarded(mut self) -> Self {
        self.unguarded = true;
        self
    }

    fn new(library: Library) -> Self {
        Self {
            library,
            path: None,
            unguarded: false,
        }
    }

    /// Whether the exchange starts it, and so ends it.
    pub(super) fn is_own(&self) -> bool {
        matches!(self.library, Library::Ucx(None) | Library::Nixl(None))
    }

    /// Finds what can be known to be wrong before it starts. This loads its library.
    pub(super) fn check(&self) -> Result<()> {
        match self.library {
            Library::Ucx(_) => ucx::library().map(drop),
            Library::Nixl(_) if self.path == Some(Path::Direct) => Err(Error::new(
                ErrorKind::Unsupported,
                "NIXL has no direct path: use UCX, or another path",
            )),
            Library::Nixl(_) => nixl::library().map(drop),
            Library::Test(_) if self.path.is_none_or(|path| path == Path::Served) => Ok(()),
            Library::Test(_) => Err(Error::new(
                ErrorKind::Unsupported,
                "a test network has only the served path",
            )),
        }
    }

    /// What the UCX of an engine of the exchange's own will find in the environment and in its files.
    pub(super) fn variables(&self, name: &str) -> Result<Variables> {
        let environment = Variables::read(|_| None);
        match self.library {
            Library::Ucx(None) => Ok(ucx::library()?.variables()),
            // With that set the engine starts at once, and its files change nothing here.
            Library::Nixl(None) if environment.get("NET_DEVICES").is_none() => {
                nixl::library()?.ucx_variables(name)
            }
            _ => Ok(environment),
        }
    }

    pub(in crate::kv) fn is_path_forced(&self) -> bool {
        self.path.is_some()
    }

    pub(in crate::kv) fn kind(&self) -> EngineKind {
        match self.library {
            Library::Ucx(_) => EngineKind::Ucx,
            Library::Nixl(_) => EngineKind::Nixl,
            Library::Test(_) => EngineKind::Test,
        }
    }
}

impl From<TestNetwork> for Engine {
    fn from(network: TestNetwork) -> Self {
        Self::new(Library::Test(network))
    }
}

impl From<ucx::Worker> for Engine {
    fn from(worker: ucx::Worker) -> Self {
        Self::new(Library::Ucx(Some(worker)))
    }
}

impl From<nixl::Agent> for Engine {
    fn from(agent: nixl::Agent) -> Self {
        Self::new(Library::Nixl(Some(agent)))
    }
}
