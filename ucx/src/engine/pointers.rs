//! The native side of a key, lent out: its handles and its addresses here.

use std::ptr::NonNull;

use memory::{Error, ErrorKind, Result};

use super::slab::Id;
use super::state::State;
use crate::native::Rkey;

impl State {
    /// Each region's address and key.
    pub fn native_keys(&self, id: Id) -> Result<&[(u64, Rkey)]> {
        let text = "the key has no native form: import it with Path::Native";
        match &self.admit_key(id)?.native[..] {
            [] => Err(Error::new(ErrorKind::Unsupported, text)),
            keys => Ok(keys),
        }
    }

    /// Where each of a key's `regions` is mapped. It counts as a user of the key until unpinned.
    pub fn pin_mapping(
        &mut self,
        connection: Id,
        id: Id,
        regions: usize,
    ) -> Result<Vec<NonNull<u8>>> {
        let key = self.admit_key(id)?;
        if key.connection != connection {
            let text = "the key was imported on another endpoint";
            return Err(Error::new(ErrorKind::Stale, text));
        }
        let start = |region: usize| match (&key.direct, key.native.get(region)) {
            // UCX would map a device's memory, and never unmap it.
            _ if key.on_gpu => None,
            (Some(direct), _) => direct.region(region),
            (None, Some((address, key))) => key.mapped(*address),
            (None, None) => None,
        };
        let Some(starts) = (0..regions).map(start).collect() else {
            let text = "the key's memory cannot be mapped into this process";
            return Err(Error::new(ErrorKind::Unsupported, text));
        };
        self.keys[id].life.acquire();
        Ok(starts)
    }

    pub fn unpin_mapping(&mut self, id: Id) {
        self.keys[id].life.release();
        self.tidy_key(id);
    }
}
