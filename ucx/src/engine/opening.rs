//! Makes connections and opens them with an exchange of greetings.

use std::net::SocketAddr;
use std::time::Instant;

use memory::{Error, ErrorKind, Result};
use proto::{Liveness, Phase};

use super::connection::{Connection, Lanes};
use super::listeners::Claimed;
use super::slab::Id;
use super::state::{Operation, State, Step};
use super::table::{Claim, Scope, Topic};
use super::ticket::Ticket;
use crate::native::{self, Pause, Status, Target};
use crate::wire::{Address, Control, Hello};

/// A peer on UCX's defaults takes TCP segments up to this size, and overruns its buffer on more.
const DEFAULT_SEGMENT: usize = 64 << 10;

/// Opens a connection once the peer has greeted it or, if it is plain, once a flush gets through.
#[derive(Default)]
struct Open {
    connection: Id,
    flush: bool,
}

impl State {
    pub fn own_address(&mut self) -> Result<Address> {
        let running = self.native.as_ref().filter(|_| self.stop_by.is_none());
        running.ok_or_else(Self::stopped)?.open_ports();
        self.expect_strangers();
        Ok(self.address.clone())
    }

    pub fn connect(&mut self, address: SocketAddr, plain: bool) -> Result<Id> {
        self.admit_connection(plain)?;
        self.settings.admit_family(address)?;
        // SAFETY: the target is no worker address.
        let id = unsafe { self.create(Target::Socket(address), address.to_string(), plain) }?;
        self.greet(id, 0);
        Ok(id)
    }

    pub fn accept(&mut self, request: Id, plain: bool) -> Result<Id> {
        self.admit_connection(plain)?;
        let request = self.claim_request(request)?;
        self.accept_claimed(request, plain)
    }

    /// Accepts a request of `listening`, which is another worker of the context.
    ///
    /// UCX moves the request's socket from one worker's event handler to the other's. An event that
    /// the first has put off would then run the second's handler on the wrong thread, or abort UCX
    /// 1.13. So the event thread is held up, and what it has put off is dealt with first.
    pub fn accept_from(&mut self, listening: &mut Self, request: Id, plain: bool) -> Result<Id> {
        self.admit_connection(plain)?;
        let _pause = Pause::new();
        listening.turn();
        listening.wake_driver = true;
        let request = listening.claim_request(request)?;
        self.accept_claimed(request, plain)
    }

    fn accept_claimed(&mut self, (request, client): Claimed, plain: bool) -> Result<Id> {
        // SAFETY: the target is no worker address.
        let id = unsafe { self.create(Target::Request(request), client.to_string(), plain) }?;
        self.connections[id].client = Some(client);
        self.greet(id, 0);
        Ok(id)
    }

    /// # Safety
    /// `address` is a whole worker address.
    pub unsafe fn connect_to_raw(&mut self, address: &[u8], guarded: bool) -> Result<Id> {
        self.admit_connection(false)?;
        let target = if guarded {
            Target::Address(address)
        } else {
            Target::Unguarded(address)
        };
        // SAFETY: the caller's promise.
        let id = unsafe { self.create(target, "a plain worker".into(), true) }?;
        self.greet(id, 0);
        Ok(id)
    }

    pub fn set_label(&mut self, id: Id, label: String) {
        if let Some(connection) = self.connections.get_mut(id) {
            connection.label = label;
        }
    }

    /// Resolves when the connection is open.
    pub fn opened(&mut self, id: Id) -> Ticket<()> {
        self.until(Topic::Connection(id), id, |state, id| {
            match state.connections.get(id) {
                Some(connection) if connection.life.has_opened() => Some(Ok(())),
                Some(connection) => connection.life.error().cloned().map(Err),
                None => Some(Err(Connection::gone())),
            }
        })
    }

    /// Resolves to the connection's first error.
    pub fn lost(&mut self, id: Id) -> Ticket<()> {
        self.until(Topic::Connection(id), id, |state, id| {
            state.connection_error(id).map(Err)
        })
    }

    /// `check_segment` is for a plain peer, unless the caller vouches for it.
    pub fn admit_connection(&mut self, check_segment: bool) -> Result<()> {
        if self.stop_by.is_some() {
            return Err(Self::stopped());
        }
        if check_segment && self.settings.segment > DEFAULT_SEGMENT && self.settings.ipv6.is_some()
        {
            let text = "a plain peer cannot be asked whether it takes TCP segments above 64 KiB, and \
                        its heap is overrun if it does not: use a context without tcp_segment or \
                        UCX_TCP_RX_SEG_SIZE";
            return Err(Error::new(ErrorKind::Unsupported, text));
        }
        native::check_descriptors()?;
        self.admit_sender()?;
        self.connections.reserve().map(drop)
    }

