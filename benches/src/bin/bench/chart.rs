//! Draws how many times as fast as its peer each row is, on a logarithmic axis.

use std::fmt::Write;

use crate::plan::Target;
use crate::report::{Measured, Verdict, rounded};

const WIDTH: f64 = 860.0;
const LINE: f64 = 20.0;
const TOP: f64 = 72.0;
/// Where a ratio of 1 lies, and how far a doubling moves from there.
const EVEN: f64 = 380.0;
const DOUBLING: f64 = 84.0;
const TICKS: [f64; 8] = [0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 16.0, 32.0];

pub fn draw(results: &[Measured]) -> String {
    let verdicts = results.iter().flat_map(Measured::verdicts);
    let bars: Vec<_> = verdicts
        .filter_map(|each| Some((speed_ups(&each)?, each)))
        .collect();
    let bottom = TOP + LINE * bars.len() as f64;
    let mut svg = format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {}" font-family="sans-serif" font-size="12">
<rect width="100%" height="100%" fill="#fff"/>
<text x="12" y="22" font-size="15" font-weight="bold">Times as fast as the peer</text>
<text x="12" y="42" fill="#555">A black mark is the target. Blue meets it and orange does not. Bars stop at the ends of the axis.</text>
"##,
        bottom + 12.0
    );
    for tick in TICKS {
        let (x, colour) = (position(tick), if tick == 1.0 { "#777" } else { "#ddd" });
        _ = writeln!(svg, r#"<path d="M{x} {TOP}V{bottom}" stroke="{colour}"/>"#);
        _ = writeln!(
            svg,
            r#"<text x="{x}" y="{}" text-anchor="middle">{tick}×</text>"#,
            TOP - 6.0
        );
    }
    for (index, ((reached, target), verdict)) in bars.iter().enumerate() {
        let (y, end, mark) = (
            TOP + LINE * index as f64,
            position(*reached),
            position(*target),
        );
        let (name, colour) = (
            &verdict.row.name,
            if verdict.met { "#2b6cb0" } else { "#dd6b20" },
        );
        let (baseline, after) = (y + 14.0, end.max(mark).max(EVEN) + 6.0);
        _ = writeln!(
            svg,
            r##"<text x="12" y="{baseline}">{name}</text><path d="M{EVEN} {}H{end}" stroke="{colour}" stroke-width="12"/><path d="M{mark} {}v16" stroke="#000" stroke-width="2"/><text x="{after}" y="{baseline}" fill="{colour}">{}×</text>"##,
            y + 10.0,
            y + 2.0,
            rounded(*reached),
        );
    }
    svg + "</svg>\n"
}

/// What a row reached and what it aims at. Growth and absolute limits have no peer to be faster than.
fn speed_ups(verdict: &Verdict<'_>) -> Option<(f64, f64)> {
    match verdict.row.target {
        _ if verdict.group.name.starts_with("growth") => None,
        Target::Faster(bound) => Some((verdict.ratio, bound)),
        Target::AtMost(bound) => Some((verdict.ratio.recip(), bound.recip())),
        Target::Under(_) => None,
    }
}

fn position(ratio: f64) -> f64 {
    (EVEN + ratio.clamp(TICKS[0], TICKS[TICKS.len() - 1]).log2() * DOUBLING).round()
}
