//! The threads that make large direct copies.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread;

use memory::engine::lock;
use memory::{Error, Result};

/// Work that is done in pieces.
pub(crate) trait CopyTask: Send + Sync {
    fn run(self: Arc<Self>, piece: Range<usize>);
}

/// Threads that start on first use, and end when this is dropped and their queue is empty.
pub(crate) struct Threads {
    queue: Arc<Queue>,
    wanted: usize,
    started: usize,
}

#[derive(Default)]
struct Queue {
    backlog: Mutex<Backlog>,
    filled: Condvar,
}

#[derive(Default)]
struct Backlog {
    pieces: VecDeque<(Arc<dyn CopyTask>, Range<usize>)>,
    closed: bool,
}

impl Threads {
    pub fn new(wanted: usize) -> Self {
        Self {
            queue: Arc::default(),
            wanted,
            started: 0,
        }
    }

    pub fn submit(&mut self, job: Arc<dyn CopyTask>, piece: Range<usize>) -> Result<()> {
        while self.started < self.wanted {
            let queue = self.queue.clone();
            let builder = thread::Builder::new().name("ucx-copy".into());
            match builder.spawn(move || queue.serve()) {
                Ok(_) => self.started += 1,
                Err(_) if self.started > 0 => self.wanted = self.started,
                Err(error) => return Err(Error::io("cannot start a copy thread", error)),
            }
        }
        lock(&self.queue.backlog).pieces.push_back((job, piece));
        self.queue.filled.notify_one();
        Ok(())
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        lock(&self.queue.backlog).closed = true;
        self.queue.filled.notify_all();
    }
}

impl Queue {
    fn serve(&self) {
        while let Some((job, piece)) = self.next() {
            job.run(piece);
        }
    }

    fn next(&self) -> Option<(Arc<dyn CopyTask>, Range<usize>)> {
        let idle = |backlog: &mut Backlog| backlog.pieces.is_empty() && !backlog.closed;
        let backlog = self.filled.wait_while(lock(&self.backlog), idle);
        let mut backlog = backlog.unwrap_or_else(PoisonError::into_inner);
        backlog.pieces.pop_front()
    }
}
