//! Tests on the real NIXL, with peers in processes of their own.

mod rig;
mod transfers;
