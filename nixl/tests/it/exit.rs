//! The end of a process that has agents, and its children.

use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::{env, thread};

use nixl::{ErrorKind, Metadata, Wait};
use support::{PATIENCE, Probe};

use crate::rig::*;

#[test]
fn a_process_exits_cleanly_while_an_agent_is_being_built() {
    /// Registered first, so it runs after NIXL's globals have been destroyed.
    extern "C" fn linger() {
        thread::sleep(BRIEF);
    }
    for library in ["libnixl_capi", "libplugin_UCX", "libuct_cma"] {
        support::isolated(&[("LIBRARY", library)], || {
            // SAFETY: the handler only sleeps.
            unsafe { libc::atexit(linger) };
            thread::spawn(|| (0..1000).for_each(|_| drop(builder("new", CMA).build())));
            let library = env::var("LIBRARY").unwrap();
            support::eventually("the library is loaded", || {
                let files = Probe::this().mapped_files();
                files
                    .iter()
                    .any(|file| file.to_string_lossy().contains(&library))
            });
        });
    }
}

/// The child has a copy of the agent's lock, and not the thread that holds it.
#[test]
fn a_forked_childs_exit_waits_for_no_agent() {
    support::isolated(&[], || {
        let agent = builder("parent", transport()).build().unwrap();
        let ((locked, is_locked), (done, is_done)) = (mpsc::channel(), mpsc::channel::<()>());
        let hold = move || agent.with_raw(|_| (locked.send(()), is_done.recv()));
        let holder = thread::spawn(hold);
        is_locked.recv().unwrap();
        // SAFETY: the child only exits, and both results are plain data.
        let usage = unsafe {
            let (child, mut status, mut usage) = (libc::fork(), 0, std::mem::zeroed());
            if child == 0 {
                libc::exit(0);
            }
            assert_eq!(libc::wait4(child, &mut status, 0, &mut usage), child);
            assert_eq!(status, 0);
            usage
        };
        assert!(usage.ru_nvcsw < 100, "it slept {} times", usage.ru_nvcsw);
        drop(done);
        _ = holder.join().unwrap();
    });
}

#[test]
fn a_child_process_inherits_no_socket() {
    let parent = support::peer("parent", &[], |test| {
        let agent = builder("parent", transport()).build().unwrap();
        test.send(agent.metadata().unwrap().to_bytes());
        test.expect("connected");
        let mut list = Command::new("ls");
        let list = list.args(["-l", "/proc/self/fd/"]).stdin(Stdio::null());
        test.send(list.output().unwrap().stdout);
    });
    let agent = builder("client", transport()).build().unwrap();
    let metadata = Metadata::from_bytes(&parent.recv()).unwrap();
    let peer = agent.connect(&metadata).wait().unwrap();
    parent.send("connected");
    let listing = parent.recv_string();
    assert!(
        listing.contains("pipe:") && !listing.contains("socket:"),
        "{listing}"
    );
    assert_eq!(
        peer.lost().timeout(PATIENCE).wait().kind(),
        ErrorKind::PeerLost
    );
}

#[test]
fn a_forked_child_uses_its_own_metadata_thread_and_leaves_the_parents_listener_open() {
    support::isolated(&[], || {
        let address = crate::exchange::any_port();
        let listener = nixl::MetadataListener::bind(address, b"metadata").unwrap();
        let directory = nixl::Directory::listener(listener.local_addr());
        let fetch = || directory.fetch("any").timeout(support::PATIENCE).wait();
        assert_eq!(fetch().unwrap(), b"metadata");
        support::Probe::this().at_rest();
        // SAFETY: the other thread is asleep with no lock held, and the status is plain data.
        unsafe {
            let (child, mut status) = (libc::fork(), 0);
            if child == 0 {
                libc::alarm(support::PATIENCE.as_secs() as _);
                drop(listener);
                libc::_exit(fetch().is_err().into());
            }
            assert_eq!(libc::waitpid(child, &mut status, 0), child);
            assert_eq!(status, 0);
        }
    });
}
