//! What the fuzz targets share.

use std::path::PathBuf;
use std::{env, fs};

/// Writes valid messages into the folder that `FUZZ_SEEDS` names, for the fuzzer to start from.
pub fn sow(seeds: Vec<Vec<u8>>) {
    let Some(folder) = env::var_os("FUZZ_SEEDS").map(PathBuf::from) else {
        return;
    };
    for (index, seed) in seeds.iter().enumerate() {
        fs::write(folder.join(format!("seed-{index}")), seed).expect("the corpus is writable");
    }
}
