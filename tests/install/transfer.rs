//! A user's program: with each crate, it reads blocks from a pool in a second process.

use std::env;
use std::error::Error;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::time::Duration;

use ucx::{Access, Exposed, Layout, Pool, Wait};

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

const BLOCK: usize = 4096;
const LIMIT: Duration = Duration::from_secs(60);

fn main() -> Result {
    if env::args().nth(1).is_some() {
        let reader = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
        own_with_ucx(&reader)?;
        return own_with_nixl(&reader);
    }
    let (owner, theirs) = UnixStream::pair()?;
    owner.set_read_timeout(Some(LIMIT))?;
    let mut child = Command::new(env::current_exe()?)
        .arg("owner")
        .stdin(OwnedFd::from(theirs))
        .spawn()?;
    read_with_ucx(&owner)?;
    read_with_nixl(&owner)?;
    assert!(child.wait()?.success());
    // NVIDIA's crate forwards to the library that ours has loaded.
    #[cfg(feature = "nvidia")]
    assert!(!nvidia::is_stub());
    println!("both transfers verified");
    Ok(())
}

fn own_with_ucx(reader: &UnixStream) -> Result {
    let worker = ucx::Context::new()?.worker().build()?;
    let local = worker.register(&numbered_pool()?)?;
    let export = local.export(Access::Read)?;
    send(reader, &worker.address()?.to_bytes())?;
    send(reader, &export.descriptor().to_bytes())?;
    receive(reader).map(drop)
}

fn read_with_ucx(owner: &UnixStream) -> Result {
    let worker = ucx::Context::new()?.worker().build()?;
    let local = worker.register(&Pool::new(Layout::paged(8, BLOCK))?)?;
    let endpoint = worker
        .connect_to(&ucx::Address::from_bytes(&receive(owner)?)?)
        .wait()?;
    let remote = endpoint
        .import(&ucx::Descriptor::from_bytes(&receive(owner)?)?)
        .wait()?;
    let get = endpoint.get(local.lease(&[0, 1])?, remote.blocks(&[5, 3])?);
    check(&get.timeout(LIMIT).wait()?.to_vec());
    send(owner, b"done")
}

fn own_with_nixl(reader: &UnixStream) -> Result {
    let agent = nixl::Agent::builder("owner").build()?;
    let local = agent.register(&numbered_pool()?)?;
    let export = local.export(Access::Read)?;
    send(reader, &agent.metadata()?.to_bytes())?;
    let _peer = agent
        .connect(&nixl::Metadata::from_bytes(&receive(reader)?)?)
        .wait()?;
    send(reader, &export.descriptor().to_bytes())?;
    receive(reader).map(drop)
}

fn read_with_nixl(owner: &UnixStream) -> Result {
    let agent = nixl::Agent::builder("reader").build()?;
    let local = agent.register(&Pool::new(Layout::paged(8, BLOCK))?)?;
    send(owner, &agent.metadata()?.to_bytes())?;
    let peer = agent
        .connect(&nixl::Metadata::from_bytes(&receive(owner)?)?)
        .wait()?;
    let remote = peer
        .import(&nixl::Descriptor::from_bytes(&receive(owner)?)?)
        .wait()?;
    let read = peer.read(local.lease(&[0, 1])?, remote.blocks(&[5, 3])?);
    check(&read.timeout(LIMIT).wait()?.to_vec());
    send(owner, b"done")
}

/// A pool in which each block is filled with its own number.
fn numbered_pool() -> Result<Pool<Exposed>> {
    let pool = Pool::exposed(Layout::paged(8, BLOCK))?;
    for block in 0..8 {
        pool.lease(&[block])?.fill(block as u8);
    }
    Ok(pool)
}

fn check(bytes: &[u8]) {
    assert!(bytes == [[5; BLOCK], [3; BLOCK]].concat());
}

fn send(mut stream: &UnixStream, message: &[u8]) -> Result {
    Ok(stream.write_all(&[&message.len().to_le_bytes(), message].concat())?)
}

fn receive(mut stream: &UnixStream) -> Result<Vec<u8>> {
    let mut length = [0; size_of::<usize>()];
    stream.read_exact(&mut length)?;
    let mut message = vec![0; usize::from_le_bytes(length)];
    stream.read_exact(&mut message)?;
    Ok(message)
}
