//! Runs each contender in turn, round after round, and reports medians, spread and ratios.

mod chart;
mod perftest;
mod plan;
mod report;
mod resident;
mod rows;
mod run;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use xferguard_benches::Result;

use plan::{Group, Program};
use report::Measured;
use resident::Resident;

/// `ucx_perftest` cannot take turns, so it runs from start to end once in this many rounds.
const ROUNDS_TO_A_RUN: usize = 5;

/// Measures the crates against plain C and NVIDIA's bindings. A missed target is reported and is
/// no failure; wrong data or a failed process is.
#[derive(Parser)]
#[command(name = "scripts/bench")]
struct Arguments {
    /// Measure only the groups whose name contains one of these.
    filters: Vec<String>,
    /// Print a list of objects, one for each target, instead of text.
    #[arg(long, conflicts_with = "markdown")]
    json: bool,
    /// Print the table of docs/performance.md instead of text.
    #[arg(long)]
    markdown: bool,
    /// Draw the chart into this SVG file.
    #[arg(long, value_name = "FILE")]
    chart: Option<PathBuf>,
    /// Run each contender this many times as often.
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..))]
    effort: u8,
    /// Print each contender's command, and measure nothing.
    #[arg(long)]
    list: bool,
}

fn main() -> ExitCode {
    match benchmark(&Arguments::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("bench: {error}");
            ExitCode::FAILURE
        }
    }
}

fn benchmark(arguments: &Arguments) -> Result {
    let mut groups = rows::all();
    let filters = &arguments.filters;
    let matches = |group: &Group, filter: &String| group.name.contains(filter);
    if let Some(unknown) =
        (filters.iter()).find(|filter| !groups.iter().any(|group| matches(group, filter)))
    {
        return Err(format!("no group's name contains {unknown:?}; see --list").into());
    }
    groups
        .retain(|group| filters.is_empty() || filters.iter().any(|filter| matches(group, filter)));
    groups.retain(|group| {
        !group.name.contains("verbs") || filters.iter().any(|it| it.contains("verbs"))
    });
    if arguments.list {
        for group in &groups {
            println!("{}", group.name);
            for (label, run) in &group.contenders {
                println!("  {label}: {run}");
            }
        }
        return Ok(());
    }

    // A guest with Soft-RoCE has one core.
    let programs = run::Programs::find(groups.iter().any(|it| !it.name.contains("verbs")))?;
    let mut results = Vec::new();
    for group in groups {
        let measured = measure(&programs, group, arguments.effort.into())?;
        if arguments.json || arguments.markdown {
            eprintln!("{}", report::text(&measured));
        } else {
            println!("{}", report::text(&measured));
        }
        results.push(measured);
    }
    if let Some(file) = &arguments.chart {
        std::fs::write(file, chart::draw(&results))
            .map_err(|error| format!("cannot write {}: {error}", file.display()))?;
    }
    if arguments.json {
        println!("{:#}", report::json(&results));
    } else if arguments.markdown {
        print!("{}", report::markdown(&results));
    } else {
        println!("{}", report::summary(&results));
    }
    Ok(())
}

fn measure(programs: &run::Programs, group: Group, effort: usize) -> Result<Measured> {
    let blame = |index: usize| {
        let (name, (label, run)) = (&group.name, &group.contenders[index]);
        move |error| format!("{name}, {label} ({run}): {error}")
    };
    let count = group.contenders.len();
    let mut residents = Vec::new();
    for (index, (_, run)) in group.contenders.iter().enumerate() {
        let resident = (group.in_turns && run.program != Program::Perftest)
            .then(|| programs.settle(run).map_err(blame(index)));
        residents.push(resident.transpose()?);
    }
    let mut figures = vec![Vec::new(); count];
    for round in 0..group.rounds * effort {
        // Each round starts one further on, so that no contender always goes first. But a whole run
        // takes long, so it comes before the turns that it is compared with.
        let mut order: Vec<_> = (0..count).map(|index| (index + round) % count).collect();
        order.sort_by_key(|&index| residents[index].is_some());
        for index in order {
            let figure = match &mut residents[index] {
                Some(resident) => Some(resident.turn()),
                None if group.in_turns && round % ROUNDS_TO_A_RUN != 0 => None,
                None => Some(programs.measure(&group.contenders[index].1)),
            };
            let figure = figure.transpose().map_err(blame(index))?;
            figures[index].push(figure.map(|figure| figure * group.scale));
        }
    }
    // A program checks a sample's data before it takes the next.
    for (index, resident) in residents.iter_mut().enumerate() {
        let last = resident.as_mut().map(Resident::turn);
        last.transpose().map_err(blame(index))?;
    }
    Ok(Measured { group, figures })
}
