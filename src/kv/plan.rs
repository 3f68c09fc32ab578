//! Which producer gives a pull which layers and heads.
//!
//! A producer's stage and shard are known from its handshake, and the window of its offer only from
//! its grant. So each is taken to offer all that it holds until it answers, and the next one is asked
//! for what it turns out to lack. Every list here has an item for each of the pull's leases.

use std::iter::zip;
use std::sync::Arc;

use super::extent::{Coverage, KvExtent};
use super::link::Link;
use super::message::Granted;
use super::peer::Peer;
use super::portion::Portion;
use crate::{Error, ErrorKind, Result};

pub(super) struct PullPlan<'a> {
    wanted: &'a [Portion],
    named: &'a [Peer],
    /// What has been given to a read.
    assigned: Vec<Coverage>,
    /// The connected producers that have some of what is wanted, each once. All count the pull.
    pub producers: Vec<Producer>,
    /// The named producers that are not connected.
    pub away: Vec<&'a Peer>,
}

pub(super) struct Producer {
    pub link: Arc<Link>,
    pub role: Role,
    /// What it holds of what is wanted.
    extents: Vec<KvExtent>,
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
    pub fn new(wanted: &'a [Portion], named: &'a [Peer]) -> Self {
        Self {
            wanted,
            named,
            assigned: wanted.iter().map(|it| Coverage::new(&it.extent)).collect(),
            producers: Vec::new(),
            away: Vec::new(),
        }
    }

    pub fn is_complete(&self) -> bool {
        zip(&self.assigned, self.wanted).all(|(assigned, wanted)| assigned.has(&wanted.extent))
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
            producer.add_to(&mut expected);
        }
        let mut needed = Vec::new();
        for producer in &mut self.producers {
            let adds = zip(&expected, &producer.extents).any(|(known, its)| !known.has(its));
            if producer.role == Role::Spare && adds {
                producer.add_to(&mut expected);
                needed.push(producer);
            }
        }
        let gap = zip(&expected, self.wanted)
            .find_map(|(known, it)| Some((it.group, known.gaps(&it.extent).into_iter().next()?)));
        match gap {
            Some(_) if !self.away.is_empty() => Ok(None),
            Some((group, KvExtent { layers, heads })) => Err(Error::new(
                ErrorKind::Mismatch,
                format!(
                    "the producers do not have all of heads {heads:?} in layers {layers:?} of group {group}: name the other ranks and stages too, or pull less"
                ),
            )),
            None => {
                needed.iter_mut().for_each(|each| each.role = Role::Asked);
                Ok(Some(needed.iter().map(|each| each.link.clone()).collect()))
            }
        }
    }

    /// What to read into which lease from a producer that was asked.
    pub fn assign(&mut self, link: &Arc<Link>, granted: &[Granted]) -> Vec<(usize, KvExtent)> {
        let mut producers = self.producers.iter_mut();
        let producer = producers.find(|each| Arc::ptr_eq(&each.link, link));
        let producer = producer.expect("a producer that was asked stays in the plan");
        let mut parts = Vec::new();
        for (lease, (held, granted)) in zip(&producer.extents, granted).enumerate() {
            let (extent, assigned) = (
                held.intersection(&granted.extent),
                &mut self.assigned[lease],
            );
            parts.extend(assigned.gaps(&extent).into_iter().map(|part| (lease, part)));
            assigned.add(&extent);
        }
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
            let Some(link) = peer.link_now() else {
                self.away.push(peer);
                continue;
            };
            // A producer with nothing that is wanted is left alone, so every rank can name the same list.
            let is_known = |each: &Producer| each.link.incarnation == link.incarnation;
            let held = |it: &Portion| it.extent.intersection(&link.peer.shapes[it.group].extent());
            let extents: Vec<_> = self.wanted.iter().map(held).collect();
            if !extents.iter().all(KvExtent::is_empty) && !self.producers.iter().any(is_known) {
                let role = Role::Spare;
                self.producers.push(Producer {
                    link,
                    role,
                    extents,
                });
            }
        }
    }
}

impl Producer {
    fn add_to(&self, expected: &mut [Coverage]) {
        zip(expected, &self.extents).for_each(|(known, its)| known.add(its));
    }
}
