//! Runs each contender in turn, round after round, and reports medians, spread and ratios.

mod chart;
mod perftest;
mod plan;
mod report;
mod rows;
mod run;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use clap::Parser;
use xferguard_benches::Result;

use plan::Group;
use report::Measured;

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
    /// Print the tables of docs/performance.md instead of text.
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
    if arguments.list {
        for group in &groups {
            println!("{}", group.name);
            for (label, run) in &group.contenders {
                println!("  {label}: {run}");
            }
        }
        return Ok(());
    }

    let programs = run::Programs::find()?;
    let mut results = Vec::new();
    for group in groups {
        let started = Instant::now();
        let measured = measure(&programs, group, arguments.effort.into())?;
        if arguments.json || arguments.markdown {
            eprintln!(
                "measured {} in {:.0?}",
                measured.group.name,
                started.elapsed()
            );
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
    let count = group.contenders.len();
    let mut figures = vec![Vec::new(); count];
    for round in 0..group.rounds * effort {
        // Each round starts one further on, so that no contender always goes first.
        for index in (0..count).map(|index| (index + round) % count) {
            let (label, run) = &group.contenders[index];
            let figure = programs.measure(run);
            let figure =
                figure.map_err(|error| format!("{}, {label} ({run}): {error}", group.name))?;
            figures[index].push(figure * group.scale);
        }
    }
    Ok(Measured { group, figures })
}
