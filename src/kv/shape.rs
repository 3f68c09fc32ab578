use std::fmt::Debug;
use std::ops::Range;

use memory::engine::wire::codec;

use super::element::Element;
use super::extent::KvExtent;
use super::limits::{MAX_NAME_BYTES, at_most};
use crate::{Error, ErrorKind, Layout, Leased, Result, Window};

/// What one block of a KV cache holds, and which of the model's layers and heads this process has.
///
/// Peers must agree on everything but the stage and the shard. How blocks lie in memory is the pool's
/// [`Layout`] and may differ: it needs one part for each tensor of each layer that is here, in that order.
///
/// ```
/// // Llama-3-8B, on the second of two tensor-parallel ranks.
/// let shape = xferguard::kv::Shape::new()
///     .with_layers(32).with_heads(8).with_head_size(128).with_tokens(16).with_shard(1, 2);
/// assert_eq!(shape.shard(), 4..8);
/// assert_eq!(shape.layout(1000).block_bytes(), 1 << 20);
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
pub struct Shape {
    model: String,
    layers: usize,
    tensors: usize,
    heads: usize,
    head_size: usize,
    element_bytes: usize,
    tokens: usize,
    order: Order,
    rank: usize,
    ranks: usize,
    element: Option<Element>,
    stage: Stage,
}

/// The layers that a process holds.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
enum Stage {
    All,
    Layers(Range<usize>),
}

/// The order of the elements within one layer's keys or values.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub enum Order {
    /// `[token][head][element]`, known as NHD.
    #[default]
    TokensFirst,
    /// `[head][token][element]`, known as HND. A slice of heads is one range, which moves faster.
    HeadsFirst,
}

codec!(struct Shape {
    model, layers, tensors, heads, head_size, element_bytes, tokens, order, rank, ranks, element, stage
} checked by Self::check);
memory::deserialize_checked!(Shape {
    model: String,
    layers: usize,
    tensors: usize,
    heads: usize,
    head_size: usize,
    element_bytes: usize,
    tokens: usize,
    order: Order,
    rank: usize,
    ranks: usize,
    element: Option<Element>,
    stage: Stage,
});
codec!(enum Stage {
    0 => All,
    1 => Layers(layers),
});
codec!(enum Order {
    0 => TokensFirst,
    1 => HeadsFirst,
});

