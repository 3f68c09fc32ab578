// Included in the root of the nixl crate.

pub extern crate fake_nixl as nixl_sys;

#[path = "mod.rs"]
mod scenario;

use scenario::main;
