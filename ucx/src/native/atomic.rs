//! UCX's atomic operations.

use ucx_sys::*;

use super::endpoint::Endpoint;
use super::memory::Rkey;
use super::request::Posted;
use super::worker::Worker;
use crate::update::{Update, Verb};

/// The operand and the reply of one operation, which UCX uses until its request ends. They are on
/// the heap so that no reference to the operation covers them.
pub(crate) struct Operands(Vec<u64>);

impl Default for Operands {
    fn default() -> Self {
        Self(vec![0; 2])
    }
}

impl Operands {
    /// What the word held, once the request has ended.
    pub fn reply(&self, bytes: usize) -> u64 {
        match (bytes, self.0[1].to_ne_bytes()) {
            (4, [a, b, c, d, ..]) => u32::from_ne_bytes([a, b, c, d]).into(),
            _ => self.0[1],
        }
    }

    fn set(&mut self, values: [u64; 2], bytes: usize) {
        for (slot, value) in self.0.iter_mut().zip(values) {
            // A short word goes in both halves, so that it comes first in either byte order.
            *slot = if bytes == 4 {
                value << 32 | value
            } else {
                value
            };
        }
    }
}

impl Endpoint {
    /// The protocols that UCX has used since 1.16 include none for atomics in error mode PEER, and
    /// trying one fails the whole endpoint. Before that, an emulated one whose peer is lost
    /// deregisters whatever its request last held.
    pub fn has_atomics(&self) -> bool {
        !self.guarded
    }
}

impl Worker {
    /// Applies `update` to the peer's word at `address`, and fetches what it held.
    ///
    /// # Safety
    /// `operands` and `key` are left alone until the request ends, and `key` covers the word.
    pub unsafe fn atomic(
        &self,
        endpoint: &Endpoint,
        token: u64,
        update: Update,
        operands: &mut Operands,
        key: &Rkey,
        address: u64,
    ) -> Posted {
        let opcode = match update.verb {
            Verb::Add => UCP_ATOMIC_OP_ADD,
            Verb::And => UCP_ATOMIC_OP_AND,
            Verb::Or => UCP_ATOMIC_OP_OR,
            Verb::Xor => UCP_ATOMIC_OP_XOR,
            Verb::Swap => UCP_ATOMIC_OP_SWAP,
            Verb::CompareSwap => UCP_ATOMIC_OP_CSWAP,
        };
        // A compare-and-swap compares with its operand, and takes the new value from its reply.
        let first = match update.verb {
            Verb::CompareSwap => update.expected,
            _ => update.operand,
        };
        operands.set([first, update.operand], update.bytes);
        let operand = operands.0.as_mut_ptr();
        let mut param = self.param(None, 0);
        param.op_attr_mask |= UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_REPLY_BUFFER;
        param.datatype = ucp_dt_make_contig(update.bytes);
        param.reply_buffer = operand.wrapping_add(1).cast();
        let (call, operand) = (self.ucx.ucp_atomic_op_nbx, operand.cast());
        // SAFETY: the caller's promise.
        self.post(Some(endpoint), token, || unsafe {
            call(endpoint.raw, opcode, operand, 1, address, key.raw, &param)
        })
    }
}
