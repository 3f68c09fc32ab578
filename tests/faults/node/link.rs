//! One side of one connection: its handles, and the tasks that use them.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::{Duration, Instant};

use memory::{Error, ErrorKind, Result};
use tokio::sync::Notify;
use tokio::task::{JoinHandle, spawn_local, yield_now};
use tokio::time::sleep;

use super::engine::{Boxed, Connection, Engine, Export, Key, Meeting, Registration};
use super::ledger::Ledger;
use super::traffic::{self, Check, Means};
use crate::case::{Case, Fault, Role};
use crate::finding::{Class, patience};

/// How long a side tries to connect when the fault falls in that time.
const EARLY_LIMIT: Duration = Duration::from_millis(100);

pub struct Link {
    pub case: Case,
    pub role: Role,
    pub ledger: Rc<Ledger>,
    pub listener: RefCell<Option<ucx::Listener>>,
    pub registration: RefCell<Option<Registration>>,
    pub export: RefCell<Option<Export>>,
    pub connection: RefCell<Option<Connection>>,
    pub key: RefCell<Option<Key>>,
    pub stream: Rc<RefCell<Option<ucx::Stream>>>,
    pub descriptor: RefCell<Vec<u8>>,
    tasks: RefCell<Vec<JoinHandle<()>>>,
    traffic: RefCell<Option<JoinHandle<Result<()>>>>,
    reclaiming: RefCell<Option<JoinHandle<()>>>,
    reclaim_now: Notify,
    stopping: Cell<bool>,
}

impl Link {
    pub fn new(case: Case, role: Role, engine: &Engine, ledger: Rc<Ledger>) -> Rc<Self> {
        let registration = engine.register(ledger.pool.borrow().as_ref().unwrap());
        let export = (role == Role::Owner).then(|| registration.export());
        Rc::new(Self {
            case,
            role,
            ledger,
            listener: None.into(),
            registration: Some(registration).into(),
            export: export.into(),
            connection: None.into(),
            key: None.into(),
            stream: Rc::default(),
            descriptor: RefCell::default(),
            tasks: RefCell::default(),
            traffic: None.into(),
            reclaiming: None.into(),
            reclaim_now: Notify::new(),
            stopping: false.into(),
        })
    }

    pub async fn join(
        self: &Rc<Self>,
        engine: &Engine,
        contact: &[u8],
        descriptor: &[u8],
        early: bool,
    ) -> Result<()> {
        let limit = if early {
            EARLY_LIMIT
        } else {
            patience().mul_f32(0.4)
        };
        let listener = self.listener.take();
        let meeting = match (&listener, self.case.details().listener) {
            (Some(listener), _) => Meeting::Accept(listener),
            (None, Some(_)) => Meeting::Dial,
            (None, None) => Meeting::ByAddress,
        };
        let connection = engine.connect(meeting, contact, limit).await;
        self.listener.replace(listener);
        let connection = self.connection.borrow_mut().insert(connection?).clone();
        if self.role == Role::Initiator {
            self.descriptor.replace(descriptor.into());
            let key = connection
                .import(self.case.setting.route, descriptor, limit)
                .await?;
            self.key.replace(Some(key));
            return Ok(());
        }
        // As a server would, the owner takes its pool back when it loses the peer.
        self.reclaim_after(connection.lost());
        let serving = traffic::serve(self.case, engine.clone(), connection, self.ledger.clone());
        self.tasks.borrow_mut().push(spawn_local(serving));
        Ok(())
    }

    pub fn start(self: &Rc<Self>) {
        let (link, ledger) = (self.clone(), self.ledger.clone());
        self.traffic.replace(Some(spawn_local(async move {
            let timeout = link.case.details().timeout;
            while !link.stopping.get() {
                let posted = match link.burst(timeout, false).await {
                    Err(error) if error.kind() == ErrorKind::TimedOut && timeout.is_some() => true,
                    result => result?,
                };
                // Until the fault, something is in flight nearly all the time.
                if !posted || link.ledger.board.struck.get() != 0 {
                    sleep(Duration::from_millis(10)).await;
                }
            }
            Ok(())
        })));
        self.tasks.borrow_mut().push(spawn_local(async move {
            loop {
                ledger.sweep();
                sleep(Duration::from_millis(10)).await;
            }
        }));
    }

    pub async fn stop(&self) -> Result<()> {
        self.stopping.set(true);
        match self.traffic.take() {
            Some(task) => task.await.unwrap(),
            None => Ok(()),
        }
    }

