//! Raw bindings to NIXL, loaded at run time.
