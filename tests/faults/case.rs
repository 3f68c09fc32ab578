//! What a case is made of. Its name says all of it, and its seed decides the rest.

use std::fmt;
use std::time::Duration;

use fastrand::Rng;

/// An enum whose variants go by a word in case names and orders.
macro_rules! words {
    ($(#[$meta:meta])* $name:ident { $($(#[$doc:meta])* $variant:ident = $word:literal,)* }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum $name { $($(#[$doc])* $variant,)* }

        impl $name {
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            pub fn word(self) -> &'static str {
                match self { $(Self::$variant => $word,)* }
            }

            pub fn parse(word: &str) -> Option<Self> {
                Self::ALL.iter().copied().find(|value| value.word() == word)
            }
        }
    };
}
pub(crate) use words;

words! {
    /// An engine and the way that its bytes travel.
    Route {
        Direct = "ucx-direct",
        Native = "ucx-native",
        Served = "ucx-served",
        /// Tagged messages.
        Tagged = "ucx-tagged",
        Nixl = "nixl-default",
        NixlNetwork = "nixl-network",
    }
}

words! {
    /// What makes progress. An agent of `nixl` always has a thread.
    Progress {
        /// A task of a single-threaded runtime.
        Task = "task",
        /// A task of a multi-threaded runtime.
        Pool = "pool",
        Thread = "thread",
        Busy = "busy",
    }
}

words! {
    /// The heartbeat's limit.
    Pace {
        /// So short that every long fault reaches it. So may a loaded machine, which is no failure.
        Brisk = "brisk",
        /// Never reached, so that no stall hides behind it and no connection may be lost to it.
        Patient = "patient",
    }
}

words! {
    /// What the initiator does. To add a kind, give it a line here, in `Route::carries` and in
    /// `node::traffic`.
    Traffic {
        Read = "read",
        Write = "write",
        Message = "message",
        /// A read done as the owner's write.
        Pull = "pull",
        Tag = "tag",
        Stream = "stream",
        Atomic = "atomic",
    }
}

words! {
    /// What happens to the victim.
    Fault {
        Kill = "kill",
        FreezeResume = "freeze-resume",
        FreezeKill = "freeze-kill",
        /// It is killed, and comes back under the same name and port.
        Restart = "restart",
        /// It is killed, and a child process of its own lives on.
        KillParent = "kill-parent",
        /// Its link carries little for a while.
        SlowLink = "slow-link",
        /// Its link drops some packets for a while.
        LossyLink = "lossy-link",
        /// It is cut off, and the network heals.
        Partition = "partition",
        /// It is cut off and killed unheard, as when a host loses power.
        PartitionKill = "partition-kill",
        /// It calls `exit` with everything live.
        Exit = "exit",
        Close = "close",
        Revoke = "revoke",
        DropHandles = "drop-handles",
        DropRuntime = "drop-runtime",
        DropFutures = "drop-futures",
        ForgetFutures = "forget-futures",
        TimeOut = "time-out",
    }
}

words! {
    Role {
        Initiator = "initiator",
        Owner = "owner",
    }
}

/// The orders in which five handles can be dropped.
pub const DROP_ORDERS: u64 = 120;

/// What the cases of one set of long-lived processes have in common.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Setting {
    pub route: Route,
    pub progress: Progress,
    pub pace: Pace,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Case {
    pub setting: Setting,
    pub traffic: Traffic,
    pub fault: Fault,
    pub victim: Role,
    pub seed: u64,
}

/// The choices that both processes must make alike.
#[derive(Clone, Copy, Debug)]
pub struct Details {
    pub block_bytes: usize,
    /// Who listens, if `ucx` connects by socket address and not by worker address.
    pub listener: Option<Role>,
    /// The fault falls while the two connect, and not during transfers.
    pub early: bool,
    /// The deadline of each transfer. Without one only the loss of the peer ends it.
    pub timeout: Option<Duration>,
}

impl Route {
    pub fn is_ucx(self) -> bool {
        !matches!(self, Self::Nixl | Self::NixlNetwork)
    }

