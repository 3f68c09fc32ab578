//! Reads that UCX would emulate, done as pulls into scratch memory and copied from there.
//!
//! An emulated READ aborts its owner if the reader dies, and a pull needs an exposed destination.
//! A pull into small pieces goes this way too, so that the owner can send many in one message.
//! The caller's buffer never reaches NIXL or the peer, so it comes back at once after a failure.
//! A GPU lease is read into host memory first, and is held only for the GPU's copy from there.

use std::collections::VecDeque;
use std::mem;
use std::ops::Range;
use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

use memory::cuda::Gpu;
use memory::cuda::engine::RawCopy;
use memory::engine::wire::Writer;
use memory::engine::{Copier, RawBuffer, RawPool, Selection, into_raw, raw_pool, zeroed};
use memory::{Layout, Location, Pool, Result};

use super::pull::EVENT_POLL;
use super::{Connection, earlier};
use crate::completions::Ticket;

use crate::engine::context::Context;
use crate::queues::Key;

const SLOTS: usize = 8;
/// Each chunk costs several small messages. The simulator's reads are small, and must still have several.
const SLOT_BYTES: usize = if cfg!(sim) { 256 << 10 } else { 1 << 20 };

#[derive(Default)]
pub(super) struct Stage {
    pub(super) reads: VecDeque<Read>,
    /// Made for the first read, and kept until the peer has let go of it.
    pool: Option<RawPool>,
    slots: [Option<Chunk>; SLOTS],
}

pub(super) struct Read {
    pub(super) ticket: Ticket,
    /// The runs of a list share their ticket, so chunks go by this.
    id: u64,
    /// Host memory: the caller's, unless that is in `lease` or `upload`.
    buffer: RawBuffer,
    lease: Option<(Gpu, RawBuffer)>,
    upload: Option<RawCopy>,
    key: Arc<Key>,
    remote: Selection,
    /// The bytes that have been asked for, and those that have been copied.
    asked: usize,
    copied: usize,
}

/// A pull that may still write its slot, even if its read has failed.
struct Chunk {
    pull: u64,
    read: u64,
    bytes: Range<usize>,
}

impl Stage {
    /// For an agent that is being destroyed: the scratch memory may yet be written.
    pub(super) fn abandon(&self) {
        if let (Some(pool), true) = (&self.pool, self.slots.iter().any(Option::is_some)) {
            drop(pool.expose());
        }
    }

    /// The peer can write the scratch memory no more.
    pub(super) fn release(&mut self, cx: &mut Context) {
        self.slots = Default::default();
        if let Some(pool) = self.pool.take() {
            cx.registry.drop_handle(pool.id());
            cx.release_pool(pool.id());
        }
    }

    fn pool(&mut self, cx: &mut Context) -> Result<RawPool> {
        if let Some(pool) = &self.pool {
            return Ok(pool.clone());
        }
        let pool = raw_pool(&Pool::new(Layout::paged(1, SLOTS * SLOT_BYTES))?).clone();
        cx.register(&pool)?;
        Ok(self.pool.insert(pool).clone())
    }
}

impl Connection {
    /// Whether a read into `buffer` is to go through scratch memory.
    #[inline]
    pub(super) fn stages(cx: &Context, buffer: &RawBuffer, key: &Key) -> bool {
        key.guarded && {
            let domains = cx.registry.domains(buffer);
            !key.transport_with(buffer.location(), domains)
                .is_one_sided()
        }
    }

    /// The read has been admitted, and its buffer is writable.
    pub(super) fn start_staged(
        &mut self,
        cx: &mut Context,
        ticket: Ticket,
        buffer: RawBuffer,
        key: Arc<Key>,
        remote: Selection,
    ) {
        let (buffer, lease) = match buffer.location() {
            Location::Cuda(ordinal) if !remote.is_empty() => {
                let host = zeroed::<u8>(buffer.len(), "to stage GPU memory");
                match host.and_then(|host| Ok((into_raw(host), Gpu::new(ordinal)?))) {
                    Ok((host, gpu)) => (host, Some((gpu, buffer))),
                    Err(error) => return cx.refuse(ticket, error, buffer),
                }
            }
            _ => (buffer, None),
        };
        let read = Read {
            ticket,
            id: cx.next_id(),
            buffer,
            lease,
            upload: None,
            key,
            remote,
            asked: 0,
            copied: 0,
        };
        if read.remote.is_empty() {
            return self.finish_read(cx, read);
        }
        self.stage.reads.push_back(read);
        self.fill_slots(cx);
    }

    /// Asks for a chunk for each free slot, the oldest read's first.
    fn fill_slots(&mut self, cx: &mut Context) {
        let mut index = 0;
        while let Some(slot) = self.stage.slots.iter().position(Option::is_none)
            && let Some(read) = self.stage.reads.get(index)
        {
            let asked = if cx.calls.error(read.ticket).is_none() && read.asked < read.remote.len() {
                self.ask(cx, index, slot)
            } else {
                Ok(false)
            };
            if let Err(error) = &asked {
                cx.calls.fail(self.stage.reads[index].ticket, error);
                cx.dirty = true;
            }
            index += usize::from(!matches!(asked, Ok(true)));
        }
    }

