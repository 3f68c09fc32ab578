//! The programs and folders that tests use.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{env, fs, io, process, thread};

/// A path under the folder that `scripts/setup` fills. It must exist.
#[track_caller]
pub fn native(path: &str) -> PathBuf {
    let path = native_root().join(path);
    assert!(
        path.exists(),
        "{} is missing: run scripts/setup",
        path.display()
    );
    path
}

/// Python, able to import `nixl_cu12` and `numpy`. If `NIXL_PREFIX` holds a wheel, it has that one.
#[track_caller]
pub fn python() -> Command {
    let mut command = Command::new(env::var_os("PYTHON").unwrap_or("python3".into()));
    let folders = env::var_os("NIXL_PREFIX").map(PathBuf::from);
    let folders = folders.into_iter().chain([native("nixl")]);
    command
        .env("PYTHONPATH", env::join_paths(folders).unwrap())
        .env("PYTHONUNBUFFERED", "1")
        .env("PYTHONDONTWRITEBYTECODE", "1");
    command
}

/// The `etcd` server, from `PATH` or from `scripts/setup`. It is not a library, and no wheel has
/// it, so where there is none the test is [skipped](skip), or fails if `CI` is set.
#[track_caller]
pub fn etcd() -> Option<Command> {
    let path = env::var_os("PATH").unwrap_or_default();
    let found = env::split_paths(&path)
        .chain([native_root().join("etcd/usr/bin")])
        .map(|folder| folder.join("etcd"))
        .find(|file| file.is_file());
    if found.is_none() {
        assert!(env::var_os("CI").is_none(), "etcd is not installed");
        skip("etcd is not installed");
    }
    found.map(Command::new)
}

/// A folder with a NIXL in `nixl` and what its LIBFABRIC plugin needs in `lib`, from
/// `scripts/setup`. That takes micromamba, so where there is none the test is [skipped](skip), or
/// fails if `CI` is set.
#[track_caller]
pub fn libfabric() -> Option<PathBuf> {
    let found = Some(native_root().join("libfabric")).filter(|folder| folder.exists());
    if found.is_none() {
        assert!(env::var_os("CI").is_none(), "libfabric is not installed");
        skip("libfabric is not installed: run scripts/setup libfabric");
    }
    found
}

/// The wheel of an earlier NIXL, from `scripts/setup nixl-old`. Where there is none the test is
/// [skipped](skip), or fails if `CI` is set.
#[track_caller]
pub fn old_nixl() -> Option<PathBuf> {
    let found = Some(native_root().join("nixl-old")).filter(|folder| folder.exists());
    if found.is_none() {
        assert!(env::var_os("CI").is_none(), "no earlier NIXL is installed");
        skip("no earlier NIXL is installed: run scripts/setup nixl-old");
    }
    found
}

/// Says that the running test is skipped, past the harness's capture of output.
pub fn skip(reason: &str) {
    let test = thread::current().name().unwrap_or("a test").to_owned();
    let _ = writeln!(io::stderr(), "SKIPPED {test}: {reason}");
}

/// A new, empty folder that is removed on drop.
#[derive(Debug)]
pub struct TempDir(PathBuf);

impl TempDir {
    /// Makes the folder.
    pub fn new() -> Self {
        static NEXT: AtomicUsize = AtomicUsize::new(0);
        loop {
            let name = format!(
                "xferguard-test-{}-{}",
                process::id(),
                NEXT.fetch_add(1, Ordering::Relaxed)
            );
            let path = env::temp_dir().join(name);
            match fs::create_dir(&path) {
                Ok(()) => return Self(path),
                Err(error) => assert_eq!(error.kind(), io::ErrorKind::AlreadyExists, "{error}"),
            }
        }
    }

    /// Where it is.
    pub fn path(&self) -> &Path {
        &self.0
    }
}

impl Default for TempDir {
    fn default() -> Self {
        Self::new()
    }
}

impl Drop for TempDir {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}

fn native_root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .ancestors()
        .nth(2)
        .unwrap()
        .join(".native")
}
