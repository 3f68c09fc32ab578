//! Reads of 8 bytes from an agent on this host. All but the direct one are posted to NIXL, as they
//! would be on RDMA, and their counts include NIXL's and UCX's own.

use std::thread;
use std::time::Duration;

use nixl::{Access, Agent, Layout, Pool, Wait};

use crate::{Result, count, repeat, spin};

pub fn run() -> Result {
    let (owner, reader) = (Agent::builder("a").build()?, Agent::builder("b").build()?);
    let layout = Layout::paged(1, 8);
    let export = owner
        .register(&Pool::exposed(layout)?)?
        .export(Access::Read)?;
    let pool = reader.register(&Pool::new(layout)?)?;
    let peer = reader.connect(&owner.metadata()?).wait()?;
    let key = peer.import(export.descriptor()).wait()?;
    let direct = key.blocks(&[0])?;
    // SAFETY: the owner is in this process.
    let remote = unsafe { key.allow_emulated_reads() }.blocks(&[0])?;
    let lease = repeat(pool.lease_all()?, |lease| {
        Ok(count_alone(|| spin(peer.read(lease, remote.clone())))?)
    })?;
    let lease = repeat(lease, |lease| {
        Ok(count_alone(|| spin(peer.read(lease, direct.clone())))?)
    })?;
    repeat(peer.prepare_read(lease, remote)?, |prepared| {
        Ok(count_alone(|| spin(prepared.post()))?)
    })?;
    Ok(())
}

/// Lets the agent's thread end its turn first, or it would take the transfer over.
fn count_alone<T>(body: impl FnOnce() -> T) -> T {
    thread::sleep(Duration::from_millis(2));
    count(body)
}
