use memory::engine::wire::{NonZero, codec};

/// The type of a cache's elements. Peers compare it, so that no type passes for another of its size.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub enum Element {
    /// IEEE single precision.
    F32,
    /// IEEE half precision.
    F16,
    /// bfloat16.
    Bf16,
    /// FP8 with four bits of exponent.
    F8E4M3,
    /// FP8 with five bits of exponent.
    F8E5M2,
    /// A signed byte.
    I8,
    /// A byte, as for packed types. Name the packing in the shape's [`model`](super::Shape::model).
    U8,
}

codec!(enum Element {
    1 => F32,
    2 => F16,
    3 => Bf16,
    4 => F8E4M3,
    5 => F8E5M2,
    6 => I8,
    7 => U8,
});
impl NonZero for Element {}

impl Element {
    /// The size of one.
    pub fn bytes(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::F16 | Self::Bf16 => 2,
            Self::F8E4M3 | Self::F8E5M2 | Self::I8 | Self::U8 => 1,
        }
    }
}
