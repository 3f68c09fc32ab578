//! Files, objects and block devices, which a backend of this agent reads and writes.

use std::fs::File;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use memory::engine::{Geometry, RawBuffer, RemoteMemory, Run, Selection};
use memory::{Access, Buffer, BufferMut, Error, ErrorKind, Leased, Location, RangeList, Result};

use crate::driver::Running;
use crate::engine::StoreSpec;
use crate::format::envelope::place;
use crate::info::{Backend, MemoryKind};
use crate::native::Direction;
use crate::operation::Transfer;
use crate::queues::{Key, ListRun, TransferKind};
use crate::ranges::{RangeTransfer, order, with_raw_leases};

/// Storage for [`Agent::register_storage`](crate::Agent::register_storage).
pub struct StorageSource {
    pub(crate) spec: StoreSpec,
    pub(crate) backend: Option<String>,
}

/// A registered file, object or block device.
///
/// A file is closed when the last clone has been dropped and its transfers have settled.
///
/// ```
/// use nixl::{Agent, Backend, StorageSource, Wait};
///
/// # let folder = support::TempDir::new();
/// # let path = folder.path().join("cache");
/// let agent = Agent::builder("files").backend(Backend::new("POSIX")).build()?;
/// let file = std::fs::File::options().read(true).write(true).create_new(true).open(path)?;
/// let storage = agent.register_storage(StorageSource::file(file, 4096))?;
/// storage.write(vec![7; 4096], 0..4096).wait()?;
/// assert_eq!(storage.read(vec![0; 16], 100..116).wait()?, [7; 16]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct Storage(Arc<StorageInner>);

struct StorageInner {
    key: Arc<Key>,
    backend: Backend,
    /// The same for two handles of one file or object.
    identity: u64,
    running: Arc<Running>,
}

impl StorageSource {
    /// The first `len` bytes of a file, for a backend such as POSIX. A writable file that is shorter
    /// is extended, and its space is reserved. It can be read and written as it was opened.
    ///
    /// If it shrinks, reads past its end and all writes are `OutOfRange`. If it was opened only to
    /// read, a read during which it is modified is `Stale`. Open it to write as well if it is to be
    /// read while other parts of it are written.
    pub fn file(file: File, len: usize) -> Self {
        let fd = file.as_raw_fd() as u64;
        let name = format!("file descriptor {fd}");
        let mut source = Self::new(MemoryKind::File, name, Some(fd), len);
        source.spec.file = Some(file);
        source
    }

    /// The first `len` bytes of the object `key`, for a backend such as OBJ. A write replaces the
    /// whole object, so it must be of all `len` bytes, from one unbroken range. A read gets one
    /// version of the object, into host memory, and is `OutOfRange` if that version ends too early.
    ///
    /// No part of the key between slashes may be empty, `.` or `..`, though it may end with a slash.
    pub fn object(key: impl Into<String>, len: usize) -> Self {
        Self::new(MemoryKind::Object, key.into(), None, len)
    }

    /// The first `len` bytes of the device that a backend such as GUSLI knows by this number.
    pub fn block_device(device: u64, len: usize) -> Self {
        let name = format!("block device {device}");
        Self::new(MemoryKind::Block, name, Some(device), len)
    }

    /// Chooses among the agent's backends.
    #[doc(alias = "nixl_capi_opt_args_add_backend")]
    #[must_use]
    pub fn backend(mut self, name: impl Into<String>) -> Self {
        self.backend = Some(name.into());
        self
    }

    fn new(kind: MemoryKind, name: String, device: Option<u64>, len: usize) -> Self {
        let spec = StoreSpec {
            kind,
            name,
            device,
            len,
            access: Access::ReadWrite,
            file: None,
        };
        Self {
            spec,
            backend: None,
        }
    }
}

