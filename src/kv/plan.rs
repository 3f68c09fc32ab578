//! Which producer gives a pull which layers and heads.
//!
//! A producer's heads are known from its handshake, and its layers only from its grant. So each is
//! taken to have every layer until it answers, and the next one is asked for what it turns out to lack.

use std::sync::Arc;

use super::extent::{Coverage, KvExtent};
use super::link::Link;
use super::peer::{Peer, newest};
use crate::{Error, ErrorKind, Result};

pub(super) struct PullPlan<'a> {
    wanted: &'a KvExtent,
    named: &'a [Peer],
    /// What has been given to a read.
    assigned: Coverage,
    /// The connected producers that have some of the wanted heads, each once. All count the pull.
    pub producers: Vec<Producer>,
    /// The named producers that are not connected.
    pub away: Vec<&'a Peer>,
}

pub(super) struct Producer {
    pub link: Arc<Link>,
    pub role: Role,
    /// The wanted layers, and of the wanted heads those in its shard.
    extent: KvExtent,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    /// Not asked so far.
    Spare,
    Asked,
    /// Its offer has nothing that was still wanted.
    Unused,
    Read,
}

impl<'a> PullPlan<'a> {
    pub fn new(wanted: &'a KvExtent, named: &'a [Peer]) -> Self {
        Self {
            wanted,
            named,
            assigned: Coverage::new(wanted),
            producers: Vec::new(),
            away: Vec::new(),
        }
    }

    pub fn is_complete(&self) -> bool {
        self.assigned.has(self.wanted)
    }

    /// The producers to ask now, or `None` if the pull needs one that is away.
    pub fn advance(&mut self) -> Result<Option<Vec<Arc<Link>>>> {
        if self.is_complete() {
            return Ok(Some(Vec::new()));
        }
        self.find_producers();
        let mut expected = self.assigned.clone();
        let is_asked = |each: &&Producer| each.role == Role::Asked;
        for producer in self.producers.iter().filter(is_asked) {
            expected.add(&producer.extent);
        }
        let mut needed = Vec::new();
        for producer in &mut self.producers {
            if producer.role == Role::Spare && !expected.has(&producer.extent) {
                expected.add(&producer.extent);
                needed.push(producer);
            }
        }
        match expected.gaps(self.wanted).first() {
            Some(_) if !self.away.is_empty() => Ok(None),
            Some(KvExtent { layers, heads }) => Err(Error::new(
                ErrorKind::Mismatch,
                format!(
                    "the producers do not have all of heads {heads:?} in layers {layers:?}: name the other ranks and stages too, or pull less"
                ),
            )),
            None => {
                needed.iter_mut().for_each(|each| each.role = Role::Asked);
                Ok(Some(needed.iter().map(|each| each.link.clone()).collect()))
            }
        }
    }

    /// What to read from a producer that was asked, and whose offer holds `offered`.
    pub fn assign(&mut self, link: &Arc<Link>, offered: &KvExtent) -> Vec<KvExtent> {
        let mut producers = self.producers.iter_mut();
        let producer = producers.find(|each| Arc::ptr_eq(&each.link, link));
        let producer = producer.expect("a producer that was asked stays in the plan");
        let extent = producer.extent.intersection(offered);
        let parts = self.assigned.gaps(&extent);
        self.assigned.add(&extent);
        producer.role = if parts.is_empty() {
            Role::Unused
        } else {
            Role::Read
        };
        parts
    }

    fn find_producers(&mut self) {
        self.producers.retain(|each| each.role != Role::Spare);
        self.away.clear();
        for peer in self.named {
            let Some(link) = peer.links.read(newest) else {
                self.away.push(peer);
                continue;
            };
            // A producer with none of the heads is left alone, so every rank can name the same list.
            let is_known = |each: &Producer| each.link.incarnation == link.incarnation;
            if let Ok(extent) = self.wanted.shared_with(link.peer.shape.shard())
                && !self.producers.iter().any(is_known)
            {
                let role = Role::Spare;
                self.producers.push(Producer { link, role, extent });
            }
        }
    }
}
