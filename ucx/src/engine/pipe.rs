//! The two ends of one connection's byte stream.

use std::collections::VecDeque;
use std::task::Waker;

use super::connection::Ownership;

#[derive(Default)]
pub(crate) struct Pipe {
    pub inbound: VecDeque<u8>,
    /// Bytes read that the peer has not been told of.
    pub read: usize,
    /// Bytes written that count against the window.
    pub written: usize,
    pub peer_ended: bool,
    pub ended: bool,
    pub handle: Ownership,
    pub reader: Option<Waker>,
    pub writer: Option<Waker>,
}