impl Storage {
    pub(crate) fn register(running: &Arc<Running>, source: StorageSource) -> Result<Self> {
        let StorageSource { mut spec, backend } = source;
        Selection::all(&memory::Layout::paged(1, spec.len))?;
        if let Some(file) = &spec.file {
            spec.access = fit(file, spec.len)?;
        } else if spec.kind == MemoryKind::Object {
            check_key(spec.name.as_bytes())?;
        }
        let file = spec.file.as_ref().map(File::metadata).transpose();
        let file = file.map_err(|error| Error::io("could not prepare the file", error))?;
        let (key, backend) = running.lock()?.register_storage(spec, backend.as_deref())?;
        let mut identity = DefaultHasher::new();
        match file {
            Some(file) => (file.dev(), file.ino()).hash(&mut identity),
            None => (backend.name(), &key.connection.name).hash(&mut identity),
        }
        Ok(Self(Arc::new(StorageInner {
            identity: identity.finish(),
            key: Arc::new(key),
            backend,
            running: running.clone(),
        })))
    }

    /// Its kind.
    pub fn memory_kind(&self) -> MemoryKind {
        self.0.key.kind
    }

    /// The number of bytes that are registered.
    pub fn len(&self) -> usize {
        self.0.key.geometry.region_bytes(0)
    }

    /// Whether no bytes are registered.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The name of the backend that transfers it.
    #[doc(alias = "nixl_capi_query_xfer_backend")]
    pub fn backend(&self) -> &str {
        self.0.backend.name()
    }

    /// Reads the bytes `range` into `buffer`, which is as long.
    pub fn read<B: BufferMut>(&self, buffer: B, range: Range<usize>) -> Transfer<B> {
        self.start(Direction::Read, buffer, range)
    }

    /// Writes `buffer` to the bytes `range`, which are as many. This does not sync a file.
    pub fn write<B: Buffer>(&self, buffer: B, range: Range<usize>) -> Transfer<B> {
        self.start(Direction::Write, buffer, range)
    }

    /// The device number by which a native descriptor names it: for a file, its descriptor.
    pub fn as_raw(&self) -> u64 {
        self.0.key.regions[0].1
    }

    fn start<B: Buffer>(
        &self,
        direction: Direction,
        buffer: B,
        range: Range<usize>,
    ) -> Transfer<B> {
        let key = self.0.key.clone();
        let (selection, fits) = match key.geometry.slice(range) {
            Ok(selection) => (selection, Ok(())),
            Err(error) => (
                key.geometry.all().expect("the layout was checked"),
                Err(error),
            ),
        };
        let how = TransferKind::Native(direction);
        let check = |_: &Key, local: &RawBuffer, remote: &Selection| {
            fits.and_then(|()| self.check(direction, local, remote))
        };
        Transfer::start(&self.0.running, how, buffer, key, selection, check)
    }

    /// Starts a list on the one of an agent's `engines` that has its storage. A read's leases are
    /// writable.
    pub(crate) fn start_ranges<B: Leased>(
        engines: [&Arc<Running>; 2],
        direction: Direction,
        leases: Vec<B>,
        list: &RangeList<Self>,
    ) -> RangeTransfer<B> {
        let mut chosen = None;
        let admit = |storage: &Self, _: &RawBuffer| {
            let is_its = |engine: &&Arc<Running>| Arc::ptr_eq(engine, &storage.0.running);
            let refuse = |kind, text| Err(storage.0.key.connection.error(kind, text));
            match engines.into_iter().find(is_its) {
                None => refuse(ErrorKind::Stale, "the storage is another agent's"),
                Some(engine) if is_its(chosen.get_or_insert(engine)) => Ok(()),
                Some(_) => refuse(
                    ErrorKind::Unsupported,
                    "its backend runs on another thread than that of an earlier range: divide the list",
                ),
            }
        };
        let checked = |run: Run<'_, Self>| {
            let fits = run.key.check(direction, &run.local, &run.remote);
            fits.map_err(ListRun::blame(run.index))?;
            Ok(order(TransferKind::Native(direction), &run.key.0.key, run))
        };
        let (leases, runs) = with_raw_leases(leases, |leases| {
            let runs = list.runs(leases, direction == Direction::Write, admit)?;
            runs.into_iter().map(checked).collect()
        });
        RangeTransfer::start(chosen.unwrap_or(engines[0]), None, direction, leases, runs)
    }

    fn check(&self, direction: Direction, local: &RawBuffer, remote: &Selection) -> Result<()> {
        let key = &self.0.key;
        key.check(direction, local.len(), remote.len())?;
        let is_whole = || {
            remote
                .segments(0..remote.len())
                .map(|it| it.len)
                .eq([self.len()])
        };
        let memory = place(local.location()).0;
        if !self.0.backend.memory_kinds().contains(&memory) {
            let text = format!("the {} backend takes no {memory}", self.backend());
            return Err(key.connection.error(ErrorKind::Unsupported, text));
        }
        match direction {
            _ if key.kind != MemoryKind::Object => Ok(()),
            Direction::Write if !is_whole() || local.contiguous().is_none() => {
                let text = "an object is written whole, from one unbroken range";
                Err(key.connection.error(ErrorKind::InvalidInput, text))
            }
            Direction::Read if local.location() != Location::Host => {
                let text =
                    "an object is read into host memory, where a short answer can be noticed";
                Err(key.connection.error(ErrorKind::Unsupported, text))
            }
            _ => Ok(()),
        }
    }
}

