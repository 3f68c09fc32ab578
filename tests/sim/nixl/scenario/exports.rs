//! Exporting, importing and revoking.

use sim::{count, one_in};

use super::World;
use super::connections::Connection;
use super::operations::{Wait, timeout};
use super::pools::{BLOCKS, Memory};
use crate::{Access, Descriptor, Export};

/// The blocks at the start of an exported pool, which are only read.
pub(super) const READ_BLOCKS: u32 = 6;

/// An export of a pool of its own.
pub(super) struct Offer {
    pub(super) process: usize,
    pub(super) export: Option<Export>,
    descriptor: Descriptor,
    pub(super) memory: Memory,
    /// Its owner has begun to revoke it.
    pub(super) is_revoked: bool,
    /// The blocks from here on have been given to no write.
    unwritten: u32,
}

impl Offer {
    /// Blocks that no other write has, if there are enough.
    pub(super) fn take_blocks(&mut self, count: u32) -> Option<Vec<u32>> {
        let ids = self.unwritten..self.unwritten + count;
        self.unwritten = ids.end;
        (ids.end as usize <= BLOCKS).then(|| ids.rev().collect())
    }
}

/// The byte that fills one of the blocks that are only read.
pub(super) fn content(offer: usize, block: u32) -> u8 {
    ((offer * READ_BLOCKS as usize + block as usize) % 250 + 1) as u8
}

impl World {
    fn export(&mut self, id: usize) -> Option<usize> {
        let process = Some(&self.processes[id]).filter(|process| process.can_act())?;
        let ((memory, pool), offer) = (Memory::new(self.shape), self.offers.len());
        for block in 0..READ_BLOCKS {
            pool.lease(&[block]).unwrap().fill(content(offer, block));
        }
        let access = if one_in(8) {
            Access::Read
        } else {
            Access::ReadWrite
        };
        let registration = process.agent.as_ref()?.register(&pool).ok()?;
        let export = registration.export(access).ok()?;
        self.offers.push(Offer {
            process: id,
            descriptor: export.descriptor().clone(),
            export: Some(export),
            memory,
            is_revoked: false,
            unwritten: READ_BLOCKS,
        });
        Some(offer)
    }

    /// The newest export of a process that it has not revoked, or now and then any.
    pub(super) fn offer(&self, id: usize) -> Option<usize> {
        let any = one_in(20);
        (self.offers.iter()).rposition(|each| each.process == id && (any || !each.is_revoked))
    }

    pub(super) fn import(&mut self, connection: usize) {
        let Connection { process, other, .. } = self.connections[connection];
        let offer = self.offer(other);
        let offer =
            offer.filter(|&offer| (self.offers[offer].unwritten as usize) < BLOCKS && !one_in(8));
        let Some(offer) = offer.or_else(|| self.export(other)) else {
            return;
        };
        let mut import = self.peer(connection).import(&self.offers[offer].descriptor);
        let limit = timeout();
        if let Some(limit) = limit {
            import = import.timeout(limit);
        }
        let then = move |world: &mut World, result| match result {
            Ok(key) => world.connections[connection].keys.push((offer, key)),
            Err(error) => world.check_error(process, other, &error),
        };
        self.start(
            process,
            other,
            "import",
            Wait::Bounded.unless(limit),
            import,
            then,
        );
    }

    pub(super) fn revoke(&mut self, id: usize) {
        let Some(offer) = self.offer(id) else { return };
        let Some(export) = &self.offers[offer].export else {
            return;
        };
        let (mut revoke, limit) = (export.revoke(), timeout());
        if let Some(limit) = limit {
            revoke = revoke.timeout(limit);
        }
        self.offers[offer].is_revoked = true;
        let then = move |world: &mut World, result: crate::Result<()>| {
            if result.is_ok() {
                count("revocations that succeeded");
                (world.offers[offer].memory).reserve("a revocation has succeeded");
            }
        };
        self.start(
            id,
            id,
            "revocation",
            Wait::Proof.unless(limit),
            revoke,
            then,
        );
    }
}
