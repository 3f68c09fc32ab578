//! Starts one contender's two processes, and reads its figure.

use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::{env, mem};

use xferguard_benches::Result;
use xferguard_benches::gauge::quantile;

use crate::perftest;
use crate::plan::{Program, Run};

/// A process that takes longer is ended by its alarm.
const LIMIT_SECONDS: u32 = 60;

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
    pub fn find() -> Result<Self> {
        let folder = |file: &Path| file.parent().map(Path::to_owned).ok_or("no folder");
        let cores = allowed_cores()?;
        if cores.len() < 2 {
            return Err("the benchmark needs two cores".into());
        }
        Ok(Self {
            folder: folder(&env::current_exe()?)?,
            ucx: folder(ucx::library()?.path())?,
            nixl: folder(nixl::library()?.path())?,
            cores,
        })
    }

    /// The median of one run's samples.
    pub fn measure(&self, run: &Run) -> Result<f64> {
        let (mut owner, mut initiator) = (self.command(run, 0), self.command(run, 1));
        if run.program == Program::Perftest {
            return perftest::measure(owner, initiator);
        }
        let (left, right) = UnixStream::pair()?;
        owner.arg("role=owner").stdin(OwnedFd::from(left));
        initiator.arg("role=initiator").stdin(OwnedFd::from(right));
        let (owner, initiator) = (Process::start(owner)?, Process::start(initiator)?);
        let output = initiator.finish()?;
        owner.finish()?;
        let samples = output
            .lines()
            .map(str::parse)
            .collect::<std::result::Result<Vec<f64>, _>>();
        match samples {
            Ok(samples) if !samples.is_empty() => Ok(quantile(&samples, 0.5)),
            _ => Err(format!("it printed {output:?}").into()),
        }
    }

    fn command(&self, run: &Run, side: usize) -> Command {
        let name = run.program.name();
        let (program, libraries) = match run.program {
            Program::Ours => (self.folder.join(name), None),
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
            .envs(libraries.map(|folder| ("LD_LIBRARY_PATH", folder)))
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
        let core = run.pinned.then_some(self.cores[side]);
        // SAFETY: `confine` makes only system calls, which is allowed between fork and exec.
        unsafe { command.pre_exec(move || confine(core)) };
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

    pub fn has_ended(&mut self) -> Result<bool> {
        Ok(self.0.try_wait()?.is_some())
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

fn confine(core: Option<usize>) -> io::Result<()> {
    // SAFETY: as in `allowed_cores`, which `core` came from. The other calls take no pointer.
    unsafe {
        libc::alarm(LIMIT_SECONDS);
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
