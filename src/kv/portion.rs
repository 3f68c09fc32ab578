//! What a transfer moves of one group.

use std::sync::Arc;

use super::extent::KvExtent;
use super::limits::{MAX_TRANSFER_BLOCKS, at_most};
use super::node::Node;
use crate::{Error, ErrorKind, Leased, Result};

pub(super) struct Portion {
    pub group: usize,
    pub extent: KvExtent,
    /// The number of blocks in its lease.
    pub blocks: usize,
    /// The position of the first within the request, unless they are all of it.
    pub at: Option<usize>,
    /// The producer's ids, if a pull names them.
    pub ids: Option<Arc<[u32]>>,
}

/// A transfer's portions, in the order of its leases.
pub(super) struct Portions {
    list: Result<Vec<Portion>>,
    /// The one group that options apply to.
    chosen: Option<usize>,
}

impl Portions {
    pub fn new(node: &Node, leases: &[impl Leased]) -> Self {
        let portion = |(group, blocks): (usize, usize)| Portion {
            group,
            extent: node.identity.shapes[group].extent(),
            blocks,
            at: None,
            ids: None,
        };
        let sizes = leases.iter().map(|lease| lease.ids().len());
        let groups = node.groups_of(leases);
        Self {
            list: groups.map(|groups| groups.into_iter().zip(sizes).map(portion).collect()),
            chosen: None,
        }
    }

    pub fn choose(&mut self, group: usize) {
        self.chosen = Some(group);
        if self.list.is_ok() && self.chosen().next().is_none() {
            let text = format!("none of the leases is from the pool of group {group}");
            self.list = Err(Error::new(ErrorKind::InvalidInput, text));
        }
    }

    pub fn chosen(&mut self) -> impl Iterator<Item = &mut Portion> {
        let chosen = self.chosen;
        let all = self.list.iter_mut().flatten();
        all.filter(move |each| chosen.is_none_or(|group| group == each.group))
    }

    pub fn blocks(&self) -> usize {
        self.list.iter().flatten().map(|each| each.blocks).sum()
    }

    pub fn checked(&self, node: &Node) -> Result<&[Portion]> {
        let list = self.list.as_ref().map_err(Error::clone)?;
        at_most("the number of blocks", self.blocks(), MAX_TRANSFER_BLOCKS)?;
        for each in list {
            let end = each.at.unwrap_or(0).saturating_add(each.blocks);
            at_most("the end of the blocks' positions", end, MAX_TRANSFER_BLOCKS)?;
            let held = node.identity.shapes[each.group].extent();
            held.check_holds(&each.extent)?;
        }
        Ok(list)
    }
}

/// The options that every transfer has. The argument names the field with its portions and scope.
macro_rules! transfer_options {
    ($field:ident) => {
        /// Moves only these layers, numbered as in the whole group. The default is this side's stage.
        pub fn layers(mut self, layers: std::ops::Range<usize>) -> Self {
            for portion in self.$field.portions.chosen() {
                portion.extent.layers = layers.clone();
            }
            self
        }

        /// Moves only these heads, numbered as in the whole model. The default is this side's shard.
        pub fn heads(mut self, heads: std::ops::Range<usize>) -> Self {
            for portion in self.$field.portions.chosen() {
                portion.extent.heads = heads.clone();
            }
            self
        }

        /// Says that the lease is only some of the request's blocks: those from `position` on,
        /// counted from 0. By default it is all of them, and the two sides must have as many.
        pub fn at(mut self, position: usize) -> Self {
            for portion in self.$field.portions.chosen() {
                portion.at = Some(position);
            }
            self
        }

        /// Replaces the exchange's [timeout](super::ExchangeBuilder::timeout), which covers the wait for the
        /// other side as well as the transfer.
        pub fn timeout(mut self, timeout: std::time::Duration) -> Self {
            self.$field.scope.timeout = timeout;
            self
        }
    };
}
pub(super) use transfer_options;
