use std::ops::Range;

use super::selection::{Ids, Selection};

/// An unbroken, non-empty range of one region.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Segment {
    /// The index of the region.
    pub region: usize,
    /// The first byte, from the region's start.
    pub offset: usize,
    /// The number of bytes.
    pub len: usize,
}

/// The segments of a selection or buffer, in order, with neighbours merged.
#[derive(Clone, Debug)]
pub struct Segments<'a> {
    source: Source<'a>,
    left: usize,
}

/// Two sequences of segments, cut so that each pair is of one length.
#[derive(Clone, Debug)]
pub struct Pairs<'a> {
    sides: [Segments<'a>; 2],
    rest: [Segment; 2],
}

#[derive(Clone, Debug)]
enum Source<'a> {
    Flat { offset: usize },
    Chain { ends: &'a [usize], position: usize },
    Listed { rest: &'a [Segment], skip: usize },
    Strided(Cursor<'a>),
}

#[derive(Clone, Debug)]
struct Cursor<'a> {
    selection: &'a Selection,
    block: usize,
    part: usize,
    run: usize,
    skip: usize,
}

impl Segment {
    pub(crate) fn whole(region: usize, len: usize) -> Self {
        let offset = 0;
        Self {
            region,
            offset,
            len,
        }
    }
}

impl Selection {
    /// Where it starts in region 0, if it is a range of neighbouring blocks of a dense layout.
    #[inline(always)]
    pub fn flat_offset(&self) -> Option<usize> {
        self.flat
    }

    /// The segments that hold the bytes `range` of the selection. Starting anywhere costs the
    /// same, so a driver resumes a batch by remembering one offset.
    ///
    /// # Panics
    /// If `range` is not within `0..self.len()`.
    #[inline(always)]
    pub fn segments(&self, range: Range<usize>) -> Segments<'_> {
        assert!(range.start <= range.end && range.end <= self.len());
        match self.flat {
            Some(offset) => Segments::flat(offset + range.start..offset + range.end),
            None => self.scattered(range),
        }
    }

    fn scattered(&self, range: Range<usize>) -> Segments<'_> {
        let (start, shape) = (self.bytes.start + range.start, &self.shape);
        let source = match &self.ids {
            _ if range.is_empty() => Source::Flat { offset: 0 },
            Ids::Listed(listed) => {
                let (rest, skip) = listed.from(start);
                Source::Listed { rest, skip }
            }
            _ => {
                let run = start / shape.run;
                let part = run / shape.runs;
                Source::Strided(Cursor {
                    selection: self,
                    block: part / shape.parts,
                    part: part % shape.parts,
                    run: run % shape.runs,
                    skip: start % shape.run,
                })
            }
        };
        Segments {
            source,
            left: range.len(),
        }
    }
}

impl<'a> Segments<'a> {
    /// The bytes `range` of region 0.
    #[inline]
    pub fn flat(range: Range<usize>) -> Self {
        Self {
            source: Source::Flat {
                offset: range.start,
            },
            left: range.len(),
        }
    }

    /// The bytes `range` of regions laid end to end, where region `i` ends at `ends[i]`.
    pub(crate) fn chain(ends: &'a [usize], range: Range<usize>) -> Self {
        Self {
            source: Source::Chain {
                ends,
                position: range.start,
            },
            left: range.len(),
        }
    }

    /// Pairs these segments with `other`'s, until either ends.
    #[inline]
    pub fn pair(self, other: Segments<'a>) -> Pairs<'a> {
        Pairs {
            sides: [self, other],
            rest: Default::default(),
        }
    }
}

impl Iterator for Segments<'_> {
    type Item = Segment;

    #[inline]
    fn next(&mut self) -> Option<Segment> {
        if self.left == 0 {
            return None;
        }
        let mut segment = match &mut self.source {
            Source::Flat { offset } => Segment {
                region: 0,
                offset: *offset,
                len: self.left,
            },
            Source::Chain { ends, position } => {
                let region = ends.partition_point(|end| end <= position);
                let start = region.checked_sub(1).map_or(0, |before| ends[before]);
                let segment = Segment {
                    region,
                    offset: *position - start,
                    len: ends[region] - *position,
                };
                *position = ends[region];
                segment
            }
            Source::Listed { rest, skip } => {
                let (first, skip) = (rest.split_off_first()?, std::mem::take(skip));
                Segment {
                    region: first.region,
                    offset: first.offset + skip,
                    len: first.len - skip,
                }
            }
            Source::Strided(cursor) => cursor.take_merged(self.left),
        };
        segment.len = segment.len.min(self.left);
        self.left -= segment.len;
        Some(segment)
    }
}

impl Cursor<'_> {
    fn take_merged(&mut self, wanted: usize) -> Segment {
        let mut segment = self.peek();
        self.advance();
        while segment.len < wanted {
            let next = self.peek();
            if next.region != segment.region || next.offset != segment.offset + segment.len {
                break;
            }
            segment.len += next.len;
            self.advance();
        }
        segment
    }

    fn peek(&self) -> Segment {
        let Selection {
            layout, ids, shape, ..
        } = self.selection;
        let part = shape.first_part + self.part;
        let offset = ids.get(self.block) as usize * layout.block_stride()
            + part % layout.region_parts() * layout.part_stride()
            + shape.offset
            + self.run * shape.stride;
        Segment {
            region: part / layout.region_parts(),
            offset: offset + self.skip,
            len: shape.run - self.skip,
        }
    }

    fn advance(&mut self) {
        let shape = &self.selection.shape;
        self.skip = 0;
        self.run += 1;
        if self.run == shape.runs {
            self.run = 0;
            self.part += 1;
            if self.part == shape.parts {
                self.part = 0;
                self.block += 1;
            }
        }
    }
}

impl Iterator for Pairs<'_> {
    type Item = (Segment, Segment);

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        for (rest, side) in self.rest.iter_mut().zip(&mut self.sides) {
            if rest.len == 0 {
                *rest = side.next()?;
            }
        }
        let len = self.rest[0].len.min(self.rest[1].len);
        let pair = (
            Segment {
                len,
                ..self.rest[0]
            },
            Segment {
                len,
                ..self.rest[1]
            },
        );
        for rest in &mut self.rest {
            rest.offset += len;
            rest.len -= len;
        }
        Some(pair)
    }
}