    /// A few operations at once. `false` if none could be posted.
    pub async fn burst(&self, timeout: Option<Duration>, reserved: bool) -> Result<bool> {
        let board = &self.ledger.board;
        let operations = self.post(timeout, reserved);
        let due = timeout.map(|timeout| Instant::now() + timeout);
        // An operation may be done as soon as it is posted, and other tasks must get their turn.
        yield_now().await;
        let mut checks = Vec::new();
        for operation in operations {
            checks.push(operation.await);
            board.flying.add(-1);
        }
        if let Some(due) = due.filter(|_| self.role != self.case.victim) {
            board.lateness.raise(due.elapsed().as_micros() as u64);
        }
        let mut outcome = Ok(!checks.is_empty());
        for check in checks {
            let Err(error) = check() else {
                board.succeeded.add(1);
                continue;
            };
            board.failed.add(1);
            if outcome
                .as_ref()
                .err()
                .is_none_or(|first: &Error| first.kind() == ErrorKind::TimedOut)
            {
                outcome = Err(typed(error));
            }
        }
        outcome
    }

    /// Drops, forgets or times out operations, and says whether any of them had not finished.
    pub async fn abandon(&self, fault: Fault) -> Result<bool> {
        self.stop().await?;
        let mut caught = false;
        for _ in 0..3 {
            let micros = self.ledger.rng.borrow_mut().u64(..150);
            if fault == Fault::TimeOut {
                match self.burst(Some(Duration::from_micros(micros)), false).await {
                    Err(error) if error.kind() == ErrorKind::TimedOut => caught = true,
                    result => _ = result?,
                }
                continue;
            }
            for mut operation in self.post(None, false) {
                // Some are never polled, and so may have finished unseen.
                let polled = !micros.is_multiple_of(4);
                let poll = std::future::poll_fn(|context| operation.as_mut().poll(context).into());
                if polled && let std::task::Poll::Ready(check) = poll.await {
                    check()?;
                } else if fault == Fault::ForgetFutures {
                    caught |= polled;
                    std::mem::forget(operation);
                } else {
                    caught |= polled;
                }
                self.ledger.board.flying.add(-1);
            }
            yield_now().await;
        }
        Ok(caught)
    }

    pub async fn reclaim(self: &Rc<Self>) {
        if self.reclaiming.borrow().is_none() {
            self.reclaim_after(Box::pin(std::future::pending()));
        }
        self.reclaim_now.notify_one();
        if let Some(task) = self.reclaiming.take() {
            task.await.unwrap();
        }
    }

    pub async fn drop_futures(&self) {
        let mut tasks = self.tasks.take();
        tasks.extend(self.reclaiming.take());
        let traffic = self.traffic.take();
        tasks.iter().for_each(JoinHandle::abort);
        if let Some(task) = traffic {
            task.abort();
            _ = task.await;
        }
        for task in tasks {
            _ = task.await;
        }
    }

    fn reclaim_after(self: &Rc<Self>, lost: Boxed<Error>) {
        let link = self.clone();
        self.reclaiming.replace(Some(spawn_local(async move {
            tokio::select! {
                _ = lost => {}
                () = link.reclaim_now.notified() => {}
            }
            let Some(revoked) = link.export.take().map(|export| export.revoke()) else {
                return;
            };
            // An error says that a peer may still write, so nothing is painted.
            link.ledger
                .audit_owner(revoked.await.map_err(typed).is_ok());
        })));
    }

    fn post(&self, timeout: Option<Duration>, reserved: bool) -> Vec<Boxed<Check>> {
        let count = self.ledger.rng.borrow_mut().usize(1..=3);
        let prepare = |_| {
            let means = Means {
                ledger: self.ledger.clone(),
                connection: self.connection.borrow().clone()?,
                key: self.key.borrow().clone()?,
                stream: self.stream.clone(),
                reserved,
            };
            traffic::prepare(self.case.traffic, means)
        };
        let posts: Vec<_> = (0..count).filter_map(prepare).collect();
        self.ledger.board.flying.add(posts.len() as i64);
        posts.into_iter().map(|post| post(timeout)).collect()
    }
}

/// Lets through the errors that say what happened.
pub fn typed(error: Error) -> Error {
    use ErrorKind::*;
    if !matches!(
        error.kind(),
        PeerLost | TimedOut | Cancelled | Stale | Closed | Refused
    ) {
        Class::WrongError.exit(format!("{error:?}"));
    }
    error
}
