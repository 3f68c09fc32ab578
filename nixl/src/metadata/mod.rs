//! Metadata exchange through NIXL's listener protocol and through etcd.
//!
//! Both are spoken here and not by NIXL, which would load whatever arrives unchecked, hand out the
//! keys of every registration, forget a peer with transfers in flight on anybody's word, and report
//! success when nothing was exchanged. Here bytes only come and go; loading them is a separate step.

mod directory;
mod etcd;
mod listener;
mod request;
mod task;

pub use directory::Directory;
pub use listener::{Announcement, MetadataListener};
pub use request::DirectoryRequest;
