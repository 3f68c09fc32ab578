//! With the `c-peer` feature, builds the plain-C UCX program that tests and benchmarks talk to,
//! and puts its path in `XFERGUARD_C_PEER`. Without the feature there is nothing to build.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    #[cfg(feature = "c-peer")]
    c_peer::build();
}

#[cfg(feature = "c-peer")]
mod c_peer {
    use std::path::{Path, PathBuf};
    use std::{env, fs};

    const SOURCES: &str = "tests/c-peer";

    pub fn build() {
        println!("cargo::rerun-if-changed={SOURCES}");
        // Asking the loader makes the peer use the very library that the crates use.
        let library = ucx_sys::load().unwrap_or_else(|error| panic!("{error}"));
        let folder = library.path().parent().expect("a file has a folder");
        let program = PathBuf::from(env::var_os("OUT_DIR").expect("set by Cargo")).join("c-peer");

        let mut compile = cc::Build::new()
            .opt_level(2)
            .std("gnu11")
            .get_compiler()
            .to_command();
        compile
            .arg("-isystem")
            .arg(headers(folder))
            .args(sources())
            .args(["libucp.so.0", "libucs.so.0"].map(|name| folder.join(name)))
            .args(["-Xlinker", "-rpath", "-Xlinker"])
            .args([folder, Path::new("-o"), &program]);
        let output = compile.output().expect("cannot run the C compiler");
        let messages = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success(), "{compile:?} failed:\n{messages}");
        for line in messages.lines() {
            println!("cargo::warning={line}");
        }
        println!("cargo::rustc-env=XFERGUARD_C_PEER={}", program.display());
    }

    fn headers(libraries: &Path) -> PathBuf {
        libraries
            .ancestors()
            .map(|prefix| prefix.join("include"))
            .find(|include| include.join("ucp/api/ucp.h").is_file())
            .unwrap_or_else(|| panic!("the UCX in {} has no headers", libraries.display()))
    }

    fn sources() -> Vec<PathBuf> {
        let mut files: Vec<_> = fs::read_dir(SOURCES)
            .expect("the C peer's sources are missing")
            .map(|entry| entry.expect("cannot list the C peer's sources").path())
            .filter(|file| file.extension().is_some_and(|extension| extension == "c"))
            .collect();
        files.sort();
        files
    }
}
