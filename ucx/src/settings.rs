//! The common settings, typed. [`ContextBuilder::set`] reaches the rest.

use std::time::Duration;

use crate::context::ContextBuilder;

impl ContextBuilder {
    /// Uses only these transports, such as `rc`, `tcp`, `sm` or `cuda`. This is `TLS`.
    ///
    /// ```
    /// let builder = ucx::Context::builder().transports(["tcp"]).devices(["lo"]);
    /// assert_eq!(builder.build()?.transports()[0].to_string(), "tcp/lo");
    /// # Ok::<(), ucx::Error>(())
    /// ```
    pub fn transports(self, names: impl IntoIterator<Item: AsRef<str>>) -> Self {
        self.set("TLS", list(names))
    }

    /// Uses only these network devices, such as `eth0` or `mlx5_0:1`. This is `NET_DEVICES`.
    pub fn devices(self, names: impl IntoIterator<Item: AsRef<str>>) -> Self {
        self.set("NET_DEVICES", list(names))
    }

    /// Has TCP use IPv6 in place of IPv4, and leave out devices that have no such address. Listening
    /// on or connecting to an IPv6 address needs this, on both sides. This is `TCP_AF_PRIO`.
    pub fn ipv6(self) -> Self {
        self.set("TCP_AF_PRIO", "inet6")
    }

    /// Sends messages of at least this size only once the peer receives them. This is `RNDV_THRESH`.
    pub fn rendezvous_threshold(self, bytes: usize) -> Self {
        self.set("RNDV_THRESH", bytes.to_string())
    }

    /// The most network devices that one large transfer is spread over. This is `MAX_RNDV_RAILS`
    /// and `MAX_RMA_RAILS`.
    pub fn rails(self, count: u8) -> Self {
        let count = count.max(1).to_string();
        self.set("MAX_RNDV_RAILS", &count)
            .set("MAX_RMA_RAILS", count)
    }

    /// The size of TCP's messages, from 64 KiB, the default, to 64 MiB. Peers must have the
    /// same. This is `TCP_RX_SEG_SIZE` and `TCP_TX_SEG_SIZE`.
    pub fn tcp_segment(self, bytes: usize) -> Self {
        self.set("TCP_RX_SEG_SIZE", bytes.to_string())
    }

    /// How often UCX itself checks idle peers, which is how a plain one is found dead on a
    /// transport with no connection to break. This is `KEEPALIVE_INTERVAL`.
    pub fn keepalive(self, interval: Duration) -> Self {
        self.set("KEEPALIVE_INTERVAL", format!("{}us", interval.as_micros()))
    }
}

fn list(names: impl IntoIterator<Item: AsRef<str>>) -> String {
    let names = names.into_iter().map(|name| name.as_ref().to_owned());
    names.collect::<Vec<_>>().join(",")
}
