//! A KV-cache exchange over UCX or NIXL that survives its peers.
