//! Starts, kills and restarts the processes, and accounts for every request.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::{Duration, Instant};

use crate::hosts::Host;
use crate::{Args, PATIENCE, Result};

const PREFILLS: usize = 2;
const DECODES: usize = 6;

struct Process {
    host: Host,
    role: Vec<String>,
    child: Child,
    lines: Receiver<String>,
    /// Requests of this life that have not ended.
    open: usize,
}

/// How many requests ended in each way.
type Tally = BTreeMap<String, usize>;

pub fn run(args: &Args) -> Result {
    let count = PREFILLS + DECODES;
    let hosts = if args.namespaces {
        Host::namespaces(count)?
    } else {
        (0..count).map(|_| Host::loopback()).collect()
    };
    let (mut processes, mut addrs, mut tally) = (Vec::new(), Vec::new(), Tally::new());
    for (index, host) in hosts.into_iter().enumerate() {
        if index < PREFILLS {
            let role = vec![
                "prefill".into(),
                format!("prefill-{index}"),
                format!("{}:0", host.ip),
            ];
            let mut prefill = Process::start(args, host, role)?;
            // It comes back on the same port.
            prefill.role[2] = prefill.wait_for("listening ", &mut tally)?;
            addrs.push(prefill.role[2].clone());
            processes.push(prefill);
        } else {
            let role = ["decode".into(), format!("decode-{}", index - PREFILLS)];
            processes.push(Process::start(args, host, [&role[..], &addrs].concat())?);
        }
    }

    let mut random = fastrand::Rng::with_seed(args.seed);
    for kill in 0..args.kills {
        let victim = if kill % 2 == 0 {
            random.usize(..PREFILLS)
        } else {
            random.usize(PREFILLS..count)
        };
        wait_until_all_work(&mut processes, &mut tally)?;
        thread::sleep(Duration::from_millis(random.u64(..200)));
        println!("killing {}", processes[victim].role[1]);
        processes[victim].restart(args, &mut tally)?;
    }
    wait_until_all_work(&mut processes, &mut tally)?;

    let (prefills, decodes) = processes.split_at_mut(PREFILLS);
    for group in [decodes, prefills] {
        group
            .iter_mut()
            .for_each(|process| drop(process.child.stdin.take()));
        group
            .iter_mut()
            .try_for_each(|process| process.finish(&mut tally))?;
    }
    tally
        .iter()
        .for_each(|(outcome, requests)| println!("{requests:>6} {outcome}"));
    println!("every request is accounted for and every block is free");
    Ok(())
}

/// Waits until every decode process has, from now, verified a request from every prefill process.
fn wait_until_all_work(processes: &mut [Process], tally: &mut Tally) -> Result {
    for decode in &mut processes[PREFILLS..] {
        while let Ok(line) = decode.lines.try_recv() {
            decode.count(&line, tally);
        }
        for prefill in 0..PREFILLS {
            decode.wait_for(&format!("verified prefill-{prefill}"), tally)?;
        }
    }
    Ok(())
}

impl Process {
    fn start(args: &Args, host: Host, role: Vec<String>) -> Result<Self> {
        let (child, lines) = spawn(args, &host, &role)?;
        Ok(Self {
            host,
            role,
            child,
            lines,
            open: 0,
        })
    }

    fn restart(&mut self, args: &Args, tally: &mut Tally) -> Result {
        if let Some(status) = self.child.try_wait()? {
            return Err(format!("{} died by itself: {status}", self.role[1]).into());
        }
        self.child.kill()?;
        self.child.wait()?;
        while let Ok(line) = self.lines.recv() {
            self.count(&line, tally);
        }
        if self.open > 0 {
            *tally
                .entry("killed with their own process".into())
                .or_default() += std::mem::take(&mut self.open);
        }
        (self.child, self.lines) = spawn(args, &self.host, &self.role)?;
        Ok(())
    }

    fn finish(&mut self, tally: &mut Tally) -> Result {
        self.wait_for("free", tally)?;
        let status = self.child.wait()?;
        if !status.success() || self.open > 0 {
            return Err(format!(
                "{} ended with {status} and {} open requests",
                self.role[1], self.open
            )
            .into());
        }
        Ok(())
    }

    /// Returns the rest of the next line that starts with `prefix`.
    fn wait_for(&mut self, prefix: &str, tally: &mut Tally) -> Result<String> {
        let deadline = Instant::now() + 16 * PATIENCE;
        while Instant::now() < deadline {
            let Ok(line) = self.lines.recv_timeout(deadline - Instant::now()) else {
                break;
            };
            self.count(&line, tally);
            if let Some(rest) = line.strip_prefix(prefix) {
                return Ok(rest.into());
            }
        }
        Err(format!(
            "{} did not say {prefix:?}; exit status {:?}, so far {tally:?}",
            self.role[1],
            self.child.try_wait()?
        )
        .into())
    }

    fn count(&mut self, line: &str, tally: &mut Tally) {
        let outcome = match line.split(' ').next() {
            Some("started") => return self.open += 1,
            Some("verified") => "verified",
            Some("failed") => line,
            _ => return,
        };
        self.open -= 1;
        *tally.entry(outcome.into()).or_default() += 1;
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

fn spawn(args: &Args, host: &Host, role: &[String]) -> Result<(Child, Receiver<String>)> {
    let mut command = host.command()?;
    command
        .args(["--engine", &args.engine])
        .args(role)
        .env("AWS_EC2_METADATA_DISABLED", "true");
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()?;
    let (output, (sender, lines)) = (child.stdout.take().ok_or("no output")?, mpsc::channel());
    thread::spawn(move || {
        BufReader::new(output)
            .lines()
            .map_while(|line| line.ok())
            .try_for_each(|line| sender.send(line))
    });
    Ok((child, lines))
}
