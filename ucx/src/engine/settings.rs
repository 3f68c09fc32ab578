//! What a worker was built with.

use std::net::SocketAddr;
use std::time::Duration;

use memory::{Error, ErrorKind, Location};
use proto::Heartbeat;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Settings {
    pub heartbeat: Heartbeat,
    pub drain_timeout: Duration,
    pub spin: Duration,
    pub busy_poll: bool,
    /// Scattered native puts go as lists where the endpoint takes those.
    pub put_lists: bool,
    pub own_thread: bool,
    pub copy_threads: usize,
    pub receive_queue: usize,
    pub quarantine_limit: usize,
    /// The context's TCP receive segment.
    pub segment: usize,
    /// A longer message waits for its receiver, whichever protocol UCX would choose.
    pub eager_limit: usize,
    /// UCX may emulate the native path.
    pub unguarded: bool,
    /// Whether the context's TCP uses IPv6 alone, if it has any.
    pub ipv6: Option<bool>,
    /// Whether the context has an RDMA transport, for which memory is pinned.
    pub verbs: bool,
    /// Whether the context's transports include shared memory.
    pub shared_memory: bool,
    /// Whether they include `cuda_copy`, and `cuda_ipc`.
    pub cuda: bool,
    pub cuda_ipc: bool,
}

impl Settings {
    /// Whether the context's transports allow the direct path to memory at `location`.
    pub fn allows_direct(&self, location: Location) -> bool {
        self.shared_memory || (self.cuda_ipc && location != Location::Host)
    }

    /// UCX copies a connection's IPv6 address into a TCP endpoint that has room for its device's
    /// IPv4 one, and so overruns the heap. The other way round, the connection never opens.
    pub fn admit_family(&self, address: SocketAddr) -> Result<(), Error> {
        if self.ipv6.is_none_or(|ipv6| ipv6 == address.is_ipv6()) {
            return Ok(());
        }
        let text = format!(
            "UCX's TCP does not use the family of {address}: it takes IPv6, and then no IPv4, with \
             ContextBuilder::ipv6 or UCX_TCP_AF_PRIO=inet6"
        );
        Err(Error::new(ErrorKind::Unsupported, text))
    }
}
