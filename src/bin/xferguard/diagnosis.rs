//! Tests the way to an exchange, step by step.

use std::net::SocketAddr;
use std::os::unix::ffi::OsStringExt;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use tokio::net::TcpStream;
use xferguard::kv::probe::{self, Probe, Sample, Step};
use xferguard::kv::{EngineKind, Exchange, Identity, Shape};
use xferguard::{Error, ErrorKind, Pool, Result};

use crate::args::{EngineName, PathName};
use crate::waiting::{leave, within};

const NAME: &str = "name";
const PORT: &str = "control port";
const VERSIONS: &str = "versions and shape";
const DATA: &str = "data connection";
const PATH: &str = "path and transport";
const TRANSFER: &str = "verified transfer";
const SPEED: &str = "latency and bandwidth";

/// Each figure is from this many reads, or from fewer if they have taken [`MEASURING`].
const READS: usize = 15;
const MEASURING: Duration = Duration::from_millis(250);

const CHECK_HERE: &str = "run `xferguard doctor` on this host";
const CHECK_THERE: &str = "read the server's log, and run `xferguard doctor` on its host";

pub struct Diagnosis<F> {
    /// The limit on each step.
    pub timeout: Duration,
    /// The one that the server must have.
    pub engine: Option<EngineName>,
    /// Hears of each step that passes, and what it found.
    pub passed: F,
}

pub struct Fault {
    pub step: &'static str,
    pub error: Error,
    pub remedy: &'static str,
}

impl<F: FnMut(&'static str, String)> Diagnosis<F> {
    /// Succeeds, with the figures, if a pull from `addr` would work.
    pub async fn run(&mut self, addr: &str) -> Result<Value, Fault> {
        let (socket, addr) = self.reach(addr).await?;
        let (server, engine) = self.identify(socket).await?;
        let exchange = self.imitate(&server, engine).await;
        let exchange = exchange.map_err(fault(DATA, |_| CHECK_HERE))?;
        let figures = self.connect(&exchange, &addr.to_string()).await;
        leave(&exchange).await;
        figures
    }

    async fn reach(&mut self, addr: &str) -> Result<(TcpStream, SocketAddr), Fault> {
        let addrs = within(self.timeout, probe::resolve(addr)).await;
        let addrs = addrs.map_err(fault(
            NAME,
            |_| "check the spelling and this host's name server, or give an IP address",
        ))?;
        let addrs = Vec::from_iter(addrs.iter().map(SocketAddr::to_string));
        (self.passed)(NAME, addrs.join(", "));

        let ends = within(self.timeout, async {
            let socket = probe::connect(addr).await?;
            let ends = socket
                .local_addr()
                .and_then(|it| Ok((it, socket.peer_addr()?)));
            let ends = ends.map_err(|error| Error::io("cannot connect", error))?;
            Ok((socket, ends))
        });
        let (socket, (local, remote)) = ends.await.map_err(fault(PORT, |kind| match kind {
            ErrorKind::Refused => {
                "nothing listens there: check the port, and that the server runs and listens on an address that this host can reach"
            }
            ErrorKind::TimedOut => "check the address, and open that port in each firewall on the way",
            _ => "check the address, and this host's routes and firewall",
        }))?;
        (self.passed)(PORT, format!("{} reaches {remote}", local.ip()));
        Ok((socket, remote))
    }

    async fn identify(&mut self, socket: TcpStream) -> Result<(Identity, EngineName), Fault> {
        let server = within(self.timeout, probe::inspect_over(socket)).await;
        let server = server.map_err(fault(VERSIONS, greeting_remedy))?;
        let (name, kind) = (server.name(), server.engine());
        let engine = match (kind, self.engine) {
            (EngineKind::Ucx, None | Some(EngineName::Ucx)) => EngineName::Ucx,
            (EngineKind::Nixl, None | Some(EngineName::Nixl)) => EngineName::Nixl,
            _ => {
                let text = format!("the engine differs: the server has {kind}");
                let error = Error::new(ErrorKind::Mismatch, text);
                return Err(fault(VERSIONS, |_| "give both sides the same engine")(
                    error,
                ));
            }
        };
        let shapes = Vec::from_iter(server.shapes().iter().map(describe)).join("; and ");
        let found =
            format!("{name:?} has this release's protocol, the engine {kind}, and {shapes}");
        (self.passed)(VERSIONS, found);
        Ok((server, engine))
    }

    /// An exchange that agrees with `server`. Its name is new, so it is taken for no other peer.
    async fn imitate(&self, server: &Identity, engine: EngineName) -> Result<Exchange> {
        let name = format!("doctor-{:016x}", fastrand::u64(..));
        let credential = std::env::var_os("XFERGUARD_CREDENTIAL").unwrap_or_default();
        let silence = self.timeout.max(Duration::from_secs(10));
        let mut builder = Exchange::builder(name, server.shape().clone())
            .credential(credential.into_vec())
            .heartbeat(Duration::from_secs(1), silence)
            .timeout(self.timeout);
        for shape in &server.shapes()[1..] {
            builder = builder.group(shape.clone(), &Pool::exposed(shape.layout(1))?);
        }
        let pool = Pool::exposed(server.shape().layout(1))?;
        builder.build(engine.engine(PathName::Auto), &pool).await
    }

    async fn connect(&mut self, exchange: &Exchange, addr: &str) -> Result<Value, Fault> {
        let started = Instant::now();
        let probe = Probe::dial(exchange, addr).await;
        let probe = probe.map_err(|(step, error)| Fault {
            step: DATA,
            remedy: handshake_remedy(step, error.kind()),
            error,
        })?;
        let found = format!("the engines connected in {:.1?}", started.elapsed());
        (self.passed)(DATA, found);

        let (path, transport) = (probe.route().path(), probe.route().transport());
        (self.passed)(PATH, format!("path {path} over {transport}"));

        let transfer = async {
            let mut sample = within(self.timeout, probe.sample()).await?;
            let len = self.largest_quick_read(&mut sample).await?;
            Ok((sample, len))
        };
        let (mut sample, len) = transfer.await.map_err(fault(TRANSFER, transfer_remedy))?;
        (self.passed)(TRANSFER, format!("{len} bytes, every one verified"));

        let times = async {
            Ok((
                self.median(&mut sample, 8).await?,
                self.median(&mut sample, len).await?,
            ))
        };
        let (latency, time) = times.await.map_err(fault(SPEED, transfer_remedy))?;
        let rate = len as f64 / time.as_secs_f64();
        let found = format!("{latency:.1?} to read 8 bytes, and {:.1} MB/s", rate / 1e6);
        (self.passed)(SPEED, found);
        Ok(json!({
            "engine": exchange.identity().engine().to_string(),
            "path": path.to_string(),
            "transport": transport,
            "bytes": len,
            "verified": true,
            "latency_us": latency.as_secs_f64() * 1e6,
            "bytes_per_second": rate,
        }))
    }

    /// Reads ever more of the sample, so that a slow link is not taken for a broken one.
    async fn largest_quick_read(&self, sample: &mut Sample) -> Result<usize> {
        let mut len = Sample::BYTES / 64;
        while sample.read(len, self.timeout).await? < self.timeout / 32 && len < Sample::BYTES {
            len *= 4;
        }
        Ok(len)
    }

    async fn median(&self, sample: &mut Sample, len: usize) -> Result<Duration> {
        let mut times = Vec::new();
        while times.len() < READS && times.iter().sum::<Duration>() < MEASURING {
            times.push(sample.read(len, self.timeout).await?);
        }
        times.sort_unstable();
        Ok(times[times.len() / 2])
    }
}

