//! A service's own agent, made through the C API and then adopted.

use std::ffi::{CStr, CString};
use std::{ptr, slice};

use nixl::sys::*;
use nixl::{Access, Agent, AgentBuilder, ErrorKind, MemoryKind, Wait};
use support::{PATIENCE, eventually};

use crate::rig::*;

/// Calls a C function, and gives what it wrote to its last parameter.
macro_rules! made {
    ($function:ident($($argument:expr),*)) => {{
        let mut result = Default::default();
        assert_eq!($function($($argument,)* &mut result), NIXL_CAPI_SUCCESS);
        result
    }};
}

struct Service {
    agent: nixl_capi_agent_t,
    backends: Vec<(&'static str, nixl_capi_backend_t)>,
}

impl Service {
    /// `nixl_capi_create_agent` starts a progress thread, as NVIDIA's `Agent::new` does.
    fn new(has_thread: bool, parameter: Option<(&CStr, &CStr)>) -> Self {
        let (name, config) = (c"service".as_ptr(), Default::default());
        let ucx = format!("NET_DEVICES={},TLS={}", support::devices(), transport());
        let ucx = CString::new(ucx).unwrap();
        // SAFETY: each handle is used after the call that made it, and the strings outlive the calls.
        unsafe {
            let agent = match has_thread {
                true => made!(nixl_capi_create_agent(name)),
                false => made!(nixl_capi_create_configured_agent(name, &config)),
            };
            let parameters = made!(nixl_capi_create_params());
            let posix = made!(nixl_capi_create_backend(
                agent,
                c"POSIX".as_ptr(),
                parameters
            ));
            for (key, value) in parameter.into_iter().chain([(c"engine_config", &*ucx)]) {
                nixl_capi_params_add(parameters, key.as_ptr(), value.as_ptr());
            }
            let ucx = made!(nixl_capi_create_backend(agent, c"UCX".as_ptr(), parameters));
            nixl_capi_destroy_params(parameters);
            let backends = vec![("POSIX", posix), ("UCX", ucx)];
            Self { agent, backends }
        }
    }

    fn adopt(&self, builder: AgentBuilder) -> nixl::Result<Agent> {
        // SAFETY: the tests keep to the contract.
        unsafe { builder.adopt(self.agent, &self.backends) }
    }

    fn metadata(&self) -> Vec<u8> {
        let mut data = ptr::null_mut();
        // SAFETY: the agent is live, and the result is `len` bytes from `malloc`.
        unsafe {
            let len = made!(nixl_capi_get_local_md(self.agent, &mut data));
            let bytes = slice::from_raw_parts(data.cast(), len).to_vec();
            libc::free(data);
            bytes
        }
    }
}

fn service() -> AgentBuilder {
    Agent::builder("service").heartbeat(BRIEF, 10 * PATIENCE)
}

#[test]
fn old_calls_and_new_ones_share_an_adopted_agent() {
    for has_thread in [true, false] {
        support::isolated(&[("THREAD", &has_thread.to_string())], || {
            let has_thread = std::env::var("THREAD").unwrap() == "true";
            let (old, mut bytes) = (Service::new(has_thread, None), contents([5]));
            let plain = builder("plain", transport()).build().unwrap();
            let target = exposed(&plain, 1);
            let export = target.export(Access::Write).unwrap();
            let blob = plain.raw_metadata([&export]).unwrap();
            let (source, none) = (bytes.as_mut_ptr().expose_provenance(), ptr::null_mut());
            // SAFETY: `bytes` outlives the agent, and NIXL has just made both blobs.
            let (request, back) = unsafe {
                let regions = made!(nixl_capi_create_reg_dlist(NIXL_CAPI_MEM_DRAM));
                nixl_capi_reg_dlist_add_desc(regions, source, BLOCK, 0, ptr::null(), 0);
                assert_eq!(nixl_capi_register_mem(old.agent, regions, none), 0);
                let (data, len) = (blob.as_ptr().cast(), blob.len());
                let name = made!(nixl_capi_load_remote_md(old.agent, data, len));
                let [near, far] = [source, address(&target)].map(|address| {
                    let list = made!(nixl_capi_create_xfer_dlist(NIXL_CAPI_MEM_DRAM));
                    nixl_capi_xfer_dlist_add_desc(list, address, BLOCK, 0);
                    list
                });
                let (write, mut request) = (NIXL_CAPI_XFER_OP_WRITE, ptr::null_mut());
                nixl_capi_create_xfer_req(old.agent, write, near, far, name, &mut request, none);
                (request, plain.connect_raw(&old.metadata()))
            };
            let agent = old.adopt(service()).unwrap();
            assert_eq!(agent.as_raw(), old.agent);

            // SAFETY: the request is the agent's, and idle.
            let post = |agent| unsafe { nixl_capi_post_xfer_req(agent, request, none) };
            assert!(agent.with_raw(post).unwrap() >= 0);
            // SAFETY: as above.
            let status = |agent| unsafe { nixl_capi_get_xfer_status(agent, request) };
            eventually("it has arrived", || agent.with_raw(status).unwrap() == 0);
            assert!(target.lease_all().unwrap().to_vec() == contents([5]));
            let back = back.wait().unwrap();
            back.notify("from an old peer").wait().unwrap();
            let notification = agent.notifications().receive().wait().unwrap();
            assert_eq!(notification.sender(), "plain");
            assert_eq!(notification.data(), b"from an old peer");

            let owner = Owner::start(transport(), 8);
            let ((peer, remote), local) = (owner.connect(&agent), exposed(&agent, 8));
            let pull = peer.pull(
                local.lease_all().unwrap(),
                remote.slice(0..8 * BLOCK).unwrap(),
            );
            assert!(pull.wait().unwrap().to_vec() == contents(0..8));
            assert!(agent.query(MemoryKind::File, "/").unwrap().is_some());
            agent.shutdown(PATIENCE).wait().unwrap();
        });
    }
}

#[test]
fn an_adopted_agent_runs_no_callback_unlocked_and_proves_a_killed_peer_gone() {
    support::on_loopback(&[], || {
        let agent = Service::new(true, None).adopt(service()).unwrap();
        let local = exposed(&agent, 64);
        let export = local.export(Access::Write).unwrap();
        let mut holder = holder(&agent, &export, transport());
        // The progress thread would take these bytes off the socket.
        let locked = agent.with_raw(|_| {
            holder.send("write");
            let probe = support::Probe::this();
            eventually("the bytes have come", || probe.unread_bytes() > BLOCK);
            holder.kill();
            assert!(local.lease_all().unwrap().to_vec() == vec![0; 64 * BLOCK]);
        });
        locked.unwrap();
        export.revoke().timeout(PATIENCE).wait().unwrap();
    });
}

#[test]
fn a_refused_agent_is_still_its_makers() {
    support::isolated(POISONED_HEAP, || {
        for parameter in [
            (c"num_workers", c"2"),
            (c"ucx_error_handling_mode", c"none"),
        ] {
            let old = Service::new(false, Some(parameter));
            assert_eq!(kind(old.adopt(service())), ErrorKind::Unsupported);
            assert!(!old.metadata().is_empty());
        }
        let old = Service::new(false, None);
        assert_eq!(
            kind(old.adopt(Agent::builder("other"))),
            ErrorKind::Mismatch
        );
        let with_options = service().set("TLS", "tcp");
        assert_eq!(kind(old.adopt(with_options)), ErrorKind::InvalidInput);
        old.adopt(service()).unwrap();
    });
}
