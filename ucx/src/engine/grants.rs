//! The holders that a worker has granted exports to, and the proof that one has stopped.

use std::mem;
use std::sync::Arc;

use memory::{Error, ErrorKind, Result};

use super::catalog::{Catalog, Export, Retired};
use super::connection::Connection;
use super::slab::{Id, Slab};
use crate::direct::{Direction, Mapper, RevocationTable};
use crate::native::{Mapped, Status};
use crate::wire::{Descriptor, Grant, Refusal, SegmentList};

/// UCX destroys the sockets of a closed endpoint at the end of the next progress, or the one after
/// if it had to wait.
const TURNS_TO_CLOSE: u64 = 2;

pub(crate) struct Grants {
    pub catalog: Arc<Catalog>,
    worker: u64,
    holders: Slab<Holder>,
    /// The holders whose access has been withdrawn, until that is proved.
    leaving: Vec<Id>,
    revocations: Option<Arc<RevocationTable>>,
}

/// An export that has lost a holder, with its memory if it has ended with that.
pub(crate) type Released = (Arc<Export>, Option<Retired>);

/// A peer's key to an export.
struct Holder {
    export: Arc<Export>,
    /// The export's memory, so that serving takes no shared lock. An adopted holder has none.
    mapped: Option<Arc<Mapped>>,
    /// Present if it was offered a mapping.
    mapper: Option<Mapper>,
    connection: Id,
    /// The peer's name for the key.
    key: u64,
    native: Native,
    is_leaving: bool,
    /// Its served writes that a GPU has yet to finish.
    gpu_writes: usize,
}

/// A holder's use of the native keys, which the owner cannot check. A forced close returns before
/// UCX has destroyed the transports, and until then puts still land.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Native {
    Possible,
    EndsByTurn(u64),
    /// It has ended when a flush of the worker has.
    EndsByFlush,
    Ended,
}

impl Grants {
    pub fn new(catalog: Arc<Catalog>, worker: u64) -> Self {
        Self {
            catalog,
            worker,
            holders: Slab::new("holders", RevocationTable::HOLDERS),
            leaving: Vec::new(),
            revocations: None,
        }
    }

    /// The table without which no mapping can be offered. It is made on first use.
    pub fn revocations(&mut self) -> Result<&Arc<RevocationTable>> {
        match &mut self.revocations {
            Some(table) => Ok(table),
            none => Ok(none.insert(Arc::new(RevocationTable::new()?))),
        }
    }

    /// Answers a peer's request for a `key` to an export.
    pub fn grant(
        &mut self,
        connection: Id,
        key: u64,
        export: Arc<Export>,
    ) -> Result<(Id, Grant), Refusal> {
        let holder = self.holders.reserve().map_err(|_| Refusal::Overloaded)?;
        let granted = export.grant(self.worker).ok_or(Refusal::Stale)?;
        let (mapper, direct) = (granted.share)
            .and_then(|share| {
                let table = self.revocations().ok()?;
                Some((table.admit(holder.0), (table.handle(), share)))
            })
            .unzip();
        let grant = Grant {
            descriptor: export.descriptor.clone(),
            regions: granted.regions,
            direct,
        };
        self.holders.insert(Holder {
            export,
            mapped: Some(granted.mapped),
            mapper,
            connection,
            key,
            native: Native::Possible,
            is_leaving: false,
            gpu_writes: 0,
        });
        Ok((holder, grant))
    }

    /// Takes over the watch on an export's orphans.
    pub fn adopt(&mut self, export: &Arc<Export>) -> Vec<Released> {
        let mut released = Vec::new();
        for mapper in export.adopt(self.worker) {
            if let Err(error) = self.holders.reserve() {
                released.push((export.clone(), export.abandon(self.worker, None, &error)));
                continue;
            }
            self.leaving.push(self.holders.insert(Holder {
                export: export.clone(),
                mapped: None,
                mapper: Some(mapper),
                connection: Id::default(),
                key: 0,
                native: Native::Ended,
                is_leaving: true,
                gpu_writes: 0,
            }));
        }
        released
    }

    /// The pool that `holder` may use in `direction`, if it holds all of `segments`.
    pub fn authorise(
        &self,
        connection: Id,
        holder: Id,
        direction: Direction,
        segments: SegmentList<'_>,
    ) -> Result<&Arc<Mapped>, Refusal> {
        let holder = self.holder(holder).filter(|it| it.connection == connection);
        let holder = holder.ok_or(Refusal::Stale)?;
        let Descriptor {
            access, geometry, ..
        } = &holder.export.descriptor;
        if !direction.is_permitted(*access) {
            Err(Refusal::Forbidden)
        } else if !segments.iter().all(|segment| geometry.contains(segment)) {
            Err(Refusal::OutOfRange)
        } else {
            holder.mapped.as_ref().ok_or(Refusal::Stale)
        }
    }

    /// Whether a holder still has its access.
    pub fn holds(&self, id: Id) -> bool {
        self.holder(id).is_some()
    }

    /// The count of a holder's served writes that a GPU has yet to finish, which keep it here.
    pub fn gpu_writes(&mut self, holder: Id) -> &mut usize {
        &mut self.holders[holder].gpu_writes
    }

    /// The holder is done with the native keys and, if it has `released` the export, with all.
    pub fn waive(&mut self, connection: Id, id: Id, released: bool) {
        if let Some(holder) = (self.holders.get_mut(id)).filter(|it| it.connection == connection) {
            holder.native = Native::Ended;
            if released {
                self.dismiss(id);
            }
        }
    }

