//! Each rule alone. The simulators in `tests/sim` run them inside the engines.

use std::time::{Duration, Instant};

use proto::*;

const SECOND: Duration = Duration::from_secs(1);

fn liveness(start: Instant) -> Liveness {
    Liveness::new(Heartbeat::DEFAULT, SECOND / 2, start)
}

#[test]
fn a_silent_peer_is_asked_once_and_lost_at_the_limit() {
    let start = Instant::now();
    let mut liveness = liveness(start);
    let ticks = (1..=20).map(|tick| (tick, liveness.tick(start + SECOND / 2 * tick)));
    let news: Vec<_> = ticks.filter(|(_, found)| *found != Health::Alive).collect();
    assert_eq!(news, [(2, Health::Quiet), (20, Health::Lost)]);
    liveness.hear();
    assert_eq!(liveness.tick(start + SECOND * 11), Health::Alive);
}

#[test]
fn time_spent_frozen_is_not_the_peers_silence() {
    let start = Instant::now();
    assert_eq!(liveness(start).tick(start + SECOND * 3600), Health::Quiet);
}

#[test]
fn a_heartbeat_needs_an_interval_below_its_limit() {
    let check = |interval, limit| Heartbeat { interval, limit }.check().is_ok();
    assert!(check(SECOND, SECOND * 2) && check(Duration::MAX, Duration::MAX));
    assert!(!check(Duration::ZERO, SECOND) && !check(SECOND, SECOND));
}

#[test]
fn an_operation_keeps_its_first_error_and_no_timer_settles_it() {
    let (start, drain) = (Instant::now(), SECOND * 12);
    let mut operation = Operation::default();
    operation.set_deadline(Some(start));
    assert_eq!(operation.expire(start, drain), Some(Expiry::TimedOut));
    assert!(operation.fail("first", start) && !operation.fail("second", start));
    let expiries = (0..60).filter_map(|second| operation.expire(start + SECOND * second, drain));
    let expected = [
        Expiry::Slow(SECOND * 5),
        Expiry::Slow(SECOND * 10),
        Expiry::Overdue(drain),
    ];
    assert_eq!(Vec::from_iter(expiries), expected);
    assert!(!operation.is_settled());
    operation.settle();
    assert_eq!(operation.error(), Some(&"first"));
}

#[test]
fn a_dropped_future_takes_its_deadline_with_it() {
    let start = Instant::now();
    let mut operation = Operation::<()>::default();
    operation.set_deadline(Some(start + SECOND));
    operation.abandon(start);
    assert_eq!(operation.expire(start + SECOND * 2, Duration::MAX), None);
    operation.settle();
    assert!(!operation.fail((), start) && operation.error().is_none());
}

#[test]
fn a_connection_keeps_its_first_error_and_earliest_deadline_and_never_reopens() {
    let start = Instant::now();
    let mut connection = Connection::default();
    for deadline in [Some(start + SECOND), Some(start), None] {
        connection.drain("closed", deadline);
    }
    connection.open();
    assert_eq!(connection.phase(), Phase::Draining);
    assert!(connection.fail("lost") && !connection.fail("lost"));
    assert_eq!(connection.error(), Some(&"closed"));
    assert_eq!(connection.deadline(), Some(start));
    assert!(connection.say_goodbye() && !connection.say_goodbye());
    connection.close();
    assert!(!connection.fail("lost") && connection.deadline().is_none());
}

#[test]
fn revocation_succeeds_only_with_no_holder_left_and_no_proof_missing() {
    let mut export = Export::default();
    assert!(export.grant() && export.revoke() && !export.grant());
    assert_eq!(export.revocation(), None);
    export.release();
    assert_eq!(export.revocation(), Some(Ok(())));
    export.lose_keys(None);
    assert!(!export.frees_its_range());
    export.lose_keys(Some("silent"));
    export.lose_keys(None);
    assert_eq!(export.revocation(), Some(Err(&"silent")));
}

#[test]
fn a_key_is_returned_only_when_it_has_ended_and_is_idle() {
    let mut key = Key::default();
    assert!(!key.can_be_returned());
    key.acquire();
    key.end("revoked");
    assert!(!key.can_be_returned());
    key.release();
    assert!(key.can_be_returned());
}
