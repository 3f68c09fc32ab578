//! The producer of a minimal pair: offers one request's KV blocks until they are pulled.
//!
//!     cargo run --example prefill 127.0.0.1:7000

use std::net::SocketAddr;
use std::time::Duration;

use xferguard::Pool;
use xferguard::kv::{Engine, Exchange, Shape};

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let addr = std::env::args().nth(1).ok_or("usage: prefill ADDR")?;

    // Llama-3-8B: 2 MiB in a block of 16 tokens.
    let shape = Shape::new()
        .with_layers(32)
        .with_heads(8)
        .with_head_size(128)
        .with_tokens(16);
    let pool = Pool::exposed(shape.layout(64))?;
    let exchange = Exchange::builder("prefill", shape)
        .listen(addr.parse::<SocketAddr>()?)
        .build(Engine::ucx(), &pool)
        .await?;
    println!(
        "listening on {}",
        exchange.local_addr().ok_or("no address")?
    );

    // A model would write its keys and values here.
    let mut blocks = pool.reserve(10).await?;
    blocks.fill(42);

    // This resolves when the blocks have been pulled, and frees them however it ends.
    exchange.offer("request-1", blocks.into_shared()).await?;
    println!("pulled; {} blocks are free", pool.free_blocks());

    exchange.shutdown(Duration::from_secs(5)).await?;
    Ok(())
}
