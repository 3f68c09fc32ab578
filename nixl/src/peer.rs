//! A connection to another agent.

use std::ffi::CStr;
use std::sync::Arc;

use bytes::Bytes;
use memory::engine::Selection;
use memory::{Buffer, BufferMut, Error, ErrorKind, ExposedBuffer, Layout, Location, Result};

use crate::connection_info::ConnectionInfo;
use crate::driver::Running;
use crate::format::envelope::Descriptor;
use crate::format::serdes::RawMetadata;
use crate::info::Transport;
use crate::native::Direction;
use crate::operation::{Completion, Lost, Transfer};
use crate::queues::{Key, Op, Token, TransferKind};
use crate::remote::{RemoteBlocks, RemoteKey};

/// A connection to one incarnation of another agent.
///
/// Its first error ends it, and every later call reports that error: connect again. Dropping the
/// last clone of what a connect gave [closes](Self::close) it, for both sides, without waiting.
///
/// A buffer is a lease of a registered pool, or any other [`Buffer`], which is registered for
/// the one transfer. Its length must be that of the remote blocks. Transfers that are under way
/// together land in no particular order.
#[derive(Clone)]
pub struct Peer(Arc<PeerInner>);

struct PeerInner {
    backend: String,
    connection: Arc<ConnectionInfo>,
    /// `None` for one from a notification, which does not close the connection when dropped.
    _token: Option<Token>,
    running: Arc<Running>,
}

impl Peer {
    pub(crate) fn new(
        running: Arc<Running>,
        connection: Arc<ConnectionInfo>,
        token: Option<Token>,
        backend: String,
    ) -> Self {
        Self(Arc::new(PeerInner {
            backend,
            connection,
            _token: token,
            running,
        }))
    }

    /// The peer's name.
    pub fn name(&self) -> &str {
        &self.0.connection.name
    }

    /// The peer's [`incarnation`](crate::Metadata::incarnation), unless it is a plain NIXL agent.
    pub fn incarnation(&self) -> Option<u64> {
        self.0.connection.incarnation
    }

    /// The name of the backend that reaches it.
    #[doc(alias = "nixl_capi_query_xfer_backend")]
    pub fn backend(&self) -> &str {
        &self.0.backend
    }

    /// What carries host memory to this peer.
    pub fn transport(&self) -> Transport {
        self.0.connection.transport()
    }

    /// Why the connection takes no more work, if it does not.
    pub fn error(&self) -> Option<Error> {
        self.0.connection.error.get().cloned()
    }

    /// Asks the peer for the keys of one of its exports. One that is revoked, or that another agent
    /// or an earlier incarnation of the peer made, is `Stale`.
    pub fn import(&self, descriptor: &Descriptor) -> Completion<RemoteKey> {
        let connection = &self.0.connection;
        let start = if connection.incarnation == Some(descriptor.incarnation) {
            Ok(Op::Import(connection.clone(), descriptor.export))
        } else {
            let owner = &descriptor.owner;
            let text = format!(
                "the descriptor, made by {owner}, is not of this incarnation of the peer: ask for a new one"
            );
            Err(connection.error(ErrorKind::Stale, text))
        };
        Completion::start_then(&self.0.running, start, |value| {
            value.into_handle().map(|key| RemoteKey { key })
        })
    }

    /// Describes memory of a plain NIXL agent: a pool of `layout` whose regions start at `addresses`.
    /// Each must lie within one range of the metadata that is loaded, or the result is `OutOfRange`.
    ///
    /// # Safety
    ///
    /// The peer keeps that memory registered, and lets it be read and written, for as long as the key
    /// is used. Nothing tells this side otherwise, and UCX checks nothing.
    #[doc(alias = "nixl_capi_check_remote_md")]
    pub unsafe fn import_raw(
        &self,
        layout: Layout,
        location: Location,
        addresses: &[usize],
    ) -> Result<RemoteKey> {
        Selection::all(&layout)?;
        if addresses.len() != layout.regions() {
            let message = format!(
                "the layout has {} regions, but {} addresses were given",
                layout.regions(),
                addresses.len()
            );
            return Err(self.0.connection.error(ErrorKind::Mismatch, message));
        }
        let mut engine = self.0.running.lock()?;
        let key = engine.import_plain(&self.0.connection, layout, location, addresses)?;
        Ok(RemoteKey { key: Arc::new(key) })
    }

    /// Loads more of a plain NIXL agent's keys, from its full or partial metadata.
    ///
    /// # Safety
    ///
    /// As for [`Agent::connect_raw`](crate::Agent::connect_raw), and `metadata` is of the incarnation of the
    /// peer that this is connected to.
    pub unsafe fn load_raw(&self, metadata: &[u8]) -> Result<()> {
        let blob = RawMetadata::parse(metadata)?;
        if blob.name != self.name() {
            let text = format!("the metadata is of the agent {}", blob.name);
            return Err(self.0.connection.error(ErrorKind::Mismatch, text));
        }
        // SAFETY: the caller's promise.
        unsafe { self.0.running.lock()?.load_plain(&self.0.connection, blob) }
    }

