use std::fmt;
use std::net::SocketAddr;

use memory::engine::wire::codec;

use super::limits::{MAX_GROUPS, MAX_NAME_BYTES, MAX_NOTIFICATION_BYTES, at_most};
use super::list::List;
use super::shape::{Shape, agree};
use crate::{Error, ErrorKind, Result};

/// What an exchange says of itself to a peer that has passed its token's check. It holds no key or address.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
pub struct Identity {
    pub(super) name: String,
    pub(super) engine: EngineKind,
    pub(super) shapes: List<Shape>,
    pub(super) label: Vec<u8>,
}

/// The native library under an exchange.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub enum EngineKind {
    /// UCX.
    Ucx,
    /// NIXL.
    Nixl,
    /// None: a [`TestNetwork`](super::TestNetwork).
    Test,
}

/// A client that waits to be [vetted](super::ExchangeBuilder::vet).
pub struct Applicant {
    pub(super) identity: Identity,
    pub(super) addr: SocketAddr,
    pub(super) credential: Vec<u8>,
}

codec!(struct Identity { name, engine, shapes, label } checked by Self::check);
memory::deserialize_checked!(Identity {
    name: String,
    engine: EngineKind,
    shapes: List<Shape>,
    label: Vec<u8>,
});
codec!(enum EngineKind {
    0 => Ucx,
    1 => Nixl,
    2 => Test,
});

impl Identity {
    /// The exchange's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its engine.
    pub fn engine(&self) -> EngineKind {
        self.engine
    }

    /// Its blocks, stage and shard, in the first group.
    pub fn shape(&self) -> &Shape {
        &self.shapes[0]
    }

    /// The same for every [group](super::ExchangeBuilder::group).
    pub fn shapes(&self) -> &[Shape] {
        &self.shapes
    }

    /// Its [label](super::ExchangeBuilder::label).
    pub fn label(&self) -> &[u8] {
        &self.label
    }

    pub(super) fn check(&self) -> Result<()> {
        let what = "the length of the exchange's name";
        at_most(what, self.name.len(), MAX_NAME_BYTES)?;
        let what = "the length of the label";
        at_most(what, self.label.len(), MAX_NOTIFICATION_BYTES)?;
        at_most("the number of groups", self.shapes.len(), MAX_GROUPS)?;
        if self.shapes.is_empty() {
            return Err(Error::new(ErrorKind::InvalidInput, "there is no shape"));
        }
        self.each_group(|_, shape| shape.check())
    }

    pub(super) fn check_peer(&self, peer: &Self) -> Result<()> {
        agree("engine", self.engine, "the peer", peer.engine)?;
        let what = "the number of groups";
        agree(what, self.shapes.len(), "the peer", peer.shapes.len())?;
        self.each_group(|group, shape| shape.check_peer(&peer.shapes[group]))
    }

    /// The name, quoted and escaped, with the rank and stage of one that holds only part of the model.
    pub(super) fn describe(&self) -> String {
        match self.shape().describe_share() {
            Some(share) => format!("{:?} ({share})", self.name),
            None => format!("{:?}", self.name),
        }
    }

    /// Whether the two hold some layer and head in common.
    pub(super) fn overlaps(&self, peer: &Self) -> bool {
        let mut pairs = self.shapes.iter().zip(peer.shapes());
        pairs.any(|(ours, theirs)| !ours.extent().intersection(&theirs.extent()).is_empty())
    }

    /// Runs `check` on each group. Where there are several, its error says which.
    pub(super) fn each_group(&self, check: impl Fn(usize, &Shape) -> Result<()>) -> Result<()> {
        self.shapes
            .iter()
            .enumerate()
            .try_for_each(|(group, shape)| {
                check(group, shape).map_err(|error| match self.shapes.len() {
                    1 => error,
                    _ => Error::new(error.kind(), format!("in group {group}, {error}")),
                })
            })
    }
}

impl fmt::Display for EngineKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Ucx => "ucx",
            Self::Nixl => "nixl",
            Self::Test => "test",
        })
    }
}

impl Applicant {
    /// What the client says of itself.
    pub fn identity(&self) -> &Identity {
        &self.identity
    }

    /// Where it connects from.
    pub fn addr(&self) -> SocketAddr {
        self.addr
    }

    /// Its [credential](super::ExchangeBuilder::credential).
    pub fn credential(&self) -> &[u8] {
        &self.credential
    }
}

memory::impl_debug!(Applicant, |it| identity = it.identity, addr = it.addr);
