//! What the tests of both sys crates share. Both compile this file.

use std::ffi::c_int;
use std::path::Path;
use std::{env, fs, mem, ptr};

use support::TempDir;

const SNAPSHOT: &str = include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/src/snapshot.rs"));

/// A C expression, and the value that Rust gives it.
pub type Fact = (String, i128);

/// The size, alignment and field offsets of `structure: field field;` as [`Fact`]s.
macro_rules! layouts {
    ($($name:ident: $($field:ident)*;)*) => {{
        let mut facts = Vec::new();
        $(
            let c = common::c_type(stringify!($name));
            facts.push((format!("sizeof({c})"), size_of::<$name>() as i128));
            facts.push((format!("_Alignof({c})"), align_of::<$name>() as i128));
            $(
                let expression = format!("offsetof({c}, {})", stringify!($field));
                facts.push((expression, std::mem::offset_of!($name, $field) as i128));
            )*
        )*
        facts
    }};
}
pub(crate) use layouts;

pub fn c_type(name: &str) -> String {
    if name.ends_with("_t") {
        name.to_owned()
    } else {
        format!("struct {name}")
    }
}

/// Every constant of the snapshot.
pub fn constants() -> Vec<Fact> {
    let declarations = SNAPSHOT.split("pub const ").skip(1);
    declarations
        .map(|text| {
            let (name, rest) = text.split_once(':').unwrap();
            (
                name.to_owned(),
                rest.split(['=', ';'])
                    .nth(1)
                    .unwrap()
                    .trim()
                    .parse()
                    .unwrap(),
            )
        })
        .collect()
}

pub fn assert_every_structure_is_among(facts: &[Fact]) {
    for text in SNAPSHOT.split("pub struct ").skip(1) {
        let (name, body) = text.split_once(" {").unwrap();
        let is_opaque = body.trim_start().starts_with("_unused");
        let size = format!("sizeof({})", c_type(name));
        let is_checked = facts.iter().any(|(expression, _)| *expression == size);
        assert!(
            is_checked || is_opaque || name.contains("bindgen"),
            "the layout of {name} is not checked"
        );
    }
}

pub fn assert_in_c(include: &Path, headers: &str, facts: &[Fact]) {
    assert!(!facts.is_empty());
    let mut source = format!("#include <stddef.h>\n{headers}\n");
    for (expression, value) in facts {
        source += &format!("_Static_assert(({expression}) == {value}, \"{expression}\");\n");
    }
    compile(&source, &["-fsyntax-only", "-I", include.to_str().unwrap()]);
}

/// Builds a stand-in for a library that the loader must refuse.
pub fn shared_object(file: &Path, source: &str) {
    fs::create_dir_all(file.parent().unwrap()).unwrap();
    compile(source, &["-shared", "-o", file.to_str().unwrap()]);
}

fn compile(source: &str, arguments: &[&str]) {
    let folder = TempDir::new();
    let file = folder.path().join("test.c");
    fs::write(&file, source).unwrap();
    let target = env!("BUILD_TARGET");
    let compiler = cc::Build::new()
        .target(target)
        .host(target)
        .opt_level(0)
        .cargo_metadata(false)
        .get_compiler();
    let output = compiler
        .to_command()
        .arg(file)
        .args(arguments)
        .output()
        .unwrap();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
}

pub fn assert_snapshot_is_current(pinned: &Path) {
    let used = option_env!("BINDINGS_INCLUDE").and_then(|path| fs::canonicalize(path).ok());
    if used != pinned.canonicalize().ok() {
        let reason = option_env!("BINDINGS_FALLBACK").unwrap_or("the build chose other headers");
        assert!(env::var_os("CI").is_none(), "{reason}");
        return support::skip(reason);
    }
    let generated = include_str!(concat!(env!("OUT_DIR"), "/bindings.rs"));
    let tokens = |text: &str| text.replace(|c: char| c.is_whitespace() || c == ',', "");
    assert!(
        tokens(generated) == tokens(SNAPSHOT),
        "the snapshot is out of date: run scripts/update-bindings"
    );
}

/// A virtual environment whose `site-packages` is a link to `packages`.
pub fn virtual_environment(packages: &Path) -> TempDir {
    let environment = TempDir::new();
    let python = environment.path().join("lib/python3.12");
    fs::create_dir_all(&python).unwrap();
    std::os::unix::fs::symlink(packages, python.join("site-packages")).unwrap();
    environment
}

/// Installs a handler for SIGHUP, as a server that reloads its settings would.
pub fn handle_sighup() {
    extern "C" fn reload(_: c_int) {}
    // SAFETY: the handler does nothing.
    unsafe { libc::signal(libc::SIGHUP, reload as *const () as libc::sighandler_t) };
}

/// The handler of each standard signal.
pub fn signal_handlers() -> Vec<libc::sighandler_t> {
    let handler = |signal| {
        // SAFETY: all zeros is a valid `sigaction`, and with a null new action the call only reads.
        unsafe {
            let mut action: libc::sigaction = mem::zeroed();
            libc::sigaction(signal, ptr::null(), &mut action);
            action.sa_sigaction
        }
    };
    (1..32).map(handler).collect()
}

/// How many mapped files have a name that starts with `name`.
pub fn copies_of(name: &str) -> usize {
    let files = support::Probe::this().mapped_files();
    files
        .iter()
        .filter(|file| {
            file.file_name()
                .is_some_and(|file| file.to_string_lossy().starts_with(name))
        })
        .count()
}
