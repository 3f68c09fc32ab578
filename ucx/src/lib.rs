//! Safe, async UCX.
