use std::ops::Range;

use crate::error::{Error, ErrorKind, Result};
use crate::layout::Layout;

/// The bytes of some blocks that a transfer moves. The default is all of them.
///
/// Bytes are taken block by block, within a block part by part, and within a part run by run.
/// The two sides of a transfer may use different windows as long as they hold as many bytes.
///
/// ```
/// // Layers 0 to 3, keys and values; of each of 16 tokens, the last two of eight 256-byte heads.
/// let window = memory::Window::all().parts(0..8).runs(6 * 256..8 * 256, 8 * 256, 16);
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Window {
    parts: Option<Range<usize>>,
    runs: Option<(Range<usize>, usize, usize)>,
    bytes: Option<Range<usize>>,
}

/// A window's parts and runs, proved to fit a layout.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct FittedWindow {
    pub first_part: usize,
    pub parts: usize,
    pub offset: usize,
    pub run: usize,
    pub stride: usize,
    pub runs: usize,
}

impl FittedWindow {
    /// The shape of listed segments, which no stride describes.
    pub const LISTED: Self = Self {
        first_part: 0,
        parts: 1,
        offset: 0,
        run: 0,
        stride: 0,
        runs: 1,
    };

    /// The bytes that it selects of each block.
    pub fn block_bytes(&self) -> usize {
        self.parts * self.runs * self.run
    }
}

impl Window {
    /// Every byte of every block.
    #[inline]
    pub fn all() -> Self {
        Self::default()
    }

    /// Only these parts of each block.
    #[must_use]
    pub fn parts(mut self, parts: Range<usize>) -> Self {
        self.parts = Some(parts);
        self
    }

    /// Of each part, only `count` runs: `first`, and others like it every `stride` bytes.
    #[must_use]
    pub fn runs(mut self, first: Range<usize>, stride: usize, count: usize) -> Self {
        self.runs = Some((first, stride, count));
        self
    }

    /// Of all the bytes that the rest of the window selects, only this range.
    #[must_use]
    pub fn bytes(mut self, bytes: Range<usize>) -> Self {
        self.bytes = Some(bytes);
        self
    }

    /// Fits the window to `len` bytes that have no parts of equal size.
    pub(crate) fn fit_bytes(&self, len: usize) -> Result<Range<usize>> {
        if self.runs.is_some() || self.parts.as_ref().is_some_and(|parts| *parts != (0..1)) {
            let text = "a tensor set has no parts or runs: use Window::bytes or a RangeList";
            return Err(Error::new(ErrorKind::InvalidInput, text));
        }
        within("bytes", self.bytes.clone(), len)
    }

    /// Fits the window to `blocks` blocks of a checked layout.
    #[inline]
    pub(crate) fn fit(
        &self,
        layout: &Layout,
        blocks: usize,
    ) -> Result<(FittedWindow, Range<usize>)> {
        let parts = within("parts", self.parts.clone(), layout.parts())?;
        let (first, stride, runs) = self.runs.clone().unwrap_or((0..layout.part_bytes(), 0, 1));
        let first = within("run", Some(first), layout.part_bytes())?;
        if runs > 1 && stride < first.len() {
            let text = format!(
                "runs of {} bytes overlap at a stride of {stride}",
                first.len()
            );
            return Err(Error::new(ErrorKind::InvalidInput, text));
        }
        let end = runs
            .saturating_sub(1)
            .saturating_mul(stride)
            .saturating_add(first.end);
        within("runs", Some(0..end), layout.part_bytes())?;

        let (run, runs) = if stride == first.len() || runs == 0 || first.is_empty() {
            (first.len() * runs, 1)
        } else {
            (first.len(), runs)
        };
        let shape = FittedWindow {
            first_part: parts.start,
            parts: parts.len(),
            offset: first.start,
            run,
            stride: if runs == 1 { 0 } else { stride },
            runs,
        };
        let Some(total) = (run * runs * shape.parts).checked_mul(blocks) else {
            let text = "the blocks hold more bytes than the address space";
            return Err(Error::new(ErrorKind::OutOfRange, text));
        };
        Ok((shape, within("bytes", self.bytes.clone(), total)?))
    }
}

/// `range`, or everything, if it lies in `0..len`.
#[inline]
pub(crate) fn within(what: &str, range: Option<Range<usize>>, len: usize) -> Result<Range<usize>> {
    match range {
        None => Ok(0..len),
        Some(range) if range.start <= range.end && range.end <= len => Ok(range),
        Some(range) if range.start > range.end => Err(Error::new(
            ErrorKind::OutOfRange,
            format!("{what} {range:?} must not end before its start"),
        )),
        Some(range) => Err(Error::new(
            ErrorKind::OutOfRange,
            format!("{what} {range:?} must lie within 0..{len}"),
        )),
    }
}
