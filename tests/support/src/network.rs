//! The network that tests use: loopback, or the RDMA device that `scripts/test-rdma` names.

use std::env;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use crate::tools::skip;

/// The address of the RDMA device that `UCX_NET_DEVICES` names.
const RDMA_ADDRESS: &str = "XFERGUARD_TEST_RDMA_ADDRESS";

/// Whether the tests run on an RDMA device.
pub fn on_verbs() -> bool {
    !host().is_loopback()
}

/// [`on_verbs`], for a test that is [skipped](skip) elsewhere.
pub fn needs_verbs() -> bool {
    if !on_verbs() {
        skip("it needs an RDMA device: run scripts/test-rdma");
    }
    on_verbs()
}

/// The address to listen on.
pub fn host() -> IpAddr {
    match env::var(RDMA_ADDRESS).unwrap_or_default().as_str() {
        "" => Ipv4Addr::LOCALHOST.into(),
        address => address.parse().expect(RDMA_ADDRESS),
    }
}

/// [`host`], with a port for the kernel to choose.
pub fn any_port() -> SocketAddr {
    (host(), 0).into()
}

/// The value of `UCX_NET_DEVICES`.
pub fn devices() -> String {
    match on_verbs() {
        true => env::var("UCX_NET_DEVICES").expect("UCX_NET_DEVICES"),
        false => "lo".into(),
    }
}

/// The value of `UCX_TLS` that sends every byte over the network.
pub fn transport() -> &'static str {
    if on_verbs() { "rc" } else { "tcp" }
}

/// Limits the locked memory of this process and its children, even if it is root's. Call it first
/// before UCX starts: an open device refuses a process whose capabilities have changed.
pub fn limit_locked_memory(bytes: u64) {
    const CAP_IPC_LOCK: u32 = 14;
    const VERSION_3: u32 = 0x2008_0522;
    let limit = libc::rlimit {
        rlim_cur: bytes,
        rlim_max: bytes,
    };
    // The effective, permitted and inheritable sets, of the first 32 capabilities and of the rest.
    let (mut header, mut sets) = ([VERSION_3, 0], [[0_u32; 3]; 2]);
    // SAFETY: plain system calls, whose structures have these layouts.
    unsafe {
        assert_eq!(libc::setrlimit(libc::RLIMIT_MEMLOCK, &limit), 0);
        assert_eq!(libc::syscall(libc::SYS_capget, &mut header, &mut sets), 0);
        if sets[0][0] & 1 << CAP_IPC_LOCK != 0 {
            libc::prctl(libc::PR_CAPBSET_DROP, libc::c_ulong::from(CAP_IPC_LOCK));
            sets[0] = sets[0].map(|set| set & !(1 << CAP_IPC_LOCK));
            assert_eq!(libc::syscall(libc::SYS_capset, &mut header, &sets), 0);
        }
    }
}
