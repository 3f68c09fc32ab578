//! Finds the active Python environment without running Python.
//!
//! Both sys crates and their build scripts compile this file.

use std::fs;
use std::path::PathBuf;

/// The `site-packages` folders of the active virtual environment, then of the conda environment.
pub(crate) fn site_packages(variable: fn(&str) -> Option<PathBuf>) -> Vec<PathBuf> {
    let mut found = Vec::new();
    let environments = ["VIRTUAL_ENV", "CONDA_PREFIX"].map(variable);
    for environment in environments.into_iter().flatten() {
        let mut folders: Vec<_> = fs::read_dir(environment.join("lib"))
            .into_iter()
            .flatten()
            .flatten()
            // conda links python3.1 to python3.11.
            .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
            .map(|entry| entry.path().join("site-packages"))
            .filter(|folder| folder.is_dir())
            .collect();
        folders.sort();
        found.append(&mut folders);
    }
    found
}
