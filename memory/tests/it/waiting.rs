//! `Pool::reserve` and `Wait`.

use std::future::poll_fn;
use std::sync::{Arc, Mutex};
use std::task::Poll;
use std::{mem, thread};

use memory::{ErrorKind, Layout, Lease, Pool, Wait};

use crate::common::{OnDrop, Task, kind, waker, without_hanging};

/// A pool, and a lease on each of its blocks.
fn full(blocks: u32) -> (Pool, Vec<Lease>) {
    let pool = Pool::new(Layout::paged(blocks as usize, 8)).unwrap();
    let leases = (0..blocks).map(|id| pool.lease(&[id]).unwrap()).collect();
    (pool, leases)
}

#[test]
fn a_large_reservation_is_not_overtaken_by_later_ones_of_several_blocks() {
    let (pool, mut leases) = full(4);
    let large = Task::pending(pool.reserve(3));
    leases.truncate(2);
    let mut small = Task::pending(pool.reserve(2));
    leases.pop();
    assert!(small.poll().is_none());
    let large = large.finish().unwrap();
    assert_eq!(large.ids().collect::<Vec<_>>(), [1, 2, 3]);
    assert!(small.poll().is_none());
    drop(large);
    assert_eq!(small.finish().unwrap().len(), 16);
}

#[test]
fn a_running_request_does_not_wait_behind_an_admission() {
    let pool = Pool::new(Layout::paged(6, 8)).unwrap();
    let mut running = pool.try_reserve(1).unwrap();
    let admission = Task::pending(pool.reserve(6));
    let next = Task::new(pool.reserve(1)).poll().unwrap().unwrap();
    let more = pool.try_reserve(2).unwrap();
    running.grow(2).wait().unwrap();
    assert_eq!(kind(pool.try_reserve(1)), Some(ErrorKind::Busy));
    drop((running, next, more));
    admission.finish().unwrap();
}

#[test]
fn leases_that_all_wait_to_grow_are_told_so() {
    let (pool, mut leases) = full(3);
    let bystander = leases.pop();
    let mut growing = leases
        .into_iter()
        .map(|mut lease| Task::pending(async move { lease.grow(2).await.map(|()| lease) }));
    let (mut first, second) = (growing.next().unwrap(), growing.next().unwrap());
    drop(bystander);
    assert!(first.poll().is_none());
    assert_eq!(kind(second.finish()), Some(ErrorKind::LimitReached));
    let mut all = first.finish().unwrap();
    assert_eq!(kind(all.grow(1).wait()), Some(ErrorKind::OutOfRange));
    assert_eq!((all.len(), pool.free_blocks()), (24, 0));
}

#[test]
fn a_long_queue_takes_no_time_for_its_length_squared() {
    without_hanging(|| {
        let (pool, leases) = full(2);
        let waiting: Vec<_> = (0..50_000)
            .map(|_| Task::pending(pool.reserve(2)))
            .collect();
        drop(leases);
        waiting.into_iter().for_each(|it| _ = it.finish().unwrap());
    });
}

#[test]
fn of_those_that_pass_the_oldest_that_fits_is_served() {
    let (pool, mut leases) = full(6);
    let _admission = Task::pending(pool.reserve(6));
    let [three, two] = [3, 2].map(|count| {
        let mut lease = leases.pop().unwrap();
        Task::pending(async move { lease.grow(count).await.map(|()| lease) })
    });
    let one = Task::pending(pool.reserve(1));
    let mut both = leases.pop().unwrap();
    both.append(leases.pop().unwrap()).unwrap();
    drop(both);
    assert_eq!([three.is_woken(), one.is_woken()], [false; 2]);
    assert_eq!(two.finish().unwrap().len(), 24);
    assert!(three.is_woken() && !one.is_woken());
}

#[test]
fn polling_again_keeps_the_place_and_renews_the_waker() {
    let (pool, leases) = full(1);
    let mut first = Task::pending(pool.reserve(1));
    let mut second = Task::pending(pool.reserve(1));
    assert!(first.poll().is_none());
    drop(leases);
    assert!(second.poll().is_none());
    first.finish().unwrap();
    second.finish().unwrap();
}

#[test]
fn a_cancelled_reservation_lets_the_next_one_through() {
    let (pool, mut leases) = full(3);
    let large = Task::pending(pool.reserve(3));
    let mut small = Task::pending(pool.reserve(2));
    leases.truncate(1);
    assert!(small.poll().is_none());
    drop(large);
    small.finish().unwrap();
}

