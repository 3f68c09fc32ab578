//! The C functions. Each decodes its arguments and calls the network.
//!
//! Their callers keep the contracts of UCX's header, so a pointer is valid for what that says.

mod connections;
mod context;
mod requests;
mod worker;

use std::{mem, ptr};

use real::Functions;

pub fn handle<T>(index: usize) -> *mut T {
    ptr::without_provenance_mut((index + 1) * 64)
}

fn index<T>(handle: *const T) -> usize {
    assert!(!handle.is_null(), "a handle is null");
    handle.addr() / 64 - 1
}

fn print(stream: *mut libc::FILE, text: &str) {
    // SAFETY: the caller of the C function has passed an open stream.
    unsafe { libc::fwrite(text.as_ptr().cast(), 1, text.len(), stream) };
}

pub fn table() -> Functions {
    extern "C" fn missing() {
        panic!("a function of UCX that is not simulated has been called");
    }
    const COUNT: usize = size_of::<Functions>() / size_of::<extern "C" fn()>();
    // SAFETY: each field is a pointer to a C function, and this one neither reads an argument nor
    // returns.
    let mut table =
        unsafe { mem::transmute::<[extern "C" fn(); COUNT], Functions>([missing; COUNT]) };
    context::fill(&mut table);
    worker::fill(&mut table);
    connections::fill(&mut table);
    requests::fill(&mut table);
    table
}
