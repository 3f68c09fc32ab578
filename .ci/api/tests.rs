//! scripts/semver-check runs these first, with its flags for rustdoc.

use std::process::Command;

use super::*;

const RELEASED: &str = "
    mod a {
        pub struct Kept;
        impl Kept {
            pub fn same(name: u8) {}
            pub fn retyped() -> u8 { 0 }
            pub const fn constant() {}
            pub fn removed() {}
        }
        pub struct Gone;
        impl Gone { pub fn member() {} }
        pub enum Closed { A }
        #[non_exhaustive] pub enum Open { A }
        pub struct Literal { pub a: u8 }
        pub trait Required: Send {}
        mod private { pub trait Seal {} }
        pub trait Base: private::Seal {}
        pub trait Sealed: Base {}
        pub trait Provided {}
    }
    pub use user::*;
    #[doc(hidden)] pub mod user { pub use crate::{a::*, cuda}; }
    pub mod cuda { pub struct Shared(u8); }
    pub mod engine { pub fn internal() {} }";

const CURRENT: &str = "
    mod b {
        pub struct Kept;
        impl Kept {
            pub const fn same(renamed: u8) {}
            pub fn retyped() -> u16 { 0 }
            pub fn constant() {}
            pub fn added() {}
        }
        pub enum Closed { A, B }
        #[non_exhaustive] pub enum Open { A, B }
        pub struct Literal { pub a: u8, b: u8 }
        pub trait Required: Send { fn new(); }
        mod private { pub trait Seal {} }
        pub trait Base: private::Seal {}
        pub trait Sealed: Base { fn new(); }
        pub trait Provided { fn new() {} }
    }
    pub use user::*;
    #[doc(hidden)] pub mod user { pub use crate::{b::*, cuda}; }
    pub mod cuda { pub struct Shared(std::cell::Cell<u8>); }";

fn facts_of(name: &str, source: &str) -> BTreeSet<Fact> {
    let folder = env::current_exe().unwrap().with_file_name(name);
    let file = folder.with_extension("rs");
    fs::write(&file, source).unwrap();
    let status = Command::new("rustdoc")
        .args(env::var("RUSTDOCFLAGS").unwrap().split(' '))
        .args(["--edition=2024", "--crate-name=memory", "-o"])
        .args([&folder, &file])
        .status();
    assert!(status.unwrap().success());
    facts(&folder).unwrap()
}

#[test]
fn each_kind_of_break_is_found_and_nothing_else() {
    let (released, current) = (facts_of("released", RELEASED), facts_of("current", CURRENT));
    let broken = breaks(&released, &current).into_iter();
    let mut names: Vec<_> = broken
        .map(|fact| short_name(&fact.path).join("::"))
        .collect();
    names.dedup();
    assert_eq!(
        names.join(" "),
        "Closed Gone Kept::constant Kept::removed Kept::retyped Literal Required Shared"
    );
}

#[test]
fn only_an_unreleased_upgrade_step_that_names_the_item_counts() {
    let named = names_in_upgrade_steps(
        "# Changelog\n## Unreleased\n### Upgrade steps\n\
         - `ucx::Worker::address()` and `Pool`, `close`, Lease::fill\n\
         ### Changes in behaviour\n- `Agent::query`\n\
         ## 0.1.0\n### Upgrade steps\n- `Agent::name`\n",
    );
    for (path, wanted) in [
        ("ucx::Worker::address", true),
        ("memory::Pool", true),
        ("nixl::Worker::address", false),
        ("memory::Pool::lease", false),
        ("ucx::Endpoint::close", false),
        ("memory::Lease::fill", false),
        ("nixl::Agent::query", false),
        ("nixl::Agent::name", false),
    ] {
        let path: Vec<_> = path.split("::").map(String::from).collect();
        assert_eq!(is_named(&path, &named), wanted, "{path:?}");
    }
}
