//! An agent that a service has made through NIXL's C API.

use memory::{Error, ErrorKind, Result};
use nixl_sys::{nixl_capi_agent_t, nixl_capi_backend_t};

use crate::agent::{Agent, AgentBuilder};
use crate::caller;
use crate::format::serdes::RawMetadata;
use crate::info::MemoryKind;
use crate::native::{self, Handles};

impl AgentBuilder {
    /// Takes over an agent that was made through NIXL's C API, with the name and handle of each of
    /// its backends. Its registrations, loaded peers and requests go on working, within
    /// [`Agent::with_raw`]. The agent's thread does the work of NIXL's progress thread, if there is
    /// one, which waits until the end.
    ///
    /// Every notification goes to [`Agent::notifications`], those of the peers that your own code
    /// has loaded too, and those that had arrived before.
    ///
    /// # Errors
    ///
    /// After any error the handles are still the caller's. It is `Mismatch` if the builder's name is
    /// not the agent's, and `InvalidInput` if the builder has backends, UCX options, telemetry or a
    /// mapping lifetime, which are fixed already. It is `Unsupported` for LIBFABRIC, and for UCX with
    /// several workers, threads, or an error mode other than `peer`.
    ///
    /// # Safety
    ///
    /// - The handles are live, and are of the NIXL that [`library`](crate::library) gives. `backends`
    ///   has every backend of the agent, under its plugin's name, and no more are created.
    /// - The agent has no listener thread, and `NIXL_ETCD_ENDPOINTS` was not set when it was made.
    /// - From now on, every call that takes the agent is made within `with_raw`. None is
    ///   `nixl_capi_get_notifs`, which would take this crate's control messages.
    /// - This crate destroys the agent and the backends, on its thread. Your own requests are not
    ///   used after that, and what your own code has registered stays valid until that code
    ///   deregisters it or [`Agent::shutdown`] has resolved. If the agent has storage, that shutdown
    ///   must not have timed out.
    /// - Your own code registers and deregisters no bytes that are registered through this crate, and
    ///   invalidates no [`Peer::as_raw`](crate::Peer::as_raw) name. It gives peers only partial
    ///   metadata of its own memory, since the full form has the keys of every pool.
    pub unsafe fn adopt(
        mut self,
        agent: nixl_capi_agent_t,
        backends: &[(&str, nixl_capi_backend_t)],
    ) -> Result<Agent> {
        if agent.is_null() || backends.is_empty() || backends.iter().any(|it| it.1.is_null()) {
            let text = "an agent is adopted with at least one backend, and no handle may be null";
            return Err(Error::new(ErrorKind::InvalidInput, text));
        }
        // The build would find this out only when the agent had become ours.
        if !caller::may_call(|| false) {
            return Err(Error::new(ErrorKind::Unsupported, "this thread is exiting"));
        }
        // SAFETY: the caller's promise.
        let handles = unsafe { Handles::new(agent, backends.iter().map(|it| it.1)) };
        let native = native::Agent::borrow(native::load()?, &handles);
        let name = RawMetadata::parse(&native.partial_metadata(MemoryKind::Dram, &[])?)?.name;
        let described =
            (backends.iter().enumerate()).map(|(index, it)| native.backend(index, it.0));
        let described = described.collect::<Result<_>>()?;
        self.0.adopt(handles, &name, described)?;
        self.build()
    }
}
