//! Pools, leases and layouts for memory that UCX and NIXL transfer.
