//! Metadata, descriptors, control messages and NIXL's own framing.

#![no_main]

libfuzzer_sys::fuzz_target!(init: fuzz::sow(nixl::fuzz_seeds()), |bytes: &[u8]| nixl::fuzz(bytes));
