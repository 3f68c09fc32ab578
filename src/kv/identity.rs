use std::fmt;
use std::net::SocketAddr;

use memory::engine::wire::codec;

use super::limits::{MAX_NAME_BYTES, MAX_NOTIFICATION_BYTES, at_most};
use super::shape::{Shape, agree};
use crate::Result;

/// What an exchange says of itself to a peer that has passed its token's check. It holds no key or address.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
pub struct Identity {
    pub(super) name: String,
    pub(super) engine: EngineKind,
    pub(super) shape: Shape,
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
}

/// A client that waits to be [vetted](super::ExchangeBuilder::vet).
pub struct Applicant {
    pub(super) identity: Identity,
    pub(super) addr: SocketAddr,
    pub(super) credential: Vec<u8>,
}

codec!(struct Identity { name, engine, shape, label } checked by Self::check);
memory::deserialize_checked!(Identity {
    name: String,
    engine: EngineKind,
    shape: Shape,
    label: Vec<u8>,
});
codec!(enum EngineKind {
    0 => Ucx,
    1 => Nixl,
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

    /// Its blocks and shard.
    pub fn shape(&self) -> &Shape {
        &self.shape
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
        self.shape.check()
    }

    pub(super) fn check_peer(&self, peer: &Self) -> Result<()> {
        agree("engine", self.engine, "the peer", peer.engine)?;
        self.shape.check_peer(&peer.shape)
    }
}

impl fmt::Display for EngineKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Ucx => "ucx",
            Self::Nixl => "nixl",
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
