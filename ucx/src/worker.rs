//! Workers and their settings.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use memory::engine::Quarantine;
use memory::{Error, ErrorKind, Quarantined, Result};
use proto::Heartbeat;

use crate::context::Context;
use crate::engine::{self, Guard, Handle, Settings, Shared};
use crate::future::Completion;
use crate::native;
use crate::wire::Address;

/// Makes connections and keeps their operations moving. Clones are handles to the same worker.
///
/// Its endpoints, listeners and registrations keep it running. When the last of them and the last
/// clone have gone, it drains and shuts down in the background.
#[derive(Clone)]
#[doc(alias = "ucp_worker_h")]
pub struct Worker {
    pub(crate) handle: Arc<Handle>,
}

/// Configures a [`Worker`].
#[derive(Clone, Debug)]
#[must_use]
pub struct WorkerBuilder {
    context: Context,
    settings: Settings,
}

impl Context {
    /// Starts to configure a worker. A context can have any number.
    pub fn worker(&self) -> WorkerBuilder {
        WorkerBuilder {
            context: self.clone(),
            settings: Settings {
                heartbeat: Heartbeat::DEFAULT,
                drain_timeout: Duration::from_secs(10),
                spin: Duration::from_micros(50),
                busy_poll: false,
                put_lists: false,
                own_thread: false,
                copy_threads: thread::available_parallelism().map_or(1, |cores| cores.get().min(2)),
                receive_queue: 16 << 20,
                quarantine_limit: Quarantine::DEFAULT_LIMIT,
                segment: self.segment,
                eager_limit: self.eager_limit,
                unguarded: self.unguarded,
                verbs: self.has_verbs(),
                ipv6: self.ipv6,
                shared_memory: self.allows_shared_memory(),
                cuda: self.has_transport("cuda_copy"),
                cuda_ipc: self.has_transport("cuda_ipc"),
            },
        }
    }
}

impl WorkerBuilder {
    /// Asks a peer for a sign of life when it has been quiet for `interval`, and counts it lost
    /// after `limit`, which also bounds connecting. The defaults are 1 s and 10 s. The peer need not
    /// have the same, and `Duration::MAX` turns either off.
    pub fn heartbeat(mut self, interval: Duration, limit: Duration) -> Self {
        self.settings.heartbeat = Heartbeat { interval, limit };
        self
    }

    /// How long closing endpoints may take to finish, 10 s by default. After that their work is
    /// called off. The buffer of an operation that was dropped so long ago counts as quarantined.
    pub fn drain_timeout(mut self, limit: Duration) -> Self {
        self.settings.drain_timeout = limit;
        self
    }

    /// Refuses new work while this many bytes are quarantined, 16 GiB by default.
    pub fn quarantine_limit(mut self, bytes: usize) -> Self {
        self.settings.quarantine_limit = bytes;
        self
    }

    /// Runs the driver on a thread of its own even inside a tokio runtime, where it is otherwise a
    /// task. Choose this if the runtime's threads may block, or it has no I/O or time driver.
    pub fn own_thread(mut self, own_thread: bool) -> Self {
        self.settings.own_thread = own_thread;
        self
    }

    /// How long the driver keeps polling after activity before it sleeps, 50 µs by default.
    pub fn spin(mut self, spin: Duration) -> Self {
        self.settings.spin = spin;
        self
    }

    /// Makes each awaited future progress the worker itself and never sleep. That gives the lowest
    /// latency, and takes a whole core while any future is awaited.
    pub fn busy_poll(mut self, busy_poll: bool) -> Self {
        self.settings.busy_poll = busy_poll;
        self
    }

    /// The threads that make large copies on the direct path: from 1 to 256, and by default 2 where
    /// there are as many cores. They start on first use.
    pub fn copy_threads(mut self, threads: usize) -> Self {
        self.settings.copy_threads = threads;
        self
    }

    /// The bytes of unreceived messages, active and tagged, to hold for each peer: 16 MiB by
    /// default, which one message may exceed. Past it a peer's sends wait. A plain peer cannot be
    /// told to, and is disconnected.
    pub fn receive_queue(mut self, bytes: usize) -> Self {
        self.settings.receive_queue = bytes;
        self
    }