impl RemoteMemory for Storage {
    fn id(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }

    fn geometry(&self) -> &Geometry {
        &self.0.key.geometry
    }

    fn locate(&self, _: usize) -> (u64, u64) {
        (self.0.identity, 0)
    }
}

/// Refuses a key that would reach another object. NIXL replaces an empty one with a number, and
/// the S3 SDK tidies one as it would a path, so that `../key` even leaves the bucket.
fn check_key(key: &[u8]) -> Result<()> {
    let path = key.strip_suffix(b"/").unwrap_or(key);
    let mut parts = path.split(|&byte| byte == b'/');
    if parts.any(|part| matches!(part, b"" | b"." | b"..")) {
        let key = String::from_utf8_lossy(key);
        return Err(Error::new(
            ErrorKind::InvalidInput,
            format!(
                "the key {key:?} would name another object: no part of it may be empty, . or .."
            ),
        ));
    }
    Ok(())
}

/// Refuses a name that NIXL would take for another.
pub(crate) fn check_name(kind: MemoryKind, name: &[u8]) -> Result<()> {
    match kind {
        MemoryKind::Object => check_key(name),
        MemoryKind::File if name.contains(&0) => Err(Error::new(
            ErrorKind::InvalidInput,
            "a path cannot have a NUL byte",
        )),
        _ => Ok(()),
    }
}

/// Finds what the file permits, and makes sure that it has `len` bytes.
fn fit(file: &File, len: usize) -> Result<Access> {
    let failed = |error| Error::io("could not prepare the file", error);
    // SAFETY: the descriptor is open.
    let flags = unsafe { libc::fcntl(file.as_raw_fd(), libc::F_GETFL) };
    let metadata = file.metadata().map_err(failed)?;
    if flags & (libc::O_APPEND | libc::O_PATH) != 0 || !metadata.is_file() {
        let text = "storage must be a regular file, open to read or write but not to append";
        return Err(Error::new(ErrorKind::InvalidInput, text));
    }
    if flags & libc::O_ACCMODE == libc::O_RDONLY {
        if metadata.len() < len as u64 {
            let text = format!("the file has {} bytes, not {len}", metadata.len());
            return Err(Error::new(ErrorKind::OutOfRange, text));
        }
        return Ok(Access::Read);
    }
    // SAFETY: the descriptor is open.
    match unsafe { libc::posix_fallocate(file.as_raw_fd(), 0, len as libc::off_t) } {
        0 if flags & libc::O_ACCMODE == libc::O_WRONLY => Ok(Access::Write),
        0 => Ok(Access::ReadWrite),
        code => Err(failed(io::Error::from_raw_os_error(code))),
    }
}

memory::impl_debug!(StorageSource, |it| name = it.spec.name);
memory::impl_debug!(
    Storage,
    |it| name = it.0.key.connection.name,
    len = it.len()
);
