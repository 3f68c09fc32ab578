//! Pulls scattered blocks from `ucx_server` and checks them.
//!
//!     cargo run --example ucx_client 127.0.0.1:7000

use std::time::Duration;

use ucx::{Context, Descriptor, Pool};

/// The id of the message that carries the descriptor.
const DESCRIPTOR: u16 = 0;
const LIMIT: Duration = Duration::from_secs(10);

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let addr = std::env::args().nth(1).ok_or("usage: ucx_client ADDR")?;
    let worker = Context::new()?.worker().build()?;
    let endpoint = worker.connect(addr.parse()?).timeout(LIMIT).await?;

    let message = endpoint.receive(DESCRIPTOR).timeout(LIMIT).await?;
    let descriptor = Descriptor::from_bytes(message.data())?;
    let remote = endpoint.import(&descriptor).timeout(LIMIT).await?;
    let local = worker.register(&Pool::new(*remote.layout())?)?;

    // The transfer owns the lease until the last byte has landed, even if its future is dropped.
    let wanted = [3, 200, 41];
    let get = endpoint.get(local.lease(&[7, 2, 90])?, remote.blocks(&wanted)?);
    let blocks = get.timeout(LIMIT).await?;
    for (index, id) in wanted.into_iter().enumerate() {
        assert!(
            blocks
                .block(index)?
                .iter()
                .all(|&byte| u32::from(byte) == id)
        );
    }
    println!(
        "pulled {} bytes on the {} path",
        blocks.len(),
        remote.path()
    );

    worker.shutdown(LIMIT).await?;
    Ok(())
}
