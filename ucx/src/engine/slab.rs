//! Tables whose ids are never valid twice, and a map for such ids.

use std::ops::{Index, IndexMut};

use memory::{Error, ErrorKind, Result};

/// An index in the low half and a generation, never 0, in the high half.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Id(pub u64);

pub(crate) struct Slab<T> {
    /// A vacant one has its next id [flipped](Id::flipped), so no id finds it.
    slots: Vec<(Id, Option<T>)>,
    free: Vec<u32>,
    limit: usize,
    name: &'static str,
}

/// A map whose keys this process chose, so that a cheap hash will do.
pub(crate) type Map<K, V> = rustc_hash::FxHashMap<K, V>;

impl Id {
    /// The first id of a slot.
    pub fn first(index: usize) -> Self {
        Self(1 << 32 | index as u64)
    }

    #[inline]
    pub fn index(self) -> usize {
        self.0 as u32 as usize
    }

    /// The id that its slot has next.
    #[inline]
    pub fn successor(self) -> Self {
        Self(
            self.0
                .checked_add(1 << 32)
                .unwrap_or_else(|| self.restart()),
        )
    }

    /// The same with another index, and its own inverse.
    #[inline]
    fn flipped(self) -> Self {
        Self(self.0 ^ 1)
    }

    #[cold]
    fn restart(self) -> u64 {
        Self::first(self.index()).0
    }
}

impl<T> Slab<T> {
    /// A table of at most `limit` values, which errors call `name`.
    pub fn new(name: &'static str, limit: usize) -> Self {
        Self {
            slots: Vec::new(),
            free: Vec::new(),
            limit,
            name,
        }
    }

    /// Makes room, and returns the id that the next [`insert`](Self::insert) will.
    #[inline(always)]
    pub fn reserve(&mut self) -> Result<Id> {
        if self.free.is_empty() {
            let first = Id::first(self.slots.len());
            grow(
                &mut self.slots,
                &mut self.free,
                self.name,
                self.limit,
                (first.flipped(), None),
            )?;
        }
        Ok((self.slots[self.free[self.free.len() - 1] as usize].0).flipped())
    }

    /// Follows a successful [`reserve`](Self::reserve).
    pub fn insert(&mut self, value: T) -> Id {
        let index = self.free.pop().expect("room was reserved");
        let slot = &mut self.slots[index as usize];
        *slot = (slot.0.flipped(), Some(value));
        slot.0
    }

    #[inline]
    pub fn remove(&mut self, id: Id) -> Option<T> {
        let slot = self.slots.get_mut(id.index()).filter(|slot| slot.0 == id)?;
        let value = slot.1.take()?;
        slot.0 = id.successor().flipped();
        self.free.push(id.index() as u32);
        Some(value)
    }

    #[inline(always)]
    pub fn get(&self, id: Id) -> Option<&T> {
        let slot = self.slots.get(id.index()).filter(|slot| slot.0 == id)?;
        // SAFETY: only a slot with a value has an id with its own index.
        Some(unsafe { slot.1.as_ref().unwrap_unchecked() })
    }

    #[inline(always)]
    pub fn get_mut(&mut self, id: Id) -> Option<&mut T> {
        let slot = self.slots.get_mut(id.index()).filter(|slot| slot.0 == id)?;
        // SAFETY: as in `get`.
        Some(unsafe { slot.1.as_mut().unwrap_unchecked() })
    }

    pub fn iter(&self) -> impl Iterator<Item = (Id, &T)> {
        self.slots
            .iter()
            .filter_map(|(id, value)| Some((*id, value.as_ref()?)))
    }

    /// The ids of the values that are `wanted`, for a loop that changes the table.
    pub fn select(&self, mut wanted: impl FnMut(&T) -> bool) -> Vec<Id> {
        self.iter()
            .filter(|(_, value)| wanted(value))
            .map(|(id, _)| id)
            .collect()
    }

    /// The first id at or after the position `cursor`, which moves past it.
    pub fn next_id(&self, cursor: &mut usize) -> Option<Id> {
        let rest = self.slots.get(*cursor..)?;
        let (id, _) = rest.iter().find(|slot| slot.1.is_some())?;
        *cursor = id.index() + 1;
        Some(*id)
    }
}

impl<T> Index<Id> for Slab<T> {
    type Output = T;

    #[inline]
    fn index(&self, id: Id) -> &T {
        self.get(id).expect("the id is live")
    }
}

impl<T> IndexMut<Id> for Slab<T> {
    #[inline(always)]
    fn index_mut(&mut self, id: Id) -> &mut T {
        self.get_mut(id).expect("the id is live")
    }
}

/// Adds a `vacant` slot to a table of at most `limit` things, which errors call `name`.
#[cold]
pub(super) fn grow<T>(
    slots: &mut Vec<T>,
    free: &mut Vec<u32>,
    name: &str,
    limit: usize,
    vacant: T,
) -> Result<()> {
    let len = slots.len();
    if len == limit {
        return Err(too_many(limit, name));
    }
    if slots.try_reserve(1).and(free.try_reserve(len + 1)).is_err() {
        let text = format!("cannot allocate room for more {name}");
        return Err(Error::new(ErrorKind::OutOfMemory, text));
    }
    slots.push(vacant);
    free.push(len as u32);
    Ok(())
}

#[cold]
pub(super) fn too_many(limit: usize, name: &str) -> Error {
    let text = format!("a worker can have no more than {limit} {name}");
    Error::new(ErrorKind::LimitReached, text)
}
