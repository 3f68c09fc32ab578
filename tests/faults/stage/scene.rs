//! One case, from connecting to the last check.

use std::thread;
use std::time::{Duration, Instant};

use fastrand::Rng;

use super::actor::{Actor, soon};
use super::cast::{Cards, Cast, probe};
use crate::case::{Case, Fault, Pace, Role};
use crate::finding::{Class, Finding};
use crate::network::{Cut, Network};
use crate::order::{Answer, Card, Verb, text};
use crate::tally::Outcome;

/// The link that the fault strikes, and the one to a restarted victim.
const STRUCK: u8 = 0;
const RENEWED: u8 = 1;
const ANY_PORT: [&[u8]; 2] = [b"0", b"0"];

struct Scene<'a> {
    case: &'a Case,
    cast: &'a mut Cast,
    outcome: &'a mut Outcome,
    cards: Cards,
    rng: Rng,
    early: bool,
    /// No heartbeat can end a connection, so every error needs a cause.
    strict: bool,
    orphan: Option<Orphan>,
}

/// The child of a killed victim, which lives until the case has ended.
struct Orphan(libc::pid_t);

impl Drop for Orphan {
    fn drop(&mut self) {
        // SAFETY: the call takes no pointers. The child sleeps for longer than a case may last.
        unsafe { libc::kill(self.0, libc::SIGKILL) };
    }
}

pub fn play(
    case: &Case,
    cast: &mut Cast,
    network: Option<&mut Network>,
    outcome: &mut Outcome,
) -> Result<(), Finding> {
    if cast.pools.is_none() {
        cast.visit_bystander()?;
    }
    let early = case.details().early;
    let mut pair = cast.pair(case.victim, STRUCK);
    let cards = if early {
        let cards = pair.prepare(case, ANY_PORT)?;
        pair.start_joining(&cards, true)?;
        cards
    } else {
        let cards = pair.connect(case, ANY_PORT)?;
        _ = pair.initiator.ask(Verb::Start, STRUCK)?;
        cards
    };
    let strict = case.setting.pace == Pace::Patient;
    let mut scene = Scene {
        case,
        cast,
        outcome,
        cards,
        rng: case.rng(3),
        early,
        strict,
        orphan: None,
    };
    scene.choose_moment();
    if strict && case.details().timeout.is_none() && scene.cards.board.failed.get() != 0 {
        let answer = scene
            .actor(Role::Initiator)
            .unwrap()
            .ask(Verb::Stop, STRUCK)?;
        return Class::WrongError.found(format!("traffic failed before the fault: {answer:?}"));
    }
    if case.fault.is_external() {
        scene.strike(network)?;
    } else {
        scene.let_victim_act()?;
    }
    scene.check_connection()?;
    scene.wind_up()
}

