//! One connection to a peer, and the calls that run on it.

use std::collections::HashMap;
use std::convert::Infallible;
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use memory::engine::lock;
use proto::Heartbeat;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, BufReader, BufWriter};
use tokio::runtime::Handle;
use tokio::sync::mpsc::error::TrySendError;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, SetOnce, mpsc, oneshot};
use tokio::time::{Instant, sleep};

use super::engine::{Channel, Route, Way};
use super::heartbeat::{Heard, Silence};
use super::identity::Identity;
use super::limits::{MAX_INLINE_BYTES, MAX_PEER_HOLDS, MAX_PEER_OPERATIONS};
use super::list::List;
use super::message::{Frame, Hello, Message, Moved, Purpose};
use super::stream::Stream;
use super::{stream, timer};
use crate::{Error, ErrorKind, Location, Result};

pub(super) struct Link {
    pub peer: Identity,
    pub incarnation: u64,
    pub route: Route,
    /// That of each group.
    pub ways: Vec<Way>,
    pub locations: Vec<Location>,
    pub connected: Instant,
    pub silence: Silence,
    /// `None` once the link is lost, which lets go of the peer's memory whoever holds the link.
    live: Mutex<Option<Live>>,
    lost: SetOnce<Error>,
    permits: Arc<Semaphore>,
    /// Holds and watches last, and so must not use up the permits of the calls that would end them.
    hold_permits: Arc<Semaphore>,
    /// Room for the peer's calls that wait for something here.
    wait_permits: Semaphore,
    /// Room in the outbox for the blocks of small pulls.
    inline_permits: Arc<Semaphore>,
    runtime: Handle,
}

/// A short exchange of messages about one request. Dropping it cancels it at the peer.
pub(super) struct Call {
    link: Arc<Link>,
    ticket: u64,
    inbox: mpsc::Receiver<Message>,
    outcome: Option<Result<()>>,
    permit: Option<OwnedSemaphorePermit>,
    sent: Option<oneshot::Sender<()>>,
}

/// The half of a link that moves its messages. The link is lost when this ends or is dropped.
pub(super) struct LinkTask {
    link: Arc<Link>,
    socket: Box<dyn Stream>,
    outbox: mpsc::UnboundedReceiver<Outgoing>,
}

struct Live {
    channel: Channel,
    calls: HashMap<u64, mpsc::Sender<Message>>,
    next_ticket: u64,
    outbox: mpsc::UnboundedSender<Outgoing>,
}

struct Outgoing {
    frame: Frame,
    /// A call holds its permit until its last frame has been sent, which bounds the outbox.
    _permit: Option<OwnedSemaphorePermit>,
    /// Dropped once the frame is with the kernel.
    sent: Option<oneshot::Sender<()>>,
}

const MAX_PARKED: usize = MAX_PEER_OPERATIONS / 2;
const MAX_INLINE_QUEUED: usize = 16;
/// How long to go on reading after the engine reports a loss: a confirmation may be on its way.
const DRAIN_GRACE: Duration = Duration::from_millis(200);
/// The first and longest pause before a call is repeated after a `Retry`.
const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

impl Outgoing {
    fn new(ticket: u64, message: Message) -> Self {
        Self {
            frame: Frame { ticket, message },
            _permit: None,
            sent: None,
        }
    }
}

impl Link {
    /// The side that dialled numbers its calls 1, 3, 5 and the other 2, 4, 6.
    pub fn begin(
        peer: Hello,
        channel: Channel,
        socket: impl Stream + 'static,
        dialled: bool,
    ) -> LinkTask {
        let (sender, outbox) = mpsc::unbounded_channel();
        if !dialled {
            // The handshake's last message. It leaves once the link is listed, so that whatever the
            // client does next finds this link here, and not the one before it.
            _ = sender.send(Outgoing::new(0, Message::End(Ok(()))));
        }
        let groups = 0..peer.identity.shapes.len();
        let link = Self {
            peer: peer.identity,
            incarnation: peer.incarnation,
            route: channel.route(),
            ways: groups.clone().map(|group| channel.way(group)).collect(),
            locations: groups.map(|group| channel.location(group)).collect(),
            connected: Instant::now(),
            silence: Silence::default(),
            live: Mutex::new(Some(Live {
                channel,
                calls: HashMap::new(),
                next_ticket: if dialled { 1 } else { 2 },
                outbox: sender,
            })),
            lost: SetOnce::new(),
            permits: Arc::new(Semaphore::new(MAX_PEER_OPERATIONS)),
            hold_permits: Arc::new(Semaphore::new(MAX_PEER_HOLDS)),
            wait_permits: Semaphore::new(MAX_PARKED),
            inline_permits: Arc::new(Semaphore::new(MAX_INLINE_QUEUED)),
            runtime: Handle::current(),
        };
        LinkTask {
            link: Arc::new(link),
            socket: Box::new(socket),
            outbox,
        }
    }

