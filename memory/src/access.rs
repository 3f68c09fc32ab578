/// What an export lets its holders do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub enum Access {
    /// Read only.
    Read,
    /// Write only.
    Write,
    /// Read, write and use atomics.
    ReadWrite,
}

impl Access {
    /// Whether holders may read.
    pub fn can_read(self) -> bool {
        self != Self::Write
    }

    /// Whether holders may write.
    pub fn can_write(self) -> bool {
        self != Self::Read
    }
}
