//! Addresses, descriptors, greetings, grants and control messages.

#![no_main]

libfuzzer_sys::fuzz_target!(init: fuzz::sow(ucx::fuzz_seeds()), |bytes: &[u8]| ucx::fuzz(bytes));
