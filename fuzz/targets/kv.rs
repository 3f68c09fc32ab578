//! The handshake and control messages of the KV exchange.

#![no_main]

libfuzzer_sys::fuzz_target!(init: fuzz::sow(xferguard::kv::fuzz_seeds()), |bytes: &[u8]| xferguard::kv::fuzz(bytes));
