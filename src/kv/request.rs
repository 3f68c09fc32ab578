//! What this side knows of each request, by key.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, OnceLock};

use memory::engine::lock;
use tokio::sync::mpsc;

use super::claims::Claims;
use super::extent::KvExtent;
use super::link::Call;
use super::message::check_key;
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
    pub blocks: Arc<OfferedBlocks>,
    /// The pulls still to come.
    pub consumers: usize,
    /// Pulls that have been counted, and whose confirmation has not left yet.
    pub confirming: usize,
}

pub(super) struct OfferedBlocks {
    pub ids: Arc<[u32]>,
    pub extent: KvExtent,
    pub sorted: OnceLock<Vec<u32>>,
}

/// Blocks that a peer holds ready for a reservation.
pub(super) struct Delivery {
    pub call: Call,
    pub blocks: Arc<[u32]>,
    pub extent: KvExtent,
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
