//! What carries a connection's transfers, from what UCX says of its endpoint and of each key.
//!
//! An endpoint has lanes, each with a transport and a memory domain at either end. A key lists the
//! domains that its memory is registered with. Memory moves by RDMA if a lane for remote memory
//! access has an RDMA transport, and the memory on each side is registered with that lane's domain.

use memory::Location;

use crate::format::envelope::Keys;
use crate::info::{Domains, Transport};

/// UD is not among them: it only sends messages, so UCX emulates reads and writes over it.
const ONE_SIDED: [&str; 5] = ["rc_verbs", "rc_mlx5", "dc_mlx5", "gga_mlx5", "srd"];
/// Transports that do not cross a network.
const LOCAL: [&str; 4] = ["cma", "cuda_copy", "cuda_ipc", "self"];

/// The lanes of an endpoint, the one that UCX prefers for transfers first. Empty if not known.
#[derive(Debug, Default)]
pub(super) struct Lanes(Vec<Lane>);

#[derive(Debug)]
struct Lane {
    transport: String,
    local_domain: u32,
    remote_domain: u32,
    /// Its place among the lanes for remote memory access, if it is one.
    rank: Option<u32>,
}

impl Lanes {
    /// Reads `ucp_ep_print_info`'s text. One lane that cannot be read leaves all unknown.
    pub(super) fn parse(description: &str) -> Self {
        let lines = description.lines().filter(|row| row.contains(" lane["));
        let mut lanes: Vec<_> = Option::from_iter(lines.map(Lane::parse)).unwrap_or_default();
        lanes.sort_by_key(|lane| lane.rank.unwrap_or(u32::MAX));
        Self(lanes)
    }

    pub(super) fn may_use_tcp(&self) -> bool {
        self.0.is_empty() || self.tcp_lanes() > 0
    }

    pub(super) fn tcp_lanes(&self) -> usize {
        self.0.iter().filter(|lane| lane.transport == "tcp").count()
    }

    pub(super) fn may_use_rdma(&self) -> bool {
        let is_plain = |name| name == "tcp" || LOCAL.contains(&name);
        self.0.is_empty() || !self.0.iter().all(|lane| is_plain(&lane.transport))
    }

    pub(super) fn has_cuda_ipc(&self) -> bool {
        self.0.iter().any(|lane| lane.transport == "cuda_ipc")
    }

    /// The domains here whose CUDA IPC lanes lead to the peer's pool.
    pub(super) fn cuda_ipc_domains(&self, keys: &Keys) -> Domains {
        let theirs = keys.domains();
        let leads =
            |lane: &&Lane| lane.transport == "cuda_ipc" && theirs.contains(lane.remote_domain);
        let lanes = self.0.iter().filter(leads);
        lanes.map(|lane| lane.local_domain).collect()
    }

    /// The domains here from which RDMA reaches the peer's pool.
    pub(super) fn rdma_domains(&self, keys: &Keys) -> Domains {
        let theirs = keys.domains();
        let lanes = self.0.iter().filter(|lane| lane.is_rdma_to(theirs));
        lanes.map(|lane| lane.local_domain).collect()
    }

    /// What carries transfers with the peer's pool, leaving CUDA IPC aside.
    pub(super) fn transport(&self, keys: &Keys) -> Transport {
        let theirs = keys.domains();
        for lane in self.0.iter().filter(|lane| lane.rank.is_some()) {
            if lane.transport == "cma" && keys.location == Location::Host {
                return Transport::Cma;
            }
            if lane.is_rdma_to(theirs) {
                return Transport::Rdma;
            }
        }
        let transports = self.0.iter().map(|lane| lane.transport.as_str());
        let mut networks = transports.filter(|name| !LOCAL.contains(name)).peekable();
        match networks.peek().is_some() && networks.all(|name| name == "tcp") {
            true => Transport::Tcp,
            false => Transport::Unknown,
        }
    }
}

impl Lane {
    /// As in `lane[1]:  2:rc_mlx5/mlx5_0:1.0 md[3]  -> md[5]/ib/sysdev[1] seg 8256 rma_bw#0 am`.
    fn parse(row: &str) -> Option<Self> {
        let number = |text: &str, after: &str| {
            let rest = text.split_once(after)?.1;
            rest.split([']', ' ']).next()?.parse().ok()
        };
        let (near, far) = row.split_once("]:")?.1.split_once("->")?;
        Some(Self {
            transport: near.split_once(':')?.1.split_once('/')?.0.to_owned(),
            local_domain: number(near, "md[")?,
            remote_domain: number(far, "md[")?,
            rank: number(far, "rma_bw#"),
        })
    }

    fn is_rdma_to(&self, theirs: Domains) -> bool {
        self.rank.is_some()
            && ONE_SIDED.contains(&self.transport.as_str())
            && theirs.contains(self.remote_domain)
    }
}

#[cfg(test)]
mod tests {
    use memory::Layout;

    use super::*;

    /// A pool with a region for each of these sets of domains.
    fn pool(location: Location, regions: &[u64]) -> Keys {
        let key = |domains: &u64| (4096, [&domains.to_le_bytes()[..], &[0, 0xff]].concat());
        Keys {
            geometry: memory::engine::Geometry::uniform(Layout::paged(1, 4096)),
            location,
            mappable: false,
            regions: regions.iter().map(key).collect(),
        }
    }

    const MLX5: &str = "\
#               peer: <no debug data>
#                 lane[0]:  3:ud_mlx5/mlx5_0:1.0 md[2]      -> md[4]/ib/sysdev[1] seg 4096 keepalive wireup
#                 lane[1]:  2:rc_mlx5/mlx5_0:1.0 md[2]      -> md[4]/ib/sysdev[1] seg 8256 rma_bw#0 am am_bw#0
#                 lane[2]: 12:rc_mlx5/mlx5_1:1.0 md[11]    -> md[5]/ib/sysdev[2] seg 8256 rma_bw#1
";

    #[test]
    fn memory_moves_by_rdma_only_through_a_domain_that_every_region_is_registered_with() {
        let (lanes, gpu) = (Lanes::parse(MLX5), Location::Cuda(0));
        let both = pool(gpu, &[0b11_0001]);
        assert_eq!(lanes.transport(&both), Transport::Rdma);
        assert_eq!(lanes.rdma_domains(&both), Domains::from_iter([2, 11]));
        let one = pool(gpu, &[0b11_0000, 0b10_0000]);
        assert_eq!(lanes.rdma_domains(&one), Domains::from_iter([11]));
        for regions in [&[0b1100][..], &[0b1_0000, 0b10_0000], &[0]] {
            let keys = pool(gpu, regions);
            assert_eq!(lanes.transport(&keys), Transport::Unknown);
            assert_eq!(lanes.rdma_domains(&keys), Domains::NONE);
        }
        assert!(!lanes.may_use_tcp());
    }

    #[test]
    fn a_description_that_cannot_be_read_is_no_evidence() {
        let keys = pool(Location::Host, &[u64::MAX]);
        for text in ["", &MLX5.replace("md[5]", "domain 5")] {
            let lanes = Lanes::parse(text);
            assert_eq!(lanes.transport(&keys), Transport::Unknown);
            assert!(lanes.may_use_tcp());
        }
    }
}