    /// # Safety
    /// An address is a whole worker address.
    pub unsafe fn create(&mut self, target: Target<'_>, label: String, plain: bool) -> Result<Id> {
        let native = self.worker()?;
        let by_address = matches!(target, Target::Address(_) | Target::Unguarded(_));
        let is_local = match &target {
            Target::Socket(address) => address.ip().to_canonical().is_loopback(),
            Target::Request(request) => request.peer.ip().to_canonical().is_loopback(),
            Target::Address(_) | Target::Unguarded(_) => false,
        };
        if !is_local {
            native.open_ports();
        }
        let kind = match target {
            Target::Socket(_) => ErrorKind::Refused,
            _ => ErrorKind::PeerLost,
        };
        let is_request = matches!(target, Target::Request(_));
        let mut packed = Vec::new();
        let (target, mismatch) =
            target.without_mismatched_loopback(&self.address.native, &mut packed);
        let explain = |status: Status| match status {
            _ if mismatch.is_some() => {
                let text = format!(
                    "{}: a connection over loopback would crash the older one, and they share no \
                     other device. Use the same UCX on both sides, or allow both another device",
                    mismatch.unwrap_or_default()
                );
                status.error(ErrorKind::Unsupported, text)
            }
            Status::UNSUPPORTED if is_request => {
                let text = "the client is in another error mode; accept_plain_unguarded is for \
                            NONE, and the other calls are for PEER";
                status.error(ErrorKind::Unsupported, text)
            }
            _ => status.error(kind, "cannot connect"),
        };
        // SAFETY: the caller's promise.
        let endpoint = unsafe { native.connect(target) }
            .map_err(|status| explain(status).with_peer(&label))?;
        let identity = endpoint.identity();
        let heartbeat = self.settings.heartbeat;
        let liveness = Liveness::new(heartbeat, heartbeat.period(), Instant::now());
        let mut connection = Connection::new(endpoint, label, liveness);
        connection.by_address = by_address;
        connection.plain = plain;
        // A plain peer has no flow control.
        connection.credit.add(if plain { u64::MAX } else { 0 });
        self.has_plain_peer |= plain;
        self.plain_due = 1;
        let id = self.connections.insert(connection);
        self.by_identity.insert(identity, id);
        self.review_senders();
        self.wake_driver = true;
        Ok(id)
    }

    pub fn greet(&mut self, id: Id, answers: u64) {
        let connection = &self.connections[id];
        if connection.plain {
            return self.open(id, true);
        }
        let hello = Hello {
            worker: self.address.worker,
            context: self.grants.catalog.context,
            connection: id.0,
            answers,
            sequence: connection.sequence,
            window: self.settings.receive_queue as u64,
            segment: self.settings.segment as u32,
            address: match connection.by_address {
                true => self.address.native.clone(),
                false => Vec::new(),
            },
        };
        self.send_control(id, Control::Hello, &hello.to_bytes());
    }

    fn open(&mut self, connection: Id, flush: bool) {
        let prepare = |open: &mut Open| *open = Open { connection, flush };
        match self.insert(Scope::work(connection), Claim::Internal, &mut None, prepare) {
            Ok(operation) => self.operations.schedule(operation),
            Err(error) => drop(self.fail_connection(connection, error)),
        }
    }

    pub fn take_hello(&mut self, id: Id, hello: &Hello) -> Result<()> {
        let connection = &mut self.connections[id];
        if connection.life.phase() != Phase::Connecting {
            return Ok(());
        }
        if connection.peer.is_some_and(|peer| peer != hello.worker) {
            let text = "the address is of an earlier worker: get the peer's current one";
            return Err(Error::new(ErrorKind::Stale, text));
        }
        connection.peer = Some(hello.worker);
        connection.peer_context = Some(hello.context);
        connection.credit.add(hello.window);
        let (ours, theirs) = (self.settings.segment, hello.segment as usize);
        if ours != theirs {
            let text = format!(
                "this side has TCP segments of {ours} bytes and the peer of {theirs}: give both \
                 the same"
            );
            return Err(Error::new(ErrorKind::Mismatch, text));
        }
        // The peer may use the connection, and even close it, before `Open` has run.
        connection.life.open();
        self.open(id, false);
        Ok(())
    }
}

impl Operation for Open {
    fn advance(&mut self, state: &mut State, me: Id) -> Result<Step> {
        if std::mem::take(&mut self.flush) && state.post(me, |post| post.flush())? {
            return Ok(Step::Wait);
        }
        let transports = state.post(me, |post| Ok(post.worker.transports(post.endpoint)))?;
        let connection = &mut state.connections[self.connection];
        connection.lanes = Lanes::new(transports.clone());
        connection.life.open();
        let peer = connection.label.clone();
        state.log(move || tracing::debug!(peer, ?transports, "connected"));
        state.operations.notify(Topic::Connection(self.connection));
        Ok(Step::Done)
    }

    fn abort(&mut self, state: &mut State, me: Id) {
        state.fail_its_connection(me);
    }
}