    /// Withdraws every holder's access, and returns the connection and key of each to be told.
    pub fn revoke(&mut self, export: &Arc<Export>) -> Vec<(Id, u64)> {
        let holders = (self.holders).select(|it| Arc::ptr_eq(&it.export, export) && !it.is_leaving);
        let dismiss = |holder| {
            self.dismiss(holder);
            (self.holders[holder].connection, self.holders[holder].key)
        };
        holders.into_iter().map(dismiss).collect()
    }

    /// Withdraws the access of a connection's holders. If the peer has `drained`, it has also
    /// stopped using the native keys.
    pub fn dismiss_holders(&mut self, connection: Id, drained: bool) {
        for id in self.holders.select(|each| each.connection == connection) {
            if drained {
                self.holders[id].native = Native::Ended;
            }
            self.dismiss(id);
        }
    }

    /// The connection's native endpoint has closed in `turn`, which on most transports ends its
    /// access. Says whether a holder now waits for [`take_flush`](Self::take_flush).
    pub fn fence_holders(&mut self, id: Id, connection: &Connection, turn: u64) -> bool {
        let lanes = &connection.lanes;
        // UCX leaves a queue pair working for as long as its send queue is full.
        let native = match lanes.include(&["rc", "gga"]) {
            true => Native::EndsByFlush,
            false => Native::EndsByTurn(turn + TURNS_TO_CLOSE),
        };
        // A TCP endpoint that was made by address goes on receiving after it has closed.
        let unfenced = lanes.are_connectionless() || (connection.by_address && lanes.include_tcp());
        let unproved = (unfenced && connection.peer_may_live()).then(|| {
            let text = "a holder went silent on a transport whose access cannot be stopped: \
                        do not reuse the blocks that it could write";
            Error::new(ErrorKind::PeerLost, text).with_peer(&connection.label)
        });
        let holders =
            (self.holders).select(|each| each.connection == id && each.native == Native::Possible);
        for &holder in &holders {
            let holder = &mut self.holders[holder];
            holder.native = native;
            let unwatched = (lanes.include(&["cuda_ipc"]) && holder.may_write_gpu_unwatched()).then(|| {
                let text = "a holder was lost whose copies on the GPU may outlast it, and whose \
                            process cannot be seen: do not reuse the blocks that it could write";
                Error::new(ErrorKind::PeerLost, text).with_peer(&connection.label)
            });
            holder.export.lose_keys(unproved.clone().or(unwatched));
        }
        native == Native::EndsByFlush && !holders.is_empty()
    }

    /// Takes the result of a flush of the worker that began after `connection` had closed.
    pub fn take_flush(&mut self, connection: Id, status: Status) {
        let waits =
            |each: &Holder| each.connection == connection && each.native == Native::EndsByFlush;
        for id in self.holders.select(waits) {
            let holder = &mut self.holders[id];
            holder.native = Native::Ended;
            let text = "UCX did not confirm that a holder's access has ended";
            let error = (status != Status::OK).then(|| status.error(ErrorKind::PeerLost, text));
            holder.export.lose_keys(error);
        }
    }

    /// Whether a holder's access is yet to be proved ended.
    #[inline]
    pub fn has_leaving(&self) -> bool {
        !self.leaving.is_empty()
    }

    /// Forgets the holders whose access has provably ended by `turn`, or with `None` by the
    /// destruction of the worker.
    pub fn sweep(&mut self, turn: Option<u64>) -> Vec<Released> {
        let mut released = Vec::new();
        self.leaving.retain(|&id| {
            let holder = &self.holders[id];
            if !holder.can_only_map(turn) || holder.mapper.as_ref().is_some_and(Mapper::is_mapped) {
                return true;
            }
            // The export holds the memory for longer, so this frees nothing.
            let export = self.holders.remove(id).expect("it was there").export;
            let retired = export.release(self.worker);
            released.push((export, retired));
            false
        });
        released
    }

    /// The worker has been destroyed, and leaves its remaining holders to their exports.
    pub fn end(&mut self, error: &Error) -> Vec<Released> {
        let holders = self.holders.select(|_| true);
        let abandon = |id| {
            self.dismiss(id);
            let mut holder = self.holders.remove(id).expect("it was selected");
            let mapping = holder.mapper.take().filter(|_| holder.can_only_map(None));
            drop(holder.mapped);
            let retired = holder.export.abandon(self.worker, mapping, error);
            (holder.export, retired)
        };
        let released = holders.into_iter().map(abandon).collect();
        self.leaving.clear();
        self.revocations = None;
        released
    }

    fn holder(&self, id: Id) -> Option<&Holder> {
        self.holders.get(id).filter(|holder| !holder.is_leaving)
    }

    fn dismiss(&mut self, id: Id) {
        let holder = &mut self.holders[id];
        if !mem::replace(&mut holder.is_leaving, true) {
            holder.mapper.iter().for_each(Mapper::revoke);
            self.leaving.push(id);
        }
    }
}

impl Holder {
    /// Whether it may write a pool that CUDA IPC maps, from a process whose end cannot be seen.
    fn may_write_gpu_unwatched(&self) -> bool {
        self.export.gpu.is_some()
            && self.export.descriptor.access.can_write()
            && (self.mapper.as_ref()).is_some_and(|mapper| !mapper.watches_its_process())
    }

    /// Whether all its access but a mapping has ended by `turn`, as for [`Grants::sweep`].
    fn can_only_map(&self, turn: Option<u64>) -> bool {
        let has_stopped = match self.native {
            Native::Possible => false,
            Native::EndsByTurn(last) => turn.is_none_or(|turn| turn >= last),
            Native::EndsByFlush => turn.is_none(),
            Native::Ended => true,
        };
        has_stopped && self.gpu_writes == 0
    }
}
