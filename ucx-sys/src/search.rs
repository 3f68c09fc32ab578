//! The order in which a library is looked for, and the error that lists the places tried.
//!
//! Both sys crates compile this file.

use std::ffi::c_uint;
use std::path::{Path, PathBuf};
use std::{env, fmt};

use crate::object::{MissingSymbol, Object};
use crate::python;
use crate::signals::SignalGuard;

/// No usable library was found. The message lists each place tried and says what to do.
#[derive(Clone, Debug)]
pub struct LoadError {
    wanted: &'static Wanted,
    attempts: Vec<(PathBuf, Rejection)>,
}

/// Why a place did not yield a library.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Rejection {
    /// The library is not there.
    #[error("not found")]
    Absent,
    /// The dynamic linker could not load it, with this message.
    #[error("{0}")]
    Unloadable(String),
    /// It loaded, and is too old or not the real library. This ends the search: its parts stay in
    /// the process, and the dynamic linker would bind another installation to them by name.
    #[error("{0}")]
    Unsuitable(String),
}

/// A library's release number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Version {
    /// The 1 of 1.22.0.
    pub major: u32,
    /// The 22 of 1.22.0.
    pub minor: u32,
    /// The 0 of 1.22.0.
    pub patch: u32,
}

impl Version {
    /// The version `major.minor.patch`.
    pub const fn new(major: u32, minor: u32, patch: u32) -> Self {
        Self {
            major,
            minor,
            patch,
        }
    }
}

impl Object {
    /// The release of the UCX that it is, or links.
    pub(crate) fn ucx_version(&self) -> Result<Version, MissingSymbol> {
        type GetVersion = unsafe extern "C" fn(*mut c_uint, *mut c_uint, *mut c_uint);
        let mut version = Version::new(0, 0, 0);
        // SAFETY: every UCX declares the function so, and it only writes the three integers.
        unsafe {
            let get: GetVersion = self.function(c"ucp_get_version")?;
            get(&mut version.major, &mut version.minor, &mut version.patch);
        }
        Ok(version)
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}", self.major, self.minor, self.patch)
    }
}

impl LoadError {
    /// Each place tried, in order, and why it was passed over. A bare file name stands for the
    /// system's search path.
    pub fn attempts(&self) -> impl Iterator<Item = (&Path, &Rejection)> {
        self.attempts
            .iter()
            .map(|(place, why)| (place.as_path(), why))
    }
}

impl fmt::Display for LoadError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let wanted = self.wanted;
        write!(f, "cannot load {}; tried", wanted.name)?;
        for (place, why) in self.attempts() {
            let system = if place == Path::new(wanted.file) {
                " on the system's search path"
            } else {
                ""
            };
            write!(f, " {}{system} ({why});", place.display())?;
        }
        let (install, variable) = (wanted.install, wanted.variable);
        write!(
            f,
            " run `{install}` in an active virtual environment, or point {variable} at an installation (when it is set, no other place is searched)"
        )
    }
}

impl std::error::Error for LoadError {}

/// What to look for.
#[derive(Debug)]
pub(crate) struct Wanted {
    pub(crate) name: &'static str,
    pub(crate) file: &'static str,
    /// The environment variable that names the only prefix to search.
    pub(crate) variable: &'static str,
    /// The folders of `site-packages` where a wheel keeps the file.
    pub(crate) wheel_folders: &'static [&'static str],
    pub(crate) install: &'static str,
}

impl Wanted {
    /// Calls `open` on each candidate until one loads. `resident` is the folder of an installation
    /// that the process has loaded a part of, and so the only one that can work.
    pub(crate) fn search<L>(
        &'static self,
        resident: Option<PathBuf>,
        open: fn(&Path) -> Result<L, Rejection>,
    ) -> Result<L, LoadError> {
        let _signals = SignalGuard::new();
        let mut attempts = Vec::new();
        let only = variable(self.variable).or(resident.clone());
        for place in only.map_or_else(|| self.places(), |only| vec![only]) {
            let attempt = if place == Path::new(self.file) {
                Some(place.clone())
            } else {
                self.file_under(&place)
            };
            let why = match attempt.as_deref().map_or(Err(Rejection::Absent), open) {
                Ok(library) => return Ok(library),
                Err(Rejection::Absent) if Some(&place) == resident.as_ref() => {
                    Rejection::Unsuitable(format!(
                        "this process has already loaded {} from there, and it has no {}",
                        self.name, self.file
                    ))
                }
                Err(why) => why,
            };
            let is_final = matches!(why, Rejection::Unsuitable(_));
            attempts.push((attempt.unwrap_or(place), why));
            if is_final {
                break;
            }
        }
        Err(LoadError {
            wanted: self,
            attempts,
        })
    }

    /// Rejects a library that is older than `oldest`, by the function that it lacks.
    pub(crate) fn lacks(&self, missing: MissingSymbol, oldest: Version) -> Rejection {
        let (function, name) = (missing.0.to_string_lossy(), self.name);
        Rejection::Unsuitable(format!(
            "it lacks {function}; {name} {oldest} or later is needed"
        ))
    }

    fn places(&self) -> Vec<PathBuf> {
        let mut places = python::site_packages(variable);
        places.extend(variable("CONDA_PREFIX"));
        let built = PathBuf::from(env!("BUILD_PREFIX"));
        if built.is_absolute() && !places.contains(&built) {
            places.push(built);
        }
        places.push(self.file.into());
        places
    }

    /// The file under an installation prefix, a `site-packages` folder or a library folder.
    fn file_under(&self, prefix: &Path) -> Option<PathBuf> {
        let multiarch = format!("lib/{}-linux-gnu", env::consts::ARCH);
        let usual = ["lib64", "lib", &multiarch, ""];
        let prefix = std::path::absolute(prefix).ok()?;
        let folders = self.wheel_folders.iter().chain(&usual);
        let mut files = folders.map(|folder| prefix.join(folder).join(self.file));
        files.find(|file| file.is_file())
    }
}

fn variable(name: &str) -> Option<PathBuf> {
    env::var_os(name)
        .filter(|value| !value.is_empty())
        .map(PathBuf::from)
}
