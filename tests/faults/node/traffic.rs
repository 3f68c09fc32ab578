//! The kinds of traffic: how the initiator posts one operation, and what the owner does for it.

use std::cell::RefCell;
use std::future::poll_fn;
use std::pin::Pin;
use std::rc::Rc;
use std::time::Duration;

use memory::{Error, ErrorKind, Exposed, Failure, Lease, Result};
use tokio::io::{AsyncReadExt, AsyncWrite};

use super::engine::Either::{Nixl, Ucx};
use super::engine::{Boxed, Connection, Engine, Key};
use super::ledger::{self, Ledger, Loan};
use crate::case::{Case, Role, Traffic};
use crate::finding::Class;

/// An operation whose buffer is ready. It posts when called, with a deadline or none.
pub type Post = Box<dyn FnOnce(Option<Duration>) -> Boxed<Check>>;
/// Checks the result of an operation, and takes its buffer back.
pub type Check = Box<dyn FnOnce() -> Result<()>>;

/// What an operation is made from.
pub struct Means {
    pub ledger: Rc<Ledger>,
    pub connection: Connection,
    pub key: Key,
    pub stream: Rc<RefCell<Option<ucx::Stream>>>,
    /// Whether it is part of a `Burst`.
    pub reserved: bool,
}

const HEADER: usize = 16;

/// Boxes one of the crates' futures, with a deadline if there is one.
macro_rules! timed {
    ($future:expr, $limit:expr) => {
        match $limit {
            Some(limit) => Box::pin($future.timeout(limit)) as Boxed<_>,
            None => Box::pin($future),
        }
    };
}

/// `None` if every block is in use.
pub fn prepare(traffic: Traffic, means: Means) -> Option<Post> {
    match traffic {
        Traffic::Read => read(means, false),
        Traffic::Pull => read(means, true),
        Traffic::Write => write(means),
        Traffic::Message => Some(message(means, false)),
        Traffic::Tag => Some(message(means, true)),
        Traffic::Stream => Some(stream(means)),
        Traffic::Atomic => Some(atomic(means)),
    }
}

/// The owner's part, which ends with the connection or is dropped.
pub async fn serve(case: Case, engine: Engine, connection: Connection, ledger: Rc<Ledger>) {
    let mut last = 0;
    match (case.traffic, engine, connection) {
        (Traffic::Read | Traffic::Write | Traffic::Pull | Traffic::Atomic, ..) => {}
        (Traffic::Message, _, Ucx(endpoint)) => {
            while let Ok(message) = endpoint.receive(1).await {
                arrived(&ledger, &mut last, message.data());
            }
        }
        (Traffic::Message, Nixl(agent), _) => {
            let mut notifications = agent.notifications();
            while let Some(notification) = notifications.receive().await {
                arrived(&ledger, &mut last, notification.data());
            }
        }
        (Traffic::Tag, _, Ucx(endpoint)) => {
            let (tag, mut buffer) = (ledger.board.token.get(), vec![0; 5 * ledger.block_bytes]);
            while let Ok(message) = endpoint.tag_receive(tag, buffer).await {
                arrived(&ledger, &mut last, &message.buffer()[..message.len()]);
                buffer = message.into_buffer();
            }
        }
        (Traffic::Stream, _, Ucx(endpoint)) => {
            let (Ok(mut stream), mut buffer) = (endpoint.stream(), vec![0; 100_000]) else {
                return;
            };
            while let Ok(len) = stream.read(&mut buffer).await {
                if len == 0 && case.victim == Role::Initiator && case.fault.ends_process() {
                    Class::FalseSuccess.exit("the stream of a peer that died has a clean end");
                } else if len == 0 {
                    return;
                }
                let position = ledger.board.received.add(len as i64) - len as u64;
                let (near, wrapped) = buffer[..len].split_at(len.min(streamed(position).len()));
                if !streamed(position).starts_with(near) || !streamed(0).starts_with(wrapped) {
                    Class::Corrupt.exit(format!(
                        "the stream is wrong in the {len} bytes from {position}"
                    ));
                }
            }
        }
        _ => unreachable!("no route has this traffic"),
    }
}

