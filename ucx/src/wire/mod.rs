//! Every byte that two users of this crate exchange. Nothing here needs the native library.
//!
//! `docs/formats-ucx.md` specifies the layouts.

mod batch;
mod control;
mod envelope;
#[cfg(any(fuzzing, test))]
pub(crate) mod fuzz;
mod refusal;
mod service;
#[cfg(test)]
mod tests;

pub(crate) use batch::{Batch, LONGEST_PART};
pub(crate) use control::{
    BATCH_HEADER, CONTROL_ID, Control, SegmentList, header_tag, tag_header, unwrap_header,
    wrap_header,
};
pub use envelope::{Address, Descriptor};
pub(crate) use envelope::{Grant, Hello, RegionKey, Share};
pub(crate) use refusal::Refusal;
pub(crate) use service::Service;
