//! The devices that an engine may use. UCX opens a TCP port on each when it starts.

use std::fs;
use std::net::IpAddr;

use crate::{Error, ErrorKind, Result};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Network {
    /// Whatever the engine's own settings say, which is every device by default.
    Unrestricted,
    Loopback,
    /// TCP on this interface and on loopback, and every RDMA device.
    Interface(String),
}

impl Network {
    /// The network that this host's address `local` is on.
    pub fn of(local: IpAddr) -> Result<Self> {
        let local = local.to_canonical();
        if local.is_loopback() {
            return Ok(Self::Loopback);
        }
        let interfaces = if_addrs::get_if_addrs()
            .map_err(|error| Error::io("cannot list the network interfaces", error))?;
        let Some(interface) = interfaces.iter().find(|each| each.ip() == local) else {
            let text = format!("no interface has the address {local}: set UCX_NET_DEVICES");
            return Err(Error::new(ErrorKind::Unsupported, text));
        };
        // A further address may have a label, such as `eth0:1`.
        let name = interface.name.split(':').next().unwrap_or_default();
        Ok(Self::Interface(name.into()))
    }

    /// The value of UCX's `NET_DEVICES`.
    pub fn devices(&self) -> Option<String> {
        match self {
            Self::Unrestricted => None,
            Self::Loopback => Some("lo".into()),
            Self::Interface(name) => {
                let mut devices = rdma_ports();
                devices.extend([name.clone(), "lo".into()]);
                devices.dedup();
                Some(devices.join(","))
            }
        }
    }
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
