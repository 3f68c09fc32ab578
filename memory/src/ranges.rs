//! Lists of byte ranges, and their division into the runs that an engine moves.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use crate::error::{Error, ErrorKind, Result};
use crate::raw::geometry::Geometry;
use crate::raw::listed::Listed;
use crate::raw::raw_buffer::RawBuffer;
use crate::raw::selection::Selection;
use crate::window::within;

/// Pairs of a local and a remote range, of any sizes, that move as one transfer.
///
/// A local range is bytes of one of the leases that the transfer takes, seen through its window. A
/// remote range is bytes of a key's pool, counted block by block. A list is built once, and can be
/// posted any number of times, with other leases too.
///
/// A transfer checks the whole list before any byte moves, and its error names the range at fault:
/// `OutOfRange`, `Mismatch` for sides of unequal length, `InvalidInput` for destinations that
/// overlap, or the error of its key. It can have 2<sup>24</sup> unbroken pieces.
#[derive(Clone)]
pub struct RangeList<K> {
    pairs: Vec<Pair>,
    keys: Vec<K>,
    /// Each key's place in `keys`, by its id.
    places: BTreeMap<usize, usize>,
}

#[derive(Clone)]
struct Pair {
    /// Its index in the list that it was pushed to.
    index: usize,
    buffer: usize,
    local: Range<usize>,
    key: usize,
    remote: Range<usize>,
}

/// What the remote side of a [`RangeList`] can name.
pub trait RemoteMemory: Clone {
    /// A number that its clones share, and that no other live key has.
    fn id(&self) -> usize;

    /// Where its blocks lie.
    fn geometry(&self) -> &Geometry;

    /// A region's address space, such as a device or a file, and its start there. Two keys to the
    /// same memory agree on both.
    fn locate(&self, region: usize) -> (u64, u64);
}

/// The ranges between one lease and one key.
#[derive(Debug)]
pub struct Run<'a, K> {
    /// The index of its first range.
    pub index: usize,
    /// The lease's position among the transfer's.
    pub lease: usize,
    /// The key.
    pub key: &'a K,
    /// The lease, narrowed to its ranges.
    pub local: RawBuffer,
    /// The key's ranges.
    pub remote: Selection,
}

/// Bytes that a range writes: an address space, the start and end there, and the range's index.
type Destination = (u64, u64, u64, usize);

impl<K> Default for RangeList<K> {
    fn default() -> Self {
        Self {
            pairs: Vec::new(),
            keys: Vec::new(),
            places: BTreeMap::new(),
        }
    }
}

impl<K: RemoteMemory> RangeList<K> {
    /// A list with no ranges.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a pair: a lease's position among the transfer's with a range of it, and a key with a
    /// range of its pool.
    pub fn push(&mut self, local: (usize, Range<usize>), remote: (&K, Range<usize>)) {
        let key = *self.places.entry(remote.0.id()).or_insert_with(|| {
            self.keys.push(remote.0.clone());
            self.keys.len() - 1
        });
        self.pairs.push(Pair {
            index: self.pairs.len(),
            buffer: local.0,
            local: local.1,
            key,
            remote: remote.1,
        });
    }

    /// The number of pairs.
    pub fn len(&self) -> usize {
        self.pairs.len()
    }

    /// Whether there are no pairs.
    pub fn is_empty(&self) -> bool {
        self.pairs.is_empty()
    }

    /// Only the pairs at `indices`. An error of their transfer names the index in this list.
    ///
    /// # Errors
    /// `OutOfRange` if the list has no such pair.
    pub fn select(&self, indices: &[usize]) -> Result<Self> {
        let mut selected = Self::new();
        for &index in indices {
            let pair = self.pairs.get(index).ok_or_else(|| {
                let text = format!("range {index} is outside a list of {}", self.len());
                Error::new(ErrorKind::OutOfRange, text)
            })?;
            let remote = (&self.keys[pair.key], pair.remote.clone());
            selected.push((pair.buffer, pair.local.clone()), remote);
            selected.pairs.last_mut().expect("just pushed").index = pair.index;
        }
        Ok(selected)
    }

