//! What is to be measured, and what it is held to.

use std::fmt;

#[derive(Clone, Copy, PartialEq)]
pub enum Program {
    Ours,
    /// `Ours` as the first release had it.
    Baseline,
    C,
    Nvidia,
    Socket,
    /// Counts every fast path. The arguments name the one that is wanted.
    Instructions,
    Perftest,
}

/// One contender's pair of processes.
#[derive(Clone)]
pub struct Run {
    pub program: Program,
    pub arguments: Vec<String>,
    pub environment: Vec<(String, String)>,
    /// Each process gets a core of its own.
    pub pinned: bool,
}

#[derive(Clone, Copy)]
pub enum Target {
    /// Ours is at least this many times as fast.
    Faster(f64),
    /// Our figure is at most this multiple of the other.
    AtMost(f64),
    /// Our figure is under this, whatever the other's is.
    Under(f64),
}

/// A target, held against the best of `peers`.
pub struct Row {
    pub name: String,
    /// What the table calls it, with any setting. Rows with one title share a line there.
    pub title: String,
    pub ours: &'static str,
    /// Our side with other settings, of which the best counts.
    pub variants: Vec<&'static str>,
    pub peers: Vec<&'static str>,
    pub target: Target,
}

/// Contenders that do the same work, and run in turn.
pub struct Group {
    pub name: String,
    pub work: String,
    pub unit: &'static str,
    /// Turns what the programs print into `unit`.
    pub scale: f64,
    pub rounds: usize,
    /// The contenders take short turns, where otherwise each round starts them anew.
    pub in_turns: bool,
    pub contenders: Vec<(&'static str, Run)>,
    pub rows: Vec<Row>,
}

impl Program {
    pub fn with(self, words: &str) -> Run {
        let bare = Run {
            program: self,
            arguments: Vec::new(),
            environment: Vec::new(),
            pinned: false,
        };
        bare.and(words)
    }
}

impl Run {
    /// Adds arguments, and environment variables, which are the words that start with a capital.
    pub fn and(mut self, words: &str) -> Self {
        for word in words.split_whitespace() {
            match word
                .split_once('=')
                .filter(|_| word.starts_with(char::is_uppercase))
            {
                Some((name, value)) => self.environment.push((name.into(), value.into())),
                None => self.arguments.push(word.into()),
            }
        }
        self
    }
}

impl fmt::Display for Run {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (name, value) in &self.environment {
            write!(f, "{name}={value} ")?;
        }
        write!(f, "{} {}", self.program.name(), self.arguments.join(" "))
    }
}

impl Program {
    pub fn name(self) -> &'static str {
        match self {
            Self::Ours => "ours",
            Self::Baseline => "baseline",
            Self::Socket => "socket",
            Self::Instructions => "instructions",
            Self::C => "c-peer",
            Self::Nvidia => "nvidia",
            Self::Perftest => "ucx_perftest",
        }
    }
}

impl Group {
    pub fn new(name: &str, work: &str, unit: &'static str, rounds: usize) -> Self {
        Self {
            name: name.into(),
            work: work.into(),
            unit,
            scale: 1.0,
            rounds,
            in_turns: false,
            contenders: Vec::new(),
            rows: Vec::new(),
        }
    }

    pub fn run(mut self, label: &'static str, run: Run) -> Self {
        self.contenders.push((label, run));
        self
    }

    pub fn in_turns(mut self) -> Self {
        self.in_turns = true;
        self
    }

    /// Pins the contenders so far. It suits those with one busy thread a process.
    pub fn pinned(mut self) -> Self {
        for (_, run) in &mut self.contenders {
            run.pinned = true;
        }
        self
    }

    /// Adds a target, whose title is the group's work and the contender `ours`.
    pub fn row(mut self, ours: &'static str, peers: &[&'static str], target: Target) -> Self {
        // A label's settings follow a comma, and which of them is the best shows only in the run.
        let peer = peers[0].split(',').next().unwrap_or_default();
        self.rows.push(Row {
            name: match self.rows.iter().any(|row| row.ours == ours) {
                true => format!("{}/{ours}, against {peer}", self.name),
                false => format!("{}/{ours}", self.name),
            },
            title: format!("{}: {ours}", self.work),
            ours,
            variants: Vec::new(),
            peers: peers.into(),
            target,
        });
        self
    }

    /// Lets the last row take the fastest of our settings, as it does of the peers'.
    pub fn or(mut self, variants: &[&'static str]) -> Self {
        self.rows.last_mut().expect("it has a row").variants = variants.into();
        self
    }

    /// Gives the last row another title.
    pub fn titled(mut self, title: &str) -> Self {
        self.rows.last_mut().expect("it has a row").title = title.into();
        self
    }

    pub fn more_is_better(&self) -> bool {
        self.unit.ends_with("/s")
    }
}

impl Target {
    pub fn bound(self) -> f64 {
        let (Self::Faster(bound) | Self::AtMost(bound) | Self::Under(bound)) = self;
        bound
    }

    /// What the bound applies to, and from which side.
    pub fn rule(self) -> &'static str {
        match self {
            Self::Faster(_) => "ratio >= target",
            Self::AtMost(_) => "ratio <= target",
            Self::Under(_) => "ours < target",
        }
    }

    pub fn describe(self, unit: &str) -> String {
        match self {
            Self::Faster(bound) => format!("at least {bound}×"),
            Self::AtMost(bound) => format!("at most {bound}×"),
            Self::Under(bound) => format!("under {bound} {unit}"),
        }
    }
}
