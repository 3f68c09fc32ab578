//! Exports, keys, gets and puts, and the checks of their bytes and of revocation.
//!
//! The first half of an exported pool is only read. A put claims its blocks in the second half
//! until nothing more of it can land, so the right bytes are always known.

use std::cell::Cell;
use std::ops::Range;
use std::ptr::{self, NonNull};
use std::rc::Rc;

use fake_ucx::control::{self, Transport};
use sim::ledger::assert_idle;

use super::buffers::{Checked, pattern, some_of};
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
    is_claimed: Vec<bool>,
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
        let start = pool.as_raw().next().unwrap().expose_provenance().get();
        let registration = self.processes[process].worker().register(&pool).unwrap();
        let export = registration.export(Access::ReadWrite).unwrap();
        sim::trace!("process {process}: makes export {number}");
        self.exports.push(Exported {
            process,
            descriptor: export.descriptor().clone(),
            handle: Some(export),
            memory: start..start + shape.bytes(),
            is_claimed: vec![false; shape.blocks],
            is_revoking: false,
            at_revocation: None,
        });
    }

    pub fn import(&mut self, process: usize) {
        let Some((link, endpoint)) = self.any_link(process) else {
            return;
        };
        let (peer, may_be_stale) = (self.links[link].peer, sim::one_in(16));
        let is_wanted = |it: &Exported| may_be_stale || (it.process == peer && it.is_live());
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
            let is_owner = world.exports[export].process == peer;
            assert!(is_owner, "another worker's descriptor was imported");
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
        let label = ("a revocation", Role::Other);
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

    pub fn get(&mut self, process: usize) {
        let Some((key, endpoint)) = self.any_key(process) else {
            return;
        };
        let readable = 0..self.shape.blocks as u32 / 2;
        let blocks = some_of(readable.collect(), self.shape.count());
        let expected = self.read_blocks(key.export, &blocks);
        let check = move |bytes: Vec<u8>| assert!(bytes == expected, "a get has the wrong bytes");
        match self.any_lease(process, blocks.len()) {
            Some(lease) => self.get_into(&key, &endpoint, &blocks, lease, check),
            None => {
                let buffer = vec![0; blocks.len() * self.shape.block_bytes];
                self.get_into(&key, &endpoint, &blocks, buffer, check)
            }
        }
    }

    pub fn put(&mut self, process: usize) {
        if let Some((key, endpoint)) = self.any_key(process) {
            self.put_with(&key, &endpoint);
        }
    }

    /// Puts that are called together may share a flush.
    pub fn put_many(&mut self, process: usize) {
        if let Some((key, endpoint)) = self.any_key(process) {
            (0..fastrand::u8(3..7)).for_each(|_| self.put_with(&key, &endpoint));
        }
    }

    /// A get behind a fence sees the put before it.
    pub fn put_and_read_back(&mut self, process: usize) {
        let Some((key, endpoint)) = self.any_key(process).filter(|_| !self.has_direct) else {
            return;
        };
        // They are never released, since the get may outlast the put.
        let blocks = self.claim(key.export, 1);
        if blocks.is_empty() {
            return;
        }
        let bytes = pattern(fastrand::u64(..), self.shape.block_bytes);
        let put = endpoint.put(bytes.clone(), key.key.blocks(&blocks).unwrap());
        let (has_succeeded, was_missed) = (Rc::new(Cell::new(false)), Rc::new(Cell::new(false)));
        let check = {
            let (has_succeeded, was_missed) = (has_succeeded.clone(), was_missed.clone());
            move || assert!(!(has_succeeded.get() && was_missed.get()), "a get passed its fence")
        };
        let (label, after_put) = (("a put", Role::Put(self.links[key.link].peer)), check.clone());
        self.spawn(process, label, put, move |_, result| {
            has_succeeded.set(result.is_ok());
            after_put();
        });
        if endpoint.fence().is_ok() {
            self.get_into(&key, &endpoint, &blocks, vec![0; bytes.len()], move |got| {
                sim::count("get behind a fence succeeded");
                was_missed.set(got != bytes);
                check();
            });
        }
    }

    pub fn put_with(&mut self, key: &Key, endpoint: &Endpoint) {
        let blocks = self.claim(key.export, self.shape.count());
        match self.any_lease(self.links[key.link].process, blocks.len()) {
            _ if blocks.is_empty() => {}
            Some(lease) => self.put_from(key, endpoint, blocks, lease),
            None => {
                let buffer = vec![0; blocks.len() * self.shape.block_bytes];
                self.put_from(key, endpoint, blocks, buffer)
            }
        }
    }

    fn get_into<B: Checked>(
        &mut self,
        key: &Key,
        endpoint: &Endpoint,
        blocks: &[u32],
        buffer: B,
        check: impl FnOnce(Vec<u8>) + 'static,
    ) {
        let (process, leased) = (self.links[key.link].process, buffer.blocks());
        let succeed = self.announce("gets", key, blocks);
        let get = endpoint.get(buffer, key.key.blocks(blocks).unwrap());
        let label = ("a get", Role::Other);
        let job = self.start(process, label, get, move |world, result| match result {
            Ok(buffer) => {
                succeed();
                check(buffer.returned());
            }
            Err(failure) => world.recover(process, failure, |_| ()),
        });
        job.blocks = leased;
    }

    fn put_from<B: Checked>(&mut self, key: &Key, to: &Endpoint, blocks: Vec<u32>, mut buffer: B) {
        let (link, export, leased) = (key.link, key.export, buffer.blocks());
        let (process, peer) = (self.links[link].process, self.links[link].peer);
        let succeed = self.announce("puts", key, &blocks);
        let bytes = pattern(fastrand::u64(..), blocks.len() * self.shape.block_bytes);
        buffer.set(&bytes);
        let put = to.put(buffer, key.key.blocks(&blocks).unwrap());
        let label = ("a put", Role::Put(peer));
        let job = self.start(process, label, put, move |world, result| match result {
            Ok(buffer) => {
                succeed();
                assert!(buffer.returned() == bytes, "a put changed its buffer");
                let has_arrived = world.read_blocks(export, &blocks) == bytes;
                assert!(has_arrived, "a put has succeeded without its bytes");
                world.release(export, &blocks);
            }
            Err(failure) => world.recover(process, failure, move |world| {
                if world.links[link].is_open() {
                    sim::count("failed put settled on an open connection");
                    world.release(export, &blocks);
                }
            }),
        });
        job.blocks = leased;
    }

    /// Traces a transfer that starts now, and returns what to call if it succeeds.
    fn announce(&self, verb: &str, key: &Key, blocks: &[u32]) -> impl FnOnce() + use<> {
        let (Key { link, export, .. }, path) = (key, key.key.path());
        sim::trace!("link {link} {verb} blocks {blocks:?} of export {export}, {path}");
        let (is_revoked, transport) = (self.exports[*export].at_revocation.is_some(), self.transport);
        move || {
            assert!(!is_revoked, "a transfer has succeeded after its export's revocation");
            sim::count(match (path, transport) {
                (Path::Direct, _) => "transfer succeeded: direct",
                (Path::Served, _) => "transfer succeeded: served",
                (Path::Native, Transport::Tcp) => "transfer succeeded: native on tcp",
                (Path::Native, Transport::Rc) => "transfer succeeded: native on rc",
                (Path::Native, Transport::Shm) => "transfer succeeded: native on shm",
            });
        }
    }

    fn any_lease(&mut self, process: usize, count: usize) -> Option<crate::Lease> {
        (count > 0 && !sim::one_in(3)).then(|| self.processes[process].pool.lease(count))?
    }

    /// Up to `count` blocks that no other put can touch.
    fn claim(&mut self, export: usize, count: usize) -> Vec<u32> {
        let is_claimed = &mut self.exports[export].is_claimed;
        let writable = self.shape.blocks as u32 / 2..self.shape.blocks as u32;
        let blocks = some_of(writable.filter(|&id| !is_claimed[id as usize]).collect(), count);
        blocks.iter().for_each(|&id| is_claimed[id as usize] = true);
        blocks
    }

    /// A put has settled, so none of it may be on its way.
    fn release(&mut self, export: usize, blocks: &[u32]) {
        let exported = &mut self.exports[export];
        for &id in blocks {
            let is_in_flight = control::is_put_in_flight(&self.shape.block(exported.memory.start, id));
            assert!(!is_in_flight, "a put has settled while part of it can still land");
            exported.is_claimed[id as usize] = false;
        }
    }

    fn read_blocks(&self, export: usize, blocks: &[u32]) -> Vec<u8> {
        let start = self.exports[export].memory.start;
        let block = |&id: &u32| read(self.shape.block(start, id));
        blocks.iter().map(block).collect::<Vec<_>>().concat()
    }
}
