//! One conversation's keys and values, in the pool's blocks.

use anyhow::Result;
use xferguard::{Exposed, Lease, Pool, SharedLease};

pub const BLOCK_TOKENS: usize = 16;

/// Full blocks are shared, so that they can travel while attention goes on reading them.
pub struct Cache {
    pub full: SharedLease<Exposed>,
    pub open: Lease<Exposed>,
    /// The tokens that have their keys and values here.
    pub len: usize,
}

impl Cache {
    pub fn new(pool: &Pool<Exposed>) -> Result<Self> {
        Ok(Self {
            full: pool.try_reserve(0)?.into_shared(),
            open: pool.try_reserve(0)?,
            len: 0,
        })
    }

    /// Makes room for `tokens` more.
    pub async fn grow(&mut self, tokens: usize) -> Result<()> {
        let held = self.full.ids().len() + self.open.ids().len();
        let wanted = (self.len + tokens).div_ceil(BLOCK_TOKENS);
        if wanted > held {
            self.open.grow(wanted - held).await?;
        }
        Ok(())
    }

    /// Shares the blocks that have filled up, and returns those.
    pub fn seal(&mut self) -> Result<SharedLease<Exposed>> {
        let filled = self.len / BLOCK_TOKENS - self.full.ids().len();
        let rest = self.open.split_off(filled)?;
        let sealed = std::mem::replace(&mut self.open, rest).into_shared();
        self.full.append(sealed.clone())?;
        Ok(sealed)
    }

    /// Stores one tensor's row for each of the next tokens.
    pub fn write(&mut self, part: usize, rows: &[Vec<f32>]) -> Result<()> {
        let first = self.len - self.full.ids().len() * BLOCK_TOKENS;
        for (token, row) in (first..).zip(rows) {
            let block = self.open.slice_mut(token / BLOCK_TOKENS, part)?;
            block[token % BLOCK_TOKENS * row.len()..][..row.len()].copy_from_slice(row);
        }
        Ok(())
    }

    /// One tensor's first `elements`.
    pub fn gather(&self, part: usize, elements: usize) -> Result<Vec<f32>> {
        let full = (0..self.full.ids().len()).map(|block| self.full.slice(block, part));
        let open = (0..self.open.ids().len()).map(|block| self.open.slice(block, part));
        let blocks: Vec<&[f32]> = full.chain(open).collect::<Result<_, _>>()?;
        let mut gathered = blocks.concat();
        gathered.truncate(elements);
        Ok(gathered)
    }
}
