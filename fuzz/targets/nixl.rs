//! Metadata, descriptors, control messages and NIXL's own framing.

#![no_main]

// Only `cargo fuzz` builds the crate's entry points.
#[cfg(fuzzing)]
libfuzzer_sys::fuzz_target!(init: fuzz::sow(nixl::fuzz_seeds()), |bytes: &[u8]| nixl::fuzz(bytes));
