//! Turns figures into verdicts, and prints them.

use std::fmt::Write;

use serde_json::{Value, json};
use xferguard_benches::gauge::quantile;

use crate::plan::{Group, Row, Target};

pub struct Measured {
    pub group: Group,
    /// For each contender, its figure in each round that it took part in.
    pub figures: Vec<Vec<Option<f64>>>,
}

/// One contender over all rounds.
#[derive(Clone, Copy)]
pub struct Figure {
    pub label: &'static str,
    pub median: f64,
    pub least: f64,
    pub most: f64,
}

pub struct Verdict<'a> {
    pub group: &'a Group,
    pub row: &'a Row,
    pub ours: Figure,
    pub peer: Figure,
    pub ratio: f64,
    pub met: bool,
}

impl Measured {
    fn contenders(&self) -> impl Iterator<Item = Figure> {
        (self.group.contenders.iter()).map(|&(label, _)| self.figure(label, label))
    }

    /// Over the rounds in which `other` was measured too.
    fn figure(&self, label: &'static str, other: &str) -> Figure {
        let [own, others] = [label, other].map(|label| {
            let index = (self.group.contenders.iter()).position(|each| each.0 == label);
            &self.figures[index.expect("a row names contenders of its group")]
        });
        let rounds = own.iter().zip(others);
        let rounds: Vec<_> = rounds.filter_map(|(own, other)| other.and(*own)).collect();
        Figure {
            label,
            median: quantile(&rounds, 0.5),
            least: quantile(&rounds, 0.0),
            most: quantile(&rounds, 1.0),
        }
    }

    pub fn verdicts(&self) -> impl Iterator<Item = Verdict<'_>> {
        let speed_up = |(ours, peer): &(Figure, Figure)| match self.group.more_is_better() {
            true => ours.median / peer.median,
            false => peer.median / ours.median,
        };
        self.group.rows.iter().map(move |row| {
            let order = |a: &_, b: &_| speed_up(a).total_cmp(&speed_up(b));
            let against_best_peer = |&ours: &&'static str| {
                let pair = |peer: &&'static str| (self.figure(ours, peer), self.figure(peer, ours));
                row.peers.iter().map(pair).min_by(order)
            };
            let ours = [&row.ours].into_iter().chain(&row.variants);
            let best = ours.filter_map(against_best_peer).max_by(order);
            let pair @ (ours, peer) = best.expect("a row has a peer");
            let ratio = match row.target {
                Target::Faster(_) => speed_up(&pair),
                _ => ours.median / peer.median,
            };
            let met = match row.target {
                Target::Faster(bound) => ratio >= bound,
                Target::AtMost(bound) => ratio <= bound,
                Target::Under(bound) => ours.median < bound,
            };
            Verdict {
                group: &self.group,
                row,
                ours,
                peer,
                ratio,
                met,
            }
        })
    }
}

impl Figure {
    fn spread(&self) -> String {
        format!("{}–{}", rounded(self.least), rounded(self.most))
    }
}

/// Three significant digits.
pub fn rounded(value: f64) -> String {
    let decimals = (2.0 - value.abs().log10().floor()).clamp(0.0, 4.0);
    format!("{value:.*}", decimals as usize)
}

pub fn text(measured: &Measured) -> String {
    let Group {
        name, work, unit, ..
    } = &measured.group;
    let mut text = format!("{name}: {work}\n");
    for figure in measured.contenders() {
        let (label, median, spread) = (figure.label, rounded(figure.median), figure.spread());
        _ = writeln!(text, "    {label:<34} {median:>8} {unit:<4} ({spread})");
    }
    for Verdict {
        row,
        ours,
        peer,
        ratio,
        met,
        ..
    } in measured.verdicts()
    {
        let (word, target) = (
            if met { "met   " } else { "MISSED" },
            row.target.describe(unit),
        );
        let (ours, ratio, peer) = (ours.label, rounded(ratio), peer.label);
        _ = writeln!(
            text,
            "  {word} {ratio}× for [{ours}] against [{peer}]; target {target}"
        );
    }
    text
}

pub fn summary(results: &[Measured]) -> String {
    let verdicts = || results.iter().flat_map(Measured::verdicts);
    let (met, all) = (
        verdicts().filter(|each| each.met).count(),
        verdicts().count(),
    );
    let missed = verdicts().filter(|each| !each.met);
    missed.fold(format!("{met} of {all} targets met"), |text, verdict| {
        format!("{text}\n  missed: {}", verdict.row.name)
    })
}

