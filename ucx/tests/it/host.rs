//! What the crate does, and does not do, to the process around it.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::task::{Wake, Waker};
use std::{fs, io, mem, ptr};

use bytes::Bytes;
use support::{PATIENCE, eventually};
use ucx::*;

use crate::common::*;

fn handlers() -> Vec<usize> {
    let handler = |signal| {
        // SAFETY: all zeros is a valid action, and the call only reads the current one.
        unsafe {
            let mut action: libc::sigaction = mem::zeroed();
            libc::sigaction(signal, ptr::null(), &mut action);
            action.sa_sigaction
        }
    };
    (1..32).map(handler).collect()
}

#[test]
fn signal_handlers_are_as_they_were() {
    support::isolated(&[], || {
        let before = handlers();
        let _connected = pair(&worker(), &worker());
        assert_eq!(handlers(), before);
    });
}

#[test]
fn our_descriptors_are_closed_on_exec() {
    support::isolated(&[], || {
        let server = Server::new(worker(), Layout::paged(4, BLOCK));
        let _open = server.contact.open(&worker(), Link::Socket, Path::Direct);
        let unix = fs::read_to_string("/proc/self/net/unix").unwrap();
        let (mut ours, mut polls) = (0, 0);
        for entry in fs::read_dir("/proc/self/fd").unwrap().flatten() {
            let fd: i32 = entry.file_name().to_str().unwrap().parse().unwrap();
            let target = fs::read_link(entry.path())
                .unwrap_or_default()
                .display()
                .to_string();
            // SAFETY: the call only reads flags.
            let closes = unsafe { libc::fcntl(fd, libc::F_GETFD) } & libc::FD_CLOEXEC != 0;
            let inode = target
                .strip_prefix("socket:[")
                .map(|rest| rest.trim_end_matches(']'));
            let unnamed = |inode| {
                unix.lines()
                    .any(|line| line.ends_with(&format!(" {inode}")))
            };
            if target.contains("memfd:xferguard")
                || (fd > 2 && inode.is_some_and(unnamed) && closes)
            {
                assert!(closes, "{target}");
                ours += 1;
            }
            polls += usize::from(target.contains("eventpoll") && closes);
        }
        // The pool, the revocation table, and each worker's two wake-up descriptors.
        assert!(ours >= 6 && polls >= 2, "{ours} {polls}");
    });
}

#[derive(Clone, Default)]
struct Log(Arc<Mutex<Vec<u8>>>);

