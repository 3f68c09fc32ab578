//! What this side knows of each request, by key.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex, OnceLock};

use memory::engine::lock;
use tokio::sync::{SetOnce, mpsc};

use super::claims::Claims;
use super::extent::KvExtent;
use super::link::{Call, Link};
use super::message::{Pushed, check_key};
use super::progress::{MAX_NAMED, Progress};
use super::watch_map::{WatchMap, Watched};
use crate::{Error, ErrorKind, Result};

/// How many ended requests are remembered, so that a latecomer fails at once rather than at its deadline.
const REMEMBERED: usize = 4096;

#[derive(Default)]
pub(super) struct Requests {
    states: WatchMap<State>,
    ended: Mutex<VecDeque<Arc<Request>>>,
}

pub(super) type Request = Watched<State>;

#[derive(Default)]
pub(super) struct State {
    aborted: bool,
    pub offer: Phase<Offered>,
    pub reservation: Phase<mpsc::Sender<Delivery>>,
    pub claims: Claims,
}

#[derive(Default)]
pub(super) enum Phase<T> {
    #[default]
    Empty,
    Open(T),
    Ended(Error),
}

/// An offer is open only while its blocks are held.
pub(super) struct Offered {
    pub contents: Arc<Contents>,
    /// The pulls still to come.
    pub consumers: usize,
    /// Pulls that have been counted, and whose confirmation has not left yet.
    pub confirming: usize,
    /// Pulls that have been sent their bytes, and whose consumer has not yet said that it has them.
    pub answered: usize,
    /// The first few consumers that have been counted.
    pub counted: Vec<Arc<Link>>,
    pub holders: Vec<Arc<Holder>>,
    /// The consumers that held it and left without pulling, by incarnation, and how they left.
    pub gone: HashMap<u64, Error>,
}

pub(super) struct Holder {
    pub incarnation: u64,
    pub id: u64,
    /// Set when a pull through it has been counted, or one of its exchange's that names no hold.
    pub served: SetOnce<()>,
}

pub(super) struct Contents {
    /// Tells this offer from every other under the same key.
    pub id: u64,
    pub payload: Vec<u8>,
    /// By group.
    pub groups: Vec<Option<OfferedBlocks>>,
    pub progress: Arc<Progress>,
}

pub(super) struct OfferedBlocks {
    pub ids: Arc<[u32]>,
    pub extent: KvExtent,
    pub sorted: OnceLock<Vec<u32>>,
}

/// Blocks that a peer holds ready for a reservation.
pub(super) struct Delivery {
    pub call: Call,
    pub push: Pushed,
}

impl Offered {
    /// Whether every consumer has been counted or sent its bytes.
    pub fn is_served(&self) -> bool {
        self.consumers <= self.answered
    }

    /// Counts the last pull of the peer of `link`, which was made through `hold`.
    pub fn count(&mut self, link: &Arc<Link>, hold: u64) {
        self.consumers = self.consumers.saturating_sub(1);
        self.gone.remove(&link.incarnation);
        if self.counted.len() < MAX_NAMED {
            self.counted.push(link.clone());
        }
        if let Some(at) = self.holder(link, hold) {
            _ = self.holders.remove(at).served.set(());
        }
    }

    /// The position of that peer's hold with this id, or of its first if that is 0.
    pub fn holder(&self, link: &Link, hold: u64) -> Option<usize> {
        let is_its =
            |it: &Arc<Holder>| it.incarnation == link.incarnation && [0, it.id].contains(&hold);
        self.holders.iter().position(is_its)
    }

    /// How it ends, once no consumer is left to wait for.
    pub fn outcome(&self) -> Option<Result<()>> {
        if self.consumers == 0 {
            return Some(Ok(()));
        }
        let is_deserted =
            self.holders.is_empty() && self.answered == 0 && self.gone.len() >= self.consumers;
        let gone = self.gone.values().next().filter(|_| is_deserted);
        gone.cloned().map(Err)
    }
}

impl State {
    /// The offer `id` while it is open.
    pub fn offered(&mut self, id: u64) -> Option<&mut Offered> {
        match &mut self.offer {
            Phase::Open(offer) if offer.contents.id == id => Some(offer),
            _ => None,
        }
    }
}

impl Requests {
    pub fn enter(&self, key: &str) -> Result<Arc<Request>> {
        check_key(key)?;
        Ok(self.states.enter(key))
    }

    pub fn abort(&self, key: &str) -> Result<()> {
        let request = self.enter(key)?;
        request.update(|state| state.aborted = true);
        self.remember(request);
        Ok(())
    }

    /// How many different blocks of `group` are in open offers.
    pub fn offered_blocks(&self, group: usize) -> usize {
        let open = |state: &State| match &state.offer {
            Phase::Open(offer) => Some(offer.contents.groups[group].as_ref()?.ids.clone()),
            _ => None,
        };
        let mut bits = Vec::<u64>::new();
        for ids in self.states.entries().iter().filter_map(|it| it.read(open)) {
            for id in ids.iter().map(|&id| id as usize) {
                bits.resize(bits.len().max(id / 64 + 1), 0);
                bits[id / 64] |= 1 << (id % 64);
            }
        }
        bits.iter().map(|word| word.count_ones() as usize).sum()
    }

    pub fn remember(&self, request: Arc<Request>) {
        let mut ended = lock(&self.ended);
        if ended.len() == REMEMBERED {
            ended.pop_front();
        }
        ended.push_back(request);
    }
}

impl Request {
    /// Runs `work`, unless the request is or gets aborted.
    pub async fn unless_aborted<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::select! {
            biased;
            () = self.until(|state| state.aborted.then_some(())) => {
                Err(Error::new(ErrorKind::Cancelled, format!("request {:?} was aborted", self.name())))
            }
            result = work => result,
        }
    }

    pub fn offer_ended(&self) -> Error {
        self.stale("its offer was completed or withdrawn, or its lease expired")
    }

    pub fn stale(&self, what: &str) -> Error {
        let text = format!("request {:?}: {what}", self.name());
        Error::new(ErrorKind::Stale, text)
    }
}

impl<T> Phase<T> {
    pub fn open(&mut self, key: &str, value: T) -> Result<()> {
        if matches!(self, Self::Open(_)) {
            let text = format!("the key {key:?} is in use: give each request its own");
            return Err(Error::new(ErrorKind::Busy, text));
        }
        *self = Self::Open(value);
        Ok(())
    }

    /// `None` while the slot has never been opened.
    pub fn get(&self) -> Option<Result<&T>> {
        match self {
            Self::Empty => None,
            Self::Open(value) => Some(Ok(value)),
            Self::Ended(error) => Some(Err(error.clone())),
        }
    }
}
