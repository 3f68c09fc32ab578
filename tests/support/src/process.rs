//! A child process that cannot outlive its test.

use std::fs::File;
use std::io;
use std::os::fd::FromRawFd;
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus};
use std::sync::{LazyLock, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use crate::probe::Probe;
use crate::wait::{PATIENCE, TICK, eventually};

/// A child process. It is killed when this is dropped, and when this process dies.
///
/// Its output is collected, and printed on drop, so a failing test shows it.
#[derive(Debug)]
pub struct Process {
    name: String,
    child: Child,
    output: File,
}

impl Process {
    /// Starts `command`, taking over its standard output and error.
    #[track_caller]
    pub fn spawn(name: &str, mut command: Command) -> Self {
        let output = anonymous_file();
        command
            .stdout(output.try_clone().unwrap())
            .stderr(output.try_clone().unwrap());
        let parent = std::process::id();
        // SAFETY: `prepare` makes system calls only, which is allowed after a fork.
        unsafe { command.pre_exec(move || prepare(parent)) };
        match spawn_from_lasting_thread(command) {
            Ok(child) => Self {
                name: name.to_owned(),
                child,
                output,
            },
            Err(error) => panic!("cannot start {name}: {error}"),
        }
    }

    /// The process id.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Measures the process.
    pub fn probe(&self) -> Probe {
        Probe::of(self.id())
    }

    /// What it has written so far, to standard output and error.
    pub fn output(&self) -> String {
        let mut bytes = vec![0; self.output.metadata().unwrap().len() as usize];
        self.output.read_exact_at(&mut bytes, 0).unwrap();
        String::from_utf8_lossy(&bytes).into_owned()
    }

    /// Waits for a whole line of output that contains `marker`, and returns what follows that.
    #[track_caller]
    pub fn wait_for_line(&mut self, marker: &str) -> String {
        let mut rest = None;
        eventually(&format!("{} prints {marker:?}", self.name), || {
            let status = self.status();
            rest = self
                .output()
                .split_once(marker)
                .and_then(|(_, after)| Some(after.split_once('\n')?.0.to_owned()));
            assert!(
                rest.is_some() || status.is_none(),
                "{} ended without printing {marker:?}: {status:?}",
                self.name
            );
            rest.is_some()
        });
        rest.unwrap()
    }

    /// Sends a signal. The process must still be running.
    #[track_caller]
    pub fn signal(&mut self, signal: libc::c_int) {
        assert_eq!(self.status(), None, "{} has already ended", self.name);
        // SAFETY: the child has not been reaped, so the id is still its own.
        assert_eq!(unsafe { libc::kill(self.id() as libc::pid_t, signal) }, 0);
    }

    /// Kills it with SIGKILL and waits until it is gone.
    pub fn kill(&mut self) -> ExitStatus {
        self.child.kill().unwrap();
        self.child.wait().unwrap()
    }

    /// Stops it with SIGSTOP and waits until every thread has stopped.
    #[track_caller]
    pub fn freeze(&mut self) {
        self.signal(libc::SIGSTOP);
        eventually(&format!("{} has stopped", self.name), || {
            self.probe().is_stopped()
        });
    }

    /// Lets a frozen process run again.
    #[track_caller]
    pub fn resume(&mut self) {
        self.signal(libc::SIGCONT);
    }

    /// How it ended, or `None` while it runs.
    pub fn status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().unwrap()
    }

    /// Waits for it to end.
    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        self.wait_within(PATIENCE)
    }

    /// Waits for it to end, for up to `limit`.
    #[track_caller]
    pub fn wait_within(&mut self, limit: Duration) -> ExitStatus {
        let deadline = Instant::now() + limit;
        loop {
            if let Some(status) = self.status() {
                return status;
            }
            assert!(
                Instant::now() < deadline,
                "{} is still running after {limit:?}",
                self.name
            );
            thread::sleep(TICK);
        }
    }

    /// Waits for it to end, and requires exit status 0.
    #[track_caller]
    pub fn join(&mut self) {
        let status = self.wait();
        assert!(status.success(), "{} failed: {status}", self.name);
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let earlier = self.status();
        self.kill();
        for line in self.output().lines() {
            eprintln!("[{}] {line}", self.name);
        }
        if let Some(status) = earlier.filter(|status| !status.success()) {
            eprintln!("[{}] ended with {status}", self.name);
        }
    }
}

fn anonymous_file() -> File {
    // SAFETY: the name is a C string, and the new descriptor has no other owner.
    unsafe {
        let fd = libc::memfd_create(c"output".as_ptr(), libc::MFD_CLOEXEC);
        assert!(fd >= 0, "memfd_create: {}", io::Error::last_os_error());
        libc::fcntl(fd, libc::F_SETFL, libc::O_APPEND);
        File::from_raw_fd(fd)
    }
}

/// The parent-death signal comes when the spawning *thread* ends, so one thread that never ends
/// does all the spawning.
fn spawn_from_lasting_thread(command: Command) -> io::Result<Child> {
    type Request = (Command, mpsc::Sender<io::Result<Child>>);
    static SPAWNER: LazyLock<mpsc::Sender<Request>> = LazyLock::new(|| {
        let (sender, requests) = mpsc::channel::<Request>();
        thread::spawn(move || {
            for (mut command, reply) in requests {
                let child = command.spawn();
                drop(command);
                reply.send(child).unwrap();
            }
        });
        sender
    });
    let (reply, child) = mpsc::channel();
    SPAWNER.send((command, reply)).unwrap();
    child.recv().unwrap()
}

/// Runs between fork and exec.
fn prepare(parent: u32) -> io::Result<()> {
    // SAFETY: plain system calls, with a valid pointer where one is taken.
    unsafe {
        libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
        if libc::getppid() as u32 != parent {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        libc::setrlimit(
            libc::RLIMIT_CORE,
            &libc::rlimit {
                rlim_cur: 0,
                rlim_max: 0,
            },
        );
        // UCX's sockets lack CLOEXEC. A child that held them would hide a close from the far end.
        if libc::syscall(
            libc::SYS_close_range,
            3,
            u32::MAX,
            libc::CLOSE_RANGE_CLOEXEC,
        ) != 0
        {
            for fd in 3..4096 {
                libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC);
            }
        }
    }
    Ok(())
}
