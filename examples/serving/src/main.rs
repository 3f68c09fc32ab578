//! Serves a Llama model on candle from one prefill and two decode processes. `run` starts them.

mod cache;
mod decode;
mod model;
mod prefill;

use std::net::SocketAddr;
use std::path::Path;

use anyhow::{Error, Result, bail};
use tokenizers::Tokenizer;
use xferguard::Pool;
use xferguard::kv::{Engine, Exchange};

use cache::Cache;
use model::Model;

const USAGE: &str =
    "usage: FOLDER single | FOLDER prefill ENGINE ADDRESS | FOLDER decode ENGINE ADDRESS 0|1";
const POOL_BLOCKS: usize = 128;
const ANSWER_TOKENS: usize = 24;
const SYSTEM: &str = "You are a patient teacher. Answer every question in plain words, in one or two short sentences, so that a child of ten can follow you.";
const QUESTIONS: [[&str; Chat::TURNS]; 6] = [
    [
        "What is the capital of France?",
        "Which river flows through it?",
    ],
    [
        "Why is the sky blue by day, and why does it turn red when the sun sets?",
        "Is it blue on the Moon too?",
    ],
    ["How do bees make honey?", "What do they use it for?"],
    ["What is a prime number?", "Name three of them."],
    [
        "Who wrote Hamlet, and in which country does the play take place?",
        "How does it end?",
    ],
    [
        "What does a compiler do?",
        "How is an interpreter different?",
    ],
];

/// The conversations, and the model's way of writing them down.
struct Chat(Tokenizer);

impl Chat {
    const TURNS: usize = 2;

    fn ask(&self, id: usize, turn: usize, tokens: &mut Vec<u32>) -> Result<()> {
        let opening = match turn {
            0 => format!("<|im_start|>system\n{SYSTEM}<|im_end|>"),
            _ => String::new(),
        };
        let question = QUESTIONS[id][turn];
        let text =
            format!("{opening}\n<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n");
        tokens.extend(self.0.encode(text, false).map_err(Error::msg)?.get_ids());
        Ok(())
    }

    fn answer(&self, id: usize, turn: usize, answer: &[u32], tokens: &mut Vec<u32>) -> Result<()> {
        let text = self.0.decode(answer, true).map_err(Error::msg)?;
        println!("{id}.{turn} {text:?} {answer:?}");
        tokens.extend(answer);
        Ok(())
    }
}

#[tokio::main]
async fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let arguments: Vec<_> = arguments.iter().map(String::as_str).collect();
    let [folder, role @ ..] = &arguments[..] else {
        bail!(USAGE)
    };
    let folder = Path::new(folder);
    let model = Model::load(folder)?;
    let chat = Chat(Tokenizer::from_file(folder.join("tokenizer.json")).map_err(Error::msg)?);
    let (shape, pool) = (
        model.shape(),
        Pool::exposed(model.shape().layout(POOL_BLOCKS))?,
    );
    match *role {
        ["single"] => single(&model, &chat, &pool).await,
        ["prefill", name, address] => {
            let builder =
                Exchange::builder("prefill", shape).listen(address.parse::<SocketAddr>()?);
            let exchange = builder.build(engine(name)?, &pool).await?;
            eprintln!(
                "listening on {}",
                exchange.local_addr().expect("it listens")
            );
            prefill::serve(model, exchange).await
        }
        ["decode", name, address, index @ ("0" | "1")] => {
            let exchange = Exchange::builder(format!("decode-{index}"), shape);
            let exchange = exchange.build(engine(name)?, &pool).await?;
            let prefill = exchange.connect(address).await?;
            let conversations = (index.parse()?..QUESTIONS.len()).step_by(2).collect();
            decode::serve(model, chat, exchange, prefill, conversations).await
        }
        _ => bail!(USAGE),
    }
}

fn engine(name: &str) -> Result<Engine> {
    match name {
        "ucx" => Ok(Engine::ucx()),
        "nixl" => Ok(Engine::nixl()),
        _ => bail!("the engine is ucx or nixl, not {name:?}"),
    }
}

/// The reference: each turn is computed from nothing, with no chunks, batch or transfer.
async fn single(model: &Model, chat: &Chat, pool: &Pool<xferguard::Exposed>) -> Result<()> {
    for id in 0..QUESTIONS.len() {
        let mut tokens = Vec::new();
        for turn in 0..Chat::TURNS {
            chat.ask(id, turn, &mut tokens)?;
            let (mut cache, mut answer, mut next) = (Cache::new(pool)?, Vec::new(), tokens.clone());
            while answer.len() < ANSWER_TOKENS
                && !answer.last().is_some_and(|&it| model.ends_with(it))
            {
                cache.grow(next.len()).await?;
                next = model.step(&mut [(&mut cache, &next)])?;
                answer.push(next[0]);
            }
            chat.answer(id, turn, &answer, &mut tokens)?;
        }
    }
    Ok(())
}
