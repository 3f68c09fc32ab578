use std::mem;

/// The owner's side of exported memory: its grants, and their revocation.
#[derive(Debug)]
pub struct Export<E> {
    is_revoked: bool,
    holders: usize,
    stays_reserved: bool,
    unproved: Option<E>,
}

impl<E> Default for Export<E> {
    fn default() -> Self {
        Self {
            is_revoked: false,
            holders: 0,
            stays_reserved: false,
            unproved: None,
        }
    }
}

impl<E> Export<E> {
    /// Adds a holder, unless it has been revoked. Says whether it did.
    #[must_use]
    pub fn grant(&mut self) -> bool {
        self.holders += usize::from(!self.is_revoked);
        !self.is_revoked
    }

    /// The holders that can still reach the memory.
    pub fn holders(&self) -> usize {
        self.holders
    }

    /// A holder has said that it has stopped, or the engine has proved it.
    pub fn release(&mut self) {
        self.holders -= 1;
    }

    /// Refuses new holders, and says whether that is news. If so, the engine tells those it has.
    pub fn revoke(&mut self) -> bool {
        !mem::replace(&mut self.is_revoked, true)
    }

    /// Whether it refuses new holders.
    pub fn is_revoked(&self) -> bool {
        self.is_revoked
    }

    /// A peer has keys that it will never give back, so the address range must not be reused. With
    /// an error nothing shows that its access has ended either, and revoking fails.
    pub fn lose_keys(&mut self, unproved: Option<E>) {
        self.stays_reserved = true;
        self.unproved = self.unproved.take().or(unproved);
    }

    /// Whether the engine may let go of the memory.
    pub fn has_ended(&self) -> bool {
        self.is_revoked && self.holders == 0
    }

    /// Whether the address range may then be reused.
    pub fn frees_its_range(&self) -> bool {
        !self.stays_reserved
    }

    /// The result of revoking it, once there is one.
    pub fn revocation(&self) -> Option<Result<(), &E>> {
        match &self.unproved {
            Some(error) => Some(Err(error)),
            None => self.has_ended().then_some(Ok(())),
        }
    }
}
