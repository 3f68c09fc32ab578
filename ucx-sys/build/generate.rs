//! Turns a C header into types and a list of functions, or falls back to the snapshot.
//!
//! Both sys crates compile this file.

use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, panic};

use bindgen::callbacks::{DeriveTrait, ImplementsTrait, ParseCallbacks};

const SNAPSHOT: &str = "src/snapshot.rs";

/// Reads an environment variable, and builds again when it changes. Empty counts as unset.
pub fn variable(name: &str) -> Option<PathBuf> {
    println!("cargo::rerun-if-env-changed={name}");
    env::var_os(name)
        .filter(|value| !value.is_empty())
        .map(PathBuf::from)
}

/// A path under the folder that `scripts/setup` fills, if this is a checkout and it is there.
pub fn from_setup(path: &str) -> Option<PathBuf> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).parent()?;
    let script = root.join("scripts/setup");
    if script.is_file() {
        println!("cargo::rerun-if-changed={}", script.display());
    }
    Some(root.join(".native").join(path)).filter(|path| path.exists())
}

/// The installation to build against, when no prefix is given and no Python environment has one:
/// that of `scripts/setup` or of pkg-config, which comes first once the user has given it a path.
pub fn installed(package: &str, setup_folder: &str) -> Option<PathBuf> {
    let configured = || {
        pkg_config::get_variable(package, "prefix")
            .ok()
            .map(PathBuf::from)
            .filter(|prefix| prefix.is_dir())
    };
    let ours = from_setup(setup_folder);
    if variable("PKG_CONFIG_PATH").is_some() {
        configured().or(ours)
    } else {
        ours.or_else(configured)
    }
}

/// Tells the crate where this build found the library, as `BUILD_PREFIX`.
pub fn remember(prefix: Option<&Path>) {
    let prefix = prefix
        .and_then(|prefix| std::path::absolute(prefix).ok())
        .unwrap_or_default();
    println!("cargo::rustc-env=BUILD_PREFIX={}", prefix.display());
}

/// Writes `bindings.rs`: generated from the headers in `include` if that works, else the snapshot.
///
/// `newer` names the functions that the oldest supported library lacks, and `loading` those that
/// may load a part of UCX. `BINDINGS_INCLUDE` tells the tests which headers were used, and
/// `BINDINGS_FALLBACK` why none were.
pub fn write_bindings(
    include: Result<PathBuf, String>,
    newer: &[&str],
    loading: &[&str],
    configure: fn(bindgen::Builder) -> bindgen::Builder,
) {
    println!("cargo::rerun-if-changed={SNAPSHOT}");
    let snapshot = fs::read_to_string(SNAPSHOT).expect("the snapshot is part of the package");
    let generated = include.and_then(|include| {
        let raw = run_bindgen(&include, configure)?;
        println!("cargo::rerun-if-changed={}", include.display());
        println!("cargo::rustc-env=BINDINGS_INCLUDE={}", include.display());
        // What only later headers declare is optional too. An emptied snapshot is being renewed.
        let known = |name: &str| snapshot.is_empty() || snapshot.contains(&format!("fn {name}("));
        tabulate(&raw, |name| newer.contains(&name) || !known(name), loading)
            .ok_or_else(|| "bindgen's output has an unknown form".to_owned())
    });
    let bindings = generated.unwrap_or_else(|reason| {
        println!(
            "cargo::rustc-env=BINDINGS_FALLBACK={}",
            reason.replace('\n', " ")
        );
        snapshot
    });
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("Cargo sets OUT_DIR"));
    fs::write(out.join("bindings.rs"), bindings).expect("OUT_DIR is writable");
    println!(
        "cargo::rustc-env=BUILD_TARGET={}",
        env::var("TARGET").expect("Cargo sets TARGET")
    );
}

fn run_bindgen(
    include: &Path,
    configure: fn(bindgen::Builder) -> bindgen::Builder,
) -> Result<String, String> {
    if let (None, Some(folder)) = (variable("LIBCLANG_PATH"), from_setup("clang/clang/native")) {
        // SAFETY: a build script has one thread.
        unsafe { env::set_var("LIBCLANG_PATH", folder) };
    }
    let mut builder = bindgen::builder()
        .clang_arg(format!("-I{}", include.display()))
        .default_enum_style(bindgen::EnumVariation::Consts)
        .prepend_enum_name(false)
        .derive_default(true)
        .generate_comments(false)
        .layout_tests(false)
        .disable_header_comment()
        .formatter(bindgen::Formatter::None)
        .ctypes_prefix("libc")
        .parse_callbacks(Box::new(LibcTypes));
    // The libclang wheel has no stddef.h and the like; the C compiler's own will do.
    if let Ok(output) = Command::new("cc").arg("-print-file-name=include").output() {
        builder =
            builder.clang_args(["-idirafter", String::from_utf8_lossy(&output.stdout).trim()]);
    }

    // bindgen panics when it finds no libclang.
    let hook = panic::take_hook();
    panic::set_hook(Box::new(|_| {}));
    let result = panic::catch_unwind(panic::AssertUnwindSafe(|| configure(builder).generate()));
    panic::set_hook(hook);
    match result {
        Ok(Ok(bindings)) => Ok(bindings.to_string()),
        Ok(Err(error)) => Err(format!("bindgen failed: {error}")),
        Err(_) => Err("bindgen found no usable libclang".to_owned()),
    }
}

/// Moves the `extern` declarations out of bindgen's output into a call of `functions!`.
fn tabulate(raw: &str, is_optional: impl Fn(&str) -> bool, loading: &[&str]) -> Option<String> {
    let mut pieces = raw.split("unsafe extern \"C\" { pub fn ");
    let mut items = pieces.next()?.to_owned();
    let mut functions = String::new();
    for piece in pieces {
        let (declaration, rest) = piece.split_once("; }")?;
        let (name, signature) = declaration.split_once(' ')?;
        items.push_str(rest);
        let need = match is_optional(name) {
            true => "optional",
            false => "required",
        };
        let otherwise = match signature.trim_end().rsplit(' ').next()? {
            "ucs_status_t" | "nixl_capi_status_t" => "status",
            "ucs_status_ptr_t" => "status_pointer",
            _ if name == "nixl_capi_is_stub" => "yes",
            _ => "abort",
        };
        let guard = match loading.contains(&name) {
            true => ", _guarded",
            false => "",
        };
        writeln!(functions, "#[{need}({otherwise}{guard})] fn {declaration};").ok()?;
    }
    (!functions.is_empty()).then(|| format!("{items}\nfunctions!(\n{functions});\n"))
}

/// The system's types come from `libc`, which keeps the snapshot the same on every architecture.
#[derive(Debug)]
struct LibcTypes;

impl ParseCallbacks for LibcTypes {
    fn blocklisted_type_implements_trait(
        &self,
        name: &str,
        derive: DeriveTrait,
    ) -> Option<ImplementsTrait> {
        Some(match derive {
            DeriveTrait::Default if name.contains("sockaddr") => ImplementsTrait::Manually,
            DeriveTrait::Debug if name.contains("sockaddr") => ImplementsTrait::No,
            _ => ImplementsTrait::Yes,
        })
    }
}
