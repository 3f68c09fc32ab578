//! The shape of the cache, and contents that both sides can compute.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::LazyLock;

use xferguard::kv::Shape;

pub const LAYERS: usize = 32;
pub const POOL_BLOCKS: usize = 16;
/// The keys and values of one layer of one block.
pub const LAYER_BYTES: usize = 2 * 16 * 8 * 128 * 2;
/// The key under which decode processes ask for work.
pub const WORK: &str = "work";

pub fn shape() -> Shape {
    Shape::new()
        .with_model("llama-3-8b bf16")
        .with_layers(LAYERS)
        .with_heads(8)
        .with_head_size(128)
        .with_tokens(16)
}

/// What one layer of a request's `block`th block holds.
pub fn contents(key: &str, block: usize, layer: usize) -> &'static [u8] {
    const PLACES: usize = 1 << 20;
    static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
        let mut noise = vec![0; PLACES + LAYER_BYTES];
        fastrand::Rng::with_seed(0).fill(&mut noise);
        noise
    });
    let mut hasher = DefaultHasher::new();
    (key, block, layer).hash(&mut hasher);
    &NOISE[hasher.finish() as usize % PLACES..][..LAYER_BYTES]
}
