//! Two hosts with two links between them, for a test that is in a network namespace.
//!
//! Both call the links `rail0` and `rail1`. On `railN` the test's process has 10.9.N.1, and its peer 10.9.N.2.

use std::fs::File;
use std::process::Command;
use std::{env, ptr};

use crate::{Channel, Peer, eventually};

/// Runs a script that must succeed, with the administrator's tools on its path.
#[track_caller]
pub fn shell(script: &str) {
    assert!(succeeds(script), "{script}");
}

/// Links this process to a peer that calls [`become_far_host`]. The file keeps the peer's devices,
/// which a namespace would lose with its last process.
pub fn link_to_far_host(peer: &Peer) -> File {
    peer.expect("apart");
    for rail in ["rail0", "rail1"] {
        let far = peer.id();
        shell(&format!(
            "ip link add {rail} type veth peer name {rail} netns {far}"
        ));
    }
    peer.send("linked");
    raise_links(1);
    File::open(format!("/proc/{}/ns/net", peer.id())).unwrap()
}

/// Moves this thread to a network namespace of its own, and waits for [`link_to_far_host`].
pub fn become_far_host(parent: &Channel) {
    // SAFETY: the call takes no pointers.
    assert_eq!(unsafe { libc::unshare(libc::CLONE_NEWNET) }, 0);
    parent.send("apart");
    parent.expect("linked");
    raise_links(2);
}

fn raise_links(host: u8) {
    for net in 0..2 {
        shell(&format!(
            "ip address add 10.9.{net}.{host}/24 dev rail{net}; ip link set rail{net} up"
        ));
    }
    let both_run = "test $(ip link show | grep -c 'rail.*state UP') = 2";
    eventually("both links run", || succeeds(both_run));
    mount_own_sysfs();
}

/// Shows UCX the devices of this network namespace. It lists them in `/sys`, which has those of the
/// namespace that mounted it.
pub fn mount_own_sysfs() {
    // SAFETY: the strings outlive the calls, and neither mount takes data.
    unsafe {
        let (none, sysfs, data) = (c"none".as_ptr(), c"sysfs".as_ptr(), ptr::null());
        assert_eq!(libc::unshare(libc::CLONE_NEWNS), 0);
        let private = libc::MS_REC | libc::MS_PRIVATE;
        assert_eq!(libc::mount(none, c"/".as_ptr(), none, private, data), 0);
        let flags = libc::MS_RDONLY | libc::MS_NOSUID | libc::MS_NODEV | libc::MS_NOEXEC;
        assert_eq!(libc::mount(sysfs, c"/sys".as_ptr(), sysfs, flags, data), 0);
    }
}

fn succeeds(script: &str) -> bool {
    let path = env::var("PATH").unwrap_or_default() + ":/usr/sbin:/sbin";
    let mut shell = Command::new("sh");
    let status = shell.args(["-ec", script]).env("PATH", path).status();
    status.unwrap().success()
}
