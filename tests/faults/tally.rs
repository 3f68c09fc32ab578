//! What came of a case, and of a run.

use std::collections::BTreeMap;
use std::fmt;

use crate::case::Case;
use crate::finding::Class;
use crate::limits;

#[derive(Debug, Default, PartialEq)]
pub struct Outcome {
    pub verdict: Verdict,
    /// The initiator was posting an operation, or waiting for one, when the fault fell.
    pub in_flight: bool,
    /// An operation ended in an error.
    pub failed: bool,
    /// A short heartbeat ended the bystander's connection.
    pub relinked: bool,
    /// The longest that the survivor saw a result after its deadline, in microseconds.
    pub lateness: u64,
}

#[derive(Debug, Default, PartialEq)]
pub enum Verdict {
    #[default]
    Passed,
    /// The library aborted the owner, in one of the `limits`.
    Limit,
    Skipped(String),
    Failed(Class, String),
}

#[derive(Default)]
pub struct Tally {
    pub cases: Vec<(Case, Outcome)>,
    /// The shutdowns that failed, each with its stage's last case.
    pub endings: Vec<(Case, Outcome)>,
}

impl Outcome {
    pub fn parse(text: &str) -> Self {
        let fields: Vec<&str> = text.splitn(6, '|').collect();
        Self {
            in_flight: fields[0] == "true",
            failed: fields[1] == "true",
            relinked: fields[2] == "true",
            lateness: fields[3].parse().unwrap(),
            verdict: match fields[4] {
                "passed" => Verdict::Passed,
                "limit" => Verdict::Limit,
                "skipped" => Verdict::Skipped(fields[5].into()),
                class => Verdict::Failed(Class::parse(class).unwrap(), fields[5].into()),
            },
        }
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (word, text) = match &self.verdict {
            Verdict::Passed => ("passed", ""),
            Verdict::Limit => ("limit", ""),
            Verdict::Skipped(why) => ("skipped", why.as_str()),
            Verdict::Failed(class, text) => (class.word(), text.as_str()),
        };
        let Self {
            in_flight,
            failed,
            relinked,
            lateness,
            ..
        } = self;
        write!(
            f,
            "{in_flight}|{failed}|{relinked}|{lateness}|{word}|{text}"
        )
    }
}

impl Tally {
    pub fn findings(&self) -> impl Iterator<Item = Class> {
        self.cases
            .iter()
            .chain(&self.endings)
            .filter_map(|(_, outcome)| match outcome.verdict {
                Verdict::Failed(class, _) => Some(class),
                _ => None,
            })
    }

    fn ran(&self) -> impl Iterator<Item = &(Case, Outcome)> {
        self.cases
            .iter()
            .filter(|(_, outcome)| !matches!(outcome.verdict, Verdict::Skipped(_)))
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut rows: BTreeMap<(u8, &str), [usize; 5]> = BTreeMap::new();
        for (case, outcome) in self.ran() {
            let names = match limits::of(case) {
                Some(limit) => vec![(5, limit.name)],
                None => vec![
                    (0, case.setting.route.word()),
                    (1, case.traffic.word()),
                    (2, case.fault.word()),
                    (3, case.setting.progress.word()),
                    (4, "all but the known limits"),
                ],
            };
            let failed = matches!(outcome.verdict, Verdict::Failed(..));
            let counts = [
                true,
                outcome.in_flight,
                outcome.failed,
                failed,
                outcome.verdict == Verdict::Limit,
            ];
            for name in names {
                for (sum, count) in rows.entry(name).or_default().iter_mut().zip(counts) {
                    *sum += usize::from(count);
                }
            }
        }
        write!(
            f,
            "{:26} faults  in flight  with errors  findings  native aborts",
            ""
        )?;
        let mut last = None;
        for ((section, name), [faults, in_flight, errors, findings, aborts]) in rows {
            if last.replace(section) != Some(section) {
                writeln!(f)?;
            }
            writeln!(
                f,
                "{name:26} {faults:6} {in_flight:10} {errors:12} {findings:9} {aborts:14}"
            )?;
        }
        let count = |class: &Class| {
            format!(
                "{} {}",
                self.findings().filter(|each| each == class).count(),
                class.word()
            )
        };
        writeln!(
            f,
            "\n{}",
            Class::ALL.iter().map(count).collect::<Vec<_>>().join(", ")
        )?;
        let early = self.ran().filter(|(case, _)| case.details().early).count();
        let relinked = self.ran().filter(|(_, outcome)| outcome.relinked).count();
        let lateness = self
            .ran()
            .map(|(_, outcome)| outcome.lateness)
            .max()
            .unwrap_or(0);
        writeln!(
            f,
            "{early} faults were aimed at connecting, and {} cases skipped",
            self.cases.len() - self.ran().count()
        )?;
        writeln!(
            f,
            "a short heartbeat ended the bystander's connection {relinked} times"
        )?;
        write!(
            f,
            "the latest result came {} ms after its deadline",
            lateness / 1000
        )
    }
}
