//! What a process holds and uses. Tests share a process, so measure inside
//! [`isolated`](crate::isolated) or measure a peer.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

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

    /// Processor time of all threads, in user and kernel mode, to the clock tick (10 ms).
    pub fn cpu_time(&self) -> Duration {
        let stat = fs::read_to_string(self.folder.join("stat")).unwrap();
        let ticks: u64 = after_name(&stat)
            .split(' ')
            .skip(11)
            .take(2)
            .map(|field| field.parse::<u64>().unwrap())
            .sum();
        // SAFETY: sysconf has no preconditions.
        Duration::from_secs(ticks) / unsafe { libc::sysconf(libc::_SC_CLK_TCK) } as u32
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
        fs::read_dir(self.folder.join("task"))
            .unwrap()
            .filter_map(|task| fs::read_to_string(task.ok()?.path().join("stat")).ok())
            .all(|stat| after_name(&stat).starts_with('T'))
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
