//! Safe calls that must neither hang nor block.

use std::net::TcpListener;
use std::panic::{AssertUnwindSafe, catch_unwind};

use support::{PATIENCE, eventually_async};
use ucx::*;

use crate::common::*;

#[test]
fn a_worker_runs_while_its_runtime_does_not() {
    support::isolated(&[], || {
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        let runtime = runtime.enable_all().build().unwrap();
        let idle = runtime.block_on(async { worker() });
        assert_eq!(
            kind(idle.receive(7).timeout(BRIEF).wait()),
            ErrorKind::TimedOut
        );
        let (from, to) = pair(&worker(), &idle);
        for inside in [true, false, true] {
            let (send, receive) = (from.send(7, vec![0; 2 << 20]), to.receive(7));
            let message = if inside {
                runtime.block_on(receive)
            } else {
                receive.wait()
            };
            assert_eq!(message.unwrap().len(), send.wait().unwrap().len());
        }
    });
}

#[test]
fn a_panic_under_the_workers_lock_does_not_wedge_it() {
    support::isolated(&[], || {
        let worker = worker();
        let panics = AssertUnwindSafe(|| {
            // SAFETY: nothing of the worker's is used meanwhile.
            let _lock = unsafe { worker.lock_raw() };
            panic!("under the lock");
        });
        assert!(catch_unwind(panics).is_err());
        worker.address().unwrap();
        worker.shutdown(PATIENCE).wait().unwrap();
    });
}

#[test]
fn dropping_a_listener_leaves_its_destruction_to_the_driver() {
    support::on_loopback(&[], || {
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        runtime.enable_all().build().unwrap().block_on(async {
            // The driver is a task of this thread, and its stand-in is rarely quick enough.
            let worker = worker();
            let outlives_its_drop = |_| {
                let address = worker.listen(any_port()).unwrap().local_addr();
                TcpListener::bind(address).is_err().then_some(address)
            };
            let address = (0..10).find_map(outlives_its_drop).unwrap();
            eventually_async("the port is free", || TcpListener::bind(address).is_ok()).await;
        });
    });
}