    /// Posts a native put of scattered, registered blocks as UCX's scatter-gather lists, on
    /// endpoints whose data goes over `rc_mlx5` alone. Other endpoints keep one request a block.
    ///
    /// That needs UCX 1.22 with a plugin for the adapter, without which [`build`](Self::build) fails
    /// with `Unsupported`. It has not been run on that hardware.
    #[doc(alias = "ucp_dt_make_sgl")]
    pub fn put_lists(mut self, put_lists: bool) -> Self {
        self.settings.put_lists = put_lists;
        self
    }

    /// Creates the worker and starts its driver. If that is a task, a thread stands in for it while
    /// its runtime is idle or blocked, and once that has shut down.
    ///
    /// # Errors
    /// `InvalidInput` for a setting out of range, `LimitReached` if descriptors or locked memory are
    /// short, and `Io` if threads are.
    #[doc(alias = "ucp_worker_create")]
    pub fn build(self) -> Result<Worker> {
        self.check()?;
        native::check_descriptors()?;
        native::check_threads()?;
        let _log = native::log::FlushOnDrop;
        if self.settings.verbs {
            memory::engine::check_locked_memory(0)?;
        }
        let (context, siblings) = (self.context.native, self.context.siblings);
        let _calls = native::exit::Calls::begin();
        let native = native::Worker::new(&context)?;
        let wake_up = native.wake_up_descriptor()?;
        let shared = Shared::new(native, self.settings, siblings.catalog.clone())?;
        native::exit::register(&shared);
        siblings.add(&shared);
        engine::start(&shared, wake_up)?;
        let handle = Arc::new(Handle { shared, siblings });
        Ok(Worker { handle })
    }

    fn check(&self) -> Result<()> {
        let invalid = |text| Err(Error::new(ErrorKind::InvalidInput, text));
        if self.settings.put_lists && !native::mlx5_takes_lists(self.context.native.ucx) {
            let text = "scatter-gather puts need UCX 1.22 or later, with a plugin that gives them to rc_mlx5";
            Err(Error::new(ErrorKind::Unsupported, text))
        } else if let Err(text) = self.settings.heartbeat.check() {
            invalid(text)
        } else if !(1..=256).contains(&self.settings.copy_threads) {
            invalid("there must be from 1 to 256 copy threads")
        } else if !(1 << 10..1 << 48).contains(&(self.settings.receive_queue as u64)) {
            invalid("the receive queue must hold at least 1 KiB, and less than 256 TiB")
        } else {
            Ok(())
        }
    }
}

impl Worker {
    #[inline(always)]
    pub(crate) fn lock(&self) -> Guard<'_> {
        self.handle.shared.lock()
    }

    /// What a peer needs to [`connect_to`](Self::connect_to) this worker. Whoever has it can
    /// connect without being asked about; use a listener to vet peers.
    #[doc(alias = "ucp_worker_get_address", alias = "ucp_worker_query")]
    pub fn address(&self) -> Result<Address> {
        self.lock().own_address()
    }

    /// Its address, and where its TCP transport listens. This opens no port. For the exchange.
    #[doc(hidden)]
    pub fn contact(&self) -> (Address, Vec<std::net::SocketAddr>) {
        let state = self.lock();
        let ports = state.native.as_ref().map(|native| native.tcp_addresses());
        (state.address.clone(), ports.unwrap_or_default())
    }

    /// The buffers of failed operations that are held because a transport may still use them.
    pub fn quarantined(&self) -> Quarantined {
        self.lock().quarantine.usage()
    }

    /// Refuses new work, closes every listener and endpoint, and destroys the worker. Work in
    /// flight has `limit` to finish. The context's other workers go on, and so do its exports.
    ///
    /// It resolves within a second of `limit`: to `TimedOut` if work was cut off, or a peer still
    /// holds some up. The worker then lingers in the background until that has settled.
    #[doc(alias = "ucp_worker_destroy")]
    pub fn shutdown(&self, limit: Duration) -> Completion {
        let ticket = self.lock().shutdown(limit);
        Completion::new(ticket)
    }
}

memory::impl_debug!(Worker);
