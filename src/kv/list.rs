//! A list with an item for each group of a cache.

use std::ops::Deref;

use memory::engine::wire::{Codec, Reader, Writer};

use super::limits::MAX_GROUPS;
use crate::Result;

#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(transparent))]
pub(super) struct List<T>(pub Vec<T>);

impl<T> Deref for List<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.0
    }
}

impl<T> FromIterator<T> for List<T> {
    fn from_iter<I: IntoIterator<Item = T>>(items: I) -> Self {
        Self(items.into_iter().collect())
    }
}

impl<'a, T: Codec<'a>> Codec<'a> for List<T> {
    fn encode(&self, writer: &mut Writer<'_>) {
        writer.list(&self.0);
    }

    fn decode(reader: &mut Reader<'a>) -> Result<Self> {
        let count = reader.u32()?;
        if count as usize > MAX_GROUPS {
            return Err(reader.malformed("it has too many groups"));
        }
        (0..count).map(|_| reader.get()).collect()
    }
}