macro_rules! dimensions {
    ($($(#[$doc:meta])* $field:ident $setter:ident,)*) => {$(
        $(#[$doc])*
        pub fn $field(&self) -> usize {
            self.$field
        }

        #[doc = concat!("Sets [`", stringify!($field), "`](Self::", stringify!($field), ").")]
        #[must_use]
        pub fn $setter(mut self, $field: usize) -> Self {
            self.$field = $field;
            self
        }
    )*};
}

impl Shape {
    /// The most layers, and the most heads.
    pub const MAX_DIMENSION: usize = 1024;

    /// Keys and values of 16-bit elements, unsharded, with every other dimension 1.
    pub fn new() -> Self {
        Self {
            model: String::new(),
            layers: 1,
            tensors: 2,
            heads: 1,
            head_size: 1,
            element_bytes: 2,
            tokens: 1,
            order: Order::default(),
            rank: 0,
            ranks: 1,
            element: None,
            stage: Stage::All,
        }
    }

    /// Blocks of `bytes` with no inner structure, as for weights.
    pub fn opaque(bytes: usize) -> Self {
        Self::new()
            .with_tensors(1)
            .with_element_bytes(1)
            .with_head_size(bytes)
    }

    dimensions! {
        /// The number of layers, over all pipeline stages.
        layers with_layers,
        /// The tensors in a layer: 2 for keys and values, 1 for a latent cache.
        tensors with_tensors,
        /// The number of KV heads in the whole model.
        heads with_heads,
        /// The elements in one head of one token.
        head_size with_head_size,
        /// The size of an element.
        element_bytes with_element_bytes,
        /// The tokens in a block.
        tokens with_tokens,
    }

    /// Text that peers must share, for what the numbers miss: the model and its revision.
    pub fn model(&self) -> &str {
        &self.model
    }

    /// Sets [`model`](Self::model).
    #[must_use]
    pub fn with_model(mut self, model: impl Into<String>) -> Self {
        self.model = model.into();
        self
    }

    /// The type of an element, if one was named. A shape that names none matches only its like.
    pub fn element(&self) -> Option<Element> {
        self.element
    }

    /// Sets [`element`](Self::element), and [`element_bytes`](Self::element_bytes) to its size.
    #[must_use]
    pub fn with_element(mut self, element: Element) -> Self {
        self.element = Some(element);
        self.with_element_bytes(element.bytes())
    }

    /// The layers that this process holds.
    pub fn stage(&self) -> Range<usize> {
        match &self.stage {
            Stage::All => 0..self.layers,
            Stage::Layers(layers) => layers.clone(),
        }
    }

    /// Makes this process the pipeline stage that holds `layers`, and whose pool has only those.
    /// A stage that has no layer of a group gives an empty range, and a pool that it never uses.
    #[must_use]
    pub fn with_stage(mut self, layers: Range<usize>) -> Self {
        self.stage = Stage::Layers(layers);
        self
    }

    /// The order of elements.
    pub fn order(&self) -> Order {
        self.order
    }

    /// Sets [`order`](Self::order).
    #[must_use]
    pub fn with_order(mut self, order: Order) -> Self {
        self.order = order;
        self
    }

    /// The heads that this process holds.
    pub fn shard(&self) -> Range<usize> {
        let first = self.rank.saturating_mul(self.heads) / self.ranks.max(1);
        first..first.saturating_add((self.heads / self.ranks.max(1)).max(1))
    }

    /// Makes this process tensor-parallel rank `rank` of `ranks`. One of `ranks` and the number of
    /// heads must divide the other; with more ranks than heads, several ranks hold the same head.
    #[must_use]
    pub fn with_shard(mut self, rank: usize, ranks: usize) -> Self {
        self.rank = rank;
        self.ranks = ranks;
        self
    }

    /// A layout of `blocks` such blocks, with one region for each layer of the stage.
    pub fn layout(&self, blocks: usize) -> Layout {
        Layout::paged(blocks, self.part_bytes())
            .with_parts(self.tensors)
            .with_regions(self.stage().len().max(1))
    }

    fn part_bytes(&self) -> usize {
        let head = [self.tokens, self.head_size, self.element_bytes];
        let heads = self.shard().len();
        head.into_iter().fold(heads, usize::saturating_mul)
    }

    fn dimensions(&self) -> [(&'static str, usize); 6] {
        [
            ("layers", self.layers),
            ("tensors", self.tensors),
            ("heads", self.heads),
            ("head_size", self.head_size),
            ("element_bytes", self.element_bytes),
            ("tokens", self.tokens),
        ]
    }

    pub(super) fn check(&self) -> Result<()> {
        let invalid = |why: String| Err(Error::new(ErrorKind::InvalidInput, why));
        if let Some((name, _)) = self.dimensions().into_iter().find(|&(_, value)| value == 0) {
            return invalid(format!("the shape's {name} is 0"));
        }
        let what = "the length of the model's name";
        at_most(what, self.model.len(), MAX_NAME_BYTES)?;
        for (name, value) in &self.dimensions()[..3] {
            let what = format!("the number of {name}");
            at_most(&what, *value, Self::MAX_DIMENSION)?;
        }
        if let Some(element) = self.element.filter(|it| it.bytes() != self.element_bytes) {
            let bytes = self.element_bytes;
            return invalid(format!(
                "an element of {element:?} does not have {bytes} bytes"
            ));
        }
        let (stage, layers) = (self.stage(), self.layers);
        if stage.start > stage.end || stage.end > layers {
            return invalid(format!("the stage {stage:?} is not within {layers} layers"));
        }
        let (rank, ranks, heads) = (self.rank, self.ranks, self.heads);
        if rank >= ranks
            || ranks > u32::MAX as usize
            || !(heads.is_multiple_of(ranks) || ranks.is_multiple_of(heads))
        {
            return invalid(format!(
                "{heads} heads cannot be sharded to rank {rank} of {ranks}"
            ));
        }
        at_most("the size of one layer's tensor", self.part_bytes(), 1 << 40)
    }

    pub(super) fn check_layout(&self, layout: &Layout) -> Result<()> {
        let theirs = "the pool's layout";
        let parts = self.stage().len().max(1) * self.tensors;
        agree("parts (layers × tensors)", parts, theirs, layout.parts())?;
        agree("part_bytes", self.part_bytes(), theirs, layout.part_bytes())
    }

    pub(super) fn check_peer(&self, other: &Self) -> Result<()> {
        agree("model", &self.model, "the peer", &other.model)?;
        for ((name, ours), (_, theirs)) in self.dimensions().into_iter().zip(other.dimensions()) {
            agree(name, ours, "the peer", theirs)?;
        }
        agree("element", self.element, "the peer", other.element)?;
        agree("order", self.order, "the peer", other.order)
    }

    /// The rank and stage, unless this process holds everything.
    pub(super) fn describe_share(&self) -> Option<String> {
        let rank = (self.ranks > 1).then(|| format!("rank {} of {}", self.rank, self.ranks));
        let stage = (self.stage().len() < self.layers).then(|| format!("stage {:?}", self.stage()));
        (rank.into_iter().chain(stage)).reduce(|rank, stage| format!("{rank}, {stage}"))
    }

    /// All that this process holds.
    pub(super) fn extent(&self) -> KvExtent {
        KvExtent {
            layers: self.stage(),
            heads: self.shard(),
        }
    }

    /// The whole layers and heads in the window of `blocks`. The rest may not have been computed.
    pub(super) fn extent_of(&self, blocks: &impl Leased) -> Result<KvExtent> {
        let (parts, first) = (blocks.parts(), self.stage().start);
        let layers = first + parts.start.div_ceil(self.tensors)..first + parts.end / self.tensors;
        let extent = |heads| KvExtent {
            layers: layers.clone(),
            heads,
        };
        let has = |heads| {
            let window = self.window(&extent(heads));
            window.is_ok_and(|window| blocks.covers(&window))
        };
        if has(self.shard()) {
            return Ok(extent(self.shard()));
        }
        let heads: Vec<_> = self.shard().filter(|&head| has(head..head + 1)).collect();
        match (heads.first(), heads.last()) {
            (Some(&first), Some(&last)) if has(first..last + 1) => Ok(extent(first..last + 1)),
            _ => Err(Error::new(
                ErrorKind::OutOfRange,
                "the lease's window is not a range of whole layers and heads",
            )),
        }
    }

    /// The size of `extent` in one block.
    pub(super) fn bytes(&self, extent: &KvExtent) -> usize {
        let head = self.part_bytes() / self.shard().len();
        head * extent.heads.len() * self.tensors * extent.layers.len()
    }

    /// The bytes of `extent` within this shard's blocks.
    pub(super) fn window(&self, extent: &KvExtent) -> Result<Window> {
        self.extent().check_holds(extent)?;
        let (shard, head) = (self.shard(), self.head_size * self.element_bytes);
        let heads = |bytes: usize| {
            (extent.heads.start - shard.start) * bytes..(extent.heads.end - shard.start) * bytes
        };
        let part = |layer| (layer - self.stage().start) * self.tensors;
        let window = Window::all().parts(part(extent.layers.start)..part(extent.layers.end));
        Ok(match self.order {
            Order::TokensFirst => window.runs(heads(head), shard.len() * head, self.tokens),
            Order::HeadsFirst => window.runs(heads(head * self.tokens), 0, 1),
        })
    }
}

impl Default for Shape {
    fn default() -> Self {
        Self::new()
    }
}

pub(super) fn agree<T: PartialEq + Debug>(
    field: &str,
    ours: T,
    other: &str,
    theirs: T,
) -> Result<()> {
    if ours != theirs {
        let text = format!("{field} differs: {ours:?} here, {theirs:?} for {other}");
        return Err(Error::new(ErrorKind::Mismatch, text));
    }
    Ok(())
}
