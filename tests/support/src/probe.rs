//! What a process holds and uses. Tests share a process, so measure inside
//! [`isolated`](crate::isolated) or measure a peer.

use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{fs, thread};

use crate::wait::eventually;

/// Reads one process's figures from `/proc`.
#[derive(Clone, Debug)]
pub struct Probe {
    folder: PathBuf,
}

impl Probe {
    /// This process.
    pub fn this() -> Self {
        Self::of(std::process::id())
    }

    /// The process with this id.
    pub fn of(id: u32) -> Self {
        Self {
            folder: format!("/proc/{id}").into(),
        }
    }

    /// The number of open file descriptors.
    pub fn descriptors(&self) -> usize {
        fs::read_dir(self.folder.join("fd")).unwrap().count()
    }

    /// The number of threads.
    pub fn threads(&self) -> usize {
        fs::read_dir(self.folder.join("task")).unwrap().count()
    }

    /// Resident memory, shared pages included.
    pub fn resident_bytes(&self) -> usize {
        let statm = fs::read_to_string(self.folder.join("statm")).unwrap();
        statm.split(' ').nth(1).unwrap().parse::<usize>().unwrap() * page_size()
    }

    /// Waits for a moment at which every thread but the caller's is blocked, so that none is in the
    /// middle of starting, opening or closing something. Take a baseline after this.
    #[track_caller]
    pub fn at_rest(&self) -> &Self {
        // SAFETY: gettid has no preconditions.
        let caller = unsafe { libc::gettid() };
        eventually("every thread is asleep", || {
            self.of_each_thread("stat").all(|stat| {
                stat.starts_with(&format!("{caller} ")) || after_name(&stat).starts_with('S')
            })
        });
        self
    }

    /// Requires that the process neither spins nor polls: it comes to rest, and its threads wake at
    /// most `rate` times a second. A loaded machine only lowers that count.
    #[track_caller]
    pub fn assert_idle(&self, rate: u32) {
        let count = || -> u64 {
            let sleeps = |status: String| {
                let (_, rest) = status.split_once("\nvoluntary_ctxt_switches:").unwrap();
                rest.split_whitespace().next()?.parse::<u64>().ok()
            };
            self.at_rest();
            self.of_each_thread("status").filter_map(sleeps).sum()
        };
        let (start, before) = (Instant::now(), count());
        // Long enough to include heartbeats.
        thread::sleep(Duration::from_secs(2));
        let (wakeups, time) = (count().saturating_sub(before), start.elapsed());
        assert!(
            wakeups as f64 <= f64::from(rate) * time.as_secs_f64(),
            "it woke {wakeups} times in {time:?}"
        );
    }

    /// The bytes that wait in its TCP sockets over IPv4. A connection that it has yet to accept
    /// counts as one.
    pub fn unread_bytes(&self) -> usize {
        let table = fs::read_to_string(self.folder.join("net/tcp")).unwrap();
        let open: Vec<_> = fs::read_dir(self.folder.join("fd"))
            .unwrap()
            .filter_map(|entry| fs::read_link(entry.ok()?.path()).ok())
            .collect();
        let unread = |row: &str| {
            let fields: Vec<_> = row.split_whitespace().collect();
            let is_own = open.contains(&format!("socket:[{}]", fields[9]).into());
            let (_, queued) = fields[4].split_once(':').filter(|_| is_own)?;
            usize::from_str_radix(queued, 16).ok()
        };
        table.lines().filter_map(unread).sum()
    }

    /// The files mapped into the process, each once.
    pub fn mapped_files(&self) -> Vec<PathBuf> {
        let maps = fs::read_to_string(self.folder.join("maps")).unwrap();
        let mut files: Vec<PathBuf> = maps
            .lines()
            .filter_map(|line| Some(line[line.find('/')?..].into()))
            .collect();
        files.sort();
        files.dedup();
        files
    }

    /// Whether every thread is stopped by a signal.
    pub fn is_stopped(&self) -> bool {
        self.of_each_thread("stat")
            .all(|stat| after_name(&stat).starts_with('T'))
    }

    fn of_each_thread(&self, file: &str) -> impl Iterator<Item = String> {
        fs::read_dir(self.folder.join("task"))
            .unwrap()
            .filter_map(move |task| fs::read_to_string(task.ok()?.path().join(file)).ok())
    }
}

/// Whether this process has any mapping at `address`, even one that only reserves the range.
pub fn is_mapped(address: usize) -> bool {
    residency(address).is_some()
}

/// Whether the page at `address` is mapped in this process and backed by memory.
pub fn is_resident(address: usize) -> bool {
    residency(address) == Some(true)
}

fn residency(address: usize) -> Option<bool> {
    let mut state = 0;
    // SAFETY: mincore takes any page-aligned address, and writes one byte for one page.
    let result = unsafe { libc::mincore((address & !(page_size() - 1)) as *mut _, 1, &mut state) };
    (result == 0).then_some(state & 1 == 1)
}

fn page_size() -> usize {
    // SAFETY: sysconf has no preconditions.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// The fields of a `stat` file from the state on. The name before them may hold spaces.
fn after_name(stat: &str) -> &str {
    stat.rsplit_once(") ").unwrap().1
}
