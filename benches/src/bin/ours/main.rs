//! Our side of every measurement, in safe Rust on a single-threaded runtime. Heartbeats, deadlines
//! and every other guard are as the crates set them. The option `unguarded` makes the one `unsafe`
//! call that allows `MM_ERROR_HANDLING` and the native path over TCP.

#![deny(unsafe_code)]

mod blocks;
mod kv_work;
mod nixl_work;
mod stream;
mod ucx_work;

use xferguard_benches::Result;
use xferguard_benches::side::Side;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result {
    let side = &Side::new()?;
    match side.work.as_str() {
        "ucx-blocks" => ucx_work::blocks(side).await,
        "ucx-tensors" => ucx_work::tensors(side).await,
        "nixl-tensors" => nixl_work::tensors(side).await,
        "ucx-peers" => ucx_work::peers(side).await,
        "ping" => ucx_work::ping(side).await,
        "rate" => ucx_work::rate(side).await,
        "stream" => stream::run(side).await,
        "nixl-blocks" => nixl_work::blocks(side).await,
        "nixl-latency" => nixl_work::latency(side).await,
        "nixl-peers" => nixl_work::peers(side).await,
        "kv-blocks" => kv_work::blocks(side).await,
        other => Err(format!("there is no work called {other}").into()),
    }
}

/// Ends the process once both sides are done, without timing or logging a teardown.
async fn leave(side: &Side) -> Result {
    side.meet().await?;
    std::process::exit(0)
}
