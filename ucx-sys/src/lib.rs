//! Raw bindings to UCX, loaded at run time.