    /// Starts a call and waits for the first answer, which `pick` must recognise. While the peer has
    /// no room to [park](Call::park) the call, it gives up its permit and asks again later.
    pub async fn ask<T>(
        self: &Arc<Self>,
        key: &str,
        purpose: Purpose,
        pick: fn(Message) -> Option<T>,
    ) -> Result<(Call, T)> {
        let mut pause = FIRST_PAUSE;
        loop {
            let mut call = self.open(key, purpose.clone()).await?;
            let answer = call.expect(|message| match message {
                Message::Retry => Some(None),
                message => pick(message).map(Some),
            });
            match answer.await? {
                Some(answer) => return Ok((call, answer)),
                None => drop(call),
            }
            timer::pause(&self.runtime, pause).await;
            pause = LONGEST_PAUSE.min(pause * 2);
        }
    }

    /// Starts a call, once there is room for one of its kind.
    async fn open(self: &Arc<Self>, key: &str, purpose: Purpose) -> Result<Call> {
        let permits = match purpose {
            Purpose::Hold(_) | Purpose::Watch => &self.hold_permits,
            _ => &self.permits,
        };
        let permit = permits.clone().acquire_owned().await;
        let permit = permit.map_err(|_| self.error())?;
        let ticket = self.with(|live| {
            live.next_ticket += 2;
            live.next_ticket - 2
        })?;
        let call = self.call(ticket, permit)?;
        let key = key.into();
        call.send(Message::Open { key, purpose });
        Ok(call)
    }

    pub fn channel(&self) -> Result<Channel> {
        self.with(|live| live.channel.clone())
    }

    pub async fn lost(&self) -> Error {
        self.lost.wait().await.clone()
    }

    pub fn is_lost(&self) -> bool {
        self.lost.initialized()
    }

    /// How many of the peer's calls are [parked](Call::park).
    pub fn parked(&self) -> usize {
        MAX_PARKED - self.wait_permits.available_permits()
    }

    /// Names the peer for a timeout's message, and says if calls to it wait their turn.
    pub fn describe(&self) -> String {
        let is_full = [&self.permits, &self.hold_permits].map(|it| it.available_permits() == 0);
        match is_full {
            [false, false] => self.peer.describe(),
            _ => format!("{} (at its limit of operations)", self.peer.describe()),
        }
    }

    fn call(self: &Arc<Self>, ticket: u64, permit: OwnedSemaphorePermit) -> Result<Call> {
        // No side sends more than one message and the end without hearing back.
        let (sender, inbox) = mpsc::channel(2);
        self.with(|live| live.calls.insert(ticket, sender))?;
        Ok(Call {
            link: self.clone(),
            ticket,
            inbox,
            outcome: None,
            permit: Some(permit),
            sent: None,
        })
    }

    fn with<R>(&self, act: impl FnOnce(&mut Live) -> R) -> Result<R> {
        let mut live = lock(&self.live);
        live.as_mut().map(act).ok_or_else(|| self.error())
    }

    fn error(&self) -> Error {
        self.lost.get().cloned().unwrap_or_else(|| self.violation())
    }

    pub fn violation(&self) -> Error {
        Error::new(ErrorKind::Malformed, "the peer sent a message out of turn")
            .with_peer(&self.peer.name)
    }

    /// The first error stays the link's error.
    fn fail(&self, error: Error) {
        _ = self.lost.set(error.with_peer(&self.peer.name));
        self.permits.close();
        self.hold_permits.close();
        let live = lock(&self.live).take();
        drop(live);
    }
}

impl Call {
    pub fn link(&self) -> &Arc<Link> {
        &self.link
    }

    pub fn send(&self, message: Message) {
        let outgoing = Outgoing::new(self.ticket, message);
        _ = self.link.with(|live| live.outbox.send(outgoing).is_ok());
    }

    /// Waits for room to send blocks, unless the peer ends the call or is lost first.
    pub async fn room(&mut self) -> Result<OwnedSemaphorePermit> {
        let room = self.link.inline_permits.clone().acquire_owned();
        self.during(async { Ok(room.await.expect("it is never closed")) })
            .await
    }

    pub fn send_blocks(&self, bytes: Vec<u8>, room: OwnedSemaphorePermit) {
        let outgoing = Outgoing {
            _permit: Some(room),
            ..Outgoing::new(self.ticket, Message::Blocks(bytes))
        };
        _ = self.link.with(|live| live.outbox.send(outgoing).is_ok());
    }

    /// Waits for the next message, which `pick` must recognise. Cancel safe.
    pub async fn expect<T>(&mut self, pick: impl FnOnce(Message) -> Option<T>) -> Result<T> {
        match self.inbox.recv().await.ok_or_else(|| self.link.error())? {
            Message::End(Err(error)) => Err(error.with_peer(&self.link.peer.name)),
            message => pick(message).ok_or_else(|| self.link.violation()),
        }
    }

    /// Waits for the peer to end the call well.
    pub async fn confirmed(&mut self) -> Result<()> {
        self.expect(Message::end).await
    }

    /// Waits for the peer to have read the blocks.
    pub async fn done(&mut self) -> Result<List<Moved>> {
        let link = self.link.clone();
        let _moving = link.silence.excuse();
        self.expect(Message::done).await
    }

