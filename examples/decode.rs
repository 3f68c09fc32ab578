//! The consumer of a minimal pair: pulls one request's KV blocks from `prefill`.
//!
//!     cargo run --example decode 127.0.0.1:7000

use std::time::Duration;

use xferguard::Pool;
use xferguard::kv::{Engine, Exchange, Shape};

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let addr = std::env::args().nth(1).ok_or("usage: decode ADDR")?;

    let shape = Shape::new()
        .with_layers(32)
        .with_heads(8)
        .with_head_size(128)
        .with_tokens(16);
    let pool = Pool::exposed(shape.layout(64))?;
    let exchange = Exchange::builder("decode", shape)
        .build(Engine::ucx(), &pool)
        .await?;
    let prefill = exchange.connect(addr).await?;

    // The pull owns the blocks until nothing can write them any more.
    let blocks = pool.reserve(10).await?;
    let blocks = exchange.pull([&prefill], "request-1", blocks).await?;
    assert!(blocks.to_vec().iter().all(|&byte| byte == 42));
    println!("pulled {} bytes", blocks.len());

    exchange.shutdown(Duration::from_secs(5)).await?;
    Ok(())
}
