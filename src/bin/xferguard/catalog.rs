//! What `serve` offers: blocks of data, then blocks that hold a checksum of each.

use std::ops::Range;

use xferguard::kv::Identity;
use xferguard::{Error, ErrorKind, Layout, Result};
use xxhash_rust::xxh3::xxh3_64_with_seed;

/// The key of the standing offer.
pub const KEY: &str = "blocks";
pub const CHECKSUM_BYTES: usize = 8;
const MAGIC: &[u8] = b"xferguard serve 1\n";

#[derive(Clone, Copy, Debug)]
pub struct Catalog {
    /// The size of the data. Zeros fill up its last block.
    pub bytes: usize,
    pub block_bytes: usize,
}

impl Catalog {
    pub fn new(bytes: usize, block_bytes: usize) -> Result<Self> {
        if bytes.div_ceil(block_bytes) > Layout::MAX_BLOCKS / (1 + CHECKSUM_BYTES) {
            let text = format!(
                "{bytes} bytes are too many blocks of {block_bytes}: use a larger --block-size"
            );
            return Err(Error::new(ErrorKind::LimitReached, text));
        }
        Ok(Self { bytes, block_bytes })
    }

    /// Reads the server's label.
    pub fn of(server: &Identity) -> Result<Self> {
        let Some(Ok(bytes)) = server.label().strip_prefix(MAGIC).map(TryInto::try_into) else {
            let name = server.name();
            let text = format!("{name:?} is an exchange, but not an `xferguard serve`");
            return Err(Error::new(ErrorKind::Mismatch, text));
        };
        let bytes = u64::from_le_bytes(bytes) as usize;
        Self::new(bytes, server.shape().head_size())
    }

    pub fn label(&self) -> Vec<u8> {
        [MAGIC, &(self.bytes as u64).to_le_bytes()].concat()
    }

    /// An empty file has one block too.
    pub fn data_blocks(&self) -> Range<u32> {
        0..self.bytes.div_ceil(self.block_bytes).max(1) as u32
    }

    pub fn checksum_blocks(&self) -> Range<u32> {
        let data = self.data_blocks();
        data.end..data.end + (data.len() * CHECKSUM_BYTES).div_ceil(self.block_bytes) as u32
    }

    /// How much of a data block is data.
    pub fn bytes_in(&self, id: u32) -> usize {
        self.block_bytes
            .min(self.bytes - id as usize * self.block_bytes)
    }
}

/// The id is part of it, so a block in the wrong place fails.
pub fn checksum(id: u32, block: &[u8]) -> [u8; CHECKSUM_BYTES] {
    xxh3_64_with_seed(block, id.into()).to_le_bytes()
}
