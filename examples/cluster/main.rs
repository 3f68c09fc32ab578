//! Two prefill and six decode processes exchange Llama-3-8B's KV blocks while some of them are
//! killed and restarted. Every request must end verified byte for byte or with a typed error, and
//! every block must be free at the end.
//!
//!     cargo run --release --example cluster -- --engine nixl --kills 20 --namespaces

mod decode;
mod hosts;
mod model;
mod prefill;
mod supervisor;

use std::net::SocketAddr;
use std::time::Duration;

use clap::{Parser, Subcommand};
use xferguard::Pool;
use xferguard::kv::{Engine, Exchange};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// A request that is stuck on a dead process gives its blocks up after this long.
const PATIENCE: Duration = Duration::from_secs(5);

#[derive(Parser)]
struct Args {
    #[arg(long, default_value = "ucx", value_parser = ["ucx", "nixl"])]
    engine: String,
    /// How many times a process is killed and restarted
    #[arg(long, default_value_t = 10)]
    kills: usize,
    /// Give each process a network namespace of its own, and only TCP between them
    #[arg(long)]
    namespaces: bool,
    #[arg(long, default_value_t = 1)]
    seed: u64,
    #[command(subcommand)]
    role: Option<Role>,
}

#[derive(Subcommand)]
enum Role {
    #[command(hide = true)]
    Supervisor,
    #[command(hide = true)]
    Prefill { name: String, listen: SocketAddr },
    #[command(hide = true)]
    Decode { name: String, prefills: Vec<String> },
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result {
    let args = Args::parse();
    let (name, listen) = match &args.role {
        None if args.namespaces => return hosts::enter_private_network(),
        None | Some(Role::Supervisor) => return supervisor::run(&args),
        Some(Role::Prefill { name, listen }) => (name, Some(*listen)),
        Some(Role::Decode { name, .. }) => (name, None),
    };
    let pool = Pool::exposed(model::shape().layout(model::POOL_BLOCKS))?;
    let mut builder = Exchange::builder(name, model::shape())
        .timeout(PATIENCE)
        .lease_duration(PATIENCE);
    if let Some(addr) = listen {
        builder = builder.listen(addr);
    }
    let engine = if args.engine == "ucx" {
        Engine::ucx()
    } else {
        Engine::nixl()
    };
    let exchange = builder.build(engine, &pool).await?;

    // The supervisor ends a process by closing its standard input.
    let stop = tokio::task::spawn_blocking(|| std::io::stdin().lines().count());
    match &args.role {
        Some(Role::Decode { prefills, .. }) => {
            decode::run(&exchange, prefills, || stop.is_finished()).await?
        }
        _ => prefill::run(&exchange, stop).await?,
    }

    let everything = tokio::time::timeout(12 * PATIENCE, pool.reserve(model::POOL_BLOCKS)).await;
    everything.map_err(|_| format!("{name} has only {} free blocks", pool.free_blocks()))??;
    println!("free");
    exchange.shutdown(12 * PATIENCE).await?;
    Ok(())
}
