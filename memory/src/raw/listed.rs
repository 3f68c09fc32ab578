//! Bytes of a pool that no stride describes: tensors of mixed sizes, or a caller's ranges.

use super::segments::Segment;

/// Segments laid end to end.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Listed {
    /// The blocks that the segments are, if they are whole ones.
    pub ids: Vec<u32>,
    segments: Vec<Segment>,
    ends: Vec<usize>,
}

impl Listed {
    /// The most segments in one transfer.
    pub const MAX: usize = 1 << 24;

    /// Appends a segment, as a part of the last one if it continues that. The sum saturates.
    pub fn push(&mut self, segment: Segment) {
        if segment.len == 0 {
            return;
        }
        let end = self.bytes().saturating_add(segment.len);
        match self.segments.last_mut().zip(self.ends.last_mut()) {
            Some((last, last_end))
                if last.region == segment.region && last.offset + last.len == segment.offset =>
            {
                last.len += segment.len;
                *last_end = end;
            }
            _ => {
                self.segments.push(segment);
                self.ends.push(end);
            }
        }
    }

    pub fn bytes(&self) -> usize {
        self.ends.last().copied().unwrap_or(0)
    }

    /// The segments from the one that has the byte `position` on, and the bytes of it before that.
    pub fn from(&self, position: usize) -> (&[Segment], usize) {
        let index = self.ends.partition_point(|&end| end <= position);
        let start = index.checked_sub(1).map_or(0, |before| self.ends[before]);
        (&self.segments[index..], position - start)
    }
}
