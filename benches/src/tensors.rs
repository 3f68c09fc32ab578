//! Ranges of mixed sizes in separate allocations, alike on both sides.

use std::ops::Range;

use memory::{Pool, Visibility};

use crate::side::Side;
use crate::{Result, data, gauge};

/// What keeps two ranges of one tensor from being merged.
const GAP: usize = 8;

/// `count` ranges of up to `most` bytes, dealt out to `tensors` allocations.
pub struct Tensors {
    sizes: Vec<usize>,
    /// Each range's tensor and its bytes there, in a random order.
    pub ranges: Vec<(u32, Range<usize>)>,
}

impl Tensors {
    pub fn new(side: &Side) -> Result<Self> {
        let limit = libc::rlimit {
            rlim_cur: 1024,
            rlim_max: 1024,
        };
        // SAFETY: the pointer is to a live value.
        if unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &limit) } != 0 {
            return Err(std::io::Error::last_os_error().into());
        }
        let (mut random, most) = (fastrand::Rng::with_seed(1), side.number("most")?);
        let (mut sizes, mut ranges) = (vec![0; side.number("tensors")?], Vec::new());
        for tensor in (0..sizes.len()).cycle().take(side.number("count")?) {
            let bound = most >> random.u32(0..8);
            let (start, len) = (sizes[tensor], random.usize(1..=bound).next_multiple_of(8));
            ranges.push((tensor as u32, start..start + len));
            sizes[tensor] += len + GAP;
        }
        random.shuffle(&mut ranges);
        Ok(Self { sizes, ranges })
    }

    /// The tensors, holding the pattern.
    pub fn pool<V: Visibility>(&self) -> Result<Pool<V>> {
        let pool = Pool::from_tensors(self.sizes.iter().map(|&len| vec![0; len]).collect())?;
        data::fill(&mut pool.lease_all()?)?;
        Ok(pool)
    }

    /// Each range among the bytes of the whole pool.
    pub fn in_pool<V: Visibility>(&self, pool: &Pool<V>) -> Result<Vec<Range<usize>>> {
        let place = |(tensor, bytes): &(u32, Range<usize>)| {
            let start = pool.block_range(*tensor)?.start;
            Ok(start + bytes.start..start + bytes.end)
        };
        self.ranges.iter().map(place).collect()
    }

    /// Prints a figure for each time that `read` fills the ranges of `pool`.
    pub async fn sample<V: Visibility>(
        &self,
        side: &Side,
        pool: &Pool<V>,
        read: impl AsyncFn() -> Result,
    ) -> Result {
        let ranges = self.in_pool(pool)?;
        for _ in 0..side.number("samples")? {
            pool.lease_all()?.fill(0);
            let figure = gauge::of_transfer(side, read()).await?;
            let lease = pool.lease_all()?;
            for range in &ranges {
                data::check_range(&lease, range.clone(), range.start)?;
            }
            println!("{figure}");
        }
        Ok(())
    }
}
