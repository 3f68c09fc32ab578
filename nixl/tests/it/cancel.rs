//! `cancel` on the futures that have no buffer.

use std::fmt::Debug;

use nixl::{Completion, ErrorKind, Wait};
use support::PATIENCE;

use crate::rig::*;

#[track_caller]
fn assert_cancels<T: Debug>(operation: Completion<T>) {
    let operation = operation.timeout(PATIENCE);
    operation.cancel();
    assert_eq!(kind(operation.wait()), ErrorKind::Cancelled);
}

#[test]
fn whatever_waits_on_a_frozen_peer_can_be_cancelled() {
    let (mut owner, client) = pair(transport(), 1);
    assert_eq!(
        client.peer.transport().name(),
        client.peer.transport().to_string()
    );
    owner.process.freeze();
    let newcomer = builder("newcomer", transport()).build().unwrap();
    assert_cancels(newcomer.connect(&owner.metadata));
    assert_cancels(client.peer.import(&owner.descriptors[1]));
    assert!(client.peer.error().is_none());
    assert_cancels(client.peer.close());
    assert_cancels(client.agent.shutdown(PATIENCE));
}