    /// Checks the list against `leases`, and groups its pairs by lease and key. `admit` is asked
    /// once about each group.
    #[doc(hidden)]
    pub fn runs(
        &self,
        leases: &[RawBuffer],
        writes_remote: bool,
        mut admit: impl FnMut(&K, &RawBuffer) -> Result<()>,
    ) -> Result<Vec<Run<'_, K>>> {
        let pools = self.keys.iter().map(|key| key.geometry().all());
        let pools = pools.collect::<Result<Vec<_>>>()?;
        let mut groups = BTreeMap::<_, (usize, Listed, Listed)>::new();
        let mut destinations = Vec::with_capacity(self.len());
        let mut room = 2 * Listed::MAX;
        let mut add = |pair: &Pair| {
            let (key, pool) = (&self.keys[pair.key], &pools[pair.key]);
            let (lease, local, remote) = pair.check(leases, pool)?;
            let group = (pair.buffer, pair.key);
            if !groups.contains_key(&group) {
                admit(key, lease)?;
            }
            let first = || (pair.index, Listed::default(), Listed::default());
            let (_, near, far) = groups.entry(group).or_insert_with(first);
            let mut count = || {
                let text = "the list has more than 2^24 unbroken pieces: divide it";
                let left = room.checked_sub(1).map(|left| room = left);
                left.ok_or_else(|| Error::new(ErrorKind::LimitReached, text))
            };
            for segment in lease.segments(local.clone()) {
                count()?;
                near.push(segment);
            }
            for segment in pool.segments(remote) {
                count()?;
                far.push(segment);
                if writes_remote {
                    let (space, start) = key.locate(segment.region);
                    let start = start.saturating_add(segment.offset as u64);
                    let end = start.saturating_add(segment.len as u64);
                    destinations.push((space, start, end, pair.index));
                }
            }
            if !writes_remote && !local.is_empty() {
                let (start, end) = (local.start as u64, local.end as u64);
                destinations.push((pair.buffer as u64, start, end, pair.index));
            }
            Ok(())
        };
        for pair in &self.pairs {
            add(pair).map_err(|error: Error| error.context(format!("range {}", pair.index)))?;
        }
        check_disjoint(destinations)?;
        let run = |((buffer, key), (index, near, far)): ((usize, usize), _)| {
            Ok(Run {
                index,
                lease: buffer,
                key: &self.keys[key],
                local: leases[buffer].narrowed(near)?,
                remote: Selection::listed(pools[key].layout(), Arc::new(far))?,
            })
        };
        groups.into_iter().map(run).collect()
    }
}

impl Pair {
    fn check<'a>(
        &self,
        leases: &'a [RawBuffer],
        pool: &Selection,
    ) -> Result<(&'a RawBuffer, Range<usize>, Range<usize>)> {
        let lease = leases.get(self.buffer).ok_or_else(|| {
            let text = format!("it names lease {} of {}", self.buffer, leases.len());
            Error::new(ErrorKind::OutOfRange, text)
        })?;
        let local = within("its local bytes", Some(self.local.clone()), lease.len())?;
        let remote = within("its remote bytes", Some(self.remote.clone()), pool.len())?;
        if local.len() != remote.len() {
            let text = format!(
                "it has {} local bytes and {} remote",
                local.len(),
                remote.len()
            );
            return Err(Error::new(ErrorKind::Mismatch, text));
        }
        Ok((lease, local, remote))
    }
}

fn check_disjoint(mut destinations: Vec<Destination>) -> Result<()> {
    destinations.sort_unstable();
    for (&(space, _, end, one), &(next_space, start, _, other)) in
        destinations.iter().zip(destinations.iter().skip(1))
    {
        if space == next_space && start < end {
            let (earlier, later) = (one.min(other), one.max(other));
            let text = format!("range {later}: its destination overlaps that of range {earlier}");
            return Err(Error::new(ErrorKind::InvalidInput, text));
        }
    }
    Ok(())
}

impl<K> std::fmt::Debug for RangeList<K> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "RangeList({} ranges)", self.pairs.len())
    }
}
