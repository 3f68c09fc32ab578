//! Everything that crosses between processes. No parser here calls NIXL.

pub(crate) mod control;
pub(crate) mod envelope;
#[cfg(any(fuzzing, test))]
pub(crate) mod fuzz;
pub(crate) mod metadata;
pub(crate) mod serdes;
#[cfg(test)]
mod tests;
