//! Atomic operations on each of the three paths, and the owner's side of the served one.

use memory::engine::Segment;
use memory::{Error, ErrorKind, Location, Result};

use crate::direct::Direction;
use crate::engine::key::Path;
use crate::engine::slab::Id;
use crate::engine::state::{Operation, State, Step};
use crate::engine::table::Scope;
use crate::engine::ticket::{Output, Ticket};
use crate::native::Operands;
use crate::update::Update;
use crate::wire::{Control, Refusal, SegmentList, Service};

#[derive(Default)]
struct Atomic {
    connection: Id,
    key: Id,
    word: Segment,
    update: Update,
    sent: bool,
    /// The result, unless it is in `operands`.
    found: Option<u64>,
    operands: Operands,
    list: Vec<u8>,
}

impl State {
    /// # Safety
    /// `key` is this worker's and permits reading and writing, and `word` lies in its layout and
    /// has the update's size.
    pub unsafe fn atomic(
        &mut self,
        connection: Id,
        key: Id,
        word: Segment,
        update: Update,
    ) -> Ticket<u64> {
        let admitted = self.admit_atomic(connection, key).map(|()| Scope {
            key: Some(key),
            ..Scope::work(connection)
        });
        self.submit(admitted, None, |atomic: &mut Atomic| {
            atomic.connection = connection;
            atomic.key = key;
            atomic.update = update;
            atomic.word = word;
            atomic.sent = false;
            atomic.found = None;
        })
    }

    fn admit_atomic(&self, connection: Id, key: Id) -> Result<()> {
        // UCX's emulation would have the owner's processor touch the device's address.
        if self.keys[key].on_gpu {
            let text = "atomic operations are for host memory only";
            return Err(Error::new(ErrorKind::Unsupported, text));
        }
        self.route(connection, key, None).map(drop)
    }

    /// An error ends the connection.
    pub fn take_service(&mut self, from: Id, service: Service, data: &[u8]) -> Result<()> {
        match service {
            Service::Stream => self.take_stream_data(from, data)?,
            Service::StreamCredit { bytes } => self.take_stream_credit(from, bytes as usize),
            Service::Atomic {
                ticket,
                holder,
                update,
            } => {
                self.active = true;
                let (value, refusal) =
                    match self.serve_atomic(from, Id(holder), update, SegmentList::parse(data)?) {
                        Ok(value) => (value, None),
                        Err(refusal) => (0, Some(refusal)),
                    };
                let fetched = Service::Fetched {
                    ticket,
                    value,
                    refusal,
                };
                self.send_control(from, Control::Service(fetched), &[]);
            }
            Service::Fetched {
                ticket,
                value,
                refusal,
            } => {
                let id = Id(ticket);
                let asked = self.with(id, |atomic: &mut Atomic, _| {
                    (atomic.connection == from).then(|| atomic.found = Some(value))
                });
                match (asked.flatten(), refusal) {
                    (None, _) => {}
                    (Some(()), Some(refusal)) => self.fail(id, refusal.error()),
                    (Some(()), None) => self.step(id),
                }
            }
        }
        Ok(())
    }

    fn serve_atomic(
        &self,
        from: Id,
        holder: Id,
        update: Update,
        list: SegmentList<'_>,
    ) -> Result<u64, Refusal> {
        self.grants.authorise(from, holder, Direction::Get, list)?;
        let mapped = self.grants.authorise(from, holder, Direction::Put, list)?;
        let pool = mapped.pool();
        if pool.location() != Location::Host {
            return Err(Refusal::Unsupported);
        }
        let word = list.iter().next().filter(|word| word.len == update.bytes);
        // SAFETY: the word is inside an exposed host pool, into which no reference exists.
        word.and_then(|word| unsafe { update.apply(pool.address(word)) })
            .ok_or(Refusal::OutOfRange)
    }
}

impl Atomic {
    fn send(&mut self, state: &mut State, me: Id) -> Result<Step> {
        let (word, update) = (self.word, self.update);
        let key = &state.keys[self.key];
        let endpoint = state.connections[self.connection].endpoint.as_ref();
        let native = endpoint.is_some_and(|endpoint| endpoint.has_atomics());
        match (key.path, &key.direct) {
            (Some(Path::Direct), Some(direct)) => {
                // SAFETY: the promise made to `State::atomic`.
                self.found = Some(unsafe { direct.atomic(word, update) }?);
                Ok(Step::Done)
            }
            (Some(Path::Native), _) if native => state.post(me, |post| {
                let (base, key) = &post.regions[word.region];
                let address = base + word.offset as u64;
                if !address.is_multiple_of(word.len as u64) {
                    return Err(Refusal::OutOfRange.error());
                }
                let (worker, operands) = (post.worker, &mut self.operands);
                // SAFETY: the table holds the operands and the key, which covers the word.
                post.track(unsafe {
                    worker.atomic(post.endpoint, post.token, update, operands, key, address)
                })?;
                Ok(Step::Done)
            }),
            _ => {
                let (ticket, holder) = (me.0, key.holder.ok_or_else(no_native_atomics)?);
                self.list.clear();
                SegmentList::push(&mut self.list, word);
                let request = Service::Atomic {
                    ticket,
                    holder,
                    update,
                };
                state.send_control(self.connection, Control::Service(request), &self.list);
                Ok(Step::Wait)
            }
        }
    }
}

impl Operation for Atomic {
    fn advance(&mut self, state: &mut State, me: Id) -> Result<Step> {
        match (std::mem::replace(&mut self.sent, true), self.found) {
            (false, _) => self.send(state, me),
            (true, Some(_)) => Ok(Step::Done),
            (true, None) => Ok(Step::Wait),
        }
    }
}

impl Output<u64> for Atomic {
    fn output(&mut self) -> u64 {
        (self.found).unwrap_or_else(|| self.operands.reply(self.update.bytes))
    }
}

#[cold]
fn no_native_atomics() -> Error {
    Error::new(
        ErrorKind::Unsupported,
        "UCX has no sound atomics on an endpoint that survives its peer: for a plain peer, connect \
         with connect_to_raw_unguarded",
    )
}