    /// Returns false if the buffer still waits for a CUDA event.
    fn ask(&mut self, cx: &mut Context, index: usize, slot: usize) -> Result<bool> {
        let pool = self.stage.pool(cx)?;
        let read = &self.stage.reads[index];
        let own = read.lease.as_ref().map_or(&read.buffer, |(_, lease)| lease);
        if !own.is_ready()? {
            return Ok(false);
        }
        let bytes = read.asked..read.remote.len().min(read.asked + SLOT_BYTES);
        let start = slot * SLOT_BYTES;
        cx.selections.clear();
        let writer = &mut Writer::new(&mut cx.selections);
        read.remote.encode(bytes.clone(), writer);
        pool.geometry()
            .all()?
            .encode(start..start + bytes.len(), writer);
        let key = read.key.id.expect("only a granted key is guarded");
        let pull = self.send_pull(cx, key, &pool)?;
        // The stage's own handle keeps the pool registered.
        cx.release_pool(pool.id());
        let read = &mut self.stage.reads[index];
        read.asked = bytes.end;
        self.stage.slots[slot] = Some(Chunk {
            pull,
            read: read.id,
            bytes,
        });
        Ok(true)
    }

    /// The owner has ended the pull `id`, which may be a chunk's.
    pub(super) fn on_chunk(&mut self, cx: &mut Context, id: u64, result: Result<()>) {
        let Stage { reads, pool, slots } = &mut self.stage;
        let found = slots
            .iter_mut()
            .enumerate()
            .find_map(|(slot, chunk)| Some((slot, chunk.take_if(|chunk| chunk.pull == id)?)));
        let (Some((slot, chunk)), Some(pool)) = (found, pool) else {
            return;
        };
        if let Some(index) = reads.iter().position(|read| read.id == chunk.read) {
            let read = &mut reads[index];
            match &result {
                Ok(()) => {
                    let scratch = pool.regions()[0].start.as_ptr();
                    let copier = Copier::new(read.remote.len());
                    let mut offset = slot * SLOT_BYTES;
                    for segment in read.buffer.segments(chunk.bytes) {
                        let target = read.buffer.address(segment);
                        // SAFETY: the segments add up to a slot at most, which the owner has
                        // finished with. The read owns its buffer, which is writable host memory.
                        unsafe { copier.copy(target, scratch.add(offset), segment.len) };
                        offset += segment.len;
                        read.copied += segment.len;
                    }
                }
                Err(error) => cx.calls.fail(read.ticket, error),
            }
            let is_whole = read.copied == read.remote.len();
            let is_wanted = cx.calls.error(read.ticket).is_none();
            if let Some((gpu, lease)) = read.lease.take_if(|_| is_whole && is_wanted) {
                let host = mem::replace(&mut read.buffer, into_raw(Vec::<u8>::new()));
                // SAFETY: a read's buffer is writable.
                read.upload = Some(unsafe { RawCopy::start(&gpu, host, lease) });
                cx.dirty = true;
            } else if (result.is_err() || is_whole)
                && let Some(read) = reads.remove(index)
            {
                self.finish_read(cx, read);
            }
        }
        self.fill_slots(cx);
    }

    pub(super) fn tick_reads(&mut self, cx: &mut Context) -> Option<Instant> {
        let (mut next, mut index) = (None, 0);
        while let Some(read) = self.stage.reads.get_mut(index) {
            let peer = Some(&*self.remote_agent.connection.name);
            next = earlier(next, cx.expire(read.ticket, peer, "transfer"));
            if let Some(upload) = &read.upload {
                let ticket = read.ticket;
                if let Some((result, [_, lease])) = upload.poll(Waker::noop()) {
                    self.stage.reads.remove(index);
                    self.settle(cx, ticket, result, lease);
                } else {
                    cx.report(ticket, read.remote.len());
                    next = earlier(next, Some(cx.now + EVENT_POLL));
                    index += 1;
                }
            } else if cx.calls.error(read.ticket).is_none() {
                if read.asked == 0 && read.lease.is_some() {
                    next = earlier(next, Some(cx.now + EVENT_POLL));
                }
                index += 1;
            } else if let Some(read) = self.stage.reads.remove(index) {
                self.finish_read(cx, read);
            }
        }
        self.fill_slots(cx);
        next
    }

    fn finish_read(&mut self, cx: &mut Context, read: Read) {
        let Read { ticket, buffer, .. } = read;
        let error = cx.calls.error(ticket).cloned();
        let unfinished = error.filter(|_| read.copied < buffer.len() || read.lease.is_some());
        let buffer = read.lease.map_or(buffer, |(_, lease)| lease);
        self.settle(cx, ticket, unfinished.map_or(Ok(()), Err), buffer);
    }
}
