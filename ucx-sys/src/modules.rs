//! Keeps the modules of one UCX from binding to those of the UCX in NIXL's wheel.
//!
//! The wheel renames its libraries, but its modules keep a SONAME such as `libuct_ib.so.0`. The
//! dynamic linker gives another UCX's module, which needs that name, whichever was loaded first.
//! The wheel's modules need each other by file name, so their SONAMEs can go.
//!
//! Both sys crates compile this file.

use std::collections::BTreeSet;
use std::sync::{Mutex, PoisonError};

use crate::object::{self, Loaded};

const DT_SONAME: u64 = 14;

/// Has the SONAME of each loaded module of NIXL's wheel start one letter later.
pub(crate) fn hide_nixls() {
    static HIDDEN: Mutex<BTreeSet<usize>> = Mutex::new(BTreeSet::new());
    for module in object::loaded().iter().filter(|each| is_nixls(each)) {
        if module.pin().is_some()
            && (HIDDEN.lock().unwrap_or_else(PoisonError::into_inner)).insert(module.base)
        {
            // SAFETY: it is pinned, and this is the first time.
            unsafe { shorten_soname(module) };
        }
    }
}

/// Whether it is in a folder such as `nixl_cu12.libs/ucx`.
fn is_nixls(object: &Loaded) -> bool {
    let names = object.file.iter().map(|name| name.to_string_lossy());
    let mut folders = names.rev().skip(1);
    folders.next().is_some_and(|name| name == "ucx")
        && (folders.next()).is_some_and(|name| name.starts_with("nixl") && name.ends_with(".libs"))
}

/// # Safety
/// The module stays loaded, and no other thread does this to it.
unsafe fn shorten_soname(module: &Loaded) -> Option<()> {
    let offset = module.dynamic_entry(DT_SONAME)?;
    // SAFETY: the value of a SONAME is an offset into the string table, and a name is never empty.
    unsafe { module.overwrite(offset, offset.read() + 1) }
}