fn read(means: Means, pull: bool) -> Option<Post> {
    let Means {
        ledger,
        connection,
        key,
        reserved,
        ..
    } = means;
    let count = ledger.rng.borrow_mut().usize(1..=12);
    let (lease, loan) = ledger.lend(count, reserved)?;
    let sources = ledger.choose(loan.blocks(), |_| true);
    Some(Box::new(move |limit| {
        let transfer = match (connection, key) {
            (Ucx(endpoint), Ucx(key)) => {
                timed!(endpoint.get(lease, key.blocks(&sources).unwrap()), limit)
            }
            (Nixl(peer), Nixl(key)) if pull => {
                timed!(peer.pull(lease, key.blocks(&sources).unwrap()), limit)
            }
            (Nixl(peer), Nixl(key)) => {
                timed!(peer.read(lease, key.blocks(&sources).unwrap()), limit)
            }
            _ => unreachable!("the key is of the other crate"),
        };
        repaying(transfer, loan, ledger, move |ledger, lease| {
            ledger.check_read(lease, &sources)
        })
    }))
}

fn write(means: Means) -> Option<Post> {
    let Means {
        ledger,
        connection,
        key,
        reserved,
        ..
    } = means;
    let count = ledger.rng.borrow_mut().usize(1..=12);
    let mut targets = ledger.targets(count, reserved);
    let (mut lease, loan) = ledger.lend(targets.len(), reserved)?;
    targets.truncate(loan.blocks());
    ledger.post(&targets, &mut lease);
    Some(Box::new(move |limit| {
        let transfer = match (connection, key) {
            (Ucx(endpoint), Ucx(key)) => {
                timed!(endpoint.put(lease, key.blocks(&targets).unwrap()), limit)
            }
            (Nixl(peer), Nixl(key)) => {
                timed!(peer.write(lease, key.blocks(&targets).unwrap()), limit)
            }
            _ => unreachable!("the key is of the other crate"),
        };
        repaying(transfer, loan, ledger, move |ledger, _| {
            ledger.confirm(&targets)
        })
    }))
}

fn message(means: Means, tagged: bool) -> Post {
    let Means {
        ledger, connection, ..
    } = means;
    let longest = match connection {
        Ucx(_) => ledger::LONGEST,
        Nixl(_) => nixl::Notification::MAX_BYTES,
    };
    let bytes = letter(&ledger, longest);
    Box::new(move |limit| match connection {
        Ucx(endpoint) if tagged => sending(
            timed!(endpoint.tag_send(ledger.board.token.get(), bytes), limit),
            ledger,
        ),
        Ucx(endpoint) => sending(timed!(endpoint.send(1, bytes), limit), ledger),
        Nixl(peer) => sending(timed!(peer.notify(bytes), limit), ledger),
    })
}

/// One write and a flush. The writes of a burst run one after another, as they are awaited.
fn stream(means: Means) -> Post {
    let Means {
        ledger,
        connection: Ucx(endpoint),
        stream,
        ..
    } = means
    else {
        unreachable!("only ucx has streams")
    };
    let taken = if stream.borrow().is_none() {
        endpoint.stream().map(|new| _ = stream.replace(Some(new)))
    } else {
        Ok(())
    };
    let (len, stream) = (
        ledger.rng.borrow_mut().usize(1..=5 * ledger.block_bytes),
        Rc::downgrade(&stream),
    );
    let mut written = false;
    let write = poll_fn(move |context| {
        let closed = Error::new(ErrorKind::Closed, "the stream was dropped");
        let stream = taken.clone().and(stream.upgrade().ok_or(closed.clone()))?;
        let mut stream = stream.borrow_mut();
        let mut stream = Pin::new(stream.as_mut().ok_or(closed)?);
        let inner = |error: std::io::Error| error.downcast::<Error>().unwrap();
        if !written {
            let bytes = streamed(ledger.board.sent.get());
            let len = std::task::ready!(
                stream
                    .as_mut()
                    .poll_write(context, &bytes[..len.min(bytes.len())])
            )
            .map_err(inner)?;
            ledger.board.sent.add(len as i64);
            written = true;
        }
        stream.poll_flush(context).map_err(inner)
    });
    Box::new(move |limit| {
        let write = tokio::time::timeout(limit.unwrap_or(Duration::MAX), write);
        Box::pin(async move {
            let result = write
                .await
                .unwrap_or_else(|_| Err(Error::new(ErrorKind::TimedOut, "the write waits")));
            Box::new(|| result) as Check
        })
    })
}

