//! Switches on the simulator's hooks in the ucx crate's source.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-cfg=sim");
}
