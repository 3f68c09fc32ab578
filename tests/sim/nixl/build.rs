//! Switches on the simulator's hooks in the nixl crate's source.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-cfg=sim");
}
