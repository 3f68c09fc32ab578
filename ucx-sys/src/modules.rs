//! Keeps the modules of one UCX from binding to those of the UCX in NIXL's wheel.
//!
//! The wheel renames its libraries, but its modules keep a SONAME such as `libuct_ib.so.0`. The
//! dynamic linker gives another UCX's module, which needs that name, whichever was loaded first.
//! The wheel's modules need each other by file name, so their SONAMEs can go.
//!
//! Both sys crates compile this file.

use std::collections::BTreeSet;
use std::sync::{Mutex, PoisonError};
use std::{ptr, slice};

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
    let mut folders = object
        .file
        .iter()
        .rev()
        .skip(1)
        .map(|name| name.to_string_lossy());
    folders.next().is_some_and(|name| name == "ucx")
        && (folders.next()).is_some_and(|name| name.starts_with("nixl") && name.ends_with(".libs"))
}

/// # Safety
/// The module stays loaded, and no other thread does this to it.
unsafe fn shorten_soname(module: &Loaded) -> Option<()> {
    let segment = |kind| {
        let found = module.segments.iter().find(|each| each.p_type == kind)?;
        let start = module.base + found.p_vaddr as usize;
        Some(start..start + found.p_memsz as usize)
    };
    let dynamic = segment(libc::PT_DYNAMIC)?;
    let entries = ptr::with_exposed_provenance_mut::<[u64; 2]>(dynamic.start);
    // SAFETY: the dynamic section is an array of tags with their values. The value of a SONAME is
    // an offset into the string table, and a name is never empty. The section is in a writable
    // segment, whose whole pages in the RELRO range the dynamic linker has made read-only.
    unsafe {
        let index = slice::from_raw_parts(entries, dynamic.len() / size_of::<[u64; 2]>())
            .iter()
            .position(|[tag, _]| *tag == DT_SONAME)?;
        let offset = &raw mut (*entries.add(index))[1];
        let page_size = libc::sysconf(libc::_SC_PAGESIZE) as usize;
        let floor = |address: usize| address / page_size * page_size;
        let page = offset.map_addr(floor).cast::<libc::c_void>();
        if libc::mprotect(page, page_size, libc::PROT_READ | libc::PROT_WRITE) != 0 {
            return None;
        }
        offset.write_volatile(offset.read() + 1);
        let relro = segment(libc::PT_GNU_RELRO)?;
        if (floor(relro.start)..floor(relro.end)).contains(&page.addr()) {
            libc::mprotect(page, page_size, libc::PROT_READ);
        }
    }
    Some(())
}