/// The bytes of a stream from `position` until they repeat.
fn streamed(position: u64) -> &'static [u8] {
    const PERIOD: usize = 1_000_003;
    &ledger::pattern(0, PERIOD)[position as usize % PERIOD..]
}

fn atomic(means: Means) -> Post {
    let Means {
        ledger,
        connection: Ucx(endpoint),
        key: Ucx(key),
        ..
    } = means
    else {
        unreachable!("only ucx has atomics")
    };
    let start = ledger::WORD_BLOCK * ledger.block_bytes;
    let word = key.slice(start..start + 8).unwrap();
    ledger.board.adding.add(1);
    Box::new(move |limit| {
        let fetch = timed!(endpoint.atomic(&word, ucx::Atomic::Add(1_u64)), limit);
        Box::pin(async move {
            let result = fetch.await;
            Box::new(move || result.map(|word| ledger.check_fetch(word))) as Check
        })
    })
}

/// A message that says which link it is of, its place in the order and its length.
fn letter(ledger: &Ledger, longest: usize) -> Vec<u8> {
    let len = ledger
        .rng
        .borrow_mut()
        .usize(HEADER..=longest.min(5 * ledger.block_bytes));
    let number = ledger.board.numbered.add(1);
    let header = [ledger.board.token.get(), number << 32 | len as u64].map(u64::to_le_bytes);
    [header.as_flattened(), ledger::pattern(number, len - HEADER)].concat()
}

fn arrived(ledger: &Ledger, last: &mut u64, bytes: &[u8]) {
    let Some((header, body)) = bytes.split_first_chunk::<HEADER>() else {
        Class::Corrupt.exit(format!("a message of {} bytes arrived", bytes.len()))
    };
    let header = u128::from_le_bytes(*header);
    let (token, len, number) = (header as u64, (header >> 64) as u32, (header >> 96) as u64);
    if len as usize != bytes.len() || body != ledger::pattern(number, body.len()) {
        Class::Corrupt.exit(format!(
            "message {number} of {len} bytes arrived as {} other bytes",
            bytes.len()
        ));
    }
    if token == ledger.board.token.get() {
        if number <= *last {
            Class::Corrupt.exit(format!("message {number} arrived after message {last}"));
        }
        *last = number;
        ledger.board.received.add(1);
    }
}

fn sending<T: 'static, E: Into<Error> + 'static>(
    send: Boxed<Result<T, E>>,
    ledger: Rc<Ledger>,
) -> Boxed<Check> {
    Box::pin(async move {
        let result = send.await;
        Box::new(move || {
            result.map_err(Into::into)?;
            ledger.board.sent.add(1);
            Ok(())
        }) as Check
    })
}

/// After a failure the lease comes back through the failure or, if that is dropped, the pool.
fn repaying(
    transfer: Boxed<Result<Lease<Exposed>, Failure<Lease<Exposed>>>>,
    loan: Loan,
    ledger: Rc<Ledger>,
    check: impl FnOnce(&Ledger, &Lease<Exposed>) + 'static,
) -> Boxed<Check> {
    Box::pin(async move {
        let result = transfer.await;
        Box::new(move || match result {
            Ok(lease) => {
                check(&ledger, &lease);
                loan.repay(lease);
                Ok(())
            }
            Err(failure) if ledger.rng.borrow_mut().bool() => Err(failure.into()),
            Err(failure) => {
                let error = failure.error().clone();
                tokio::task::spawn_local(async move {
                    match failure.buffer().await {
                        Some(lease) => loan.repay(lease),
                        None => Class::Leak.exit("a buffer is lost for good"),
                    }
                });
                Err(error)
            }
        }) as Check
    })
}
