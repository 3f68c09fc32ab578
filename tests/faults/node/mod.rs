//! A process with one worker or agent, which does as its stage says and checks its own memory.
//!
//! It is an ordinary user of the two crates. What it finds wrong ends it, with a status that tells
//! the [`Class`].

mod engine;
mod ledger;
mod link;
mod traffic;

use std::backtrace::Backtrace;
use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::process::{Command, Stdio};
use std::rc::Rc;
use std::time::{Duration, Instant};
use std::{env, io, panic, process, thread};

use memory::{ErrorKind, Result};
use support::Channel;
use tokio::runtime::Builder;
use tokio::sync::mpsc;
use tokio::task::{LocalSet, yield_now};
use tokio::time::{sleep, timeout};

use self::engine::Engine;
use self::ledger::Ledger;
use self::link::{Link, typed};
use crate::board::Board;
use crate::case::{Case, DROP_ORDERS, Fault, Progress, Role, Setting};
use crate::finding::{Class, patience};
use crate::network;
use crate::order::{Verb, pack, text, unpack};

struct Node {
    stage: Channel,
    setting: Setting,
    engine: Option<Engine>,
    links: BTreeMap<u8, Rc<Link>>,
}

/// Why a node stops taking orders on its runtime.
enum End {
    Leave,
    DropRuntime,
}

/// `NODE_NAME`, `NODE_ADDRESS` and `NODE_CASE`, whose setting counts, say who it is.
/// `NODE_NAMESPACE` names a process whose network it joins.
pub fn main(stage: Channel) {
    panic::set_hook(Box::new(|panic| Class::Crash.exit(panic)));
    for signal in [libc::SIGSEGV, libc::SIGBUS, libc::SIGABRT] {
        // SAFETY: the handler has the type that `signal` calls.
        unsafe { libc::signal(signal, last_words as *const () as libc::sighandler_t) };
    }
    if let Ok(holder) = env::var("NODE_NAMESPACE") {
        network::enter(&holder).unwrap();
    }
    if let Ok(level) = env::var("CHAOS_LOG") {
        let level: tracing::Level = level.parse().unwrap();
        tracing_subscriber::fmt().with_max_level(level).init();
    }
    let (sender, mut orders) = mpsc::unbounded_channel();
    let channel = stage.clone();
    thread::spawn(move || {
        loop {
            match channel.recv_timeout(Duration::from_secs(3600)) {
                Ok(order) => _ = sender.send(order),
                // Being frozen and resumed interrupts the wait.
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(_) => return,
            }
        }
    });
    let setting = Case::parse(&env::var("NODE_CASE").unwrap())
        .unwrap()
        .setting;
    let mut node = Node {
        stage,
        setting,
        engine: None,
        links: BTreeMap::new(),
    };
    loop {
        let mut builder = match setting.progress {
            Progress::Pool => Builder::new_multi_thread(),
            _ => Builder::new_current_thread(),
        };
        let runtime = builder.worker_threads(2).enable_all().build().unwrap();
        let tasks = LocalSet::new();
        if let End::Leave = tasks.block_on(&runtime, node.obey(&mut orders)) {
            return;
        }
        // The futures go before the runtime or after it, and the handles last, with no runtime.
        if node.links[&0].ledger.rng.borrow_mut().bool() {
            drop((tasks, runtime));
        } else {
            drop((runtime, tasks));
        }
        (node.engine, node.links) = (None, BTreeMap::new());
    }
}

