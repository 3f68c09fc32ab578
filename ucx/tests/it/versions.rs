//! A peer on another release of UCX. Which one a process loads is chosen as it starts.

use std::env;

use support::{PATIENCE, in_network_namespace, native};
use ucx::*;

use crate::common::*;

#[test]
fn a_peer_that_loopback_would_crash_is_refused_and_lives() {
    let (new, old) = (native("ucx"), native("").join("ucx-debian/usr"));
    let old = env::var_os("OLD_UCX").map_or(old, Into::into);
    if !old.exists() && env::var_os("CI").is_none() {
        return support::skip("no earlier UCX is installed: run scripts/setup ucx-debian");
    }
    for (own, other) in [(&new, &old), (&old, &new)] {
        let env = [("UCX_PREFIX", own), ("OTHER", other)];
        in_network_namespace(&env.map(|(key, it)| (key, it.to_str().unwrap())), || {
            let owner = Owner::start(&[("UCX_PREFIX", &env::var("OTHER").unwrap())]);
            let (worker, address) = (worker(), &owner.contact.address);
            let cause = match library().unwrap().version().minor {
                ..22 => "this side's UCX is 1.21 or older",
                _ => "the peer's UCX is 1.21 or older",
            };
            let error = worker
                .connect_to(address)
                .timeout(PATIENCE)
                .wait()
                .unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Unsupported, "{error}");
            assert!(error.to_string().contains(cause), "{error}");
            owner.finish();
        });
    }
}
