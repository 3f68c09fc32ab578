//! Tables whose ids are never valid twice, and a map for such ids.

use std::ops::{Index, IndexMut};

use memory::{Error, ErrorKind, Result};

/// An index in the low half and a generation, never 0, in the high half.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Id(pub u64);

pub(crate) struct Slab<T> {
    slots: Vec<(Id, Option<T>)>,
    free: Vec<u32>,
    limit: usize,
    name: &'static str,
}

/// A map whose keys this process chose, so that a cheap hash will do.
pub(crate) type Map<K, V> = rustc_hash::FxHashMap<K, V>;

impl Id {
    #[inline]
    fn index(self) -> usize {
        self.0 as u32 as usize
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
    #[inline]
    pub fn reserve(&mut self) -> Result<Id> {
        if self.free.is_empty() {
            self.grow()?;
        }
        Ok(self.slots[self.free[self.free.len() - 1] as usize].0)
    }

    /// The number of values and held ids.
    #[inline]
    pub fn len(&self) -> usize {
        self.slots.len() - self.free.len()
    }

    /// Sets an id aside, with no value.
    #[inline]
    pub fn hold(&mut self) -> Result<Id> {
        self.reserve().inspect(|_| _ = self.free.pop())
    }

    /// Makes a held id the one that the next [`insert`](Self::insert) returns.
    #[inline]
    pub fn unhold(&mut self, id: Id) {
        self.free.push(id.index() as u32);
    }

    #[cold]
    fn grow(&mut self) -> Result<()> {
        let (len, name) = (self.slots.len(), self.name);
        if len == self.limit {
            let text = format!("a worker can have no more than {len} {name}");
            return Err(Error::new(ErrorKind::LimitReached, text));
        }
        if self
            .slots
            .try_reserve(1)
            .and(self.free.try_reserve(len + 1))
            .is_err()
        {
            let text = format!("cannot allocate room for more {name}");
            return Err(Error::new(ErrorKind::OutOfMemory, text));
        }
        self.slots.push((Id(1 << 32 | len as u64), None));
        self.free.push(len as u32);
        Ok(())
    }

    /// Follows a successful [`reserve`](Self::reserve).
    #[inline]
    pub fn insert(&mut self, value: T) -> Id {
        let index = self.free.pop().expect("room was reserved");
        let slot = &mut self.slots[index as usize];
        slot.1 = Some(value);
        slot.0
    }

    #[inline]
    pub fn remove(&mut self, id: Id) -> Option<T> {
        let slot = self.slots.get_mut(id.index()).filter(|slot| slot.0 == id)?;
        let value = slot.1.take()?;
        slot.0 = Id(id
            .0
            .checked_add(1 << 32)
            .unwrap_or(1 << 32 | id.index() as u64));
        self.free.push(id.index() as u32);
        Some(value)
    }

    #[inline]
    pub fn get(&self, id: Id) -> Option<&T> {
        let slot = self.slots.get(id.index()).filter(|slot| slot.0 == id)?;
        slot.1.as_ref()
    }

    #[inline]
    pub fn get_mut(&mut self, id: Id) -> Option<&mut T> {
        let slot = self.slots.get_mut(id.index()).filter(|slot| slot.0 == id)?;
        slot.1.as_mut()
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
    #[inline]
    fn index_mut(&mut self, id: Id) -> &mut T {
        self.get_mut(id).expect("the id is live")
    }
}
