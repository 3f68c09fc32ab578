//! Limits on this process's resources.

use crate::tools::skip;

/// Sets the soft limit on `resource`, to no more than the hard one.
pub fn limit(resource: libc::__rlimit_resource_t, value: libc::rlim_t) {
    // SAFETY: all zeros is a valid limit, and the calls only fill and read it.
    unsafe {
        let mut limit: libc::rlimit = std::mem::zeroed();
        assert_eq!(libc::getrlimit(resource, &mut limit), 0);
        limit.rlim_cur = value.min(limit.rlim_max);
        assert_eq!(libc::setrlimit(resource, &limit), 0);
    }
}

/// Makes root another user, whom the limit on threads binds. If it cannot, the test is [skipped](skip).
pub fn leave_root() -> bool {
    // SAFETY: neither call takes a pointer.
    let has_left = unsafe { libc::geteuid() != 0 || libc::setuid(65_534) == 0 };
    if !has_left {
        skip("root cannot become another user here");
    }
    has_left
}
