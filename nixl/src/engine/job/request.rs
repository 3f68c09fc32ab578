//! Builds the native request for a transfer's next chunk.

use memory::Result;
use memory::engine::{RawPool, Segment, Segments};

use super::backlog::{Backlog, FEW_REGIONS};
use super::{CHUNK_BYTES, CHUNK_DESCRIPTORS, Client, Job, RegistrationGuard, SMALL, WINDOW};
use crate::engine::bounce::Bounce;
use crate::engine::context::Context;
use crate::engine::registry;
use crate::engine::remote_agent::RemoteAgent;
use crate::engine::thread_pool::fill_for_pool;
use crate::format::envelope::place;
use crate::info::MemoryKind;
use crate::native::{Desc, Direction, Request};
use crate::queues::Key;

impl Job {
    #[inline(never)]
    pub(super) fn next_request(
        &mut self,
        cx: &mut Context,
        remote_agent: &RemoteAgent,
    ) -> Result<(Request, usize, usize)> {
        let range = self.posted..self.len();
        let far = RemoteSide {
            remote_agent,
            key: &self.key,
            direction: self.direction,
            segments: self.remote.segments(range.clone()),
            backlog: Some(&mut self.backlog),
        };
        let slot = || self.flights.iter().position(Option::is_none);
        match &mut self.client {
            Client::Peer {
                source: (pool, selection),
                hold: RegistrationGuard::Copied { bounces, .. },
                ..
            } => {
                let segments = selection.segments(range.clone());
                let source = segments.map(|it| (pool.address(it), it.len));
                // SAFETY: the slot's last request has ended, and the pool is on the host.
                unsafe { far.request_for_copy(cx, bounces, slot(), source, range.len()) }
            }
            Client::Peer {
                source: (pool, selection),
                ..
            } => far.request_for_pool(cx, pool, selection.segments(range)),
            Client::Caller(_, in_flight, RegistrationGuard::Copied { bounces, .. }) => {
                let buffer = in_flight.buffer();
                let source =
                    (buffer.segments(range.clone())).map(|it| (buffer.address(it), it.len));
                // SAFETY: the slot's last request has ended, and the job owns the buffer.
                unsafe { far.request_for_copy(cx, bounces, slot(), source, range.len()) }
            }
            Client::Caller(_, in_flight, RegistrationGuard::Loose { first, .. }) => {
                let buffer = in_flight.buffer();
                let locate = |it: Segment| (buffer.address(it), *first + it.region as u64);
                far.request(cx, (MemoryKind::Dram, 1), buffer.segments(range), locate)
            }
            Client::Caller(_, in_flight, _) => {
                let (pool, selection) = in_flight.buffer().lease().expect("any other is loose");
                far.request_for_pool(cx, pool, selection.segments(range))
            }
        }
    }
}

/// The far side of what is left of a transfer.
pub(in crate::engine) struct RemoteSide<'a> {
    pub(in crate::engine) remote_agent: &'a RemoteAgent,
    pub(in crate::engine) key: &'a Key,
    pub(in crate::engine) direction: Direction,
    pub(in crate::engine) segments: Segments<'a>,
    /// `None` if the bytes must go in their order.
    pub(in crate::engine) backlog: Option<&'a mut Backlog>,
}

impl<'a> RemoteSide<'a> {
    #[inline]
    pub(in crate::engine) fn request_for_pool(
        self,
        cx: &mut Context,
        pool: &RawPool,
        near: Segments<'a>,
    ) -> Result<(Request, usize, usize)> {
        let locate = |it: Segment| (pool.address(it), registry::device(pool, it.region));
        let memory = (place(pool.location()).0, pool.regions().len());
        self.request(cx, memory, near, locate)
    }