impl Scene<'_> {
    /// A random moment, and from there the next at which an operation is in flight.
    fn choose_moment(&mut self) {
        let (board, start) = (&self.cards.board, Instant::now());
        let pause = |micros| thread::sleep(Duration::from_micros(micros));
        // Most cases leave the first operation, which sets the transport up, behind.
        let warm = !self.early && self.rng.u8(..8) != 0;
        let in_time = || start.elapsed() < Duration::from_millis(500);
        while warm && board.succeeded.get() + board.failed.get() == 0 && in_time() {
            pause(300);
        }
        // Connecting takes from under a millisecond to tens of them the first time.
        let longest = if self.early {
            100 << self.rng.u8(..9)
        } else {
            2000
        };
        pause(self.rng.u64(..longest));
        while !self.early && board.flying.get() == 0 && in_time() {
            pause(self.rng.u64(..200));
        }
    }

    fn strike(&mut self, mut network: Option<&mut Network>) -> Result<(), Finding> {
        let (fault, board) = (self.case.fault, &self.cards.board);
        let victim = self.cast.victim.as_mut().unwrap();
        self.outcome.in_flight = board.flying.get() != 0;
        match (fault, &mut network) {
            (Fault::Kill | Fault::Restart, _) => victim.kill()?,
            (Fault::KillParent, _) => {
                let id = victim.ask(Verb::Spawn, STRUCK)?.unwrap();
                self.orphan = Some(Orphan(text(&id[0]).parse().unwrap()));
                self.outcome.in_flight = board.flying.get() != 0;
                victim.kill()?;
            }
            (_, None) => victim.peer.freeze(),
            (_, Some(network)) => {
                network.cut(match fault {
                    Fault::SlowLink => Cut::Slow,
                    Fault::LossyLink => Cut::Lossy,
                    _ if self.rng.bool() => Cut::LinkDown,
                    _ => Cut::Firewall,
                });
                self.outcome.in_flight = board.flying.get() != 0;
            }
        }
        board.struck.set(1);
        if self.early {
            _ = self.cast.survivor.hear(Verb::Join)?;
        }

        // The fault lasts until the survivor has shown that it does not need it to end.
        self.outcome.relinked = self.cast.visit_bystander()?;
        let timed = self.case.details().timeout.is_some();
        if self.early {
        } else if fault.degrades_link() {
            thread::sleep(Duration::from_millis(self.rng.u64(50..250)));
        } else if !self.strict && self.rng.bool() {
            self.survivor_loses_victim()?;
            _ = self.cast.survivor.ask(Verb::Stop, STRUCK)?;
        } else if timed && self.case.victim == Role::Owner {
            let answer = self.cast.survivor.ask(Verb::Stop, STRUCK)?;
            self.needs(!fault.ends_process(), "traffic under the fault", answer)?;
        } else {
            thread::sleep(Duration::from_millis(self.rng.u64(..30)));
        }

        let victim = self.cast.victim.as_mut().unwrap();
        if fault.ends_process() {
            victim.kill()?;
            self.cast.victim = None;
        } else if network.is_none() {
            victim.peer.resume();
        }
        network.into_iter().for_each(Network::heal);
        if let (Some(victim), true) = (&mut self.cast.victim, self.early) {
            _ = victim.hear(Verb::Join)?;
        }
        if fault == Fault::Restart {
            self.restart()?;
        }
        Ok(())
    }

    fn let_victim_act(&mut self) -> Result<(), Finding> {
        let victim = self.cast.victim.as_mut().unwrap();
        let answer = victim.ask(Verb::Act, STRUCK)?;
        if self.case.fault == Fault::Exit {
            victim.exits_cleanly()?;
            self.cast.victim = None;
        }
        self.cards.board.struck.set(1);
        self.outcome.in_flight = answer.as_ref().is_ok_and(|parts| parts[0] == [1]);
        self.needs(true, self.case.fault.word(), answer)?;
        self.outcome.relinked = self.cast.visit_bystander()?;
        Ok(())
    }

    /// The new life connects while the survivor still has every handle to the old one.
    fn restart(&mut self) -> Result<(), Finding> {
        let mut ports = ANY_PORT;
        let cards = [&self.cards.initiator, &self.cards.owner];
        ports[self.case.victim as usize] = &cards[self.case.victim as usize][Card::PORT];
        let mut pair = self.cast.pair(self.case.victim, RENEWED);
        let _cards = pair.connect(&probe(self.case), ports)?;
        let mut answer = Ok(Vec::new());
        if self.case.victim == Role::Owner && !self.early {
            answer = pair.initiator.ask(Verb::Stale, RENEWED)?;
        }
        answer = answer.and(pair.initiator.ask(Verb::Burst, RENEWED)?);
        pair.discard()?;
        self.needs(true, "the link to the restarted peer", answer)
    }

    /// A connection that the fault has ended refuses work, and any other still does it.
    fn check_connection(&mut self) -> Result<(), Finding> {
        if self.early {
            return Ok(());
        }
        let (fault, ended) = (self.case.fault, self.case.fault.ends_connection());
        if ended {
            self.survivor_loses_victim()?;
        }
        let refuses = ended || fault == Fault::Revoke;
        let gone = ended && fault != Fault::Close && self.case.victim == Role::Initiator;
        let Some(initiator) = self.actor(Role::Initiator).filter(|_| !gone) else {
            return Ok(());
        };
        let (stopped, burst) = (
            initiator.ask(Verb::Stop, STRUCK)?,
            initiator.ask(Verb::Burst, STRUCK)?,
        );
        if refuses && burst.is_ok() {
            return Class::FalseSuccess
                .found("operations succeed although their connection or export has ended");
        }
        self.needs(!refuses, "traffic after the fault", stopped.and(burst))?;
        let board = &self.cards.board;
        if self.strict && !refuses && !soon(|| board.received.get() >= board.sent.get()) {
            let (sent, received) = (board.sent.get(), board.received.get());
            return Class::FalseSuccess
                .found(format!("{sent} messages were sent, and {received} arrived"));
        }
        Ok(())
    }

    /// Every buffer comes back untouched, and nothing of the link is left.
    fn wind_up(&mut self) -> Result<(), Finding> {
        // A forgotten future keeps its buffer, as any forgotten value keeps what it owns.
        let forgot = self.case.fault == Fault::ForgetFutures;
        for (role, verb) in [
            (Role::Initiator, Verb::Settle),
            (Role::Owner, Verb::Reclaim),
        ] {
            if let Some(actor) = self.actor(role).filter(|_| !forgot || role == Role::Owner) {
                _ = actor.ask(verb, STRUCK)?;
            }
        }
        for verb in [Verb::Close, Verb::Audit, Verb::Drop] {
            for &role in Role::ALL {
                if let Some(actor) = self.actor(role) {
                    let answer = actor.ask(verb, STRUCK)?;
                    self.needs(
                        !self.early && !self.case.fault.ends_connection(),
                        verb.word(),
                        answer,
                    )?;
                }
            }
        }
        let board = &self.cards.board;
        (self.outcome.failed, self.outcome.lateness) =
            (board.failed.get() != 0, board.lateness.get());
        if let Some(victim) = &mut self.cast.victim {
            if forgot {
                let answer = victim.ask(Verb::Leave, STRUCK)?;
                victim.exits_cleanly()?;
                self.cast.victim = None;
                self.needs(true, "the shutdown", answer)?;
            } else {
                // A worker that has exported keeps one mapping for the direct path.
                let dropped_all =
                    matches!(self.case.fault, Fault::DropHandles | Fault::DropRuntime);
                victim.returns_to_baseline(usize::from(!dropped_all))?;
            }
        }
        self.cast
            .survivor
            .returns_to_baseline(self.cast.pools.unwrap())
    }

    fn survivor_loses_victim(&mut self) -> Result<(), Finding> {
        match self.cast.survivor.ask(Verb::Lost, STRUCK)? {
            Err(error) if error.starts_with("PeerLost") => Ok(()),
            other => {
                Class::WrongError.found(format!("the loss of the peer is reported as {other:?}"))
            }
        }
    }

    fn actor(&mut self, role: Role) -> Option<&mut Actor> {
        if role == self.case.victim {
            self.cast.victim.as_mut()
        } else {
            Some(&mut self.cast.survivor)
        }
    }

    /// If `expected`, only a heartbeat excuses an error.
    fn needs(&self, expected: bool, what: &str, answer: Answer) -> Result<(), Finding> {
        match answer {
            Err(error) if expected && self.strict => {
                Class::WrongError.found(format!("{what} failed: {error}"))
            }
            _ => Ok(()),
        }
    }
}
