//! A harness that lost a child's failure would make every other suite pass.

use std::io::ErrorKind;
use std::os::unix::process::ExitStatusExt;
use std::time::Duration;
use std::{env, fs, net, thread};

use support::{Probe, eventually, in_network_namespace, isolated, pattern, peer};

#[test]
#[should_panic(expected = "exit status: 101")]
fn a_panic_in_an_isolated_body_fails_the_test() {
    isolated(&[("WORD", "set")], || {
        assert_ne!(env::var("WORD").unwrap(), "set")
    });
}

#[test]
fn a_crash_shows_in_the_exit_status() {
    assert_eq!(
        peer("crash", &[], |_| std::process::abort())
            .wait()
            .signal(),
        Some(libc::SIGABRT)
    );
}

#[test]
fn a_frozen_peer_answers_only_once_resumed() {
    let mut echo = peer("echo", &[], |parent| parent.send(parent.recv()));
    echo.freeze();
    echo.send("ping");
    assert_eq!(
        echo.recv_timeout(Duration::from_millis(50))
            .unwrap_err()
            .kind(),
        ErrorKind::TimedOut
    );
    echo.resume();
    echo.expect("ping");
    echo.join();
}

#[test]
fn a_peer_outlives_the_thread_that_started_it() {
    let echo = thread::spawn(|| peer("echo", &[], |parent| parent.send(parent.recv())))
        .join()
        .unwrap();
    echo.send(pattern::bytes(1, 1 << 20));
    assert_eq!(echo.recv(), pattern::bytes(1, 1 << 20));
}

#[test]
fn a_frozen_peer_dies_with_its_parent() {
    let mut middle = peer("middle", &[], |parent| {
        let mut last = peer("last", &[], |parent| drop(parent.recv()));
        last.freeze();
        parent.send(last.id().to_string());
        parent.recv();
    });
    let stat = format!("/proc/{}/stat", middle.recv_string());
    middle.kill();
    eventually("the orphan is dead", || {
        fs::read_to_string(&stat).map_or(true, |stat| stat.contains(") Z"))
    });
}

#[test]
fn a_child_inherits_no_stray_descriptor() {
    // SAFETY: dup has no preconditions. Its result lacks CLOEXEC, like UCX's sockets.
    assert!(unsafe { libc::dup(2) } > 2);
    // The standard three, and the folder being listed.
    isolated(&[], || assert_eq!(Probe::this().descriptors(), 4));
}

#[test]
fn a_namespace_has_a_working_loopback_and_no_route() {
    in_network_namespace(&[], || {
        assert!(
            fs::read_to_string("/proc/net/route")
                .unwrap()
                .lines()
                .count()
                <= 1
        );
        let listener = net::TcpListener::bind("127.0.0.1:0").unwrap();
        net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    });
}

#[test]
fn probes_see_memory_come_and_go() {
    isolated(&[], || {
        let before = Probe::this().resident_bytes();
        let buffer = pattern::bytes(2, 64 << 20);
        let address = buffer.as_ptr().addr() + (1 << 20);
        assert!(support::is_resident(address));
        assert!(Probe::this().resident_bytes() > before + (32 << 20));
        drop(buffer);
        assert!(!support::is_mapped(address));
    });
}

#[test]
fn probes_see_unread_bytes_and_a_thread_that_polls() {
    isolated(&[], || {
        let probe = Probe::this();
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let mut client = std::net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let _server = listener.accept().unwrap();
        assert_eq!(probe.unread_bytes(), 0);
        std::io::Write::write_all(&mut client, &[0; 100]).unwrap();
        support::eventually("they arrive", || probe.unread_bytes() == 100);

        let poller = peer("poller", &[], |parent| {
            while parent.recv_timeout(Duration::from_millis(1)).is_err() {}
        });
        let probe = poller.probe();
        assert!(std::panic::catch_unwind(|| probe.assert_idle(0)).is_err());
    });
}

#[test]
fn a_pattern_shows_its_first_wrong_byte() {
    for length in 0..20 {
        let good = pattern::bytes(3, length);
        assert_eq!(pattern::mismatch(3, &good), None);
        for offset in 0..length {
            let mut bad = good.clone();
            bad[offset] ^= 1;
            assert_eq!(pattern::mismatch(3, &bad), Some(offset));
        }
    }
}
