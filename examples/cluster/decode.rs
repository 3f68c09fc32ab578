//! Makes requests, two at a time, and checks every byte that comes back.

use xferguard::kv::{Exchange, Peer};
use xferguard::{Exposed, Lease};

use crate::model::{LAYER_BYTES, LAYERS, WORK, contents};
use crate::{PATIENCE, Result};

pub async fn run(exchange: &Exchange, addrs: &[String], stopped: impl Fn() -> bool) -> Result {
    let mut prefills = Vec::new();
    for addr in addrs {
        prefills.push(connect(exchange, addr).await?);
    }
    let requests = || async {
        while !stopped() {
            let prefill = fastrand::choice(&prefills).ok_or("no prefill process")?;
            let key = format!("{:016x}", fastrand::u64(..));
            println!("started");
            match request(exchange, prefill, &key).await {
                Ok(blocks) if is_intact(&key, &blocks)? => println!(
                    "verified {}",
                    prefill
                        .identity()
                        .map_or("".into(), |it| it.name().to_owned())
                ),
                Ok(_) => return Err(format!("request {key} is corrupt").into()),
                Err(error) => println!("failed {:?}", error.kind()),
            }
        }
        Result::Ok(())
    };
    tokio::try_join!(requests(), requests())?;
    Ok(())
}

/// Only the first connection needs retrying: the exchange makes the later ones.
async fn connect(exchange: &Exchange, addr: &str) -> xferguard::Result<Peer> {
    for _ in 0..100 {
        if let Ok(peer) = exchange.connect(addr).await {
            return Ok(peer);
        }
        tokio::time::sleep(PATIENCE / 20).await;
    }
    exchange.connect(addr).await
}

async fn request(
    exchange: &Exchange,
    prefill: &Peer,
    key: &str,
) -> xferguard::Result<Lease<Exposed>> {
    let (count, mode) = (
        fastrand::usize(1..=4),
        if fastrand::bool() { "pull" } else { "push" },
    );
    let blocks = exchange.pool().reserve(count).await?;
    prefill
        .notify(WORK, format!("{mode} {count} {key}"))
        .await?;
    let transfer = async {
        match mode {
            "pull" => exchange.pull([prefill], key, blocks).await,
            _ => exchange.receive(key, blocks).await,
        }
    };
    // The order dies with the process that took it.
    tokio::select! {
        biased;
        blocks = transfer => Ok(blocks?),
        error = prefill.lost() => Err(error),
    }
}

fn is_intact(key: &str, blocks: &Lease<Exposed>) -> Result<bool> {
    let mut found = vec![0; LAYER_BYTES];
    for index in 0..blocks.len() / LAYER_BYTES {
        blocks.read(index * LAYER_BYTES, &mut found)?;
        if found != contents(key, index / LAYERS, index % LAYERS) {
            return Ok(false);
        }
    }
    Ok(true)
}
