//! Keeps new connections from taking the process's last file descriptors.
//!
//! UCX opens sockets when it likes, and one that it cannot open can abort the process or close a
//! port for good. So a connection is made only while there are enough for all of it.

use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};
use tokio::sync::Mutex;

use super::watch_map::{OnDrop, Watched};
use crate::{Error, ErrorKind, Result};

/// Left for the application, and for the peers that are connected.
const RESERVE: usize = 16;
/// Set aside for each handshake until it has ended.
const PER_HANDSHAKE: usize = 10;

#[derive(Default)]
pub(super) struct Descriptors {
    handshakes: Watched<usize>,
    /// Lets one caller count at a time.
    queue: Mutex<()>,
}

impl Descriptors {
    /// Sets aside enough for one handshake, until the guard is dropped. While others are under way
    /// it waits rather than fail, since they keep fewer than they set aside.
    pub async fn reserve(&self) -> Result<impl Drop + '_> {
        let _first = self.queue.lock().await;
        let has_room = self.handshakes.until(|&running| {
            let has_room = free() >= RESERVE + (running + 1) * PER_HANDSHAKE;
            (has_room || running == 0).then_some(has_room)
        });
        if !has_room.await {
            return Err(shortage());
        }
        self.handshakes.update(|running| *running += 1);
        Ok(OnDrop(|| self.handshakes.update(|running| *running -= 1)))
    }

    /// Whether a caller may keep its descriptor. This must not wait for the handshakes under way,
    /// since the caller may be a socket that one of them waits for.
    pub fn admit_caller(&self) -> bool {
        let is_idle = self.handshakes.read(|&running| running == 0);
        free() >= RESERVE + if is_idle { PER_HANDSHAKE } else { 0 }
    }
}

pub(super) fn shortage() -> Error {
    let text = "too few file descriptors are free for another connection: raise `ulimit -n`";
    Error::new(ErrorKind::LimitReached, text)
}

fn free() -> usize {
    let limit = getrlimit(Resource::Nofile).current;
    let limit = limit.map_or(usize::MAX, |limit| limit as usize);
    match std::fs::read_dir("/proc/self/fd") {
        Ok(open) => limit.saturating_sub(open.count()),
        Err(error) => match Errno::from_io_error(&error) {
            Some(Errno::MFILE | Errno::NFILE) => 0,
            _ => limit,
        },
    }
}