impl Node {
    async fn obey(&mut self, orders: &mut mpsc::UnboundedReceiver<Vec<u8>>) -> End {
        while let Some(order) = orders.recv().await {
            let order = unpack(&order);
            let (verb, slot) = (Verb::parse(text(&order[0])).unwrap(), order[1][0]);
            let fault = self.links.get(&slot).map(|link| link.case.fault);
            let Ok(result) = timeout(patience(), self.carry_out(verb, slot, &order[2..])).await
            else {
                let class = if matches!(verb, Verb::Settle | Verb::Audit) {
                    Class::Leak
                } else {
                    Class::Hang
                };
                let held = self.engine.as_ref().map(Engine::quarantined);
                class.exit(format!(
                    "{verb:?} of link {slot} never ended, with {held:?}"
                ));
            };
            self.stage.send(match result.map_err(typed) {
                Ok(parts) => pack(
                    [&b""[..]]
                        .into_iter()
                        .chain(parts.iter().map(Vec::as_slice)),
                ),
                Err(error) => pack([format!("{error:?}").as_bytes()]),
            });
            match (verb, fault) {
                (Verb::Leave, _) => break,
                (Verb::Act, Some(Fault::Exit)) => process::exit(0),
                (Verb::Act, Some(Fault::DropRuntime)) => return End::DropRuntime,
                _ => {}
            }
        }
        End::Leave
    }

    async fn carry_out(
        &mut self,
        verb: Verb,
        slot: u8,
        arguments: &[Vec<u8>],
    ) -> Result<Vec<Vec<u8>>> {
        let link = match (verb, self.links.get(&slot), &self.engine) {
            (Verb::Prepare, ..) => return Ok(self.prepare(slot, arguments)),
            (Verb::Leave, _, Some(engine)) => return engine.shutdown().await.map(|()| Vec::new()),
            (_, Some(link), _) => link.clone(),
            // It has dropped all that it had.
            (_, None, _) => return Ok(Vec::new()),
        };
        let connection = link.connection.borrow().clone();
        match verb {
            Verb::Prepare | Verb::Leave => {}
            Verb::Join => {
                let engine = self.engine.as_ref().unwrap();
                link.join(engine, &arguments[0], &arguments[1], arguments[2] == [1])
                    .await?;
            }
            Verb::Start => link.start(),
            Verb::Stop => link.stop().await?,
            Verb::Burst => {
                while link.key.borrow().is_some() && !link.burst(None, true).await? {
                    link.ledger.sweep();
                    sleep(Duration::from_millis(2)).await;
                }
            }
            Verb::Lost => return Err(connection.unwrap().lost().await),
            Verb::Stale => self.refuse_earlier_life(&link).await?,
            Verb::Act => {
                drop(connection);
                return Ok(vec![vec![self.act(link).await?.into()]]);
            }
            Verb::Spawn => {
                let mut sleep = Command::new("sleep");
                // It is to outlive this process, and the stage ends it.
                #[allow(clippy::zombie_processes)]
                let child = sleep.arg("300").stdin(Stdio::null()).spawn().unwrap();
                return Ok(vec![child.id().to_string().into()]);
            }
            Verb::Reclaim => link.reclaim().await,
            Verb::Settle => until(|| link.ledger.sweep()).await,
            Verb::Close => {
                link.listener.take();
                if let Some(connection) = connection {
                    connection.close().await?;
                }
            }
            Verb::Audit => {
                until(|| self.engine.as_ref().unwrap().quarantined().is_empty()).await;
                if link.role == Role::Initiator || link.ledger.board.reclaimed.get() != 0 {
                    link.ledger.audit_canaries();
                }
            }
            Verb::Drop => {
                link.drop_futures().await;
                self.links.remove(&slot);
            }
        }
        Ok(Vec::new())
    }

