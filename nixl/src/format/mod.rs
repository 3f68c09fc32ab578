//! Everything that crosses between processes. No parser here calls NIXL.

pub(crate) mod control;
pub(crate) mod envelope;
pub(crate) mod exchange;
#[cfg(any(fuzzing, test))]
pub(crate) mod fuzz;
pub(crate) mod serdes;
#[cfg(test)]
mod tests;
