//! Where a process runs: on loopback, or in a network namespace of its own on a private bridge.

use std::env;
use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use crate::Result;

pub struct Host {
    pub ip: String,
    /// Keeps the namespace alive through restarts, and ends when its input closes.
    holder: Option<Child>,
}

/// Runs this program again, as root of a network that reaches nothing else.
pub fn enter_private_network() -> Result {
    let mut command = Command::new("unshare");
    command
        .arg("-rn")
        .arg(env::current_exe()?)
        .args(env::args().skip(1))
        .arg("supervisor")
        // Listening beyond loopback needs one. A real cluster's is long and random.
        .env("XFERGUARD_TOKEN", "a private network");
    Err(format!("cannot run unshare: {}", command.exec()).into())
}

impl Host {
    pub fn loopback() -> Self {
        Self {
            ip: "127.0.0.1".into(),
            holder: None,
        }
    }

    pub fn namespaces(count: usize) -> Result<Vec<Self>> {
        shell("ip link add bridge type bridge; ip link set bridge up")?;
        (1..=count).map(Self::namespace).collect()
    }

    fn namespace(number: usize) -> Result<Self> {
        let mut holder = Command::new("unshare");
        holder
            .args(["-n", "sh", "-c", "echo; exec cat"])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        let mut holder = holder.spawn()?;
        BufReader::new(holder.stdout.as_mut().ok_or("no output")?).read_line(&mut String::new())?;
        let (id, ip) = (holder.id(), format!("192.0.2.{number}"));
        shell(&format!(
            "ip link add v{number} type veth peer name eth0 netns {id}
             ip link set v{number} master bridge up
             nsenter -t {id} -n sh -ec 'ip addr add {ip}/24 dev eth0; ip link set eth0 up; ip link set lo up'"
        ))?;
        Ok(Self {
            ip,
            holder: Some(holder),
        })
    }

    /// This program, on this host.
    pub fn command(&self) -> Result<Command> {
        let Some(holder) = &self.holder else {
            let mut command = Command::new(env::current_exe()?);
            command.env("UCX_NET_DEVICES", "lo");
            return Ok(command);
        };
        let mut command = Command::new("nsenter");
        command
            .args(["-t", &holder.id().to_string(), "-n"])
            .arg(env::current_exe()?);
        command.env("UCX_NET_DEVICES", "eth0").env("UCX_TLS", "tcp");
        Ok(command)
    }
}

fn shell(script: &str) -> Result {
    let status = Command::new("sh")
        .args(["-ec", &format!("PATH=$PATH:/usr/sbin:/sbin; {script}")])
        .status()?;
    if status.success() {
        Ok(())
    } else {
        Err(format!("cannot set up the network: {script}").into())
    }
}
