//! Exports and keys, and the checks of revocation.
//!
//! The first half of an exported pool is only read. A put claims its blocks in the second half
//! until nothing more of it can land, so the right bytes are always known.

use std::ops::Range;
use std::ptr::{self, NonNull};
use std::time::Duration;

use fake_ucx::control;
use sim::clock::now;
use sim::ledger::assert_idle;

use super::buffers::{pattern, some_of};
use super::jobs::Role;
use super::world::{World, one_of, pick};
use crate::{Access, Descriptor, Endpoint, Export, Exposed, Memory, Path, Pool, RemoteKey};

pub struct Exported {
    pub process: usize,
    /// Absent once its process has dropped it.
    pub handle: Option<Export>,
    descriptor: Descriptor,
    /// It stays readable for the whole seed.
    memory: Range<usize>,
    /// The link of the put that has each block, and when it began.
    claims: Vec<Option<(usize, Duration)>>,
    is_revoking: bool,
    /// What the memory held when a revocation succeeded.
    at_revocation: Option<Vec<u8>>,
}

#[derive(Clone)]
pub struct Key {
    pub link: usize,
    pub export: usize,
    pub key: RemoteKey,
}

/// Memory that is never really freed, so that a late access fails a check and crashes nothing.
struct Watched(&'static mut [u8]);

// SAFETY: the slice is this value's alone.
unsafe impl Memory for Watched {
    fn bytes(&mut self) -> NonNull<[u8]> {
        NonNull::from(&mut *self.0)
    }
}

impl Drop for Watched {
    fn drop(&mut self) {
        let start = self.0.as_ptr().addr();
        assert_idle(start, self.0.len(), "an exported pool was freed");
        control::forbid(start..start + self.0.len(), "its pool was freed");
        sim::count("exported pool freed");
    }
}

fn read(range: Range<usize>) -> Vec<u8> {
    let bytes = ptr::slice_from_raw_parts(ptr::with_exposed_provenance(range.start), range.len());
    // SAFETY: exported memory is never freed, and nothing writes it during this copy.
    unsafe { &*bytes }.to_vec()
}

impl Exported {
    pub fn is_revoked(&self) -> bool {
        self.at_revocation.is_some()
    }

    fn is_live(&self) -> bool {
        self.handle.is_some() && !self.is_revoking
    }

    pub fn check_unchanged(&self) {
        if let Some(before) = &self.at_revocation {
            let is_same = *before == read(self.memory.clone());
            assert!(is_same, "a pool was written after its revocation had succeeded");
        }
    }
}

impl World {
    pub fn export(&mut self, process: usize) {
        let is_live = |it: &&Exported| it.process == process && it.is_live();
        if self.exports.iter().filter(is_live).count() >= 2 {
            return;
        }
        let (shape, number) = (self.shape, self.exports.len());
        let pool: Pool<Exposed> = if self.has_direct && fastrand::bool() {
            let pool = Pool::exposed(shape.layout()).unwrap();
            std::mem::forget(pool.clone());
            pool
        } else {
            let memory = Watched(vec![0; shape.bytes()].leak());
            Pool::from_memory(shape.layout(), vec![memory]).unwrap()
        };
        let bytes = pattern(1 << 32 | number as u64, shape.bytes());
        pool.lease_all().unwrap().write(0, &bytes).unwrap();
        let start = pool.as_raw().next().unwrap().as_ptr().expose_provenance();
        let registration = self.processes[process].worker().register(&pool).unwrap();
        let export = registration.export(Access::ReadWrite).unwrap();
        sim::trace!("process {process}: makes export {number}");
        self.exports.push(Exported {
            process,
            descriptor: export.descriptor().clone(),
            handle: Some(export),
            memory: start..start + shape.bytes(),
            claims: vec![None; shape.blocks],
            is_revoking: false,
            at_revocation: None,
        });
    }

    pub fn import(&mut self, process: usize) {
        let Some((link, endpoint)) = self.any_link(process) else {
            return;
        };
        let (peer, may_be_stale) = (self.links[link].peer, sim::one_in(16));
        let is_shared = self.context.is_some();
        let is_peers = move |it: &Exported| is_shared || it.process == peer;
        let is_wanted = |it: &Exported| may_be_stale || (is_peers(it) && it.is_live());
        let Some(export) = pick(&self.exports, is_wanted) else {
            return;
        };
        let path = one_of([None, Some(Path::Native), Some(Path::Native), Some(Path::Served)]);
        sim::trace!("process {process}: wants export {export} on link {link}, by {path:?}");
        let mut import = endpoint.import(&self.exports[export].descriptor);
        if let Some(path) = path {
            import = import.path(path);
        }
        let label = ("an import", Role::Other);
        self.start(process, label, import, move |world, result| {
            let key = match result {
                Ok(key) => key,
                Err(error) => return world.failed(&error),
            };
            let exported = &world.exports[export];
            assert!(is_peers(exported), "another context's descriptor was imported");
            if exported.process != peer {
                sim::count("imported through another worker");
            }
            let keys = &mut world.processes[process].keys;
            keys.push(Key { link, export, key });
            if keys.len() > 4 {
                keys.remove(0);
            }
        });
    }

    pub fn revoke(&mut self, process: usize) {
        let is_own = |it: &Exported| it.process == process && it.handle.is_some();
        if let Some(export) = pick(&self.exports, is_own) {
            self.revoke_export(export);
        }
    }

    pub fn revoke_export(&mut self, export: usize) {
        let exported = &mut self.exports[export];
        let Some(handle) = &exported.handle else { return };
        let (process, holders, revoke) = (exported.process, handle.holders(), handle.revoke());
        sim::trace!("process {process}: revokes export {export}");
        exported.is_revoking = true;
        let label = ("a revocation", Role::Revoke);
        self.start(process, label, revoke, move |world, result| {
            if let Err(error) = result {
                if error.kind() == crate::ErrorKind::PeerLost {
                    sim::count("revocation could not be proved");
                }
                return world.failed(&error);
            }
            sim::trace!("  export {export} is revoked");
            if holders > 0 {
                sim::count("revocation from holders succeeded");
            }
            let exported = &mut world.exports[export];
            let has_holder = control::has_working_key(&exported.memory);
            assert!(!has_holder, "a revocation has succeeded while a holder's key works");
            exported.check_unchanged();
            exported.at_revocation = Some(read(exported.memory.clone()));
            control::forbid(exported.memory.clone(), "its revocation had succeeded");
        });
    }

    /// A key of the process, which now and then is one that has ended.
    pub fn any_key(&self, process: usize) -> Option<(Key, Endpoint)> {
        let (keys, may_be_stale) = (&self.processes[process].keys, sim::one_in(8));
        let is_sound = |it: &Key| !self.links[it.link].is_lost && self.exports[it.export].is_live();
        let key = &keys[pick(keys, |it| may_be_stale || is_sound(it))?];
        Some((key.clone(), self.links[key.link].endpoint.clone()?))
    }

    /// Up to `count` blocks that no other put can touch.
    pub fn claim(&mut self, key: &Key, count: usize) -> Vec<u32> {
        let claims = &mut self.exports[key.export].claims;
        let writable = self.shape.blocks as u32 / 2..self.shape.blocks as u32;
        let blocks = some_of(writable.filter(|&id| claims[id as usize].is_none()).collect(), count);
        for &id in &blocks {
 claims[id as usize] = Some((key.link, now()));
}
        blocks
    }

    /// A put has settled, so none of it may be on its way.
    pub fn release(&mut self, export: usize, blocks: &[u32]) {
        let exported = &mut self.exports[export];
        for &id in blocks {
            let is_in_flight = control::is_put_in_flight(&self.shape.block(exported.memory.start, id));
            assert!(!is_in_flight, "a put has settled while part of it can still land");
            exported.claims[id as usize] = None;
        }
    }

    /// A flush that began at `time` has succeeded, so no earlier put on its link is on its way.
    pub fn check_flushed(&self, link: usize, time: Duration) {
        for exported in &self.exports {
            for (id, claim) in (0..).zip(&exported.claims) {
                let block = self.shape.block(exported.memory.start, id);
                let is_earlier = claim.is_some_and(|it| it.0 == link && it.1 < time);
                let is_passed = is_earlier && control::is_put_in_flight(&block);
                assert!(!is_passed, "a flush has succeeded before an earlier put had landed");
            }
        }
    }

    pub fn read_blocks(&self, export: usize, blocks: &[u32]) -> Vec<u8> {
        let start = self.exports[export].memory.start;
        let block = |&id: &u32| read(self.shape.block(start, id));
        blocks.iter().map(block).collect::<Vec<_>>().concat()
    }
}
