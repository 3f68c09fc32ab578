//! Tests on the real NIXL, with peers in processes of their own.

mod cancel;
mod directories;
mod exchange;
mod exit;
mod failures;
mod files;
mod libfabric;
mod lifetime;
mod metadata_limits;
mod notifications;
mod objects;
mod owner;
mod peers;
mod porting;
mod process;
mod python;
mod rig;
mod shortages;
mod slow_links;
mod staged;
mod storage;
mod subscribers;
mod transfers;
mod verbs;
mod versions;
