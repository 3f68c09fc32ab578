//! What a lease's transfers wait for: work on a GPU that still uses its blocks.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Poll, Waker};

use crate::error::Result;

pub(crate) type Action = Box<dyn FnOnce() + Send>;

/// Something that happens once.
pub(crate) trait Dependency: Send + Sync {
    /// Whether it has happened. This never blocks. An error means that it never will.
    fn is_open(&self) -> Result<bool>;

    /// Runs `action` on another thread once it has happened or failed.
    fn then(self: Arc<Self>, action: Action);
}

/// The dependencies of one lease.
#[derive(Clone, Default)]
pub(crate) struct Dependencies(Vec<Arc<dyn Dependency>>);

impl Dependencies {
    pub fn add(&mut self, dependency: Arc<dyn Dependency>) {
        self.0
            .retain(|dependency| !matches!(dependency.is_open(), Ok(true)));
        self.0.push(dependency);
    }

    pub fn extend(&mut self, others: Option<&Self>) {
        let Some(others) = others else { return };
        self.0.extend(others.0.iter().cloned());
        // The two parts of a lease that was cut have the same ones.
        let address = |it: &Arc<dyn Dependency>| Arc::as_ptr(it).addr();
        self.0.sort_unstable_by_key(address);
        self.0.dedup_by_key(|it| address(it));
    }

    #[inline]
    pub fn are_open(&self) -> Result<bool> {
        self.0
            .iter()
            .try_fold(true, |open, dependency| Ok(open && dependency.is_open()?))
    }

    pub async fn opened(self) -> Result<()> {
        let mut watcher: Option<Waker> = None;
        poll_fn(|context| {
            if self.are_open()? {
                return Poll::Ready(Ok(()));
            }
            let is_current = |old: &Waker| old.will_wake(context.waker());
            if !watcher.as_ref().is_some_and(is_current) {
                let waker = watcher.insert(context.waker().clone()).clone();
                self.clone().then(Box::new(move || waker.wake()));
            }
            Poll::Pending
        })
        .await
    }

    /// Runs `action` once every dependency has happened or failed: here if there are none.
    pub fn then(mut self, action: Action) {
        match self.0.pop() {
            Some(dependency) => dependency.then(Box::new(move || self.then(action))),
            None => action(),
        }
    }
}

#[test]
fn cutting_and_joining_a_lease_does_not_multiply_what_it_waits_for() {
    struct Never;
    impl Dependency for Never {
        fn is_open(&self) -> Result<bool> {
            Ok(false)
        }

        fn then(self: Arc<Self>, _: Action) {}
    }
    let pool = crate::Pool::new(crate::Layout::paged(2, 8)).unwrap();
    let mut lease = pool.lease_all().unwrap();
    lease.raw.add_dependency(Arc::new(Never));
    for _ in 0..8 {
        let tail = lease.split_off(1).unwrap();
        lease.append(tail).unwrap();
    }
    assert_eq!(lease.raw.dependencies().0.len(), 1);
}