    /// Runs `work`, unless the peer ends the call or is lost first.
    pub async fn during<T>(&mut self, work: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::select! {
            biased;
            Err(error) = self.expect(|_| None::<Infallible>) => Err(error),
            result = work => result,
        }
    }

    /// Like `during`, for a wait on the application. It fails, and has the peer ask again, when half of
    /// the peer's permits are parked already: were all of them, the call that the application waits for
    /// could never come.
    pub async fn park<T>(&mut self, wait: impl Future<Output = Result<T>>) -> Result<T> {
        let link = self.link.clone();
        let parked = async {
            if let Ok(_place) = link.wait_permits.try_acquire() {
                std::future::pending::<()>().await;
            }
        };
        tokio::select! {
            biased;
            result = self.during(wait) => return result,
            () = parked => {}
        }
        self.send(Message::Retry);
        Err(Error::new(ErrorKind::Busy, "too many calls wait here"))
    }

    /// Ends the call well, and waits until the peer will hear of it even if this process exits.
    pub async fn confirm(mut self) {
        let (sent, gone) = oneshot::channel();
        self.outcome = Some(Ok(()));
        self.sent = Some(sent);
        drop(self);
        _ = gone.await;
    }

    /// Ends the call with `error`, which it passes on.
    pub fn refuse(mut self, error: Error) -> Error {
        self.outcome = Some(Err(error.clone()));
        error
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        _ = self.link.with(|live| {
            // A call that the peer ended has left the table already.
            if live.calls.remove(&self.ticket).is_some() {
                let outcome = self.outcome.take().unwrap_or_else(|| {
                    Err(Error::new(ErrorKind::Cancelled, "it gave up the operation"))
                });
                _ = live.outbox.send(Outgoing {
                    _permit: self.permit.take(),
                    sent: self.sent.take(),
                    ..Outgoing::new(self.ticket, Message::End(outcome))
                });
            }
        });
    }
}

impl LinkTask {
    pub fn link(&self) -> &Arc<Link> {
        &self.link
    }

    /// Moves messages until the peer is lost or `closed` resolves, and returns the link's error.
    /// Each call that the peer starts goes to `answer`.
    pub async fn run(
        mut self,
        heartbeat: Heartbeat,
        closed: impl Future<Output = Error>,
        answer: impl Fn(Call, String, Purpose),
    ) -> Error {
        let link = self.link.clone();
        let (reader, writer) = tokio::io::split(&mut self.socket);
        let broken = async {
            let Err(error) = tokio::select! {
                biased;
                result = write(writer, &mut self.outbox, heartbeat.interval) => result,
                result = async { Err(link.channel()?.lost().await) } => result,
            };
            sleep(DRAIN_GRACE).await;
            error
        };
        let error = tokio::select! {
            biased;
            error = closed => error,
            Err(error) = read(&link, reader, answer) => error,
            error = broken => error,
            error = link.silence.exceeds(heartbeat) => error,
        };
        link.fail(error);
        link.error()
    }
}

impl Drop for LinkTask {
    fn drop(&mut self) {
        let text = "this side closed the connection";
        self.link.fail(Error::new(ErrorKind::Closed, text));
    }
}

async fn read(
    link: &Arc<Link>,
    reader: impl AsyncRead + Unpin,
    answer: impl Fn(Call, String, Purpose),
) -> Result<Infallible> {
    let reader = Heard {
        stream: reader,
        silence: &link.silence,
    };
    let mut reader = BufReader::with_capacity(MAX_INLINE_BYTES + 1024, reader);
    // Twice the peer's limit, for calls that it has ended and whose answers are still winding up.
    let permits = Arc::new(Semaphore::new(2 * (MAX_PEER_OPERATIONS + MAX_PEER_HOLDS)));
    loop {
        let Frame { ticket, message } = stream::receive_buffered(&mut reader).await?;
        match message {
            Message::Ping => {}
            Message::Open { key, purpose } => {
                let permit = permits.clone().acquire_owned().await;
                let permit = permit.map_err(|_| link.error())?;
                answer(link.call(ticket, permit)?, key, purpose);
            }
            message => {
                let call = link.with(|live| match message {
                    Message::End(_) => live.calls.remove(&ticket),
                    _ => live.calls.get(&ticket).cloned(),
                })?;
                if let Some(Err(TrySendError::Full(_))) = call.map(|call| call.try_send(message)) {
                    return Err(link.violation());
                }
            }
        }
    }
}

async fn write(
    writer: impl AsyncWrite + Unpin,
    outbox: &mut mpsc::UnboundedReceiver<Outgoing>,
    interval: Duration,
) -> Result<Infallible> {
    let mut writer = BufWriter::new(writer);
    // Pings go whatever else does, which costs less than a timer for each message.
    let mut ping = pin!(sleep(interval));
    loop {
        let outgoing = tokio::select! {
            biased;
            Some(outgoing) = outbox.recv() => outgoing,
            () = &mut ping => {
                ping.set(sleep(interval));
                Outgoing::new(0, Message::Ping)
            }
        };
        stream::send(&mut writer, &outgoing.frame).await?;
        if outbox.is_empty() || outgoing.sent.is_some() {
            writer.flush().await.map_err(stream::broken)?;
        }
    }
}
