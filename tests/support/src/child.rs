//! Runs a function of this executable in a new process.
//!
//! The parent passes the function's distance from a fixed point of the executable. A constructor
//! in the child calls it before `main`, so the test harness never starts there.

use std::ops::{Deref, DerefMut};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{self, Command, ExitStatus, Stdio};
use std::time::Duration;
use std::{env, fs, io, mem, panic};

use crate::channel::Channel;
use crate::network::on_verbs;
use crate::process::Process;
use crate::tools::skip;
use crate::wait::PATIENCE;

/// Environment variables that a child gets on top of this process's.
pub type Env<'a> = &'a [(&'a str, &'a str)];

const ENTRY: &str = "SUPPORT_CHILD_ENTRY";
const NAMESPACE_REFUSED: i32 = 77;

/// Runs `body` in a new process, which exits with 0 when it returns and 101 if it panics.
#[track_caller]
pub fn peer(name: &str, env: Env, body: fn(Channel)) -> Peer {
    let (ours, theirs) = UnixStream::pair().unwrap();
    let process = start(
        name,
        env,
        "peer",
        body as *const (),
        OwnedFd::from(theirs).into(),
    );
    Peer {
        process,
        channel: Channel::new(ours, name),
    }
}

/// Runs `body` in a process of its own and requires exit status 0. It gets three times
/// [`PATIENCE`], so that a wait inside it fails first and says what it waited for.
#[track_caller]
pub fn isolated(env: Env, body: fn()) {
    let status = run("isolated", env, body);
    assert!(
        status.success(),
        "the isolated test failed with {env:?}: {status}"
    );
}

/// [`isolated`], for a test that is about TCP or loopback. It is [skipped](skip) on verbs.
#[track_caller]
pub fn on_loopback(env: Env, body: fn()) {
    if on_verbs() {
        return skip("it is about TCP or loopback");
    }
    isolated(env, body);
}

/// [`isolated`], as root of a new user and network namespace that has only `lo`, as under
/// `unshare -rn`. Where the kernel refuses, the test is [skipped](skip), or fails if `CI` is set.
#[track_caller]
pub fn in_network_namespace(env: Env, body: fn()) {
    if on_verbs() {
        return skip("it is about a network of its own");
    }
    let status = run("namespace", env, body);
    if status.code() == Some(NAMESPACE_REFUSED) && env::var_os("CI").is_none() {
        return skip("this user may not make a network namespace");
    }
    assert!(
        status.success(),
        "the test in a namespace failed with {env:?}: {status}"
    );
}

/// A process made by [`peer`], and the channel to it. It dereferences to [`Process`].
#[derive(Debug)]
pub struct Peer {
    process: Process,
    channel: Channel,
}

impl Peer {
    /// See [`Channel::send`].
    #[track_caller]
    pub fn send(&self, message: impl AsRef<[u8]>) {
        self.channel.send(message);
    }

    /// See [`Channel::recv`].
    #[track_caller]
    pub fn recv(&self) -> Vec<u8> {
        self.channel.recv()
    }

    /// See [`Channel::recv_string`].
    #[track_caller]
    pub fn recv_string(&self) -> String {
        self.channel.recv_string()
    }

    /// See [`Channel::expect`].
    #[track_caller]
    pub fn expect(&self, message: &str) {
        self.channel.expect(message);
    }

    /// See [`Channel::recv_async`].
    pub async fn recv_async(&self) -> Vec<u8> {
        self.channel.recv_async().await
    }

    /// See [`Channel::recv_timeout`].
    pub fn recv_timeout(&self, limit: Duration) -> io::Result<Vec<u8>> {
        self.channel.recv_timeout(limit)
    }
}

impl Deref for Peer {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}

impl DerefMut for Peer {
    fn deref_mut(&mut self) -> &mut Process {
        &mut self.process
    }
}

#[track_caller]
fn run(kind: &str, env: Env, body: fn()) -> ExitStatus {
    start(kind, env, kind, body as *const (), Stdio::null()).wait_within(3 * PATIENCE)
}

#[track_caller]
fn start(name: &str, env: Env, kind: &str, body: *const (), stdin: Stdio) -> Process {
    // This names the running image even if a build has replaced the file.
    let mut command = Command::new("/proc/self/exe");
    let offset = body.addr().wrapping_sub(origin().addr());
    command
        .envs(env.iter().copied())
        .env(ENTRY, format!("{kind} {offset}"))
        .stdin(stdin);
    Process::spawn(name, command)
}

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = divert;

fn origin() -> *const () {
    (&raw const CONSTRUCTOR).cast()
}

extern "C" fn divert() {
    let Ok(entry) = env::var(ENTRY) else { return };
    // SAFETY: there is one thread before `main`. Ignoring SIGPIPE is what Rust's start-up does.
    unsafe {
        env::remove_var(ENTRY);
        libc::signal(libc::SIGPIPE, libc::SIG_IGN);
    }
    let (kind, offset) = entry.split_once(' ').unwrap();
    let body = origin().wrapping_byte_add(offset.parse().unwrap());
    if kind == "namespace"
        && let Err(error) = enter_namespace()
    {
        eprintln!("cannot make a network namespace: {error}");
        process::exit(NAMESPACE_REFUSED);
    }
    let result = panic::catch_unwind(|| {
        if kind == "peer" {
            let stream = io::stdin().as_fd().try_clone_to_owned().unwrap();
            // SAFETY: `peer`, in this same executable, took the offset from a `fn(Channel)`.
            let body = unsafe { mem::transmute::<*const (), fn(Channel)>(body) };
            body(Channel::new(stream.into(), "the parent"));
        } else {
            // SAFETY: `run`, in this same executable, took the offset from a `fn()`.
            let body = unsafe { mem::transmute::<*const (), fn()>(body) };
            body();
        }
    });
    process::exit(if result.is_ok() { 0 } else { 101 });
}

fn enter_namespace() -> io::Result<()> {
    let check = |result| {
        if result < 0 {
            Err(io::Error::last_os_error())
        } else {
            Ok(result)
        }
    };
    // SAFETY: plain system calls; the `ifreq` is initialised and outlives the `ioctl`.
    unsafe {
        let (user, group) = (libc::geteuid(), libc::getegid());
        if libc::unshare(libc::CLONE_NEWUSER | libc::CLONE_NEWNET) == 0 {
            fs::write("/proc/self/setgroups", "deny")?;
            fs::write("/proc/self/uid_map", format!("0 {user} 1"))?;
            fs::write("/proc/self/gid_map", format!("0 {group} 1"))?;
        } else {
            // Root needs no user namespace.
            check(libc::unshare(libc::CLONE_NEWNET))?;
        }
        let socket = check(libc::socket(libc::AF_INET, libc::SOCK_DGRAM, 0))?;
        let mut request: libc::ifreq = mem::zeroed();
        request.ifr_name[..2].copy_from_slice(&[b'l' as _, b'o' as _]);
        request.ifr_ifru.ifru_flags = libc::IFF_UP as _;
        check(libc::ioctl(socket, libc::SIOCSIFFLAGS as _, &request))?;
        libc::close(socket);
    }
    Ok(())
}
