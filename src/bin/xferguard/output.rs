use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use xferguard::{Error, Result};

/// A file that gets its name only once it is complete.
pub struct Output {
    file: BufWriter<File>,
    partial: PathBuf,
    path: PathBuf,
}

impl Output {
    pub fn create(path: &Path) -> Result<Self> {
        // A link is written through, not replaced.
        let path = path.canonicalize().unwrap_or_else(|_| path.into());
        if path.file_name().is_none() || path.metadata().is_ok_and(|existing| !existing.is_file()) {
            return Err(failed(&path, io::Error::other("it is not a regular file")));
        }
        let partial = path.with_file_name(format!(".xferguard-{:016x}.partial", fastrand::u64(..)));
        let file = File::create_new(&partial).map_err(|error| failed(&path, error))?;
        Ok(Self {
            file: BufWriter::with_capacity(1 << 20, file),
            partial,
            path,
        })
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.file
            .write_all(bytes)
            .map_err(|error| failed(&self.path, error))
    }

    pub fn finish(mut self) -> Result<()> {
        self.file
            .flush()
            .and_then(|()| self.file.get_ref().sync_all())
            .and_then(|()| fs::rename(&self.partial, &self.path))
            .map_err(|error| failed(&self.path, error))
    }
}

impl Drop for Output {
    fn drop(&mut self) {
        _ = fs::remove_file(&self.partial);
    }
}

fn failed(path: &Path, error: io::Error) -> Error {
    Error::io(format_args!("cannot write {}", path.display()), error)
}

/// Prints a line. Unlike `println!`, it does not panic when the reader has gone.
pub fn print(line: impl std::fmt::Display) -> Result<()> {
    writeln!(io::stdout(), "{line}")
        .map_err(|error| Error::io("cannot write to standard output", error))
}