#[test]
fn a_reservation_cancelled_after_its_wake_up_passes_the_blocks_on() {
    let (pool, leases) = full(2);
    let first = Task::pending(pool.reserve(2));
    let second = Task::pending(pool.reserve(2));
    drop(leases);
    assert!(first.is_woken());
    drop(first);
    second.finish().unwrap();
    assert_eq!(pool.free_blocks(), 2);
}

#[test]
fn a_forgotten_reservation_costs_its_blocks_and_stalls_nobody() {
    let pool = Pool::new(Layout::paged(4, 8)).unwrap();
    let all = pool.lease_all().unwrap();
    mem::forget(Task::pending(pool.reserve(1)));
    let behind = [1, 2].map(|count| Task::pending(pool.reserve(count)));
    drop(all);
    drop(behind.map(|task| task.finish().unwrap()));
    assert_eq!(
        Task::new(pool.reserve(3)).poll().unwrap().unwrap().len(),
        24
    );
}

#[test]
fn a_woken_reservation_cannot_lose_its_blocks_to_a_lease() {
    let (pool, leases) = full(1);
    let waiting = Task::pending(pool.reserve(1));
    drop(leases);
    assert_eq!(kind(pool.lease(&[0])), Some(ErrorKind::Busy));
    waiting.finish().unwrap();
}

#[test]
fn reserving_more_than_the_pool_fails_at_once() {
    let (pool, _leases) = full(2);
    for count in [3, usize::MAX] {
        let result = Task::new(pool.reserve(count)).poll().unwrap();
        assert_eq!(kind(result), Some(ErrorKind::OutOfRange));
    }
}

#[test]
fn a_waker_may_use_the_pool_when_woken_replaced_or_dropped() {
    without_hanging(|| {
        let (pool, leases) = full(1);
        let calls = Arc::new(Mutex::new(0));
        let reentrant = || {
            let (pool, calls) = (pool.clone(), calls.clone());
            let action = OnDrop(move || {
                drop(pool.share(&[]));
                *calls.lock().unwrap() += 1;
            });
            waker(move || {
                let action = &action;
                (action.0)();
            })
        };
        let mut tasks = [(); 2].map(|()| Task::new(pool.reserve(1)));
        for index in [0, 1, 0, 1] {
            assert!(tasks[index].poll_with(reentrant()).is_none());
        }
        let [cancelled, mut served] = tasks;
        drop((cancelled, leases));
        served.poll_with(reentrant()).unwrap().unwrap();
        assert!(*calls.lock().unwrap() >= 6, "five drops and a wake-up");
    });
}

#[test]
fn contending_threads_all_get_their_blocks() {
    without_hanging(|| {
        let pool = Pool::new(Layout::paged(4, 8)).unwrap();
        thread::scope(|scope| {
            for count in 1..=4 {
                let pool = &pool;
                scope.spawn(move || {
                    for _ in 0..200 {
                        // A cancellation races with each hand-over.
                        drop(Task::new(pool.reserve(count)).poll());
                        let mut lease = pool.reserve(count).wait().unwrap();
                        lease.fill(count as u8);
                        thread::yield_now();
                        assert_eq!(lease.to_vec(), vec![count as u8; 8 * count]);
                    }
                });
            }
        });
        assert_eq!(pool.free_blocks(), 4);
    });
}

/// A future that wakes itself, runs `between`, and is ready at its second poll.
fn yields(between: impl Fn()) -> impl Future<Output = ()> {
    let mut polled = false;
    poll_fn(move |context| {
        if mem::replace(&mut polled, true) {
            return Poll::Ready(());
        }
        context.waker().wake_by_ref();
        between();
        Poll::Pending
    })
}

#[test]
fn a_nested_wait_does_not_swallow_the_outer_wake_up() {
    without_hanging(|| yields(|| yields(|| ()).wait()).wait());
}

#[test]
fn a_future_that_parks_its_thread_does_not_swallow_its_wake_up() {
    without_hanging(|| yields(|| thread::park_timeout(Default::default())).wait());
}

#[test]
fn wait_works_in_a_thread_local_destructor() {
    static FINISHED: Mutex<bool> = Mutex::new(false);
    thread_local!(static LAST: OnDrop<fn()> = OnDrop(|| {
        yields(|| ()).wait();
        *FINISHED.lock().unwrap() = true;
    }));
    let thread = thread::spawn(|| LAST.with(|_| yields(|| ()).wait()));
    thread.join().unwrap();
    assert!(*FINISHED.lock().unwrap());
}
