//! The two crates behind one set of handles.

use std::net::SocketAddr;
use std::time::Duration;

use memory::{Access, Error, Exposed, Pool, Result};

use crate::case::{Progress, Route, Setting};
use crate::finding::{Class, patience};

#[derive(Clone)]
pub enum Either<U, N> {
    Ucx(U),
    Nixl(N),
}
use Either::{Nixl, Ucx};

/// One expression for either crate's handle.
macro_rules! either {
    ($handle:expr, $name:ident => $body:expr) => {
        match $handle {
            Either::Ucx($name) => $body,
            Either::Nixl($name) => $body,
        }
    };
}

pub type Engine = Either<ucx::Worker, nixl::Agent>;
pub type Connection = Either<ucx::Endpoint, nixl::Peer>;
pub type Registration = Either<ucx::Registration<Exposed>, nixl::Registration<Exposed>>;
pub type Export = Either<ucx::Export, nixl::Export>;
pub type Key = Either<ucx::RemoteKey, nixl::RemoteKey>;
pub type Boxed<T> = std::pin::Pin<Box<dyn Future<Output = T>>>;

/// How one side of a `ucx` link finds the other. `nixl` has one way.
pub enum Meeting<'a> {
    Accept(&'a ucx::Listener),
    Dial,
    ByAddress,
}

impl Engine {
    pub fn new(name: &str, setting: Setting) -> Self {
        let (interval, limit) = setting.pace.heartbeat();
        // A drain outlasts only a fault that also outlasts the heartbeat.
        let drain = limit * 2;
        let busy = setting.progress == Progress::Busy;
        if !setting.route.is_ucx() {
            let agent = nixl::Agent::builder(name)
                .heartbeat(interval, limit)
                .drain_timeout(drain);
            return Nixl(agent.busy_poll(busy).build().unwrap());
        }
        let mut context = ucx::Context::builder();
        if setting.route == Route::Native {
            // SAFETY: `limits` allows for the owner's abort.
            context = unsafe { context.allow_unguarded() };
        }
        let context = context.build().unwrap();
        let worker = context
            .worker()
            .heartbeat(interval, limit)
            .drain_timeout(drain);
        let worker = worker.own_thread(setting.progress == Progress::Thread);
        Ucx(worker.busy_poll(busy).build().unwrap())
    }

    pub fn register(&self, pool: &Pool<Exposed>) -> Registration {
        match self {
            Ucx(worker) => Ucx(worker.register(pool).unwrap()),
            Nixl(agent) => Nixl(agent.register(pool).unwrap()),
        }
    }

    pub fn listen(&self, address: SocketAddr) -> Option<ucx::Listener> {
        let Ucx(worker) = self else { return None };
        // In the moment that a port was free, another socket may have taken it.
        let any = SocketAddr::new(address.ip(), 0);
        Some(
            worker
                .listen(address)
                .or_else(|_| worker.listen(any))
                .unwrap(),
        )
    }

    pub fn contact(&self) -> Vec<u8> {
        match self {
            Ucx(worker) => worker.address().unwrap().to_bytes(),
            Nixl(agent) => agent.metadata().unwrap().to_bytes(),
        }
    }

    pub async fn connect(
        &self,
        meeting: Meeting<'_>,
        contact: &[u8],
        limit: Duration,
    ) -> Result<Connection> {
        match (self, meeting) {
            (Nixl(agent), _) => agent
                .connect(&nixl::Metadata::from_bytes(contact)?)
                .timeout(limit)
                .await
                .map(Nixl),
            (Ucx(_), Meeting::Accept(listener)) => listener
                .accept()
                .timeout(limit)
                .await?
                .accept()
                .timeout(limit)
                .await
                .map(Ucx),
            (Ucx(worker), Meeting::Dial) => {
                let address: SocketAddr = str::from_utf8(contact).unwrap().parse().unwrap();
                worker.connect(address).timeout(limit).await.map(Ucx)
            }
            (Ucx(worker), Meeting::ByAddress) => worker
                .connect_to(&ucx::Address::from_bytes(contact)?)
                .timeout(limit)
                .await
                .map(Ucx),
        }
    }

    pub fn quarantined(&self) -> memory::Quarantined {
        either!(self, engine => engine.quarantined())
    }

    pub async fn shutdown(&self) -> Result<()> {
        either!(self, engine => engine.shutdown(patience() / 2).await)
    }
}

impl Connection {
    pub async fn import(&self, route: Route, descriptor: &[u8], limit: Duration) -> Result<Key> {
        match self {
            Nixl(peer) => {
                let descriptor = nixl::Descriptor::from_bytes(descriptor)?;
                let key = peer.import(&descriptor).timeout(limit).await?;
                // Only now: the transport to a peer that died as it connected is unknown.
                if (peer.transport() == nixl::Transport::Cma) != (route == Route::Nixl) {
                    Class::WrongError.exit(format!("{route:?} runs over {:?}", peer.transport()));
                }
                Ok(Nixl(key))
            }
            Ucx(endpoint) => {
                let path = match route {
                    Route::Direct => ucx::Path::Direct,
                    Route::Native => ucx::Path::Native,
                    _ => ucx::Path::Served,
                };
                let key = endpoint
                    .import(&ucx::Descriptor::from_bytes(descriptor)?)
                    .path(path)
                    .timeout(limit)
                    .await?;
                assert_eq!(key.path(), path);
                Ok(Ucx(key))
            }
        }
    }

    pub fn lost(&self) -> Boxed<Error> {
        either!(self, connection => Box::pin(connection.lost()))
    }

    pub fn close(&self) -> Boxed<Result<()>> {
        either!(self, connection => Box::pin(connection.close()))
    }
}

impl Registration {
    pub fn export(&self) -> Export {
        match self {
            Ucx(registration) => Ucx(registration.export(Access::ReadWrite).unwrap()),
            Nixl(registration) => Nixl(registration.export(Access::ReadWrite).unwrap()),
        }
    }
}

impl Export {
    pub fn descriptor(&self) -> Vec<u8> {
        either!(self, export => export.descriptor().to_bytes())
    }

    pub fn revoke(&self) -> Boxed<Result<()>> {
        either!(self, export => Box::pin(export.revoke()))
    }
}
