//! A worker whose table is full, or whose own code fails.

use super::*;
use crate::engine::{Claim, Id};

#[test]
fn a_flood_of_operations_is_refused_and_leaves_room_for_the_workers_own() {
    let rig = Rig::new(Access::Read);
    let (endpoint, _blocks) = rig.open(Path::Served);
    let mut state = rig.reader.lock();
    // These stand for a million receives.
    for _ in 0..1 << 20 {
        _ = state.operations.hold();
    }
    state.send_control(endpoint.connection, Control::Ping, &[]);
    drop(state);
    let refused = endpoint.receive(7).timeout(PATIENCE).wait().unwrap_err();
    assert_eq!(refused.kind(), ErrorKind::LimitReached);
    assert!(endpoint.error().is_none());
}

#[test]
fn a_panic_while_a_message_is_taken_ends_the_worker() {
    let rig = Rig::new(Access::Read);
    let (endpoint, _blocks) = rig.open(Path::Served);
    let back = rig.owner.connect_to(&rig.reader.address().unwrap());
    let back = back.wait().unwrap();
    // A receiver that is not in the table makes the handler panic.
    let mut state = rig.reader.lock();
    state.message_queue.wait(None, 7, Id(u64::MAX));
    drop(state);
    back.send(7, vec![0]).wait().unwrap();
    let error = endpoint.lost().timeout(PATIENCE).wait();
    assert!(error.to_string().contains("panic"), "{error}");
    assert_eq!(rig.reader.address().unwrap_err().kind(), ErrorKind::Closed);
}

#[test]
fn a_busy_polling_receive_can_be_dropped_when_the_table_has_filled() {
    let worker = busy_worker();
    let receive = worker.receive(7);
    let mut state = worker.lock();
    while state.operations.hold().is_ok() {}
    // One of the worker's own takes it past the callers' limit.
    state.operations.reserve(&Claim::Internal).unwrap();
    state.operations.insert(Default::default(), Claim::Internal);
    drop(state);
    drop(receive);
    assert!(worker.address().is_ok());
}
