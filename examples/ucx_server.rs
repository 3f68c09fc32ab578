//! Exports a pool of blocks to each client that connects, until it is interrupted.
//!
//!     cargo run --example ucx_server 127.0.0.1:7000

use ucx::{Access, Context, Exposed, Incoming, Layout, Pool, Registration};

/// The id of the message that carries the descriptor.
const DESCRIPTOR: u16 = 0;

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let addr = std::env::args().nth(1).ok_or("usage: ucx_server ADDR")?;
    let worker = Context::new()?.worker().build()?;

    // Every byte of block n is n.
    let pool = worker.register(&Pool::exposed(Layout::paged(256, 32 << 10))?)?;
    for id in 0..256 {
        pool.lease(&[id])?.fill(id as u8);
    }

    let listener = worker.listen(addr.parse()?)?;
    println!("listening on {}", listener.local_addr());
    loop {
        let (incoming, pool) = (listener.accept().await?, pool.clone());
        tokio::spawn(async move {
            let peer = incoming.peer_addr();
            match serve(incoming, pool).await {
                Ok(()) => println!("{peer} has gone"),
                Err(error) => eprintln!("{peer}: {error}"),
            }
        });
    }
}

async fn serve(incoming: Incoming, pool: Registration<Exposed>) -> ucx::Result<()> {
    let endpoint = incoming.accept().await?;
    let export = pool.export(Access::Read)?;
    endpoint
        .send(DESCRIPTOR, export.descriptor().to_bytes())
        .await?;

    // The client may close, die or freeze. Once the export is revoked, it can read no more.
    endpoint.lost().await;
    export.revoke().await
}
