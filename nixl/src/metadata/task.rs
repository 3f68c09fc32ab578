//! The thread that runs every request and listener, so that callers need no runtime.

use std::io;
use std::pin::pin;
use std::sync::{Arc, Mutex, Weak, mpsc};
use std::task::{Context, Poll};
use std::{process, thread};

use memory::engine::lock;
use memory::{Error, Result};
use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tokio::task::coop::unconstrained;

/// Work on that thread, which stops when this is dropped. The thread ends with its last task.
pub(super) struct Task<T> {
    handle: JoinHandle<T>,
    thread: Arc<Thread>,
}

pub(super) struct Thread {
    pub(super) runtime: Handle,
    process: u32,
    _alive: oneshot::Sender<()>,
}

impl<T> Task<T> {
    pub(super) fn spawn(work: impl Future<Output = T> + Send + 'static) -> Result<Self>
    where
        T: Send + 'static,
    {
        let thread = Thread::get()?;
        Ok(Self {
            handle: thread.runtime.spawn(work),
            thread,
        })
    }

    pub(super) fn is_inherited(&self) -> bool {
        self.thread.is_inherited()
    }

    /// This ignores tokio's budget, which a caller that blocks would never renew.
    pub(super) fn poll(&mut self, context: &mut Context<'_>) -> Poll<Result<T>> {
        let polled = pin!(unconstrained(&mut self.handle)).poll(context);
        polled.map_err(|error| Error::io("could not exchange metadata", error.into()))
    }
}

impl<T> Drop for Task<T> {
    fn drop(&mut self) {
        self.handle.abort();
    }
}

impl Thread {
    pub(super) fn get() -> Result<Arc<Self>> {
        static RUNNING: Mutex<Weak<Thread>> = Mutex::new(Weak::new());
        let mut running = lock(&RUNNING);
        let ours = running.upgrade().filter(|thread| !thread.is_inherited());
        let thread = ours.map_or_else(Self::start, Ok);
        let thread = thread.map_err(|error| Error::io("could not start a thread", error))?;
        *running = Arc::downgrade(&thread);
        Ok(thread)
    }

    /// A forked child has no such thread, and shares its descriptors with the parent.
    fn is_inherited(&self) -> bool {
        self.process != process::id()
    }

    /// The runtime is made and dropped on its own thread: async code may not drop one.
    fn start() -> io::Result<Arc<Self>> {
        let (_alive, ended) = oneshot::channel();
        let (report, started) = mpsc::channel();
        let run = move || match Builder::new_current_thread().enable_all().build() {
            Ok(runtime) => {
                _ = report.send(Ok(runtime.handle().clone()));
                _ = runtime.block_on(ended);
            }
            Err(error) => _ = report.send(Err(error)),
        };
        thread::Builder::new()
            .name("nixl-metadata".into())
            .spawn(run)?;
        let runtime = started.recv().map_err(io::Error::other)??;
        Ok(Arc::new(Self {
            runtime,
            process: process::id(),
            _alive,
        }))
    }
}
