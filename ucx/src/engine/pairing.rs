//! Connections by worker address, which need an endpoint made on each side.
//!
//! UCX pairs the n-th endpoint that one worker makes to another with the n-th that comes back.
//! Until that exists it stands in with one of its own, which it destroys without notice, so that
//! one is never used. An abandoned attempt puts the two counts out of step, and later endpoints
//! would pair with dead ones. So a greeting carries its count, and the side that is behind catches up.

use std::mem;

use memory::{Error, ErrorKind, Result};
use proto::Phase;

use super::connection::Ownership;
use super::slab::Id;
use super::state::{Operation, State, Step};
use super::table::{Claim, Scope};
use crate::native::Target;
use crate::wire::{Address, Hello};

/// The most endpoints that are made in one step to catch up.
const STEP_ENDPOINTS: u32 = 4;
/// UCX pairs no more endpoints than this between two workers.
const PAIRS: u32 = u16::MAX as u32;
/// What the greeting of an endpoint answers if it was made only to catch up.
const NOTHING: u64 = u64::MAX;

/// Deals with a greeting that came on one of UCX's stand-ins.
#[derive(Default)]
struct Answer {
    identity: usize,
    hello: Option<Hello>,
    /// A goodbye has followed it already.
    withdrawn: bool,
}

/// Which connection with a worker a caller wants.
#[derive(Clone, Copy, Debug)]
pub enum Pairing {
    /// One that the peer has made, or else a new one.
    Any,
    /// A new one.
    New,
    /// The one that the peer has made, and knows by this count.
    Sequence(u32),
}

impl State {
    pub fn connect_to(&mut self, address: &Address, pairing: Pairing) -> Result<Id> {
        address.check_protocol()?;
        self.admit_connection(false)?;
        // If the peer came first, this side's end exists.
        let answered = self.connections.iter().find(|(_, each)| {
            each.handle == Ownership::Unclaimed
                && each.peer == Some(address.worker)
                && each.life.phase() == Phase::Open
                && match pairing {
                    Pairing::Any => true,
                    Pairing::New => false,
                    Pairing::Sequence(sequence) => each.sequence == sequence,
                }
        });
        let id = match (answered.map(|(id, _)| id), pairing) {
            (Some(id), _) => id,
            (None, Pairing::Sequence(_)) => {
                let text = "the connection that the peer made has ended";
                return Err(Error::new(ErrorKind::PeerLost, text));
            }
            (None, _) => {
                let id = self.dial(address.worker, &address.native)?;
                self.greet(id, 0);
                id
            }
        };
        self.connections[id].handle = Ownership::Held;
        Ok(id)
    }

    /// Makes the next endpoint to a worker, whose address has passed an envelope's checks.
    fn dial(&mut self, worker: u64, address: &[u8]) -> Result<Id> {
        self.admit_connection(false)?;
        let label = format!("worker {worker:016x}");
        let count = self.dialled.entry(worker).or_default();
        let sequence = *count;
        if sequence == PAIRS {
            let text = "UCX connects two workers by address only 65,535 times: use a listener";
            return Err(Error::new(ErrorKind::LimitReached, text).with_peer(label));
        }
        *count += 1;
        // SAFETY: the address is whole.
        let id = unsafe { self.create(Target::Address(address), label, false) }?;
        let connection = &mut self.connections[id];
        connection.peer = Some(worker);
        connection.sequence = sequence;
        connection.handle = Ownership::Unclaimed;
        Ok(id)
    }

    pub fn take_unpaired_hello(&mut self, identity: usize, hello: Hello) -> Result<()> {
        if !hello.address.is_empty() && hello.sequence < PAIRS {
            let prepare = |answer: &mut Answer| {
                answer.identity = identity;
                answer.hello = Some(hello);
                answer.withdrawn = false;
            };
            let answer = self.insert(Scope::default(), Claim::Internal, &mut None, prepare)?;
            self.operations.schedule(answer);
        }
        Ok(())
    }

    /// Takes a goodbye on a stand-in. A greeting that is yet to be answered is in the ready queue.
    pub fn take_unpaired_goodbye(&mut self, identity: usize) {
        for id in self.operations.ready().clone() {
            self.with(id, |answer: &mut Answer, _| {
                answer.withdrawn |= answer.identity == identity
            });
        }
    }

    fn answer(&mut self, identity: usize, hello: &Hello) -> Result<Step> {
        // This side may have made the endpoint since the greeting came.
        let known = self.by_identity.get(&identity).copied();
        let paired = |&id: &Id| {
            let connection = &self.connections[id];
            (connection.peer, connection.sequence) == (Some(hello.worker), hello.sequence)
        };
        let next = self.dialled.get(&hello.worker).copied().unwrap_or(0);
        let id = match known.filter(paired) {
            Some(id) => id,
            // The peer is behind, and will move its attempt to the counterpart of a new endpoint.
            None if hello.sequence < next => {
                if hello.answers == 0 {
                    let id = self.dial(hello.worker, &hello.address)?;
                    self.greet(id, hello.connection);
                }
                return Ok(Step::Done);
            }
            // These may pair with live attempts whose greetings are slower. The others time out.
            None if hello.sequence > next => {
                for _ in 0..STEP_ENDPOINTS.min(hello.sequence - next) {
                    let id = self.dial(hello.worker, &hello.address)?;
                    self.greet(id, NOTHING);
                }
                return Ok(Step::Again);
            }
            None => {
                let made = self.dial(hello.worker, &hello.address)?;
                let id = self.move_attempt(Id(hello.answers), made);
                self.greet(id, hello.connection);
                id
            }
        };
        self.take_hello(id, hello)
            .map_err(|error| self.fail_connection(id, error))?;
        Ok(Step::Done)
    }

    /// Gives the endpoint of `made` to an `attempt` that still waits for the same peer. Returns the
    /// connection that has the endpoint.
    fn move_attempt(&mut self, attempt: Id, made: Id) -> Id {
        let peer = self.connections[made].peer;
        let waiting = self.connections.get(attempt);
        if attempt == made
            || !waiting
                .is_some_and(|each| each.life.phase() == Phase::Connecting && each.peer == peer)
        {
            return made;
        }
        let mut end = (None, 0);
        for id in [made, attempt, made] {
            let connection = &mut self.connections[id];
            mem::swap(&mut connection.endpoint, &mut end.0);
            mem::swap(&mut connection.sequence, &mut end.1);
            if let Some(endpoint) = &connection.endpoint {
                self.by_identity.insert(endpoint.identity(), id);
            }
        }
        self.start_closing(made, None);
        attempt
    }
}

impl Operation for Answer {
    fn advance(&mut self, state: &mut State, _me: Id) -> Result<Step> {
        let hello = self.hello.as_ref().expect("it was prepared");
        let step = state.answer(self.identity, hello);
        if self.withdrawn
            && let Some(&id) = state.by_identity.get(&self.identity)
            && state.connections[id].peer == Some(hello.worker)
        {
            state.take_goodbye(id, false);
        }
        if let Err(error) = step.clone() {
            state.log(move || tracing::debug!(%error, "did not answer a connection"));
        }
        step
    }
}