    /// Reads `blocks` into `buffer`.
    ///
    /// That is a NIXL READ, with two exceptions for an owner of this crate. Host memory that `cma`
    /// reaches is copied without NIXL. And UCX may emulate a READ, as over TCP, and abort the owner if
    /// this process dies meanwhile. There the owner is asked to write the bytes to scratch memory,
    /// from which they are copied. [`pull`](Self::pull) needs no copy for large pieces, and
    /// [`RemoteKey::allow_emulated_reads`] takes the risk.
    ///
    /// The buffer is out of reach until the transfer gives it back, and must be writable:
    ///
    /// ```compile_fail,E0382
    /// fn misuse(peer: nixl::Peer, mut lease: nixl::Lease, blocks: nixl::RemoteBlocks) {
    ///     let transfer = peer.read(lease, blocks);
    ///     lease.fill(0);
    /// }
    /// ```
    ///
    /// ```compile_fail,E0277
    /// fn misuse(peer: nixl::Peer, shared: nixl::SharedLease, blocks: nixl::RemoteBlocks) {
    ///     peer.read(shared, blocks);
    /// }
    /// ```
    #[doc(
        alias = "nixl_capi_create_xfer_req",
        alias = "nixl_capi_post_xfer_req",
        alias = "nixl_capi_make_xfer_req"
    )]
    #[inline]
    pub fn read<B: BufferMut>(&self, buffer: B, blocks: RemoteBlocks) -> Transfer<B> {
        self.start(TransferKind::Native(Direction::Read), buffer, blocks)
    }

    /// WRITEs `buffer` to `blocks`, and resolves once the bytes have arrived. To name a block twice is
    /// `InvalidInput`.
    ///
    /// A borrowed buffer could be freed in flight, so there is no such form:
    ///
    /// ```compile_fail,E0277
    /// fn misuse(peer: nixl::Peer, bytes: &[u8], blocks: nixl::RemoteBlocks) {
    ///     peer.write(bytes, blocks);
    /// }
    /// ```
    #[inline]
    pub fn write<B: Buffer>(&self, buffer: B, blocks: RemoteBlocks) -> Transfer<B> {
        self.start(TransferKind::Native(Direction::Write), buffer, blocks)
    }

    /// Asks the owner to check the request and WRITE `blocks` into `buffer`. The owner survives
    /// this process's death. Over TCP this is the fastest way to read, and a buffer of small, scattered
    /// pieces is filled as by [`read`](Self::read).
    ///
    /// After a failure the buffer comes back once the owner has stopped, or is proved dead. The owner
    /// writes the buffer's pool, so that must be an exposed one:
    ///
    /// ```compile_fail,E0277
    /// fn misuse(peer: nixl::Peer, private: nixl::Lease, blocks: nixl::RemoteBlocks) {
    ///     peer.pull(private, blocks);
    /// }
    /// ```
    pub fn pull<B: ExposedBuffer>(&self, buffer: B, blocks: RemoteBlocks) -> Transfer<B> {
        self.start(TransferKind::Pull, buffer, blocks)
    }

    /// Sends up to [`Notification::MAX_BYTES`](crate::Notification::MAX_BYTES) to the peer's
    /// [`notifications`](crate::Agent::notifications). They arrive in order.
    ///
    /// It resolves once NIXL has taken the bytes. That waits while 4 MiB of earlier ones have not been
    /// consumed, each counted with 256 bytes more. Once [`close`](Self::close) has resolved they
    /// have all arrived, unless the peer ended first.
    ///
    /// A plain NIXL agent consumes them as they arrive. If its metadata named no memory, nothing
    /// tells when that is, and neither this nor a close waits.
    #[doc(alias = "nixl_capi_gen_notif")]
    pub fn notify(&self, bytes: impl AsRef<[u8]>) -> Completion {
        let bytes = Bytes::copy_from_slice(bytes.as_ref());
        self.operate(Op::Notify(self.0.connection.clone(), bytes))
    }

    /// Resolves when the connection ends, idle or not: with `PeerLost` if the peer has died, closed
    /// it or fallen silent, and with `Closed` if this side closed it.
    pub fn lost(&self) -> Lost {
        Lost(self.operate(Op::Lost(self.0.connection.clone())))
    }

    /// Refuses new work, drains, and resolves once the peer has done the same or is proved gone.
    ///
    /// After the [drain timeout](crate::AgentBuilder::drain_timeout), what is left fails with
    /// `Cancelled` and this with `TimedOut`. Closing twice is harmless.
    #[doc(alias = "nixl_capi_invalidate_remote_md")]
    pub fn close(&self) -> Completion {
        self.operate(Op::Close(self.0.connection.clone()))
    }

    /// The name by which the native agent knows this connection. It is not the peer's own.
    pub fn as_raw(&self) -> &CStr {
        &self.0.connection.alias
    }

    fn operate(&self, start: Op) -> Completion {
        Completion::start(&self.0.running, start)
    }

    pub(crate) fn parts(&self) -> (&Arc<Running>, &Arc<ConnectionInfo>) {
        (&self.0.running, &self.0.connection)
    }

    #[inline]
    fn start<B: Buffer>(&self, how: TransferKind, buffer: B, blocks: RemoteBlocks) -> Transfer<B> {
        let (direction, RemoteBlocks { key, selection }) = (how.direction(), blocks);
        Transfer::start(
            &self.0.running,
            how,
            buffer,
            key,
            selection,
            |key, local, remote| self.check(direction, key, local.len(), remote),
        )
    }

    #[inline]
    pub(crate) fn check(
        &self,
        direction: Direction,
        key: &Key,
        local: usize,
        remote: &Selection,
    ) -> Result<()> {
        key.check_connection(&self.0.connection)?;
        key.check(direction, local, remote.len())?;
        match direction {
            Direction::Read => Ok(()),
            Direction::Write => remote.check_distinct(),
        }
    }
}

memory::impl_debug!(Peer, |it| name = it.name(), transport = it.transport());

#[cfg(test)]
mod tests;
