//! The three nodes of a stage, and the making and ending of links between them.

use std::thread;
use std::time::Duration;

use super::actor::Actor;
use crate::board::Board;
use crate::case::{Case, Fault, Pace, Progress, Role, Route, Setting, Traffic};
use crate::finding::{Class, Finding};
use crate::limits;
use crate::network::Place;
use crate::order::{Answer, Card, Verb};
use crate::tally::Verdict;

/// How often a link may be lost to a short heartbeat on a loaded machine before it has to work.
pub const ATTEMPTS: usize = 20;
/// The links on which the survivor reads from the bystander, and the bystander from the survivor.
const BYSTANDER_LINKS: [(u8, Role); 2] = [(2, Role::Initiator), (3, Role::Owner)];

pub struct Cast {
    pub survivor: Actor,
    pub victim: Option<Actor>,
    bystander: Actor,
    first: Case,
    /// Where the victim is.
    far: Place,
    /// The survivor's mappings when it has only its links to the bystander.
    pub pools: Option<usize>,
}

/// The two ends of a link.
pub struct Pair<'a> {
    pub initiator: &'a mut Actor,
    pub owner: &'a mut Actor,
    pub slot: u8,
}

/// What the two ends have answered to `Prepare`.
pub struct Cards {
    pub board: Board,
    pub initiator: Vec<Vec<u8>>,
    pub owner: Vec<Vec<u8>>,
}

impl Cast {
    pub fn new(case: &Case, [near, far]: [Place; 2]) -> Self {
        let mut quiet = *case;
        quiet.setting.progress = Progress::Thread;
        Self {
            survivor: Actor::start("survivor", case, &near),
            victim: None,
            bystander: Actor::start("bystander", &quiet, &near),
            first: *case,
            far,
            pools: None,
        }
    }

    /// The link between the survivor and the victim, which is started if there is none.
    pub fn pair(&mut self, victim: Role, slot: u8) -> Pair<'_> {
        let start = || Actor::start("victim", &self.first, &self.far);
        Pair::new(
            self.victim.get_or_insert_with(start),
            victim,
            &mut self.survivor,
            slot,
        )
    }

    /// Moves data both ways between the survivor and the bystander. Says whether that took a new
    /// connection, which only a short heartbeat may cause.
    pub fn visit_bystander(&mut self) -> Result<bool, Finding> {
        let mut case = probe(&self.first);
        while case.details().listener.is_none() || case.details().block_bytes != 8_200 {
            case.seed += 1;
        }
        let mut linked = self.pools.is_some();
        for attempt in 1.. {
            let mut answer = Ok(Vec::new());
            for (slot, role) in BYSTANDER_LINKS {
                let mut pair = Pair::new(&mut self.survivor, role, &mut self.bystander, slot);
                if !linked {
                    let cards = pair.prepare(&case, ["0".as_bytes(); 2])?;
                    answer = answer.and(pair.join(&cards)?);
                }
                answer = answer.and(pair.initiator.ask(Verb::Burst, slot)?);
            }
            match answer {
                Ok(_) => {
                    self.pools = self.pools.or_else(|| Some(self.survivor.pools()));
                    return Ok(attempt > 1);
                }
                Err(error) if case.setting.pace == Pace::Patient || attempt == ATTEMPTS => {
                    return Class::WrongError.found(format!("the bystander is affected: {error}"));
                }
                Err(_) => linked = false,
            }
            for (slot, role) in BYSTANDER_LINKS {
                Pair::new(&mut self.survivor, role, &mut self.bystander, slot).discard()?;
            }
        }
        unreachable!()
    }

    /// Everybody shuts down and exits with 0.
    pub fn leave(&mut self) -> Result<(), Finding> {
        let strict = self.first.setting.pace == Pace::Patient;
        for actor in self
            .victim
            .iter_mut()
            .chain([&mut self.survivor, &mut self.bystander])
        {
            if let (Err(error), true) = (actor.ask(Verb::Leave, 0)?, strict) {
                return Class::WrongError
                    .found(format!("the {} cannot shut down: {error}", actor.name));
            }
            actor.exits_cleanly()?;
        }
        Ok(())
    }

    /// A node that has crashed explains whatever else was seen.
    pub fn explain(mut self, case: Option<&Case>, mut finding: Finding) -> Verdict {
        // The abort prints before the process ends.
        thread::sleep(Duration::from_millis(20));
        let mut outputs = String::new();
        for actor in self
            .victim
            .iter_mut()
            .chain([&mut self.survivor, &mut self.bystander])
        {
            let output = actor.peer.output();
            // A node lives through many cases, and may meet the reads of one only in the next.
            if let Some(case) = case
                && let Some(limit) = limits::of(&Case {
                    traffic: Traffic::Read,
                    ..*case
                })
                && limit.last_words.iter().any(|words| output.contains(words))
            {
                return Verdict::Limit;
            }
            let meant = |status: std::process::ExitStatus| {
                status.success()
                    || std::os::unix::process::ExitStatusExt::signal(&status) == Some(libc::SIGKILL)
            };
            if actor.peer.status().is_some_and(|status| !meant(status)) {
                finding = actor.is_alive().unwrap_err();
            }
            let lines: Vec<&str> = output.lines().collect();
            for line in &lines[lines.len().saturating_sub(300)..] {
                outputs += &format!("\n[{}] {line}", actor.name);
            }
        }
        Verdict::Failed(finding.class, finding.text + &outputs)
    }
}

