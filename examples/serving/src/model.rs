//! A Llama model whose attention works on paged caches.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, Result};
use candle_core::{D, DType, Device, Tensor};
use candle_nn::ops::{rms_norm, softmax_last_dim};
use candle_nn::rotary_emb::rope;
use xferguard::kv::{Element, Shape};

use crate::cache::{BLOCK_TOKENS, Cache};

const CPU: &Device = &Device::Cpu;

#[derive(serde::Deserialize)]
struct Config {
    hidden_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    num_key_value_heads: usize,
    rms_norm_eps: f32,
    rope_theta: f32,
    eos_token_id: u32,
}

pub struct Model {
    config: Config,
    weights: HashMap<String, Tensor>,
}

impl Model {
    pub fn load(folder: &Path) -> Result<Self> {
        let config = std::fs::read(folder.join("config.json")).context("no config.json")?;
        let mut weights = candle_core::safetensors::load(folder.join("model.safetensors"), CPU)?;
        for weight in weights.values_mut() {
            *weight = weight.to_dtype(DType::F32)?;
        }
        let config = serde_json::from_slice(&config)?;
        Ok(Self { config, weights })
    }

    pub fn shape(&self) -> Shape {
        (Shape::new().with_layers(self.config.num_hidden_layers))
            .with_heads(self.config.num_key_value_heads)
            .with_head_size(self.head_size())
            .with_tokens(BLOCK_TOKENS)
            .with_element(Element::F32)
    }

    pub fn ends_with(&self, token: u32) -> bool {
        token == self.config.eos_token_id
    }

    /// Adds each sequence's tokens to its cache, which has room, and returns its likeliest next one.
    pub fn step(&self, batch: &mut [(&mut Cache, &[u32])]) -> Result<Vec<u32>> {
        let tokens: Vec<u32> = batch.iter().flat_map(|it| it.1).copied().collect();
        let embeddings = self.weight("embed_tokens")?;
        let mut x = embeddings.embedding(&Tensor::new(tokens, CPU)?)?;
        for layer in 0..self.config.num_hidden_layers {
            let weight = |name| self.weight(&format!("layers.{layer}.{name}"));
            let project = |x: &Tensor, name| anyhow::Ok(x.matmul(&weight(name)?.t()?)?);
            let h = self.norm(&x, weight("input_layernorm")?)?;
            let q = project(&h, "self_attn.q_proj")?;
            let k = project(&h, "self_attn.k_proj")?;
            let v = project(&h, "self_attn.v_proj")?;
            let (mut attended, mut start) = (Vec::new(), 0);
            for (cache, tokens) in &mut *batch {
                let [q, k, v] = [&q, &k, &v].map(|all| all.narrow(0, start, tokens.len()));
                attended.push(self.attend(cache, layer, &q?, &k?, &v?)?);
                start += tokens.len();
            }
            x = (x + project(&Tensor::cat(&attended, 0)?, "self_attn.o_proj")?)?;
            let h = self.norm(&x, weight("post_attention_layernorm")?)?;
            let gated = (project(&h, "mlp.gate_proj")?.silu()? * project(&h, "mlp.up_proj")?)?;
            x = (x + project(&gated, "mlp.down_proj")?)?;
        }
        let (mut last_rows, mut end) = (Vec::new(), 0);
        for (cache, tokens) in batch {
            cache.len += tokens.len();
            end += tokens.len();
            last_rows.push(x.get(end - 1)?);
        }
        let x = self.norm(&Tensor::stack(&last_rows, 0)?, self.weight("norm")?)?;
        Ok(x.matmul(&embeddings.t()?)?.argmax(D::Minus1)?.to_vec1()?)
    }

    fn attend(
        &self,
        cache: &mut Cache,
        layer: usize,
        q: &Tensor,
        k: &Tensor,
        v: &Tensor,
    ) -> Result<Tensor> {
        let (new, past, size) = (q.dim(0)?, cache.len, self.head_size());
        let (kv_heads, all) = (self.config.num_key_value_heads, past + new);
        let k = self.rotate(k, past)?.transpose(0, 1)?.flatten_from(1)?;
        cache.write(2 * layer, &k.to_vec2()?)?;
        cache.write(2 * layer + 1, &v.to_vec2()?)?;
        let [k, v] = [2 * layer, 2 * layer + 1].map(|part| {
            let gathered = cache.gather(part, all * kv_heads * size)?;
            anyhow::Ok(Tensor::from_vec(gathered, (all, kv_heads, size), CPU)?.transpose(0, 1)?)
        });
        // The query heads that share a key head are rows of one product.
        let q = self.rotate(q, past)?.reshape((kv_heads, (), size))?;
        let rows = q.dim(1)?;
        let hidden = |at: usize| at % all > past + at / all % new;
        let mask = (0..rows * all).map(|at| if hidden(at) { f32::NEG_INFINITY } else { 0.0 });
        let mask = Tensor::from_iter(mask, CPU)?.reshape((rows, all))?;
        let scores = (q.matmul(&k?.t()?)? / (size as f64).sqrt())?.broadcast_add(&mask)?;
        let heads = softmax_last_dim(&scores)?
            .matmul(&v?)?
            .reshape(((), new, size))?;
        Ok(heads.transpose(0, 1)?.flatten_from(1)?)
    }

    /// Turns rows of tokens from position `first` on into heads of rotated tokens.
    fn rotate(&self, x: &Tensor, first: usize) -> Result<Tensor> {
        let (tokens, half) = (x.dim(0)?, self.head_size() / 2);
        let angle = |at: usize| {
            let frequency = (self.config.rope_theta).powf(-((at % half) as f32) / half as f32);
            (first + at / half) as f32 * frequency
        };
        let angles =
            Tensor::from_iter((0..tokens * half).map(angle), CPU)?.reshape((tokens, half))?;
        let heads = x.reshape((1, tokens, (), 2 * half))?.transpose(1, 2)?;
        Ok(rope(&heads.contiguous()?, &angles.cos()?, &angles.sin()?)?.squeeze(0)?)
    }

    fn norm(&self, x: &Tensor, weight: &Tensor) -> Result<Tensor> {
        Ok(rms_norm(x, weight, self.config.rms_norm_eps)?)
    }

    fn weight(&self, name: &str) -> Result<&Tensor> {
        let weight = self.weights.get(&format!("model.{name}.weight"));
        weight.with_context(|| format!("the model has no {name}"))
    }

    fn head_size(&self) -> usize {
        self.config.hidden_size / self.config.num_attention_heads
    }
}
