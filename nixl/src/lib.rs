//! Safe, async NIXL.
