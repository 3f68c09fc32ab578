//! The memory that every contender moves, and the check of what arrived.

use std::ops::Range;

use memory::{Exposed, Layout, Lease, Pool, Visibility};

use crate::Result;
use crate::side::Side;

/// Draws of `count` random blocks on each side, from pools of `pool` blocks of `size` bytes.
pub struct Draw {
    pub layout: Layout,
    /// The pools are made of vectors, as a user's own memory is.
    adopted: bool,
    count: usize,
    from: Vec<u32>,
    to: Vec<u32>,
}

impl Draw {
    pub fn new(side: &Side) -> Result<Self> {
        let layout = Layout::paged(side.number("pool")?, side.number("size")?);
        let ids: Vec<u32> = (0..layout.blocks() as u32).collect();
        Ok(Self {
            layout,
            adopted: side.has("adopted"),
            count: side.number("count")?,
            from: ids.clone(),
            to: ids,
        })
    }

    /// The owner's pool, which holds the pattern.
    pub fn source(&self) -> Result<Pool<Exposed>> {
        if !self.adopted {
            return source(self.layout);
        }
        let pool = self.adopt()?;
        fill(&mut pool.lease_all()?)?;
        Ok(pool)
    }

    /// The initiator's pool.
    pub fn destination(&self) -> Result<Pool> {
        match self.adopted {
            true => self.adopt(),
            false => destination(self.layout),
        }
    }

    fn adopt<V: Visibility>(&self) -> Result<Pool<V>> {
        let region = vec![1_u8; self.layout.region_bytes()];
        Ok(Pool::from_memory(self.layout, vec![region]).map_err(memory::Error::from)?)
    }

    pub fn from(&self) -> &[u32] {
        &self.from[..self.count]
    }

    pub fn to(&self) -> &[u32] {
        &self.to[..self.count]
    }

    /// Draws afresh, and clears the destination blocks.
    pub fn next<V: Visibility>(&mut self, destination: &Pool<V>) -> Result {
        fastrand::shuffle(&mut self.from);
        fastrand::shuffle(&mut self.to);
        destination.lease(self.to())?.fill(0);
        Ok(())
    }

    pub fn check<V: Visibility>(&self, destination: &Pool<V>) -> Result {
        let size = self.layout.block_bytes();
        let offsets = self.from().iter().map(|&id| id as usize * size);
        check(&destination.lease(self.to())?, size, offsets)
    }
}

/// A pool that holds the pattern, in shared huge pages.
pub fn source(layout: Layout) -> Result<Pool<Exposed>> {
    let pool = Pool::exposed(layout)?;
    fill(&mut pool.lease_all()?)?;
    Ok(pool)
}

/// A pool in private huge pages, all of them present.
pub fn destination(layout: Layout) -> Result<Pool> {
    let pool = Pool::new(layout)?;
    pool.lease_all()?.fill(0);
    Ok(pool)
}

/// Writes the start of the pattern.
pub fn fill<V: Visibility>(lease: &mut Lease<V>) -> Result {
    let mut bytes = vec![0; lease.len().min(32 << 10)];
    for offset in (0..lease.len()).step_by(bytes.len()) {
        bytes.truncate(lease.len() - offset);
        for (chunk, word) in bytes.as_chunks_mut().0.iter_mut().zip(words(offset)) {
            *chunk = word.to_ne_bytes();
        }
        lease.write(offset, &bytes)?;
    }
    Ok(())
}

/// Checks that each `size` bytes of `lease` are the pattern from the next of `offsets` on.
pub fn check<V: Visibility>(
    lease: &Lease<V>,
    size: usize,
    offsets: impl IntoIterator<Item = usize>,
) -> Result {
    let check = |(index, offset)| check_range(lease, index * size..(index + 1) * size, offset);
    offsets.into_iter().enumerate().try_for_each(check)
}

/// Checks that the bytes `range` of `lease` are the pattern from `offset` on.
pub fn check_range<V: Visibility>(lease: &Lease<V>, range: Range<usize>, offset: usize) -> Result {
    let (mut buffer, mut words) = ([0; 4096], words(offset));
    for start in range.clone().step_by(buffer.len()) {
        let bytes = &mut buffer[..(range.end - start).min(4096)];
        lease.read(start, bytes)?;
        let pairs = bytes.as_chunks().0.iter().zip(&mut words);
        if pairs.fold(0, |wrong, (chunk, word)| {
            wrong | (u64::from_ne_bytes(*chunk) ^ word)
        }) != 0
        {
            return Err(format!("the bytes {range:?} arrived wrong").into());
        }
    }
    Ok(())
}

/// No word repeats and none is zero, so a misplaced or missing one shows.
fn words(offset: usize) -> impl Iterator<Item = u64> {
    (offset as u64 / 8 + 1..u64::MAX).map(|index| index.wrapping_mul(0x9e37_79b9_7f4a_7c15))
}
