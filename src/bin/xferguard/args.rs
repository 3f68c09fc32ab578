use std::net::{SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::ArgPredicate;
use clap::{Args, Parser, ValueEnum, value_parser};
use xferguard::kv::{Engine, Path};

/// Moves blocks of memory between processes over UCX or NIXL.
///
/// Exits 0 on success, 1 on failure and 2 on bad usage. RUST_LOG sets what is logged.
/// XFERGUARD_TOKEN is a secret that a server and its clients must share.
#[derive(Debug, Parser)]
#[command(name = "xferguard", version)]
pub enum Command {
    /// Test this host's libraries and settings, or the way to a server, and say what to change
    Doctor(Doctor),
    /// Serve a file, or generated blocks, until SIGINT or SIGTERM
    Serve(Serve),
    /// Pull from a server and verify every byte
    Pull(Pull),
}

#[derive(Debug, Args)]
pub struct Doctor {
    /// Test the way to this server or exchange, as HOST:PORT
    #[arg(long, value_name = "ADDR", value_parser = host_and_port)]
    pub peer: Option<String>,
    /// Fail unless the peer has this engine
    #[arg(long, requires = "peer")]
    pub engine: Option<EngineName>,
    /// The limit on each step; 10 by default with --peer
    #[arg(long, value_name = "SECS", value_parser = seconds, default_value = "30")]
    #[arg(default_value_if("peer", ArgPredicate::IsPresent, "10"))]
    pub timeout: Duration,
    /// Print one JSON object
    #[arg(long)]
    pub json: bool,
}

#[derive(Debug, Args)]
pub struct Serve {
    /// The library that moves the data
    #[arg(long)]
    pub engine: EngineName,
    /// The TCP address for handshakes, as HOST:PORT; port 0 picks one
    #[arg(long, value_name = "ADDR", value_parser = resolve)]
    pub listen: SocketAddr,
    /// Serve clients that have no XFERGUARD_TOKEN, which an address beyond loopback needs otherwise
    #[arg(long)]
    pub allow_anyone: bool,
    /// Serve Prometheus metrics over HTTP on this address, as HOST:PORT, to whoever reaches it
    #[arg(long, value_name = "ADDR", value_parser = fixed_port)]
    pub metrics: Option<SocketAddr>,
    /// Serve this file, which is read into memory
    #[arg(long, value_name = "PATH", conflicts_with = "blocks")]
    pub file: Option<PathBuf>,
    /// Serve this many generated blocks
    #[arg(long, value_name = "N", default_value_t = 16384, value_parser = value_parser!(u32).range(1..))]
    pub blocks: u32,
    /// The size of a block
    #[arg(long, value_name = "BYTES", default_value_t = 32768, value_parser = value_parser!(u32).range(1..))]
    pub block_size: u32,
    /// Where the blocks are kept; cuda is the first GPU in CUDA_VISIBLE_DEVICES
    #[arg(long, default_value = "host")]
    pub memory: MemoryName,
}

#[derive(Debug, Args)]
pub struct Pull {
    /// The server, as HOST:PORT
    #[arg(value_name = "ADDR", value_parser = host_and_port)]
    pub addr: String,
    /// The library that moves the data; it must be the server's
    #[arg(long)]
    pub engine: EngineName,
    /// Write all that the server has to this file
    #[arg(long, value_name = "PATH", conflicts_with = "blocks")]
    pub out: Option<PathBuf>,
    /// Pull this many random blocks instead of everything
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    pub blocks: Option<u32>,
    /// Pull this many times and report the median
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..))]
    pub repeat: u32,
    /// The limit on each connect and each transfer
    #[arg(long, value_name = "SECS", default_value = "30", value_parser = seconds)]
    pub timeout: Duration,
    /// How the data moves
    #[arg(long, default_value = "auto")]
    pub path: PathName,
    /// Where the blocks arrive; cuda is the first GPU in CUDA_VISIBLE_DEVICES
    #[arg(long, default_value = "host")]
    pub memory: MemoryName,
    /// Print one JSON object
    #[arg(long)]
    pub json: bool,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum EngineName {
    Ucx,
    Nixl,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum PathName {
    /// The fastest path that no client's death can harm the server on
    Auto,
    /// Map the server's memory and copy (ucx, same host)
    Direct,
    /// The library's own reads; over TCP, killing this client can abort the server
    Native,
    /// The server checks each request and sends the blocks
    Served,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum MemoryName {
    Host,
    Cuda,
}

impl EngineName {
    pub fn engine(self, path: PathName) -> Engine {
        let engine = match self {
            Self::Ucx => Engine::ucx(),
            Self::Nixl => Engine::nixl(),
        };
        match path {
            PathName::Auto => engine,
            PathName::Direct => engine.with_path(Path::Direct),
            // SAFETY: the user has asked for this path, whose help says what it risks.
            PathName::Native => unsafe { engine.allow_unguarded() }.with_path(Path::Native),
            PathName::Served => engine.with_path(Path::Served),
        }
    }
}

fn host_and_port(text: &str) -> Result<String, &'static str> {
    let is_host = |host: &str| !host.is_empty() && !host.contains(['/', ' ']);
    match text.rsplit_once(':') {
        Some((host, port)) if is_host(host) && port.parse::<u16>().is_ok() => Ok(text.into()),
        _ => Err("expected HOST:PORT, such as 127.0.0.1:7000"),
    }
}

fn resolve(text: &str) -> Result<SocketAddr, String> {
    let addrs = host_and_port(text)?.to_socket_addrs();
    let mut addrs = addrs.map_err(|error| error.to_string())?;
    addrs.next().ok_or_else(|| "the host has no address".into())
}

fn fixed_port(text: &str) -> Result<SocketAddr, String> {
    match resolve(text)? {
        addr if addr.port() == 0 => Err("a scraper needs a known port, so it cannot be 0".into()),
        addr => Ok(addr),
    }
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    match text.parse().map(Duration::try_from_secs_f64) {
        Ok(Ok(duration)) if !duration.is_zero() => Ok(duration),
        _ => Err("expected a number of seconds above 0"),
    }
}
