//! Holds conversations: it has their prompts prefilled, and decodes all that are ready in one batch.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;
use xferguard::kv::{Exchange, Peer};

use crate::cache::{BLOCK_TOKENS, Cache};
use crate::model::Model;
use crate::prefill::{REQUESTS, Request};
use crate::{ANSWER_TOKENS, Chat};

const ATTEMPTS: usize = 5;
const PATIENCE: Duration = Duration::from_secs(300);

/// A request in the batch. The last token of its answer is not in the cache yet.
struct Running {
    cache: Cache,
    answer: Vec<u32>,
    done: oneshot::Sender<(Cache, Vec<u32>)>,
}

#[derive(Clone)]
struct Decoder {
    exchange: Exchange,
    prefill: Peer,
    batch: mpsc::Sender<Running>,
    chat: Arc<Chat>,
}

pub async fn serve(
    model: Model,
    chat: Chat,
    exchange: Exchange,
    prefill: Peer,
    conversations: Vec<usize>,
) -> Result<()> {
    let (batch, admitted) = mpsc::channel(conversations.len());
    let chat = Arc::new(chat);
    let decoder = Decoder {
        exchange,
        prefill,
        batch,
        chat,
    };
    let talks = conversations
        .into_iter()
        .map(|id| decoder.clone().converse(id));
    let talks: JoinSet<_> = talks.collect();
    drop(decoder);
    run_batches(&model, admitted).await?;
    talks.join_all().await.into_iter().collect()
}

/// A request joins the batch, and leaves it, between any two steps.
async fn run_batches(model: &Model, mut admitted: mpsc::Receiver<Running>) -> Result<()> {
    let mut running = Vec::new();
    loop {
        let is_done = |it: &mut Running| {
            it.answer.len() == ANSWER_TOKENS || model.ends_with(it.answer[it.answer.len() - 1])
        };
        running.extend(std::iter::from_fn(|| admitted.try_recv().ok()));
        for request in running.extract_if(.., is_done) {
            _ = request.done.send((request.cache, request.answer));
        }
        if running.is_empty() {
            match admitted.recv().await {
                Some(request) => running.push(request),
                None => return Ok(()),
            }
            continue;
        }
        let mut batch = Vec::new();
        for Running { cache, answer, .. } in &mut running {
            cache.grow(1).await?;
            batch.push((cache, &answer[answer.len() - 1..]));
        }
        eprintln!("decoded a batch of {}", batch.len());
        for (token, request) in model.step(&mut batch)?.into_iter().zip(&mut running) {
            request.answer.push(token);
        }
    }
}

impl Decoder {
    async fn converse(self, id: usize) -> Result<()> {
        let (mut cache, mut tokens) = (Cache::new(self.exchange.pool())?, Vec::new());
        for turn in 0..Chat::TURNS {
            self.chat.ask(id, turn, &mut tokens)?;
            let first = self
                .prefill(&format!("{id}.{turn}"), &mut cache, &tokens)
                .await?;
            let ((done, answered), mut answer) = (oneshot::channel(), vec![first]);
            _ = self
                .batch
                .send(Running {
                    cache,
                    answer,
                    done,
                })
                .await;
            (cache, answer) = answered.await?;
            self.chat.answer(id, turn, &answer, &mut tokens)?;
        }
        Ok(())
    }

    /// Fills `cache` for `tokens`, keeping the full blocks that it has, and returns the next token.
    async fn prefill(&self, name: &str, cache: &mut Cache, tokens: &[u32]) -> Result<u32> {
        cache.seal()?;
        drop(cache.open.split_off(0)?);
        for attempt in 0..ATTEMPTS {
            let request = Request {
                key: format!("{name}.{attempt}"),
                tokens: tokens.to_vec(),
                cached: cache.full.ids().len(),
            };
            match self.attempt(&request, cache).await {
                Ok(first) => return Ok(first),
                Err(error) => eprintln!("will retry {name}: {error}"),
            }
        }
        bail!("no prefill worker took {name}")
    }

    async fn attempt(&self, request: &Request, cache: &mut Cache) -> Result<u32> {
        let (exchange, prefill, key) = (&self.exchange, &self.prefill, &request.key);
        let missing = request.tokens.len().div_ceil(BLOCK_TOKENS) - request.cached;
        let blocks = exchange.pool().reserve(missing).await?;
        prefill
            .notify(REQUESTS, serde_json::to_vec(request)?)
            .timeout(PATIENCE)
            .await?;
        let offered = async {
            if request.cached > 0 {
                let offer = exchange.offer(&request.prefix_key(), cache.full.clone());
                offer.lease_duration(PATIENCE).await?;
            }
            anyhow::Ok(())
        };
        let receive = exchange
            .receive(key, blocks)
            .at(request.cached)
            .timeout(PATIENCE);
        let received = async { Ok(receive.await?) };
        let first = async { Ok(exchange.notifications(key, 1).timeout(PATIENCE).await?) };
        let ((), blocks, first) = tokio::select! {
            all = async { tokio::try_join!(offered, received, first) } => all?,
            error = prefill.lost() => bail!(error),
        };
        cache.open = blocks;
        cache.len = request.tokens.len();
        Ok(u32::from_le_bytes(first[0].data().try_into()?))
    }
}
