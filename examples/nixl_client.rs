//! Reads scattered blocks from `nixl_server`, and checks them.
//!
//! `cargo run --example nixl_client [ADDRESS]`

use std::time::Duration;

use nixl::{Agent, Descriptor, Metadata, Pool};
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;

const LIMIT: Duration = Duration::from_secs(30);

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let address = std::env::args().nth(1).unwrap_or("127.0.0.1:7001".into());
    let mut socket = TcpStream::connect(address).await?;
    let (mut metadata, mut descriptor) = (Vec::new(), Vec::new());
    let length = socket.read_u32().await?;
    (&mut socket)
        .take(length.into())
        .read_to_end(&mut metadata)
        .await?;
    socket.read_to_end(&mut descriptor).await?;

    let agent = Agent::builder("client").build()?;
    let peer = agent
        .connect(&Metadata::from_bytes(&metadata)?)
        .timeout(LIMIT)
        .await?;
    let remote = peer
        .import(&Descriptor::from_bytes(&descriptor)?)
        .timeout(LIMIT)
        .await?;
    let local = agent.register(&Pool::new(*remote.layout())?)?;

    // The transfer takes the lease, and gives it back when nothing can write it any more.
    let wanted = [200, 3, 41];
    let (lease, blocks) = (local.lease(&[7, 2, 90])?, remote.blocks(&wanted)?);
    let transfer = peer.read(lease, blocks);
    let bytes = transfer.notify("thanks").timeout(LIMIT).await?.to_vec();

    for (block, id) in bytes.chunks(local.layout().block_bytes()).zip(wanted) {
        assert!(block.iter().all(|&byte| u32::from(byte) == id));
    }
    println!("verified {} bytes over {}", bytes.len(), peer.transport());
    Ok(peer.close().await?)
}
