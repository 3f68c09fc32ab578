//! What NIXL has loaded for a peer: its address and its keys.

use std::collections::HashSet;

use memory::engine::hide_mismatched_loopback;
use memory::{ErrorKind, Result};

use super::RemoteAgent;
use crate::engine::context::Context;
use crate::engine::thread_pool::PoolEndpoints;
use crate::format::envelope::Keys;
use crate::format::serdes::{Entry, RawMetadata};
use crate::info::MemoryKind;
use crate::native::Desc;

/// NIXL cannot unload one key, so a connection's keys are counted until it ends.
const MAX_KEYS: usize = 1 << 18;
const SPARE_KEYS: usize = 1 << 10;

impl RemoteAgent {
    /// # Safety
    ///
    /// A NIXL agent made `address`.
    pub(in crate::engine) unsafe fn open(
        &mut self,
        cx: &Context,
        backend: &str,
        address: &[u8],
    ) -> Result<()> {
        let mut address = address.to_vec();
        let own = cx.info().filter(|_| cx.is_ucx());
        let mismatch = own.and_then(|own| hide_mismatched_loopback(&own.address, &mut address));
        let blob = RawMetadata {
            name: self.alias(),
            addresses: vec![(backend.to_owned(), address)],
            entries: Vec::new(),
        };
        // SAFETY: the caller's promise.
        let loaded = unsafe { cx.native.load(&blob.to_bytes()) };
        loaded
            .map(|made| {
                (self.endpoint, self.pooled) = (made.endpoint, PoolEndpoints::new(made.pooled))
            })
            .and_then(|()| cx.native.make_connection(&self.connection.alias))
            .map_err(|_| self.connection.unreachable(mismatch))
    }

    /// Whether a later connection to the same incarnation of the peer could take this over. One that
    /// has loaded GPU memory is unloaded instead, so that the memory is unmapped.
    pub(in crate::engine) fn is_reusable(&self) -> bool {
        self.connection.incarnation.is_some()
            && self.failure_cause().is_none()
            && self.keys <= SPARE_KEYS
            && self
                .loaded
                .keys()
                .flatten()
                .all(|entry| entry.kind == MemoryKind::Dram)
    }

    /// Loads a pool's keys, and returns what to call each region.
    pub(in crate::engine) fn load_pool(
        &mut self,
        cx: &mut Context,
        keys: &Keys,
    ) -> Result<Box<[(usize, u64)]>> {
        let entries = keys.entries(cx.info().map_or("", |info| &info.backend));
        let spans: Vec<_> = entries.iter().map(|entry| entry.span).collect();
        // SAFETY: `Keys` come from a peer of this crate, over the transport or under a checksum.
        let first = unsafe { self.load(cx, entries) }?;
        let region = |(span, index): (&Desc, u64)| {
            (span.address, first.map_or(span.device, |it| it + index))
        };
        Ok(spans.iter().zip(0..).map(region).collect())
    }

    /// Loads keys, and returns the first of the device numbers that they go by, if not by their own.
    ///
    /// NIXL finds a key by device and address. Given a new key for a range that it knows, it forgets
    /// the whole peer, transfers in flight and all; given an overlapping one, it may use the old.
    /// UCX and LIBFABRIC ignore a remote device number, so each key gets its own.
    ///
    /// # Safety
    ///
    /// The peer's NIXL made the keys.
    pub(in crate::engine) unsafe fn load(
        &mut self,
        cx: &mut Context,
        mut entries: Vec<Entry>,
    ) -> Result<Option<u64>> {
        let is_ucx = cx.is_ucx();
        let renumbers = is_ucx || cx.is_libfabric();
        if !renumbers {
            let mut seen = HashSet::new();
            entries.retain(|entry| seen.insert((entry.kind, entry.span.address, entry.span.len)));
        }
        if let Some(&device) = self.loaded.get(&entries) {
            return Ok(device);
        }
        if self.keys + entries.len() > MAX_KEYS {
            let message =
                format!("a connection loads at most {MAX_KEYS} regions in its life: connect again");
            return Err(self.connection.error(ErrorKind::LimitReached, message));
        }
        let device = renumbers.then(|| cx.next_id());
        cx.serial += entries.len() as u64;
        let clashes = |old: &Entry| {
            entries
                .iter()
                .any(|new| (new.kind, new.span) == (old.kind, old.span) && new.key != old.key)
        };
        if device.is_none() && self.loaded.keys().flatten().any(clashes) {
            return Err(self.connection.error(
                ErrorKind::Stale,
                "the peer has registered this range anew: connect again",
            ));
        }
        self.check(cx);
        if let Some(cause) = self.failure_cause() {
            return Err(self.connection.error(ErrorKind::PeerLost, cause));
        }
        let mut blob = RawMetadata {
            name: self.alias(),
            addresses: Vec::new(),
            entries: entries.clone(),
        };
        for (entry, index) in blob.entries.iter_mut().zip(0..) {
            entry.span.device = device.map_or(entry.span.device, |first| first + index);
        }
        // SAFETY: the caller's promise.
        if unsafe { cx.native.load(&blob.to_bytes()) }.is_err() {
            self.blind = !cx.native.is_loaded(&self.connection.alias);
            self.faulty = true;
            return Err(self
                .connection
                .error(ErrorKind::PeerLost, "could not load the peer's keys"));
        }
        if is_ucx && self.target.is_none() {
            self.target = blob.entries.first().map(|entry| (entry.kind, entry.span));
        }
        self.keys += entries.len();
        self.loaded.insert(entries, device);
        Ok(device)
    }

    /// What to call the loaded range that holds `len` bytes at `address`, the newest first.
    pub(in crate::engine) fn find(
        &self,
        kind: MemoryKind,
        address: usize,
        len: usize,
    ) -> Option<(usize, u64)> {
        let end = address.checked_add(len)?;
        let covers = |entry: &Entry| {
            entry.kind == kind
                && entry.span.address <= address
                && end <= entry.span.address + entry.span.len
        };
        let found = self.loaded.iter().filter_map(|(entries, device)| {
            let index = entries.iter().position(covers)?;
            Some(device.map_or(entries[index].span.device, |first| first + index as u64))
        });
        Some((address, found.max()?))
    }

    /// # Safety
    ///
    /// Every transfer with this agent has settled, and its requests and views are released.
    pub(in crate::engine) unsafe fn unload(mut self, cx: &Context) {
        self.release_probe(cx);
        // SAFETY: the caller's promise.
        unsafe {
            if !self.blind {
                self.pooled.release();
            }
            match &self.storage {
                Some(store) => {
                    cx.native
                        .deregister(store.kind, &[store.span], Some(&store.options))
                }
                None if cx.is_libfabric() => {}
                None => cx.native.invalidate(&self.connection.alias),
            }
        }
    }

    fn alias(&self) -> String {
        self.connection.alias.to_string_lossy().into_owned()
    }
}