impl io::Write for Log {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn make_ucx_complain() {
    assert!(
        Context::builder()
            .set("NET_DEVICES", "lo")
            .set("TLS", "pigeon")
            .build()
            .is_err()
    );
}

#[test]
fn native_logs_go_to_tracing() {
    support::isolated(&[], || {
        let (log, subscriber) = (Log::default(), tracing_subscriber::fmt());
        let writer = log.clone();
        subscriber.with_writer(move || writer.clone()).init();
        make_ucx_complain();
        let text = String::from_utf8(log.0.lock().unwrap().clone()).unwrap();
        assert!(
            text.contains("ucx::native") && text.contains("pigeon"),
            "{text}"
        );
    });
}

#[test]
fn a_panicking_subscriber_does_not_unwind_through_c() {
    static CALLS: AtomicUsize = AtomicUsize::new(0);
    support::isolated(&[], || {
        let writer = || -> Log { panic!("call {}", CALLS.fetch_add(1, SeqCst)) };
        tracing_subscriber::fmt().with_writer(writer).init();
        make_ucx_complain();
        assert!(CALLS.load(SeqCst) > 0);
    });
}

static PANICS: AtomicUsize = AtomicUsize::new(0);

struct Bomb(Vec<u8>);

impl AsRef<[u8]> for Bomb {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for Bomb {
    fn drop(&mut self) {
        panic!("buffer {}", PANICS.fetch_add(1, SeqCst));
    }
}

struct BadWaker;

impl Wake for BadWaker {
    fn wake(self: Arc<Self>) {
        panic!("waker {}", PANICS.fetch_add(1, SeqCst));
    }
}

#[test]
fn a_panicking_waker_or_destructor_does_not_stop_the_worker() {
    let (sender, receiver) = pair(&worker(), &worker());
    let (mut receive, waker) = (
        Box::pin(receiver.receive(7)),
        Waker::from(Arc::new(BadWaker)),
    );
    assert!(
        receive
            .as_mut()
            .poll(&mut std::task::Context::from_waker(&waker))
            .is_pending()
    );
    sender.send(7, vec![0]).wait().unwrap();
    drop(sender.send(8, Bytes::from_owner(Bomb(vec![0; 8 << 20]))));
    receiver.receive(8).timeout(PATIENCE).wait().unwrap();
    eventually("both have panicked", || PANICS.load(SeqCst) == 2);
    receiver.send(9, vec![1]).wait().unwrap();
    assert_eq!(
        sender.receive(9).timeout(PATIENCE).wait().unwrap().data(),
        [1]
    );
}

#[test]
fn a_buffers_destructor_may_use_the_worker() {
    struct Chatty(Vec<u8>, Endpoint);
    impl AsRef<[u8]> for Chatty {
        fn as_ref(&self) -> &[u8] {
            &self.0
        }
    }
    impl Drop for Chatty {
        fn drop(&mut self) {
            drop(self.1.send(8, vec![2]));
        }
    }
    let (sender, receiver) = pair(&worker(), &worker());
    drop(sender.send(
        7,
        Bytes::from_owner(Chatty(vec![0; 8 << 20], sender.clone())),
    ));
    receiver.receive(7).wait().unwrap();
    assert_eq!(
        receiver.receive(8).timeout(PATIENCE).wait().unwrap().data(),
        [2]
    );
}

#[test]
fn a_process_can_exit_while_peers_come_and_go() {
    // Nobody else can take the dead server's ports in a namespace of our own.
    support::in_network_namespace(&[], || {
        let mut busy = support::peer("busy", PERTURB, |parent| {
            let server = Server::new(worker(), Layout::paged(4, BLOCK));
            server.contact.send(|bytes| parent.send(bytes));
            parent.recv();
            // This worker is destroyed, and its context with it, when its drain gives up.
            let other = builder().drain_timeout(BRIEF * 3).build().unwrap();
            let (sender, _receiver) = pair(&other, &server.worker);
            drop((sender.send(7, vec![0; 8 << 20]), sender, other));
            // Streams are flushed after every library's destructors, so a slow one keeps the
            // process alive for a while with UCX's tables freed.
            // SAFETY: the strings end in a NUL, and the stream's buffer is never freed.
            unsafe {
                let slow = libc::popen(c"sleep 1; cat >/dev/null".as_ptr(), c"w".as_ptr());
                libc::setvbuf(slow, libc::malloc(1 << 20).cast(), libc::_IOFBF, 1 << 20);
                libc::fwrite(vec![0_u8; 1 << 18].as_ptr().cast(), 1, 1 << 18, slow);
            }
            std::process::exit(0);
        });
        let (contact, worker) = (Contact::receive(|| busy.recv()), worker());
        let mut endpoints: Vec<_> = (0..8)
            .map(|_| contact.connect(&worker, Link::Socket))
            .collect();
        busy.send("exit");
        eventually("it has exited", || {
            let knock = worker.connect(contact.socket).timeout(BRIEF / 2).wait();
            drop((knock, endpoints.pop()));
            busy.status().is_some()
        });
        busy.join();
    });
}

#[test]
fn a_missing_library_is_a_typed_error() {
    support::isolated(&[("UCX_PREFIX", "/nonexistent")], || {
        assert_eq!(
            [kind(library()), kind(Context::new())],
            [ErrorKind::LibraryMissing; 2]
        );
    });
}

#[test]
fn the_library_says_its_version() {
    assert!(library().unwrap().version() >= Version::new(1, 13, 0));
}

#[test]
fn what_is_logged_last_reaches_the_subscriber_at_exit_with_no_panic() {
    let mut child = support::peer("logger", &[("UCX_LOG_LEVEL", "debug")], |_| {
        // This one keeps a buffer for each thread.
        let subscriber = tracing_subscriber::fmt().with_max_level(tracing::Level::DEBUG);
        subscriber.init();
        make_ucx_complain();
        // SAFETY: both are C strings. UCX logs the value, and no call of the crate follows.
        unsafe { sys::ucs_global_opts_set_value(c"LOG_LEVEL".as_ptr(), c"last words".as_ptr()) };
    });
    child.join();
    let output = child.output();
    assert!(!output.contains("panicked"), "{output}");
    let is_last = |line: &str| line.contains("ucx::native") && line.contains("last words");
    assert!(output.lines().any(is_last), "{output}");
}
