//! Gets and puts, and the checks of their bytes.

use std::cell::Cell;
use std::rc::Rc;

use fake_ucx::control::Transport;

use super::buffers::{Checked, pattern, some_of};
use super::exports::Key;
use super::jobs::Role;
use super::world::World;
use crate::{Endpoint, Path};

impl World {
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
            self.put_with(&key, &endpoint, self.shape.count());
        }
    }

    /// Puts that are called together may share a flush.
    pub fn put_many(&mut self, process: usize) {
        if let Some((key, endpoint)) = self.any_key(process) {
            (0..fastrand::u8(3..7)).for_each(|_| self.put_with(&key, &endpoint, self.shape.count()));
        }
    }

    /// A get behind a fence sees the put before it.
    pub fn put_and_read_back(&mut self, process: usize) {
        let Some((key, endpoint)) = self.any_key(process).filter(|_| !self.has_direct) else {
            return;
        };
        // They are never released, since the get may outlast the put.
        let blocks = self.claim(&key, 1);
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

    pub fn put_with(&mut self, key: &Key, endpoint: &Endpoint, count: usize) {
        let blocks = self.claim(key, count);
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
        let label = ("a get", Role::Get);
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
        let (is_revoked, transport) = (self.exports[*export].is_revoked(), self.transport);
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
}
