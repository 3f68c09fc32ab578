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

use std::sync::Arc;

use memory::engine::{RawBuffer, RawPool, Selection};
use memory::{Error, ErrorKind, Location, Result};

use super::slab::Id;
use super::state::{Guard, Shared, State};
use super::ticket::Ticket;
use crate::direct::Direction;
use crate::engine::key::Route;
use crate::engine::table::Scope;

impl Shared {
    /// Starts a transfer between `buffer` and `remote`.
    ///
    /// # Safety
    /// `key` is this worker's and permits the direction, `remote` is of its layout and as long as
    /// the buffer, and a get's buffer is writable.
    #[inline(always)]
    pub unsafe fn transfer(
        self: &Arc<Self>,
        connection: Id,
        key: Id,
        direction: Direction,
        buffer: RawBuffer,
        remote: &Selection,
    ) -> Ticket<()> {
        let mut state = self.lock();
        // SAFETY: the caller's promise.
        match unsafe { state.try_native(self, connection, key, direction, buffer, remote) } {
            Ok(ticket) => {
                state.unlock();
                ticket
            }
            // SAFETY: the caller's promise.
            Err(buffer) => unsafe {
                self.start_steps(state, connection, key, direction, buffer, remote)
            },
        }
    }

    /// # Safety
    /// As for [`transfer`](Self::transfer).
    #[inline(never)]
    unsafe fn start_steps(
        &self,
        mut state: Guard<'_>,
        connection: Id,
        key: Id,
        direction: Direction,
        buffer: RawBuffer,
        remote: &Selection,
    ) -> Ticket<()> {
        let scope = Scope::transfer(connection, key, direction);
        let pool = buffer.lease().map(|(pool, _)| pool);
        match state.route(connection, key, buffer.location(), pool) {
            // UCX lets an empty request succeed on a failed endpoint, so none is made.
            Ok(_) if remote.is_empty() => Ticket::ready(Ok(()), Some(buffer)),
            // SAFETY: the caller's promise, and `route` checked that the path reaches the buffer.
            Ok(Route::Direct) => unsafe {
                direct::start(self, state, scope, direction, buffer, remote)
            },
            Ok(Route::Native) => state.start_native(scope, direction, buffer, remote),
            Ok(Route::Served) => state.start_served(scope, direction, buffer, remote),
            Err(error) => state.refuse_transfer(connection, direction, error, buffer),
        }
    }
}

impl State {
    /// The path for a buffer at `local`, from `pool`, if the key can be used on the connection.
    #[inline(always)]
    fn route(
        &self,
        connection: Id,
        key: Id,
        local: Location,
        pool: Option<&RawPool>,
    ) -> Result<Route> {
        if self.keys[key].connection != connection {
            self.admit_on(connection)?;
            let text = "the key was imported on another endpoint: import it again on this one";
            return Err(Error::new(ErrorKind::Stale, text));
        }
        let key = self.admit_key(key)?;
        let is_emulated = match key.rdma {
            Some(domains) => local != Location::Host && !self.has_registered(pool, domains),
            None => !key.between_gpus || local == Location::Host,
        };
        Ok(match (key.route, &key.direct) {
            (Route::Direct, Some(direct)) if !direct.reaches(local) => Route::Served,
            (Route::Native, _) if is_emulated && key.refuses_emulation => {
                let text = "with no RDMA for this memory UCX emulates the native path, and aborts \
                            the owner if this process dies: leave the path automatic, or accept \
                            that with ContextBuilder::allow_unguarded";
                return Err(Error::new(ErrorKind::Unsupported, text));
            }
            (Route::Native, _) if is_emulated && (key.between_gpus || key.rdma.is_some()) => {
                Route::Served
            }
            (route, _) => route,
        })
    }

    /// Whether one of this set of memory domains has registered a GPU pool.
    #[cold]
    fn has_registered(&self, pool: Option<&RawPool>, domains: u64) -> bool {
        let mapped = pool.and_then(|pool| self.registration(pool));
        mapped.is_some_and(|mapped| mapped.gpu_domains & domains != 0)
    }
}
