//! Tests on the real NIXL, with peers in processes of their own.

mod directories;
mod exchange;
mod failures;
mod files;
mod libfabric;
mod lifetime;
mod notifications;
mod objects;
mod owner;
mod peers;
mod porting;
mod process;
mod python;
mod rig;
mod slow_links;
mod staged;
mod storage;
mod transfers;
mod verbs;
