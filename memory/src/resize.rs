//! A lease that follows a conversation: it grows, is cut and joined, is shared and taken back.

use std::fmt;
use std::marker::PhantomData;

use crate::error::{Error, ErrorKind, Result};
use crate::failure::Failure;
use crate::lease::{Lease, SharedLease};
use crate::marker::{Host, Place, Private, Visibility};
use crate::raw::dependency::Dependencies;
use crate::raw::queue::Demand;
use crate::raw::raw_lease::RawLease;
use crate::raw::raw_pool::WeakPool;
use crate::raw::selection::Selection;

/// Remembers a [`SharedLease`] without holding its blocks or its pool, as a prefix cache does.
///
/// The pool reserves such blocks last: the least recently upgraded first, and a lease's from its end.
pub struct WeakLease<V: Visibility = Private, P: Place = Host> {
    pool: WeakPool,
    selection: Selection,
    dependencies: Dependencies,
    time: u64,
    marker: PhantomData<(V, P)>,
}

macro_rules! resizable {
    ($($name:ident),*) => {$(
        impl<V: Visibility, P: Place> $name<V, P> {
            /// Keeps the first `at` blocks, and returns the rest. Both have the window's parts and runs.
            ///
            /// # Errors
            /// `OutOfRange` if there are fewer, and `InvalidInput` after `Window::bytes`.
            pub fn split_off(&mut self, at: usize) -> Result<Self> {
                self.raw.split_off(at).map(Self::new)
            }

            /// Puts the blocks of `other` after these.
            ///
            /// # Errors
            /// `Mismatch` for another pool or window, and `InvalidInput` after `Window::bytes`.
            pub fn append(&mut self, other: Self) -> Result<(), Failure<Self>> {
                (self.raw.append(&other.raw)).map_err(|error| Failure::new(error, other))
            }
        }
    )*};
}

resizable!(Lease, SharedLease);

impl<V: Visibility, P: Place> Lease<V, P> {
    /// Appends any `count` blocks, waiting until that many are free. It passes whoever waits in
    /// [`reserve`](crate::Pool::reserve) and does not fit yet.
    ///
    /// If all the blocks that are held belong to leases that wait here, none would ever be freed. The
    /// latest then gets `LimitReached`, so that its scheduler can preempt a request.
    ///
    /// Cancel safe: dropping the future leaves the lease as it was.
    pub async fn grow(&mut self, count: usize) -> Result<()> {
        self.raw.selection().check_whole_blocks()?;
        let holds = Some(self.ids().len());
        let more = self.raw.pool().clone().reserve(Demand { count, holds });
        let more = more.await?;
        self.raw.extend(&more)
    }
}

impl<V: Visibility, P: Place> SharedLease<V, P> {
    /// Takes sole use again if no clone, transfer, offer or other lease has any of the blocks, and
    /// is `Busy` otherwise.
    pub fn try_into_exclusive(self) -> Result<Lease<V, P>, Failure<Self>> {
        let upgraded = self.raw.upgrade(&mut self.raw.pool().table());
        let busy = || Error::new(ErrorKind::Busy, "the blocks have another reader");
        self.exclusive(upgraded.and_then(|is_alone| is_alone.then_some(()).ok_or_else(busy)))
    }

    /// Takes sole use again once every other reader of the blocks has gone. It is `Busy` if one of
    /// those waits for the same. Dropping the future drops the lease.
    pub async fn into_exclusive(self) -> Result<Lease<V, P>, Failure<Self>> {
        let upgraded = self.raw.pool().clone().upgrade(&self.raw).await;
        self.exclusive(upgraded)
    }

    fn exclusive(self, upgraded: Result<()>) -> Result<Lease<V, P>, Failure<Self>> {
        match upgraded {
            Ok(()) => Ok(Lease::new(self.raw)),
            Err(error) => Err(Failure::new(error, self)),
        }
    }

    /// A handle through which the same contents can be shared again later, if they last.
    pub fn downgrade(&self) -> WeakLease<V, P> {
        WeakLease {
            pool: self.raw.pool().downgrade(),
            selection: self.raw.selection().clone(),
            dependencies: self.raw.dependencies().clone(),
            time: self.raw.pool().table().want(self.raw.selection().ids()),
            marker: PhantomData,
        }
    }
}

impl<V: Visibility, P: Place> WeakLease<V, P> {
    /// Shares the blocks again.
    ///
    /// # Errors
    /// `Stale` if any has been taken to write since or the pool has gone, and `Busy` if it is set
    /// aside for a waiter.
    pub fn upgrade(&self) -> Result<SharedLease<V, P>> {
        let gone = || Error::new(ErrorKind::Stale, "the pool has gone");
        let pool = self.pool.upgrade().ok_or_else(gone)?;
        let mut table = pool.table();
        table.check_unchanged(self.selection.ids(), self.time)?;
        let mut lease = RawLease::acquire(&pool, &mut table, self.selection.clone(), false)?;
        table.want(self.selection.ids());
        drop(table);
        lease.wait_for_all(&self.dependencies);
        Ok(SharedLease::new(lease))
    }
}

impl<V: Visibility, P: Place> fmt::Debug for WeakLease<V, P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "WeakLease({} blocks)", self.selection.ids().len())
    }
}
