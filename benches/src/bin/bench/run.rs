//! Starts one contender's two processes, and reads its figure.

use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::Duration;
use std::{env, mem};

use xferguard_benches::Result;
use xferguard_benches::gauge::quantile;

use crate::perftest;
use crate::plan::{Program, Run};
use crate::resident::Resident;

/// The longest that a run or a turn may take.
pub const LIMIT: Duration = Duration::from_secs(60);

pub struct Programs {
    folder: PathBuf,
    ucx: PathBuf,
    nixl: PathBuf,
    cores: Vec<usize>,
}

/// A child that does not outlive its measurement.
pub struct Process(Child);

impl Programs {
    /// Every contender gets the libraries that our crates load.
    pub fn find(needs_two_cores: bool) -> Result<Self> {
        let folder = |file: &Path| file.parent().map(Path::to_owned).ok_or("no folder");
        let cores = allowed_cores()?;
        if needs_two_cores && cores.len() < 2 {
            return Err("the benchmark needs two cores".into());
        }
        Ok(Self {
            folder: folder(&env::current_exe()?)?,
            ucx: folder(ucx::library()?.path())?,
            nixl: folder(nixl::library()?.path())?,
            cores,
        })
    }

    /// The median of the samples of one run from start to end.
    pub fn measure(&self, run: &Run) -> Result<f64> {
        if run.program == Program::Perftest {
            let [server, client] = [0, 1].map(|side| self.command(run, side, LIMIT));
            return perftest::measure(server, client);
        }
        if run.program == Program::Instructions {
            let output = Process::start(self.command(run, 0, 5 * LIMIT))?.finish()?;
            let path = run.arguments.join(" ");
            let line = output.lines().find_map(|line| line.strip_prefix(&path));
            let count = line.and_then(|rest| rest.split_whitespace().next());
            return median_of(count.unwrap_or_default());
        }
        let [owner, initiator] = self.start(run, LIMIT, Stdio::piped())?;
        let output = initiator.finish()?;
        owner.finish()?;
        median_of(&output)
    }

    /// Starts a run that takes samples for as long as it is given turns.
    pub fn settle(&self, run: &Run) -> Result<Resident> {
        let (output, theirs) = io::pipe()?;
        Resident::new(self.start(run, Duration::ZERO, theirs.into())?, output)
    }

    fn start(&self, run: &Run, limit: Duration, output: Stdio) -> Result<[Process; 2]> {
        let [mut owner, mut initiator] = [0, 1].map(|side| self.command(run, side, limit));
        let (left, right) = UnixStream::pair()?;
        owner.arg("role=owner").stdin(OwnedFd::from(left));
        initiator.arg("role=initiator").stdin(OwnedFd::from(right));
        initiator.stdout(output);
        Ok([Process::start(owner)?, Process::start(initiator)?])
    }

    /// An alarm ends the process after `limit`, unless that is zero.
    fn command(&self, run: &Run, side: usize, limit: Duration) -> Command {
        let name = run.program.name();
        let (program, libraries) = match run.program {
            Program::Ours | Program::Baseline | Program::Socket | Program::Instructions => {
                (self.folder.join(name), None)
            }
            Program::C => (xferguard::C_PEER.into(), None),
            Program::Nvidia => (self.folder.join(name), Some(&self.nixl)),
            Program::Perftest => (self.ucx.join("../bin").join(name), Some(&self.ucx)),
        };
        let mut command = Command::new(program);
        // A setting left in the caller's shell would tune some contenders and not others.
        for (name, _) in env::vars_os() {
            if name.as_encoded_bytes().starts_with(b"UCX_") && name != "UCX_PREFIX" {
                command.env_remove(name);
            }
        }
        command
            .args(&run.arguments)
            .envs(libraries.map(|folder| {
                // benches/on-verbs gives the wheel a provider there.
                let inherited = env::var("WHEEL_VERBS").map(|more| format!(":{more}"));
                let folders = format!("{}{}", folder.display(), inherited.unwrap_or_default());
                ("LD_LIBRARY_PATH", folders)
            }))
            .envs([
                ("UCX_NET_DEVICES", "lo"),
                ("AWS_EC2_METADATA_DISABLED", "true"),
            ])
            .envs([
                ("UCX_LOG_FILE", "stderr"),
                ("UCX_WARN_UNUSED_ENV_VARS", "n"),
            ])
            .envs(run.environment.iter().cloned())
            .stdout(Stdio::piped());
        let core = run.pinned.then(|| self.cores[side]);
        // SAFETY: `confine` makes only system calls, which is allowed between fork and exec.
        unsafe { command.pre_exec(move || confine(core, limit)) };
        command
    }
}

impl Process {
    /// Consumes the command, which closes this process's copy of the child's socket.
    pub fn start(mut command: Command) -> Result<Self> {
        let child = command.spawn();
        Ok(Self(child.map_err(|error| {
            format!("cannot run {:?}: {error}", command.get_program())
        })?))
    }

    pub fn status(&mut self) -> io::Result<Option<ExitStatus>> {
        self.0.try_wait()
    }

    /// The process must not have been seen to end, since its id could then be another's.
    pub fn signal(&self, signal: libc::c_int) {
        // SAFETY: it takes no pointer.
        unsafe { libc::kill(self.0.id() as _, signal) };
    }

    /// What it printed, if it succeeded.
    pub fn finish(mut self) -> Result<String> {
        let mut output = String::new();
        self.0
            .stdout
            .take()
            .ok_or("no output")?
            .read_to_string(&mut output)?;
        match self.0.wait()? {
            status if status.success() => Ok(output),
            status => Err(format!("a process ended with {status}").into()),
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

/// Of one number a line.
pub fn median_of(output: &str) -> Result<f64> {
    let samples: std::result::Result<Vec<f64>, _> = output.lines().map(str::parse).collect();
    match samples {
        Ok(samples) if !samples.is_empty() => Ok(quantile(&samples, 0.5)),
        _ => Err(format!("it printed {output:?}").into()),
    }
}

fn allowed_cores() -> io::Result<Vec<usize>> {
    // SAFETY: all zeros is an empty set, its size is passed, and every index is inside it.
    unsafe {
        let mut set: libc::cpu_set_t = mem::zeroed();
        if libc::sched_getaffinity(0, size_of_val(&set), &mut set) != 0 {
            return Err(io::Error::last_os_error());
        }
        let cores = 0..libc::CPU_SETSIZE as usize;
        Ok(cores.filter(|&core| libc::CPU_ISSET(core, &set)).collect())
    }
}

fn confine(core: Option<usize>, limit: Duration) -> io::Result<()> {
    // SAFETY: as in `allowed_cores`, which `core` came from. The other calls take no pointer.
    unsafe {
        libc::alarm(limit.as_secs() as _);
        libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
        let Some(core) = core else { return Ok(()) };
        let mut set: libc::cpu_set_t = mem::zeroed();
        libc::CPU_SET(core, &mut set);
        match libc::sched_setaffinity(0, size_of_val(&set), &set) {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }
}