impl<'a> Pair<'a> {
    fn new(one: &'a mut Actor, role: Role, other: &'a mut Actor, slot: u8) -> Self {
        let (initiator, owner) = if role == Role::Initiator {
            (one, other)
        } else {
            (other, one)
        };
        Self {
            initiator,
            owner,
            slot,
        }
    }

    /// `ports` are those that the initiator and the owner would listen on.
    pub fn prepare(&mut self, case: &Case, ports: [&[u8]; 2]) -> Result<Cards, Finding> {
        let (board, name, slot) = (Board::new(), case.to_string(), self.slot);
        let prepare = |actor: &mut Actor, role: Role, pool: &[u8]| {
            let arguments = [
                name.as_bytes(),
                role.word().as_bytes(),
                &board.handle(),
                pool,
                ports[role as usize],
            ];
            actor.tell(Verb::Prepare, slot, &arguments)?;
            Ok(actor.hear(Verb::Prepare)?.unwrap())
        };
        let owner = prepare(self.owner, Role::Owner, &[])?;
        let initiator = prepare(self.initiator, Role::Initiator, &owner[Card::POOL])?;
        Ok(Cards {
            board,
            initiator,
            owner,
        })
    }

    pub fn start_joining(&mut self, cards: &Cards, early: bool) -> Result<(), Finding> {
        for (actor, card) in [
            (&mut self.initiator, &cards.owner),
            (&mut self.owner, &cards.initiator),
        ] {
            actor.tell(
                Verb::Join,
                self.slot,
                &[
                    &card[Card::CONTACT],
                    &card[Card::DESCRIPTOR],
                    &[early.into()],
                ],
            )?;
        }
        Ok(())
    }

    pub fn join(&mut self, cards: &Cards) -> Result<Answer, Finding> {
        self.start_joining(cards, false)?;
        Ok(
            match (
                self.initiator.hear(Verb::Join)?,
                self.owner.hear(Verb::Join)?,
            ) {
                (Err(one), Err(other)) => Err(format!("{one}, and at the owner {other}")),
                (one, other) => one.and(other),
            },
        )
    }

    /// Prepares and joins, again if a short heartbeat comes in between.
    pub fn connect(&mut self, case: &Case, ports: [&[u8]; 2]) -> Result<Cards, Finding> {
        for attempt in 1.. {
            let cards = self.prepare(case, ports)?;
            match self.join(&cards)? {
                Ok(_) => return Ok(cards),
                Err(error) if case.setting.pace == Pace::Patient || attempt == ATTEMPTS => {
                    return Class::WrongError
                        .found(format!("two live peers cannot connect: {error}"));
                }
                Err(_) => self.discard()?,
            }
        }
        unreachable!()
    }

    /// Ends a link whose two ends are alive.
    pub fn discard(&mut self) -> Result<(), Finding> {
        for verb in [Verb::Close, Verb::Drop] {
            self.initiator.tell(verb, self.slot, &[])?;
            self.owner.tell(verb, self.slot, &[])?;
            _ = self.initiator.hear(verb)?;
            _ = self.owner.hear(verb)?;
        }
        Ok(())
    }
}

/// A case like `case` for a link that only shows that two nodes can work together.
pub fn probe(case: &Case) -> Case {
    let traffic = if case.setting.route == Route::NixlNetwork {
        Traffic::Pull
    } else {
        Traffic::Read
    };
    let route = case.setting.route.for_reads();
    Case {
        setting: Setting {
            route,
            ..case.setting
        },
        traffic,
        fault: Fault::Kill,
        ..*case
    }
}
