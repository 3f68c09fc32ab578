//! GPU memory. With no GPU each test says so and runs on a simulated driver, which checks this
//! project's side of the driver's contract and nothing of NVIDIA's.
#![cfg(all(feature = "cuda", feature = "cli"))]

mod allocators;
mod benchmark;
mod command;
mod copies;
mod engines;
mod harness;
mod in_flight;
mod kernel;
mod lists;
mod mappings;
mod order;
mod pair;
mod paths;
mod plain_nixl;
mod porting;
mod reuse;
mod simulated;
mod users;
mod verbs;