pub fn json(results: &[Measured]) -> Value {
    let objects = results.iter().flat_map(|measured| {
        measured.verdicts().map(|verdict| {
            let contenders = measured.contenders().map(|each| {
                json!({"name": each.label, "median": each.median, "min": each.least, "max": each.most})
            });
            json!({
                "name": verdict.row.name,
                "ours": verdict.ours.median,
                "peer": verdict.peer.median,
                "unit": verdict.group.unit,
                "ratio": verdict.ratio,
                "target": verdict.row.target.bound(),
                "met": verdict.met,
                "rule": verdict.row.target.rule(),
                "peer_name": verdict.peer.label,
                "contenders": contenders.collect::<Value>(),
            })
        })
    });
    objects.collect()
}

/// The verdicts, gathered by title, each title's lowest ratio first.
pub fn lines(results: &[Measured]) -> Vec<Vec<Verdict<'_>>> {
    let mut lines: Vec<Vec<Verdict<'_>>> = Vec::new();
    for verdict in results.iter().flat_map(Measured::verdicts) {
        match (lines.iter_mut()).find(|line| line[0].row.title == verdict.row.title) {
            Some(line) => line.push(verdict),
            None => lines.push(vec![verdict]),
        }
    }
    for line in &mut lines {
        line.sort_by(|a, b| a.ratio.total_cmp(&b.ratio));
    }
    lines
}

pub fn markdown(results: &[Measured]) -> String {
    let mut text = String::from("| Work | Ours | Against | Ratio | Target | Met |\n");
    text += "|---|--:|---|--:|---|---|\n";
    for line in lines(results) {
        let (it, last) = (&line[0], &line[line.len() - 1]);
        let (title, unit) = (&it.row.title, it.group.unit);
        let [ours, theirs, ratio] = [it.ours.median, it.peer.median, it.ratio].map(rounded);
        let peer = it.peer.label;
        let figures = match line.len() {
            1 if peer == it.ours.label => format!("{ours} {unit} | |"),
            1 => format!("{ours} {unit} | {peer}: {theirs} {unit} | {ratio}×"),
            _ => format!(
                "| {} | {ratio} to {}×",
                it.row.peers[0],
                rounded(last.ratio)
            ),
        };
        let met = match (line.iter().filter(|each| each.met).count(), line.len()) {
            (met, all) if met == all => "yes".to_owned(),
            (_, 1) => "**no**".to_owned(),
            (met, all) => format!("**{met} of {all}**"),
        };
        let target = it.row.target.describe(unit);
        _ = writeln!(text, "| {title} | {figures} | {target} | {met} |");
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::Program;

    fn judge(unit: &'static str, target: Target) -> (f64, &'static str, bool) {
        judge_with([Some(4.0); 3], unit, target)
    }

    fn judge_with(
        low: [Option<f64>; 3],
        unit: &'static str,
        target: Target,
    ) -> (f64, &'static str, bool) {
        let group = ["ours", "low", "high"]
            .into_iter()
            .fold(Group::new("group", "", unit, 3), |group, label| {
                group.run(label, Program::C.with(""))
            })
            .row("ours", &["low", "high"], target);
        let figures = [[9.0, 1.0, 2.0].map(Some), low, [Some(8.0); 3]]
            .map(Vec::from)
            .into();
        let measured = Measured { group, figures };
        let verdict = measured.verdicts().next().unwrap();
        (verdict.ratio, verdict.peer.label, verdict.met)
    }

    #[test]
    fn a_row_is_held_against_the_best_peer_in_the_direction_of_its_unit() {
        assert_eq!(judge("ms", Target::Faster(2.0)), (2.0, "low", true));
        assert_eq!(judge("GB/s", Target::Faster(0.97)), (0.25, "high", false));
        assert_eq!(judge("ms", Target::AtMost(0.4)), (0.5, "low", false));
        assert_eq!(judge("%", Target::Under(2.0)), (0.5, "low", false));
    }

    #[test]
    fn rows_with_one_title_share_a_line_that_counts_their_misses() {
        let results = [4.0, 1.0].map(|ours| Measured {
            group: Group::new("group", "work", "ms", 1)
                .run("ours", Program::Ours.with(""))
                .run("C", Program::C.with(""))
                .row("ours", &["C"], Target::Faster(1.0)),
            figures: vec![vec![Some(ours)], vec![Some(2.0)]],
        });
        let line = "| work: ours | | C | 0.500 to 2.00× | at least 1× | **1 of 2** |";
        assert_eq!(
            markdown(&results).lines().skip(2).collect::<Vec<_>>(),
            [line]
        );
    }

    #[test]
    fn a_peer_is_compared_only_in_the_rounds_that_it_ran() {
        let verdict = judge_with([Some(4.5), None, None], "ms", Target::Faster(1.0));
        assert_eq!(verdict, (0.5, "low", false));
    }
}
