//! Exports a pool through NIXL, and prints what its clients say, until it is stopped.
//!
//! `cargo run --example nixl_server [ADDRESS]`, and then `nixl_client`.

use nixl::{Access, Agent, Layout, Pool};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpListener;

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let address = std::env::args().nth(1).unwrap_or("127.0.0.1:7001".into());
    let agent = Agent::builder("server").build()?;

    // Every byte of a block is the block's number.
    let pool = agent.register(&Pool::exposed(Layout::paged(256, 32 << 10))?)?;
    for block in 0..=u8::MAX {
        pool.lease(&[block.into()])?.fill(block);
    }
    let export = pool.export(Access::Read)?;

    // A client needs the agent's metadata and the export's descriptor, by any means.
    let metadata = agent.metadata()?.to_bytes();
    let length = u32::try_from(metadata.len())?.to_be_bytes();
    let greeting = [&length[..], &metadata, &export.descriptor().to_bytes()].concat();
    let listener = TcpListener::bind(address).await?;
    println!("listening on {}", listener.local_addr()?);

    // The agent's own thread accepts peers and serves their transfers.
    let mut notifications = agent.notifications();
    loop {
        tokio::select! {
            client = listener.accept() => drop(client?.0.write_all(&greeting).await),
            Some(note) = notifications.receive() => {
                println!("{} says {}", note.sender(), note.data().escape_ascii());
            }
            _ = tokio::signal::ctrl_c() => break,
        }
    }
    Ok(agent.shutdown(std::time::Duration::from_secs(5)).await?)
}
