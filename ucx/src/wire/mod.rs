//! Every byte that two users of this crate exchange. Nothing here needs the native library.
//!
//! `docs/formats-ucx.md` specifies the layouts.

mod control;
mod envelope;

pub(crate) use control::{CONTROL_ID, Control, Refusal, SegmentList};
pub use envelope::{Address, Descriptor};
pub(crate) use envelope::{Grant, Hello, RegionKey, Share};
