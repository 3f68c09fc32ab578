/// The importer's side of a grant.
#[derive(Debug)]
pub struct Key<E> {
    /// Why it takes no new work.
    error: Option<E>,
    users: usize,
}

impl<E> Default for Key<E> {
    fn default() -> Self {
        Self {
            error: None,
            users: 0,
        }
    }
}

impl<E> Key<E> {
    /// Why it takes no new work, if so.
    #[inline]
    pub fn error(&self) -> Option<&E> {
        self.error.as_ref()
    }

    /// Refuses new work: the owner has revoked it, its connection has ended or its handles have gone.
    pub fn end(&mut self, error: E) {
        self.error.get_or_insert(error);
    }

    /// An operation or a mapping uses it from now on.
    #[inline]
    pub fn acquire(&mut self) {
        self.users += 1;
    }

    /// One of those has settled.
    #[inline]
    pub fn release(&mut self) {
        self.users -= 1;
    }

    /// Whether any has not.
    #[inline]
    pub fn is_in_use(&self) -> bool {
        self.users > 0
    }

    /// Whether to destroy it and tell the owner, which may then reuse the memory.
    #[inline]
    pub fn can_be_returned(&self) -> bool {
        self.error.is_some() && !self.is_in_use()
    }
}