    fn prepare(&mut self, slot: u8, arguments: &[Vec<u8>]) -> Vec<Vec<u8>> {
        let [case, role, board, owner, port] = arguments else {
            unreachable!()
        };
        let (case, role) = (
            Case::parse(text(case)).unwrap(),
            Role::parse(text(role)).unwrap(),
        );
        let (details, name) = (case.details(), env::var("NODE_NAME").unwrap());
        let engine = self
            .engine
            .get_or_insert_with(|| Engine::new(&name, self.setting));
        let owner = (role == Role::Initiator).then_some(owner.as_slice());
        let ledger = Ledger::new(
            Board::open(board),
            case.rng(1 + role as u64),
            details.block_bytes,
            owner,
        );
        let link = Link::new(case, role, engine, ledger);
        let (mut contact, mut port) = (engine.contact(), text(port).parse().unwrap());
        let address = SocketAddr::new(env::var("NODE_ADDRESS").unwrap().parse().unwrap(), port);
        if details.listener == Some(role)
            && let Some(listener) = engine.listen(address)
        {
            (contact, port) = (
                listener.local_addr().to_string().into(),
                listener.local_addr().port(),
            );
            link.listener.replace(Some(listener));
        }
        let descriptor = link
            .export
            .borrow()
            .as_ref()
            .map(|export| export.descriptor());
        let card = vec![
            contact,
            descriptor.unwrap_or_default(),
            link.ledger.pool_handle(),
            port.to_string().into(),
        ];
        self.links.insert(slot, link);
        card
    }

    /// Neither the descriptor nor the key of a peer's earlier life works on a link to its new one.
    async fn refuse_earlier_life(&self, link: &Link) -> Result<()> {
        let (old, connection) = (&self.links[&0], link.connection.borrow().clone().unwrap());
        let descriptor = old.descriptor.borrow().clone();
        let imported = connection
            .import(link.case.setting.route, &descriptor, patience())
            .await;
        let new_key = link.key.replace(old.key.borrow().clone());
        let used = link.burst(None, true).await;
        link.key.replace(new_key);
        for (what, result) in [("descriptor", imported.map(drop)), ("key", used.map(drop))] {
            match result {
                Ok(()) => Class::FalseSuccess.exit(format!("the {what} of an earlier life works")),
                Err(error) if error.kind() == ErrorKind::Stale => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Does the fault that is its own, and says whether an operation was in flight.
    async fn act(&mut self, link: Rc<Link>) -> Result<bool> {
        let (fault, board) = (link.case.fault, &link.ledger.board);
        if matches!(
            fault,
            Fault::DropFutures | Fault::ForgetFutures | Fault::TimeOut
        ) {
            return link.abandon(fault).await;
        }
        let start = Instant::now();
        while board.flying.get() == 0 && start.elapsed() < Duration::from_millis(20) {
            yield_now().await;
        }
        let flying = board.flying.get() != 0;
        board.struck.set(1);
        match fault {
            Fault::Close => {
                let closed = link.connection.borrow().as_ref().unwrap().close();
                closed.await?;
            }
            Fault::Revoke => link.reclaim().await,
            Fault::DropHandles => {
                self.links.clear();
                let (mut handles, mut order) =
                    (vec![0, 1, 2, 3, 4], (link.case.seed % DROP_ORDERS) as usize);
                while !handles.is_empty() {
                    let index = order % handles.len();
                    order /= handles.len();
                    match handles.remove(index) {
                        0 => drop((self.engine.take(), link.listener.take())),
                        1 => drop(link.connection.take()),
                        2 => drop((link.registration.take(), link.ledger.pool.take())),
                        3 => drop((link.key.take(), link.export.take(), link.stream.take())),
                        _ => link.drop_futures().await,
                    }
                    let pause = link.ledger.rng.borrow_mut().u8(..4);
                    match pause {
                        0 => sleep(Duration::from_millis(1)).await,
                        1 => yield_now().await,
                        _ => {}
                    }
                }
            }
            _ => {}
        }
        Ok(flying)
    }
}

/// Says where a crash was. If that cannot be done here, the alarm ends the process.
extern "C" fn last_words(signal: libc::c_int) {
    // SAFETY: `alarm` has no preconditions.
    unsafe { libc::alarm(20) };
    Class::Crash.exit(format!(
        "signal {signal} at\n{}",
        Backtrace::force_capture()
    ));
}

async fn until(mut condition: impl FnMut() -> bool) {
    while !condition() {
        sleep(Duration::from_millis(2)).await;
    }
}
