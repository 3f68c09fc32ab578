//! Computes prompts in chunks, and pushes each chunk while it computes the next.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tokio::task::{JoinSet, block_in_place};
use xferguard::kv::{Exchange, Peer};

use crate::cache::{BLOCK_TOKENS, Cache};
use crate::model::Model;

/// The key of the notifications that carry requests.
pub const REQUESTS: &str = "requests";
const CHUNK_TOKENS: usize = 2 * BLOCK_TOKENS;

#[derive(serde::Serialize, serde::Deserialize)]
pub struct Request {
    pub key: String,
    pub tokens: Vec<u32>,
    /// The blocks from earlier turns, which the decoder offers under `prefix_key`.
    pub cached: usize,
}

impl Request {
    pub fn prefix_key(&self) -> String {
        format!("{}/prefix", self.key)
    }
}

pub async fn serve(model: Model, exchange: Exchange) -> Result<()> {
    let model = Arc::new(model);
    loop {
        let arrived = exchange.notifications(REQUESTS, 1).timeout(Duration::MAX);
        let notification = arrived.await?.remove(0);
        let request: Request = serde_json::from_slice(notification.data())?;
        let (model, exchange, decoder) = (
            model.clone(),
            exchange.clone(),
            exchange.sender(&notification),
        );
        tokio::spawn(async move {
            if let Err(error) = prefill(&model, &exchange, &decoder, &request).await {
                eprintln!("gave up {}: {error}", request.key);
                _ = decoder.abort(&request.key).await;
            }
        });
    }
}

async fn prefill(
    model: &Model,
    exchange: &Exchange,
    decoder: &Peer,
    request: &Request,
) -> Result<()> {
    let Request {
        key,
        tokens,
        cached,
    } = request;
    let mut cache = Cache::new(exchange.pool())?;
    let mut blocks = exchange
        .pool()
        .reserve(tokens.len().div_ceil(BLOCK_TOKENS))
        .await?;
    cache.open = blocks.split_off(*cached)?;
    if *cached > 0 {
        cache.full = exchange
            .pull([decoder], &request.prefix_key(), blocks)
            .await?
            .into_shared();
        cache.len = cached * BLOCK_TOKENS;
        eprintln!("reused {cached} blocks for {key}");
    }
    let (mut pushes, mut next) = (JoinSet::new(), Vec::new());
    for chunk in tokens[cache.len..].chunks(CHUNK_TOKENS) {
        let position = cache.full.ids().len();
        next = block_in_place(|| model.step(&mut [(&mut cache, chunk)]))?;
        let mut blocks = cache.seal()?;
        if cache.len == tokens.len() {
            blocks.append(cache.open.split_off(0)?.into_shared())?;
        }
        pushes.spawn(
            exchange
                .push(decoder, key, blocks)
                .at(position)
                .into_future(),
        );
        eprintln!("computed a chunk of {key}");
    }
    for pushed in pushes.join_all().await {
        pushed?;
    }
    Ok(decoder.notify(key, next[0].to_le_bytes()).await?)
}
