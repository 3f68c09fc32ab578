//! A worker's exports, who holds them, and the proof that a holder has stopped.

use std::mem;
use std::sync::Arc;

use memory::engine::{Exposure, Region, random_id};
use memory::{Access, Error, ErrorKind, Result};

use super::connection::Connection;
use super::slab::{Id, Slab};
use crate::direct::{Direction, RevocationTable, SharedPool};
use crate::native::{Mapped, Status};
use crate::wire::{Descriptor, Grant, Refusal, RegionKey, SegmentList};

/// UCX destroys the sockets of a closed endpoint at the end of the next progress, or the one after
/// if it had to wait.
const TURNS_TO_CLOSE: u64 = 2;

pub(crate) struct Grants {
    /// Hides the ids of exports, so that a peer that was given no descriptor cannot guess one.
    mask: u64,
    exports: Slab<Export>,
    holders: Slab<Holder>,
    /// The holders whose access has been withdrawn, until that is proved.
    leaving: Vec<Id>,
    revocations: Option<RevocationTable>,
}

struct Export {
    life: proto::Export<Error>,
    descriptor: Descriptor,
    /// Absent once it has ended.
    memory: Option<Exposed>,
    /// Some handle can still ask for its revocation.
    owned: bool,
}

/// What an export holds of its pool.
pub(crate) struct Exposed {
    pub exposure: Exposure,
    pub mapped: Arc<Mapped>,
    pub keys: Vec<Vec<u8>>,
    pub offer: Option<SharedPool>,
}

/// A peer's key to an export.
struct Holder {
    export: Id,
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
    pub fn new() -> Self {
        Self {
            mask: random_id(),
            exports: Slab::new("exports", 1 << 20),
            holders: Slab::new("holders", RevocationTable::HOLDERS),
            leaving: Vec::new(),
            revocations: None,
        }
    }

    /// Adds an export of `worker`.
    pub fn export(
        &mut self,
        worker: u64,
        (mapped, keys): (&Arc<Mapped>, Vec<Vec<u8>>),
        offer: Option<SharedPool>,
        access: Access,
    ) -> Result<(Id, Descriptor)> {
        let descriptor = Descriptor {
            worker,
            export: self.exports.reserve()?.0 ^ self.mask,
            access,
            location: mapped.pool().location(),
            layout: *mapped.pool().layout(),
        };
        if self.revocations.is_none() && offer.is_some() {
            self.revocations = Some(RevocationTable::new()?);
        }
        let id = self.exports.insert(Export {
            life: proto::Export::default(),
            descriptor: descriptor.clone(),
            memory: Some(Exposed {
                exposure: mapped.pool().expose(),
                mapped: mapped.clone(),
                keys,
                offer,
            }),
            owned: true,
        });
        Ok((id, descriptor))
    }

    /// The native keys, for a plain peer. Nobody will say when that peer has stopped using them.
    pub fn raw_keys(&mut self, id: Id) -> Result<Vec<RegionKey>> {
        let Export { life, memory, .. } = &mut self.exports[id];
        let memory = memory.as_ref().filter(|_| !life.is_revoked());
        let keys = memory.ok_or_else(|| Refusal::Stale.error())?.region_keys();
        life.lose_keys(None);
        Ok(keys)
    }

    pub fn holders_of(&self, id: Id) -> usize {
        self.exports[id].life.holders()
    }

