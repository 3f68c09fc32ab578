//! A `tracing` subscriber is user code, which may panic or use a worker.

use std::io;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use support::{PATIENCE, eventually};
use tracing::Level;
use ucx::*;

use crate::common::*;

static EVENTS: AtomicUsize = AtomicUsize::new(0);

fn subscribe(react: fn()) {
    let writer = move || {
        EVENTS.fetch_add(1, SeqCst);
        react();
        io::sink()
    };
    let subscriber = tracing_subscriber::fmt().with_max_level(Level::DEBUG);
    subscriber.with_writer(writer).init();
}

fn impatient() -> Worker {
    builder().drain_timeout(BRIEF).build().unwrap()
}

/// Makes the worker log: of a connection, a drain, the quarantine and a loss.
fn make_news(worker: &Worker) {
    let before = EVENTS.load(SeqCst);
    let (near, far) = pair(worker, worker);
    drop(near.send(7, vec![0; 8 << 20]));
    eventually("it is quarantined", || !worker.quarantined().is_empty());
    far.receive(7).timeout(PATIENCE).wait().unwrap();
    eventually("it has settled", || worker.quarantined().is_empty());
    drop(near);
    assert_eq!(far.lost().wait().kind(), ErrorKind::PeerLost);
    eventually("the events come", || EVENTS.load(SeqCst) >= before + 6);
    // The close has a short deadline, which must not pass during the shutdown.
    catch_up(worker);
    worker.shutdown(PATIENCE).wait().unwrap();
}

#[test]
fn a_subscriber_may_use_the_worker() {
    static WORKER: OnceLock<Worker> = OnceLock::new();
    support::isolated(&[], || {
        subscribe(|| drop(WORKER.get().map(Worker::address)));
        let worker = WORKER.get_or_init(impatient);
        // UCX logs this failure from inside its call.
        let taken = worker.listen(any_port()).unwrap();
        assert_eq!(kind(worker.listen(taken.local_addr())), ErrorKind::Busy);
        make_news(worker);
    });
}

#[test]
fn a_panicking_subscriber_does_not_stop_the_worker() {
    support::isolated(&[], || {
        let worker = impatient();
        subscribe(|| panic!("the log is full"));
        make_news(&worker);
    });
}

#[test]
fn a_dropped_operation_that_lasts_is_logged() {
    let mut process = support::peer("sender", &[], |parent| {
        tracing_subscriber::fmt().with_writer(io::stderr).init();
        let worker = builder().drain_timeout(2 * PATIENCE).build().unwrap();
        let (near, _far) = pair(&worker, &worker);
        drop(near.send(7, vec![0; 8 << 20]));
        parent.recv();
    });
    process.wait_for_line("draining");
    support::provokes_row("is still draining", process.output());
}