fn fault(step: &'static str, remedy: fn(ErrorKind) -> &'static str) -> impl Fn(Error) -> Fault {
    move |error| Fault {
        step,
        remedy: remedy(error.kind()),
        error,
    }
}

fn greeting_remedy(kind: ErrorKind) -> &'static str {
    match kind {
        ErrorKind::Refused => "give both sides the same XFERGUARD_TOKEN",
        ErrorKind::Unsupported => "run the same release on both sides",
        ErrorKind::Malformed => "another kind of server listens there: check the port",
        ErrorKind::TimedOut | ErrorKind::PeerLost => {
            "check that the port is an exchange's, that the server is not frozen, and that a proxy on the way reaches it"
        }
        _ => CHECK_THERE,
    }
}

fn handshake_remedy(step: Step, kind: ErrorKind) -> &'static str {
    match (step, kind) {
        (Step::Port | Step::Identity, _) => {
            "an earlier connection worked: allow several from each client, or dial one server's own address"
        }
        (Step::LargePackets, _) => {
            "lower the MTU of both hosts' devices to the smallest on the way, or let ICMP's \"fragmentation needed\" and \"packet too big\" through"
        }
        (Step::Admission, ErrorKind::Refused) => {
            "the server vets its clients: set XFERGUARD_CREDENTIAL, and have it admit names that begin with \"doctor-\""
        }
        (Step::Admission, ErrorKind::LimitReached) => "raise that limit at the server",
        (Step::Admission, _) => CHECK_THERE,
        (Step::OwnEngine, _) => CHECK_HERE,
        (Step::DataSockets, _) => {
            "let six connections from each client through, all to the same server"
        }
        (Step::Engines, _) => {
            "compare the UCX_ variables and `xferguard doctor` on both hosts, and unset UCX_NET_DEVICES on both to need only this port"
        }
    }
}

fn transfer_remedy(kind: ErrorKind) -> &'static str {
    match kind {
        ErrorKind::TimedOut | ErrorKind::PeerLost => {
            "the engines connect, and then data stops: check the MTU and the firewalls of that transport's devices, and the server's log"
        }
        ErrorKind::Mismatch => "something on the way changes data: check each proxy and card",
        _ => CHECK_THERE,
    }
}

fn describe(shape: &Shape) -> String {
    let bytes = shape.layout(1).block_bytes();
    if *shape == Shape::opaque(bytes) {
        return format!("blocks of {bytes} bytes");
    }
    let element = shape.element().map_or_else(
        || format!("{} bytes", shape.element_bytes()),
        |element| format!("{element:?}"),
    );
    format!(
        "blocks of {bytes} bytes (model {:?}, layers {:?} of {}, {} tensors, heads {:?} of {}, head size {}, {} tokens, elements of {element}, {:?})",
        shape.model(),
        shape.stage(),
        shape.layers(),
        shape.tensors(),
        shape.shard(),
        shape.heads(),
        shape.head_size(),
        shape.tokens(),
        shape.order(),
    )
}
