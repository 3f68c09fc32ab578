//! Questions to contexts, workers, endpoints and keys.

use std::cmp::Ordering;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use memory::{Error, ErrorKind, Location, Result};

use crate::context::Context;
use crate::endpoint::Endpoint;
use crate::engine::State;
use crate::native;
use crate::remote::RemoteKey;
use crate::worker::Worker;

impl Context {
    /// Whether this UCX has the modules for memory at `location`.
    #[doc(alias = "ucp_context_query")]
    pub fn supports(&self, location: Location) -> bool {
        self.native.supports(location)
    }

    /// UCX's own description, for a person to read.
    pub fn describe(&self) -> String {
        self.native.describe()
    }
}

impl Worker {
    /// The most bytes in an active message's header.
    pub fn max_header(&self) -> usize {
        self.lock().max_header
    }

    /// UCX's own description, for a person to read, or `Closed` after a shutdown.
    #[doc(alias = "ucp_worker_print_info")]
    pub fn describe(&self) -> Result<String> {
        Ok(self.lock().worker()?.describe(None))
    }
}

/// Each of these fails with the endpoint's error once it has ended.
impl Endpoint {
    /// This side's socket address, or `NotFound` if the connection was made by worker address.
    pub fn local_addr(&self) -> Result<SocketAddr> {
        self.sockets().map(|(local, _)| local)
    }

    /// The peer's socket address, or `NotFound` if the connection was made by worker address.
    pub fn peer_addr(&self) -> Result<SocketAddr> {
        self.sockets().map(|(_, peer)| peer)
    }

    /// How long UCX expects `bytes` to take on its fastest transport, from that one's nominal
    /// latency and bandwidth. It knows nothing of the direct path.
    ///
    /// # Errors
    /// `Unsupported` if the context has several transports on one network device, as it has by
    /// default with RDMA hardware: UCX's estimate can then read outside its own tables.
    #[doc(alias = "ucp_ep_evaluate_perf")]
    pub fn estimate(&self, bytes: usize) -> Result<Duration> {
        self.ask(|worker, endpoint| worker.estimate(endpoint, bytes))?
    }

    /// UCX's own description of the lanes and protocols, for a person to read.
    #[doc(alias = "ucp_ep_print_info")]
    pub fn describe(&self) -> Result<String> {
        self.ask(|worker, endpoint| worker.describe(Some(endpoint)))
    }

    fn sockets(&self) -> Result<(SocketAddr, SocketAddr)> {
        let none = || Error::new(ErrorKind::NotFound, "the connection has no socket address");
        self.ask(native::Worker::sockets)?.ok_or_else(none)
    }

    fn ask<T>(&self, ask: impl FnOnce(&native::Worker, &native::Endpoint) -> T) -> Result<T> {
        let state = self.lock();
        let connection = state.admit_on(self.connection)?;
        let both = state.native.as_ref().zip(connection.endpoint.as_ref());
        both.map(|(worker, endpoint)| ask(worker, endpoint))
            .ok_or_else(State::stopped)
    }
}

impl RemoteKey {
    /// UCX's order of two native keys. Equal keys are interchangeable to the transport, which does
    /// not mean that they name the same memory: on TCP all keys are equal.
    ///
    /// # Errors
    /// A key's error if it has ended, and `InvalidInput` for keys of two workers. `Unsupported`
    /// unless both are on the native path and this UCX and its transport compare keys.
    #[doc(alias = "ucp_rkey_compare")]
    pub fn compare(&self, other: &Self) -> Result<Ordering> {
        let (ours, theirs) = (&self.0.key, &other.0.key);
        if !Arc::ptr_eq(&ours.shared, &theirs.shared) {
            let text = "the keys are of two workers";
            return Err(Error::new(ErrorKind::InvalidInput, text));
        }
        let state = ours.shared.lock();
        let (ours, theirs) = (state.native_keys(ours.id)?, state.native_keys(theirs.id)?);
        let worker = state.worker()?;
        let mut orders = std::iter::zip(ours, theirs).map(|(a, b)| worker.compare(&a.1, &b.1));
        let unequal = orders.find(|order| !matches!(order, Ok(Ordering::Equal)));
        unequal.unwrap_or(Ok(ours.len().cmp(&theirs.len())))
    }
}
