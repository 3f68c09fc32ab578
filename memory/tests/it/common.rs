use std::pin::Pin;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use std::thread;

use memory::{ErrorKind, Pool, Result, Visibility};
use proptest::test_runner::{Config, RngSeed};

/// The same cases on every run.
pub fn seeded(cases: u32) -> Config {
    Config {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    }
}

pub fn kind<T>(result: Result<T>) -> Option<ErrorKind> {
    result.err().map(|error| error.kind())
}

/// The address of the pool's first byte.
pub fn start<V: Visibility>(pool: &Pool<V>) -> usize {
    let region = pool.as_raw().next().unwrap();
    region.cast::<u8>().as_ptr().expose_provenance()
}

/// Runs `body`, and fails instead of hanging if it does.
#[track_caller]
pub fn without_hanging(body: impl FnOnce() + Send + 'static) {
    let (done, finished) = mpsc::channel();
    thread::spawn(move || {
        body();
        done.send(())
    });
    finished.recv_timeout(support::PATIENCE).unwrap();
}

/// A waker that runs `action`.
pub fn waker(action: impl Fn() + Send + Sync + 'static) -> Waker {
    struct Action<F>(F);
    impl<F: Fn()> Wake for Action<F> {
        fn wake(self: Arc<Self>) {
            (self.0)();
        }
    }
    Arc::new(Action(action)).into()
}

/// Runs its function when it is dropped.
pub struct OnDrop<F: Fn()>(pub F);

impl<F: Fn()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        (self.0)();
    }
}

/// A future that the test polls, with a waker of its own.
pub struct Task<T> {
    future: Pin<Box<dyn Future<Output = T> + Send>>,
    wakes: Arc<AtomicUsize>,
}

impl<T> Task<T> {
    pub fn new(future: impl Future<Output = T> + Send + 'static) -> Self {
        Self {
            future: Box::pin(future),
            wakes: Arc::default(),
        }
    }

    /// Polls `future` once, and requires that it is not ready.
    #[track_caller]
    pub fn pending(future: impl Future<Output = T> + Send + 'static) -> Self {
        let mut task = Self::new(future);
        assert!(task.poll().is_none(), "the future was ready at once");
        task
    }

    /// Only the waker of the latest poll counts as having woken the task.
    pub fn poll(&mut self) -> Option<T> {
        self.wakes = Arc::default();
        let wakes = self.wakes.clone();
        self.poll_with(waker(move || _ = wakes.fetch_add(1, SeqCst)))
    }

    pub fn poll_with(&mut self, waker: Waker) -> Option<T> {
        match self.future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(output) => Some(output),
            Poll::Pending => None,
        }
    }

    pub fn is_woken(&self) -> bool {
        self.wakes.load(SeqCst) > 0
    }

    /// Requires that the task was woken and is ready.
    #[track_caller]
    pub fn finish(mut self) -> T {
        assert!(self.is_woken(), "the task was not woken");
        self.poll().expect("the task is not ready")
    }
}
