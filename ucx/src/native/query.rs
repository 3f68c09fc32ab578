//! What UCX can be asked about contexts, endpoints, memory and keys.

use std::cmp::Ordering;
use std::net::SocketAddr;
use std::ptr::{self, NonNull};
use std::time::Duration;

use memory::{Error, ErrorKind, Location, Result};
use ucx_sys::*;

use super::context::Context;
use super::endpoint::Endpoint;
use super::exit::Calls;
use super::memory::{Mapped, Rkey, memory_type};
use super::socket::from_c;
use super::status::Status;
use super::worker::Worker;

impl Context {
    pub fn supports(&self, location: Location) -> bool {
        let mut attr = ucp_context_attr_t {
            field_mask: UCP_ATTR_FIELD_MEMORY_TYPES.into(),
            ..Default::default()
        };
        // SAFETY: the context is live. A failure leaves no type set.
        unsafe { (self.ucx.ucp_context_query)(self.raw, &mut attr) };
        memory_type(location).is_some_and(|kind| attr.memory_types >> kind & 1 == 1)
    }
}

impl Worker {
    pub fn describe(&self, endpoint: Option<&Endpoint>) -> String {
        // SAFETY: the worker, the endpoint and the stream are live.
        printed(|stream| unsafe {
            match endpoint {
                Some(endpoint) => (self.ucx.ucp_ep_print_info)(endpoint.raw, stream),
                None => (self.ucx.ucp_worker_print_info)(self.raw, stream),
            }
        })
    }

    /// The local and the remote address of an endpoint that was made through a listener.
    pub fn sockets(&self, endpoint: &Endpoint) -> Option<(SocketAddr, SocketAddr)> {
        let fields = UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR | UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR;
        let mut attr = ucp_ep_attr_t {
            field_mask: fields.into(),
            ..Default::default()
        };
        // SAFETY: the endpoint is open. A failure leaves addresses of no family.
        unsafe { (self.ucx.ucp_ep_query)(endpoint.raw, &mut attr) };
        from_c(&attr.local_sockaddr).zip(from_c(&attr.remote_sockaddr))
    }

    pub fn estimate(&self, endpoint: &Endpoint, bytes: usize) -> Result<Duration> {
        // Of two transports on one adapter a worker may close the slower. The estimate then reads
        // past the end of the worker's table, which it indexes as if none had gone.
        let mut devices = self.context.transports();
        devices.retain(|(_, device)| !device.starts_with("memory") && device != "cuda");
        devices.sort_by(|a, b| a.1.cmp(&b.1));
        if let Some(pair) = devices.windows(2).find(|pair| pair[0].1 == pair[1].1) {
            let text = format!(
                "UCX's estimate can crash where a device has several transports, as {} has",
                pair[0].1
            );
            return Err(Error::new(ErrorKind::Unsupported, text));
        }
        let param = ucp_ep_evaluate_perf_param_t {
            field_mask: UCP_EP_PERF_PARAM_FIELD_MESSAGE_SIZE.into(),
            message_size: bytes,
        };
        let mut attr = ucp_ep_evaluate_perf_attr_t {
            field_mask: UCP_EP_PERF_ATTR_FIELD_ESTIMATED_TIME.into(),
            estimated_time: 0.0,
        };
        // SAFETY: the endpoint is open and connected.
        Status(unsafe { (self.ucx.ucp_ep_evaluate_perf)(endpoint.raw, &param, &mut attr) })
            .check("cannot estimate a transfer's time")?;
        let text = "UCX has no estimate for this endpoint";
        Duration::try_from_secs_f64(attr.estimated_time)
            .map_err(|_| Error::new(ErrorKind::Unsupported, text))
    }

    /// Both keys are this worker's.
    pub fn compare(&self, first: &Rkey, second: &Rkey) -> Result<Ordering> {
        let Some(compare) = self.ucx.ucp_rkey_compare else {
            let text = "this UCX is too old to compare keys";
            return Err(Error::new(ErrorKind::Unsupported, text));
        };
        let (params, mut order) = (ucp_rkey_compare_params_t::default(), 0);
        // SAFETY: the worker and its keys are live.
        Status(unsafe { compare(self.raw, first.raw, second.raw, &params, &mut order) })
            .check("cannot compare the keys")?;
        Ok(order.cmp(&0))
    }
}

impl Rkey {
    /// Where the peer's `address` is in this process, for as long as the key lives.
    pub fn mapped(&self, address: u64) -> Option<NonNull<u8>> {
        let mut here = ptr::null_mut();
        // SAFETY: the key is live. A failure leaves the pointer null.
        unsafe { (self.ucx.ucp_rkey_ptr)(self.raw, address, &mut here) };
        NonNull::new(here.cast())
    }
}

impl Mapped {
    pub fn prefetch(&self) -> Result<()> {
        let fields = UCP_MEM_ADVISE_PARAM_FIELD_ADDRESS
            | UCP_MEM_ADVISE_PARAM_FIELD_LENGTH
            | UCP_MEM_ADVISE_PARAM_FIELD_ADVICE;
        let (context, _calls) = (&self.context, Calls::begin());
        let regions = self.pool().regions().iter().filter(|_| self.is_pinned);
        for (region, &handle) in regions.zip(self.handles()) {
            let mut params = ucp_mem_advise_params_t {
                field_mask: fields.into(),
                address: region.start.as_ptr().cast(),
                length: region.len,
                advice: UCP_MADV_WILLNEED,
            };
            // SAFETY: the handle is of this context, and covers the region.
            Status(unsafe { (context.ucx.ucp_mem_advise)(context.raw, handle, &mut params) })
                .check("cannot prefetch registered memory")?;
        }
        Ok(())
    }
}
