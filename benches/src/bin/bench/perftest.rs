//! Runs UCX's own `ucx_perftest`.

use std::net::TcpListener;
use std::process::Command;
use std::time::Duration;
use std::{fs, thread};

use xferguard_benches::Result;

use crate::run::Process;

/// The median microseconds of a latency test, or the millions of operations a second of another.
pub fn measure(mut server: Command, mut client: Command) -> Result<f64> {
    let is_latency = (client.get_args()).any(|word| word.as_encoded_bytes().ends_with(b"_lat"));
    let port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
    server.args(["-p", &port.to_string()]);
    client.args(["-p", &port.to_string(), "-f", "-v", "127.0.0.1"]);
    let mut server = Process::start(server)?;
    // The server takes one connection, so trying one is no way to wait. Its alarm ends this loop.
    let listening = format!(":{port:04X} 00000000:0000 0A");
    while !fs::read_to_string("/proc/net/tcp")?.contains(&listening) && server.status()?.is_none() {
        thread::sleep(Duration::from_millis(2));
    }
    let output = Process::start(client)?.finish()?;
    server.finish()?;
    // Iterations, median latency, and at the end the overall rate.
    let columns: Vec<f64> = (output.lines().last().unwrap_or_default().split(','))
        .map_while(|column| column.trim().parse().ok())
        .collect();
    match columns[..] {
        [_, median, _, ..] if is_latency => Ok(median),
        [_, _, .., rate] => Ok(rate / 1e6),
        _ => Err(format!("it printed {output:?}").into()),
    }
}
