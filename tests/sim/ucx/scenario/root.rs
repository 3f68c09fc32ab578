// Included in the root of the ucx crate.

pub extern crate fake_ucx as ucx_sys;

#[path = "mod.rs"]
mod scenario;

use scenario::main;
