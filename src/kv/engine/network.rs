//! The devices that an engine may use. UCX opens a TCP port on each when it starts.

use std::fs;
use std::net::IpAddr;

use crate::{Error, ErrorKind, Result};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Network {
    /// TCP on the sockets that handshakes make, which UCX takes for loopback's, and perhaps every
    /// RDMA device.
    SharedPort {
        rdma: bool,
    },
    /// Whatever the engine's own settings say, which is every device by default.
    Unrestricted,
    Loopback,
    /// TCP on this interface and on loopback, and every RDMA device.
    Interface(String),
}

impl Network {
    /// For an exchange that is reached, or dials, from beyond loopback or not.
    pub fn shared_port(beyond_loopback: bool) -> Self {
        let rdma = beyond_loopback && !rdma_ports().is_empty();
        Self::SharedPort { rdma }
    }

    /// The network that this host's address `local` is on.
    pub fn of(local: IpAddr) -> Result<Self> {
        if local.is_loopback() {
            return Ok(Self::Loopback);
        }
        device_of(local).map(Self::Interface).ok_or_else(|| {
            let text = format!("no interface has the address {local}: set UCX_NET_DEVICES");
            Error::new(ErrorKind::Unsupported, text)
        })
    }

    /// The value of UCX's `NET_DEVICES`.
    pub fn devices(&self) -> Option<String> {
        let mut devices = match self {
            Self::Unrestricted => return None,
            Self::Loopback | Self::SharedPort { rdma: false } => Vec::new(),
            Self::SharedPort { rdma: true } => rdma_ports(),
            Self::Interface(name) => [rdma_ports(), vec![name.clone()]].concat(),
        };
        devices.push("lo".into());
        devices.dedup();
        Some(devices.join(","))
    }
}

/// The interface that has this host's address `local`.
pub(super) fn device_of(local: IpAddr) -> Option<String> {
    if local.is_loopback() {
        return Some("lo".into());
    }
    let interfaces = if_addrs::get_if_addrs().ok()?;
    let interface = interfaces.iter().find(|each| each.ip() == local)?;
    // A further address may have a label, such as `eth0:1`.
    interface.name.split(':').next().map(Into::into)
}

/// Named as UCX names them, such as `mlx5_0:1`.
fn rdma_ports() -> Vec<String> {
    let names = |folder: String| {
        let entries = fs::read_dir(folder).into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().into_string().ok())
    };
    let ports = |device| {
        names(format!("/sys/class/infiniband/{device}/ports"))
            .map(move |port| format!("{device}:{port}"))
    };
    names("/sys/class/infiniband".into())
        .flat_map(ports)
        .collect()
}