    /// The value of `UCX_TLS`.
    pub fn transports(self) -> &'static str {
        match self {
            Self::Direct | Self::Nixl => "all",
            Self::Native | Self::Served | Self::Tagged | Self::NixlNetwork => support::transport(),
        }
    }

    /// A route that carries reads between nodes of this one.
    pub fn for_reads(self) -> Self {
        if self == Self::Tagged {
            Self::Served
        } else {
            self
        }
    }

    pub fn carries(self, traffic: Traffic) -> bool {
        match traffic {
            Traffic::Read | Traffic::Write | Traffic::Message => self != Self::Tagged,
            Traffic::Pull => !self.is_ucx(),
            // UCX has no native atomics over TCP on an endpoint that handles errors.
            Traffic::Atomic => matches!(self, Self::Direct | Self::Served),
            Traffic::Tag => self == Self::Tagged,
            // It takes no path, so one route stands for the three.
            Traffic::Stream => self == Self::Served,
        }
    }

    /// Those other than `Busy`, which every route has.
    pub fn modes(self) -> &'static [Progress] {
        use Progress::*;
        if self.is_ucx() {
            &[Task, Thread, Pool]
        } else {
            &[Thread]
        }
    }
}

impl Traffic {
    /// Whether it works on the owner's export.
    pub fn needs_key(self) -> bool {
        matches!(self, Self::Read | Self::Write | Self::Pull | Self::Atomic)
    }
}

impl Pace {
    /// The interval and the limit.
    pub fn heartbeat(self) -> (Duration, Duration) {
        // An emulated guest takes longer than 300 ms to connect.
        let interval = Duration::from_millis(if support::on_verbs() { 400 } else { 50 });
        let limit = match self {
            Self::Brisk => 6 * interval,
            Self::Patient => Duration::from_secs(3600),
        };
        (interval, limit)
    }
}

impl Fault {
    pub fn can_strike(self, victim: Role, traffic: Traffic) -> bool {
        match self {
            Self::Revoke => victim == Role::Owner && traffic.needs_key(),
            Self::DropFutures | Self::ForgetFutures | Self::TimeOut => victim == Role::Initiator,
            _ => true,
        }
    }

    /// Whether it is done to the victim's link.
    pub fn needs_link(self) -> bool {
        self.degrades_link() || matches!(self, Self::Partition | Self::PartitionKill)
    }

    pub fn degrades_link(self) -> bool {
        matches!(self, Self::SlowLink | Self::LossyLink)
    }

    /// Whether it is done to the victim, and not by the victim.
    pub fn is_external(self) -> bool {
        self <= Self::PartitionKill
    }

    pub fn ends_process(self) -> bool {
        use Fault::*;
        matches!(
            self,
            Kill | KillParent | FreezeKill | Restart | PartitionKill | Exit
        )
    }

    pub fn ends_connection(self) -> bool {
        self.ends_process() || matches!(self, Self::Close | Self::DropHandles | Self::DropRuntime)
    }
}

impl Case {
    pub fn parse(name: &str) -> Option<Self> {
        let mut words = name.split('/');
        let case = Self {
            setting: Setting {
                route: Route::parse(words.next()?)?,
                progress: Progress::parse(words.next()?)?,
                pace: Pace::parse(words.next()?)?,
            },
            traffic: Traffic::parse(words.next()?)?,
            fault: Fault::parse(words.next()?)?,
            victim: Role::parse(words.next()?)?,
            seed: words.next()?.parse().ok()?,
        };
        (words.next().is_none() && case.is_possible()).then_some(case)
    }

    pub fn is_possible(&self) -> bool {
        self.setting.route.carries(self.traffic) && self.fault.can_strike(self.victim, self.traffic)
    }

    pub fn details(&self) -> Details {
        let mut rng = self.rng(0);
        let millis = Duration::from_millis(rng.u64(5..40));
        Details {
            // From one eager message to more than the sockets hold, and aligned to nothing.
            block_bytes: [264, 8_200, 40_008, 40_008, 40_008, 200_008][rng.usize(..6)],
            listener: [None, Some(Role::Initiator), Some(Role::Owner)][rng.usize(..3)],
            early: rng.u8(..12) == 0 && self.fault.is_external() && self.fault != Fault::KillParent,
            timeout: (rng.bool() && self.fault.is_external()).then_some(millis),
        }
    }

    /// One of the case's independent streams of random numbers.
    pub fn rng(&self, stream: u64) -> Rng {
        Rng::with_seed(Rng::with_seed(self.seed).u64(..) ^ stream)
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let words = [
            self.setting.route.word(),
            self.setting.progress.word(),
            self.setting.pace.word(),
            self.traffic.word(),
            self.fault.word(),
            self.victim.word(),
        ];
        write!(f, "{}/{}", words.join("/"), self.seed)
    }
}

#[test]
fn a_case_is_read_back_from_its_name() {
    let name = "ucx-served/pool/brisk/write/freeze-kill/owner/77";
    assert_eq!(Case::parse(name).unwrap().to_string(), name);
    assert_eq!(Case::parse(&name.replace("write", "pull")), None);
    assert_eq!(Case::parse(&format!("{name}/1")), None);
}