    /// Answers a peer's request for a `key` to the export that a descriptor names.
    pub fn grant(&mut self, connection: Id, key: u64, name: u64) -> Result<(Id, Grant), Refusal> {
        let holder = self.holders.reserve().map_err(|_| Refusal::Overloaded)?;
        let id = Id(name ^ self.mask);
        let export = self.exports.get_mut(id).ok_or(Refusal::Stale)?;
        let memory = export.memory.as_ref().filter(|_| export.life.grant());
        let memory = memory.ok_or(Refusal::Stale)?;
        self.holders.insert(Holder {
            export: id,
            connection,
            key,
            native: Native::Possible,
            is_leaving: false,
            gpu_writes: 0,
        });
        let offer = self.revocations.as_ref().zip(memory.offer.as_ref());
        let grant = Grant {
            descriptor: export.descriptor.clone(),
            regions: memory.region_keys(),
            direct: offer.map(|(revocations, offer)| {
                revocations.admit(holder.0);
                (revocations.handle(), offer.share.clone())
            }),
        };
        Ok((holder, grant))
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
        let export = &self.exports[holder.ok_or(Refusal::Stale)?.export];
        let Descriptor { access, layout, .. } = &export.descriptor;
        if !direction.is_permitted(*access) {
            Err(Refusal::Forbidden)
        } else if !segments.fits(layout.regions(), layout.region_bytes()) {
            Err(Refusal::OutOfRange)
        } else {
            Ok(&export.memory.as_ref().ok_or(Refusal::Stale)?.mapped)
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
    pub fn revoke(&mut self, id: Id) -> Vec<(Id, u64)> {
        if !self.exports[id].life.revoke() {
            return Vec::new();
        }
        let holders = (self.holders).select(|holder| holder.export == id && !holder.is_leaving);
        let dismiss = |holder| {
            self.dismiss(holder);
            (self.holders[holder].connection, self.holders[holder].key)
        };
        holders.into_iter().map(dismiss).collect()
    }

    /// The result of revoking an export, once there is one.
    pub fn revocation(&self, id: Id) -> Option<Result<()>> {
        let result = self.exports[id].life.revocation()?;
        Some(result.map_err(Error::clone))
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
            self.exports[holder.export].life.lose_keys(unproved.clone());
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
            self.exports[holder.export].life.lose_keys(error);
        }
    }

    /// Whether a holder's access is yet to be proved ended.
    #[inline]
    pub fn has_leaving(&self) -> bool {
        !self.leaving.is_empty()
    }

    /// Forgets the holders whose access has provably ended by `turn`, or with `None` by the
    /// destruction of the worker. Returns their exports.
    pub fn sweep(&mut self, turn: Option<u64>) -> Vec<Id> {
        let mut released = Vec::new();
        self.leaving.retain(|&id| {
            let holder = &self.holders[id];
            let has_stopped = match holder.native {
                Native::Possible => false,
                Native::EndsByTurn(last) => turn.is_none_or(|turn| turn >= last),
                Native::EndsByFlush => turn.is_none(),
                Native::Ended => true,
            };
            let is_mapped = |revocations: &RevocationTable| revocations.is_mapped(id.0);
            if !has_stopped
                || holder.gpu_writes > 0
                || self.revocations.as_ref().is_some_and(is_mapped)
            {
                return true;
            }
            released.push(holder.export);
            self.exports[holder.export].life.release();
            self.holders.remove(id);
            false
        });
        released
    }

    /// The worker has been destroyed. Gives up on the holders that are left, and returns every export.
    pub fn end(&mut self, error: &Error) -> Vec<Id> {
        self.leaving.clear();
        self.revocations = None;
        let exports = self.exports.select(|_| true);
        for &id in &exports {
            let life = &mut self.exports[id].life;
            life.revoke();
            while life.holders() > 0 {
                life.lose_keys(Some(error.clone()));
                life.release();
            }
        }
        exports
    }

    /// The last handle to an export has gone.
    pub fn disown(&mut self, id: Id) {
        self.exports[id].owned = false;
    }

    pub fn has_ended(&self, id: Id) -> bool {
        self.exports.get(id).is_some_and(|it| it.life.has_ended())
    }

    /// Takes the memory of an export that has ended, with whether its range may be reused.
    pub fn retire(&mut self, id: Id) -> Option<(Exposed, bool)> {
        let export = &mut self.exports[id];
        let retired = export
            .memory
            .take()
            .zip(Some(export.life.frees_its_range()));
        if !export.owned {
            self.exports.remove(id);
        }
        retired
    }

    fn holder(&self, id: Id) -> Option<&Holder> {
        self.holders.get(id).filter(|holder| !holder.is_leaving)
    }

    fn dismiss(&mut self, id: Id) {
        if !mem::replace(&mut self.holders[id].is_leaving, true) {
            self.revocations.iter().for_each(|table| table.revoke(id.0));
            self.leaving.push(id);
        }
    }
}

impl Exposed {
    fn region_keys(&self) -> Vec<RegionKey> {
        let key = |(region, key): (&Region, &Vec<u8>)| RegionKey {
            address: region.start.addr().get() as u64,
            key: key.clone(),
        };
        let regions = self.mapped.pool().regions().iter();
        regions.zip(&self.keys).map(key).collect()
    }
}
