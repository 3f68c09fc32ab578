//! A node, as its stage sees it.

use std::os::unix::process::ExitStatusExt;
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use support::Peer;

use crate::case::Case;
use crate::finding::{Class, Finding, patience};
use crate::network::Place;
use crate::order::{Answer, Verb, pack, text, unpack};

/// UCX opens a few descriptors on first use. One that leaks in each case soon passes this.
const SPARE_DESCRIPTORS: usize = 6;
/// UCX's and the allocator's pools grow to what the largest case needs, and stay.
const SPARE_BYTES: usize = 96 << 20;

pub struct Actor {
    pub name: &'static str,
    pub peer: Peer,
    /// What it held when it first had nothing but its lasting links.
    baseline: Option<Usage>,
}

#[derive(Clone, Copy, Debug)]
struct Usage {
    descriptors: usize,
    /// Mappings of pools, its own and its peers'.
    pools: usize,
    resident: usize,
}

impl Actor {
    pub fn start(name: &'static str, case: &Case, place: &Place) -> Self {
        let (case_name, holder) = (case.to_string(), place.namespace.map(|id| id.to_string()));
        let mut env = vec![
            ("NODE_NAME", name),
            ("NODE_CASE", &case_name),
            ("NODE_ADDRESS", &place.address),
            ("UCX_RDMA_CM_SOURCE_ADDRESS", &place.address),
            ("UCX_NET_DEVICES", &place.devices),
            ("UCX_TLS", case.setting.route.transports()),
            ("AWS_EC2_METADATA_DISABLED", "true"),
        ];
        env.extend(holder.as_deref().map(|id| ("NODE_NAMESPACE", id)));
        Self {
            name,
            peer: support::peer(name, &env, crate::node::main),
            baseline: None,
        }
    }

    pub fn tell(&mut self, verb: Verb, slot: u8, arguments: &[&[u8]]) -> Result<(), Finding> {
        self.is_alive()?;
        self.peer.send(pack(
            [verb.word().as_bytes(), &[slot]]
                .iter()
                .chain(arguments)
                .copied(),
        ));
        Ok(())
    }

    pub fn hear(&mut self, verb: Verb) -> Result<Answer, Finding> {
        match self.peer.recv_timeout(patience() + Duration::from_secs(5)) {
            Ok(answer) => match unpack(&answer).split_first().unwrap() {
                (error, parts) if error.is_empty() => Ok(Ok(parts.into())),
                (error, _) => Ok(Err(text(error).into())),
            },
            Err(error) if error.kind() == io::ErrorKind::TimedOut => {
                Class::Hang.found(format!("the {}'s thread is stuck in {verb:?}", self.name))
            }
            Err(_) => {
                self.peer.wait();
                Err(self.is_alive().unwrap_err())
            }
        }
    }

    pub fn ask(&mut self, verb: Verb, slot: u8) -> Result<Answer, Finding> {
        self.tell(verb, slot, &[])?;
        self.hear(verb)
    }

    pub fn is_alive(&mut self) -> Result<(), Finding> {
        match self.peer.status() {
            None => Ok(()),
            Some(status) => Class::of_status(status.code())
                .found(format!("the {} ended with {status}", self.name)),
        }
    }

    /// It must not have ended by itself before.
    pub fn kill(&mut self) -> Result<(), Finding> {
        match self.peer.kill().signal() {
            Some(libc::SIGKILL) => Ok(()),
            _ => self.is_alive(),
        }
    }

    pub fn exits_cleanly(&mut self) -> Result<(), Finding> {
        if !soon(|| self.peer.status().is_some()) {
            return Class::Hang.found(format!("the {} does not exit", self.name));
        }
        match self.peer.status() {
            Some(status) if status.success() => Ok(()),
            _ => self.is_alive(),
        }
    }

    /// Waits until it holds no more than at the first call, and no more than `pools` pools. A node
    /// that may hold none has dropped its engine, and so is no measure for later.
    pub fn returns_to_baseline(&mut self, pools: usize) -> Result<(), Finding> {
        let mut now = None;
        let back = soon(|| {
            now = self.usage();
            let Some(now) = now else { return true };
            let first = self.baseline.unwrap_or(now);
            now.pools <= pools
                && now.descriptors <= first.descriptors + SPARE_DESCRIPTORS
                && now.resident <= first.resident + SPARE_BYTES
        });
        self.is_alive()?;
        if !back {
            let (name, first) = (self.name, self.baseline);
            return Class::Leak.found(format!(
                "the {name} holds {now:?}, after {first:?} at first"
            ));
        }
        if pools > 0 {
            self.baseline = self.baseline.or(now);
        }
        Ok(())
    }

    /// The mappings of pools that it has now.
    pub fn pools(&self) -> usize {
        self.usage().map_or(0, |usage| usage.pools)
    }

    fn usage(&self) -> Option<Usage> {
        let folder = format!("/proc/{}", self.peer.id());
        let maps = fs::read_to_string(format!("{folder}/maps")).ok()?;
        Some(Usage {
            descriptors: fs::read_dir(format!("{folder}/fd")).ok()?.count(),
            pools: maps.matches("/memfd:xferguard").count(),
            resident: self.peer.probe().resident_bytes(),
        })
    }
}

/// Whether `condition` comes to hold before it is a hang.
pub fn soon(mut condition: impl FnMut() -> bool) -> bool {
    let (start, mut pause) = (Instant::now(), Duration::from_micros(500));
    while !condition() {
        if start.elapsed() > patience() {
            return false;
        }
        thread::sleep(pause);
        pause = (pause * 2).min(Duration::from_millis(50));
    }
    true
}