    /// Makes a request that sends a copy of the start of `source`, which has `left` bytes.
    ///
    /// # Safety
    ///
    /// As for `Bounce::fill`, on the bounce buffer of `slot`.
    #[cold]
    unsafe fn request_for_copy(
        self,
        cx: &mut Context,
        bounces: &mut [Option<Bounce>; WINDOW],
        slot: Option<usize>,
        source: impl Iterator<Item = (*mut u8, usize)>,
        left: usize,
    ) -> Result<(Request, usize, usize)> {
        let len = left.min(Bounce::MAX_BYTES);
        let bounce = match &mut bounces[slot.expect("the request has a slot")] {
            Some(bounce) => bounce,
            unused => {
                let device = cx.next_id();
                unused.insert(cx.bounces.take(&cx.native, len, device)?)
            }
        };
        let (Bounce { pool, span }, backlog) = (&*bounce, None);
        let locate = |segment| (pool.address(segment), span.device);
        let far = RemoteSide { backlog, ..self };
        let made = far.request(cx, (MemoryKind::Dram, 1), Segments::flat(0..len), locate)?;
        // SAFETY: the caller's promise.
        unsafe { bounce.fill(source, made.1) };
        Ok(made)
    }

    /// Makes a request for the next chunk of local memory that has this kind and so many regions,
    /// and counts its bytes and descriptors.
    #[inline]
    pub(super) fn request(
        self,
        cx: &mut Context,
        (kind, regions): (MemoryKind, usize),
        near: Segments<'a>,
        locate: impl Fn(Segment) -> (*mut u8, u64),
    ) -> Result<(Request, usize, usize)> {
        // A GPU copies after the post has returned, and is slowed by small pieces.
        let on_device = (kind, self.key.kind) == (MemoryKind::Vram, MemoryKind::Vram)
            && self.key.transport.is_one_sided();
        let store = self.remote_agent.storage.as_ref();
        let queue = store.map(|store| cx.storage_queues[store.backend]);
        // An object moves in one request.
        let room = if on_device || self.key.kind == MemoryKind::Object {
            usize::MAX
        } else {
            queue.map_or(CHUNK_BYTES, |queue| queue.bytes)
        };
        let descriptors = queue.map_or(CHUNK_DESCRIPTORS, |queue| queue.descriptors);
        let (local, remote) = cx.lists.cleared(kind, self.key.kind);
        let (mut bytes, mut count) = (0, 0);
        let describe = |(near, far): (Segment, Segment)| {
            let ((here, near_device), (there, device)) =
                (locate(near), self.key.regions[far.region]);
            let near = Desc {
                address: here.expose_provenance(),
                len: near.len,
                device: near_device,
            };
            let address = there + far.offset;
            (
                near,
                Desc {
                    address,
                    device,
                    ..near
                },
            )
        };
        let (pieces, remote_regions) = (near.pair(self.segments), self.key.regions.len());
        match self.backlog {
            Some(backlog) if regions.max(remote_regions) > FEW_REGIONS => {
                let limits = (room, descriptors);
                for (near, far) in backlog.take(pieces.map(describe), limits, remote_regions) {
                    local.push(near).and(remote.push(far))?;
                    bytes += near.len;
                    count += 1;
                }
            }
            _ => {
                for piece in pieces {
                    let (near, far) = describe(piece);
                    let len = near.len.min(room - bytes);
                    local.push(Desc { len, ..near })?;
                    remote.push(Desc { len, ..far })?;
                    bytes += len;
                    count += 1;
                    if bytes == room || count == descriptors {
                        break;
                    }
                }
            }
        }
        if self.remote_agent.pooled.is_ready()
            && bytes > SMALL
            && (kind, self.key.kind) == (MemoryKind::Dram, MemoryKind::Dram)
            && let (Some(network), Some(target)) = (&cx.network, self.remote_agent.pool_target())
        {
            count = fill_for_pool((local, remote), (network.probe_buffer, target), count)?;
        }
        let options = match store {
            Some(store) => Some(&store.options),
            None => Context::options(&cx.network),
        };
        let alias = &self.remote_agent.connection.alias;
        let request = (cx.native).request(self.direction, local, remote, alias, options)?;
        Ok((request, bytes, count))
    }
}
