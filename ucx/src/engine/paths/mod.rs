//! Gets and puts, on whichever of the three paths their key takes.

mod am_initiator;
mod am_responder;
mod atomic;
mod direct;
mod fragment;
mod gpu_write;
mod kernel;

mod native;
mod staging;

pub(super) use am_responder::PeerRequest;

use std::mem::ManuallyDrop;
use std::sync::Arc;

use memory::engine::{RawBuffer, RawPool, Selection};
use memory::{Error, ErrorKind, Location, Result};

use super::connection::Connection;
use super::key::Path;
use super::slab::Id;
use super::state::{Guard, Shared, State};
use super::table::{Role, Scope};
use super::ticket::Ticket;
use crate::direct::Direction;
use crate::native::Status;
use native::Flat;

/// A buffer, and as many bytes of a peer's pool. A range list has one for each lease and key.
pub(crate) struct Run<'a> {
    pub connection: Id,
    pub key: Id,
    pub direction: Direction,
    pub buffer: RawBuffer,
    pub remote: &'a Selection,
}

impl Run<'_> {
    #[inline(always)]
    fn scope(&self) -> Scope {
        Scope {
            connection: Some(self.connection),
            key: Some(self.key),
            role: match self.direction {
                Direction::Get => Role::Work,
                Direction::Put => Role::Put,
            },
        }
    }
}

impl Shared {
    /// `wrap` makes the future, which is then written in its place.
    ///
    /// # Safety
    /// The key is this worker's and permits the direction, the selection is of its layout, and a
    /// get's buffer is writable.
    #[inline(always)]
    pub unsafe fn transfer<F>(
        self: &Arc<Self>,
        run: Run<'_>,
        wrap: impl FnOnce(Ticket<()>) -> F,
    ) -> F {
        // UCX may have the buffer before the table does, so a panic must not drop it.
        let (run, take) = (ManuallyDrop::new(run), ManuallyDrop::into_inner);
        let mut state = self.lock();
        // SAFETY: the caller's promise, and a pending transfer's buffer is not used again.
        match unsafe { state.try_native(&run) } {
            Flat::Done => {
                state.unlock();
                wrap(Ticket::ready(Ok(()), Some(take(run).buffer)))
            }
            Flat::Pending(id) => {
                state.unlock();
                wrap(Ticket::posted(self.clone(), id))
            }
            Flat::Failed(status) => wrap(Self::refuse_run(state, take(run), status)),
            // SAFETY: the caller's promise.
            Flat::No => wrap(unsafe { self.start_steps(state, take(run)) }),
        }
    }

    #[cold]
    fn refuse_run(mut state: Guard<'_>, run: Run<'_>, status: Status) -> Ticket<()> {
        let error = state.request_error(run.connection, status);
        state.refuse(run.scope().puts_on(), error, Some(run.buffer))
    }

    /// # Safety
    /// As for [`transfer`](Self::transfer).
    #[inline(never)]
    unsafe fn start_steps(&self, mut state: Guard<'_>, run: Run<'_>) -> Ticket<()> {
        let distinct = match run.direction {
            Direction::Get => Ok(()),
            Direction::Put => run.remote.check_distinct(),
        };
        match distinct.and_then(|()| state.route(run.connection, run.key, run.buffer.pool())) {
            // UCX lets an empty request succeed on a failed endpoint, so none is made.
            Ok(_) if run.remote.is_empty() => Ticket::ready(Ok(()), Some(run.buffer)),
            // SAFETY: the caller's promise, and `route` checked that the path reaches the buffer.
            Ok(Path::Direct) => unsafe { direct::start(self, state, run) },
            Ok(Path::Native) => state.start_native(run),
            Ok(Path::Served) => state.start_served(run),
            Err(error) => state.refuse(run.scope().puts_on(), error, Some(run.buffer)),
        }
    }
}

impl State {
    /// The path for a buffer of `pool`, or of none, if the key can be used on the connection.
    #[inline(always)]
    pub fn route(&self, connection: Id, key: Id, pool: Option<&RawPool>) -> Result<Path> {
        let local = pool.map_or(Location::Host, RawPool::location);
        if self.keys[key].connection != connection {
            self.admit_on(connection)?;
            let text = "the key was imported on another endpoint: import it again on this one";
            return Err(Error::new(ErrorKind::Stale, text));
        }
        let key = self.admit_key(key)?;
        let is_emulated = match key.rdma {
            Some(domains) => local != Location::Host && !self.has_registered(pool, domains),
            None => !(key.between_gpus).is_some_and(|domains| self.has_registered(pool, domains)),
        };
        Ok(
            match (key.path.ok_or_else(Connection::gone)?, &key.direct) {
                (Path::Direct, Some(direct)) if !direct.reaches(local) => Path::Served,
                (Path::Native, _) if is_emulated && key.refuses_emulation => {
                    let text = "with no RDMA for this memory UCX emulates the native path, and aborts \
                            the owner if this process dies: leave the path automatic, or accept \
                            that with ContextBuilder::allow_unguarded";
                    return Err(Error::new(ErrorKind::Unsupported, text));
                }
                (Path::Native, _) if is_emulated && key.between_gpus.or(key.rdma).is_some() => {
                    Path::Served
                }
                (route, _) => route,
            },
        )
    }

    /// Whether one of this set of memory domains has registered a GPU pool.
    #[cold]
    fn has_registered(&self, pool: Option<&RawPool>, domains: u64) -> bool {
        let mapped = pool.and_then(|pool| self.registration(pool));
        mapped.is_some_and(|mapped| mapped.gpu_domains & domains != 0)
    }
}
