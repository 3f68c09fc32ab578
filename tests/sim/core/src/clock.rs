//! The simulated clock and random numbers, in place of the C library's.

use std::ffi::{c_int, c_uint, c_void};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

/// Each read takes this long, so that a loop which spins until a time comes to its end.
const READ: Duration = Duration::from_micros(5);
/// Leaves room to subtract from an `Instant`.
const EPOCH: Duration = Duration::from_secs(1 << 20);

static IS_SIMULATED: AtomicBool = AtomicBool::new(false);
static NANOSECONDS: AtomicU64 = AtomicU64::new(0);

/// The time since the seed began.
pub fn now() -> Duration {
    Duration::from_nanos(NANOSECONDS.load(Relaxed))
}

/// Lets time pass.
pub fn advance(time: Duration) {
    NANOSECONDS.fetch_add(time.as_nanos() as u64, Relaxed);
}

pub(crate) fn start() {
    IS_SIMULATED.store(true, Relaxed);
}

#[unsafe(no_mangle)]
unsafe extern "C" fn clock_gettime(clock: libc::clockid_t, time: *mut libc::timespec) -> c_int {
    if !IS_SIMULATED.load(Relaxed) {
        // SAFETY: the caller's arguments are the system call's.
        return unsafe { libc::syscall(libc::SYS_clock_gettime, clock, time) } as c_int;
    }
    advance(READ);
    let now = EPOCH + now();
    // SAFETY: the caller passes room for the time.
    unsafe {
        (*time).tv_sec = now.as_secs() as _;
        (*time).tv_nsec = now.subsec_nanos().into();
    }
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn getrandom(start: *mut c_void, len: usize, _flags: c_uint) -> isize {
    // Outside a seed too, since a process hands the keys of its hash maps down to those it forks.
    static CALLS: AtomicU64 = AtomicU64::new(0);
    let seed = match IS_SIMULATED.load(Relaxed) {
        true => fastrand::u64(..),
        false => CALLS.fetch_add(1, Relaxed),
    };
    let mut random = fastrand::Rng::with_seed(seed);
    for offset in 0..len {
        // SAFETY: the caller passes room for `len` bytes.
        unsafe { start.cast::<u8>().add(offset).write(random.u8(..)) };
    }
    len as isize
}
