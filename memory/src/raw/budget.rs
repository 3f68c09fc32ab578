//! Refuses sizes that the kernel would accept and then kill the process for.

use std::fs;
use std::path::Path;

use rustix::process::{Resource, getrlimit};

use super::mapping::page_bytes;
use crate::error::{Error, ErrorKind, Result};

/// Below this, reading the control groups' files would cost more than the allocation.
const ASK_GROUPS_FROM: usize = 16 << 20;

/// Refuses more than the machine has, or than this process's container may use.
pub fn check_fits_in_memory(len: usize) -> Result<()> {
    // SAFETY: `sysconf` has no preconditions.
    let pages = unsafe { libc::sysconf(libc::_SC_PHYS_PAGES) } as usize;
    let mut most = pages.saturating_mul(page_bytes());
    if len >= ASK_GROUPS_FROM {
        let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
        most =
            group_limit(Path::new("/sys/fs/cgroup"), &groups).map_or(most, |limit| limit.min(most));
    }
    if len > most {
        let text = format!("cannot allocate {len} bytes: this machine or container has {most}");
        return Err(Error::new(ErrorKind::OutOfMemory, text));
    }
    Ok(())
}

/// `vec![0; len]`, with an error where that would abort. Its pages cost nothing until they are used.
pub fn zeroed<T: bytemuck::Zeroable>(len: usize, purpose: &str) -> Result<Vec<T>> {
    bytemuck::try_zeroed_vec(len).map_err(|()| {
        let text = format!("cannot allocate {} bytes {purpose}", len * size_of::<T>());
        Error::new(ErrorKind::OutOfMemory, text)
    })
}

/// A memfd counts as a file, and growing one past the limit raises the fatal `SIGXFSZ`.
pub(crate) fn check_file_size_limit(len: usize) -> Result<()> {
    let limit = getrlimit(Resource::Fsize).current.unwrap_or(u64::MAX);
    if len as u64 > limit {
        let text = format!(
            "cannot create {len} bytes of shared memory: raise `ulimit -f`, which allows {limit} bytes"
        );
        return Err(Error::new(ErrorKind::LimitReached, text));
    }
    Ok(())
}

/// The lowest memory limit of the control groups listed in `groups` and of their ancestors.
fn group_limit(root: &Path, groups: &str) -> Option<usize> {
    let files = groups.lines().filter_map(|line| {
        let (controllers, group) = line.split_once(':')?.1.split_once(":/")?;
        let (mount, file) = match controllers {
            "" => ("", "memory.max"),
            "memory" => ("memory", "memory.limit_in_bytes"),
            _ => return None,
        };
        let ancestors = Path::new(group).ancestors();
        Some(ancestors.map(move |group| root.join(mount).join(group).join(file)))
    });
    files
        .flatten()
        .filter_map(|file| fs::read_to_string(file).ok()?.trim().parse().ok())
        .min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_enclosing_control_group_sets_the_limit() {
        let root = support::TempDir::new();
        for (file, limit) in [
            ("pod/memory.max", "700\n"),
            ("pod/app/memory.max", "900\n"),
            ("free/memory.max", "max\n"),
            ("memory/memory.limit_in_bytes", "500\n"),
        ] {
            let file = root.path().join(file);
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, limit).unwrap();
        }
        let limit = |groups| group_limit(root.path(), groups);
        assert_eq!(limit("0::/pod/app\n"), Some(700));
        assert_eq!(limit("0::/free\n"), None);
        // A version 1 container has its own group mounted as the root.
        assert_eq!(limit("5:cpu:/pod\n4:memory:/docker/1\n0::/\n"), Some(500));
        assert_eq!(limit(""), None);
    }
}
