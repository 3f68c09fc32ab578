//! UCX's own streams, which plain peers use.

use std::slice;

use ucx_sys::*;

use super::endpoint::Endpoint;
use super::request::{Local, Posted};
use super::worker::Worker;

impl Worker {
    /// # Safety
    /// `data` stays valid until the request ends.
    pub unsafe fn stream_send(&self, endpoint: &Endpoint, token: u64, data: Local) -> Posted {
        let param = self.param(Some(data), 0);
        // SAFETY: the caller's promise.
        self.post(Some(endpoint), token, || unsafe {
            (self.ucx.ucp_stream_send_nbx)(endpoint.raw, data.start, data.count, &param)
        })
    }

    /// Gives `take` all the stream data that has arrived, with the identity of its endpoint.
    #[inline]
    pub fn drain_streams(&self, mut take: impl FnMut(usize, &[u8])) {
        let mut ready = ucp_stream_poll_ep_t::default();
        // SAFETY: the worker is live, and there is room for one entry.
        while unsafe { (self.ucx.ucp_stream_worker_poll)(self.raw, &mut ready, 1, 0) } > 0 {
            loop {
                let mut len = 0;
                // SAFETY: UCX lists only open endpoints, and lends `len` bytes until the release.
                unsafe {
                    let data = (self.ucx.ucp_stream_recv_data_nb)(ready.ep, &mut len);
                    if !UCS_PTR_IS_PTR(data) {
                        break;
                    }
                    take(ready.ep.addr(), slice::from_raw_parts(data.cast(), len));
                    (self.ucx.ucp_stream_data_release)(ready.ep, data);
                }
            }
        }
    }
}
