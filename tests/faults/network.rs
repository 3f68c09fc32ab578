//! A link that can be cut: between two network namespaces, or two Soft-RoCE devices.

use std::ffi::CStr;
use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::process::Command;
use std::{env, io, ptr};

use support::Peer;

/// The device and address of the survivor's end, and of the victim's.
const NEAR: (&str, &str) = ("near", "10.77.0.1");
const FAR: (&str, &str) = ("far", "10.77.0.2");

pub struct Network {
    /// Has the far namespace, if there is one. This process is in the near one.
    holder: Option<Peer>,
    cut: Option<Cut>,
}

/// Where a node is on the network.
#[derive(Clone)]
pub struct Place {
    /// The value of `UCX_NET_DEVICES`.
    pub devices: String,
    pub address: String,
    /// The process whose namespace [`enter`] takes.
    pub namespace: Option<u32>,
}

impl Default for Place {
    fn default() -> Self {
        Self {
            devices: support::devices(),
            address: support::host().to_string(),
            namespace: None,
        }
    }
}

#[derive(Clone, Copy)]
pub enum Cut {
    /// The victim loses its route.
    LinkDown,
    /// Packets vanish, and neither side is told.
    Firewall,
    /// 20 Mbit/s get through each way.
    Slow,
    /// One packet in 50 vanishes.
    Lossy,
}

impl Network {
    pub fn new() -> io::Result<Self> {
        let network = match support::on_verbs() {
            true => Self::on_soft_roce()?,
            false => Self::in_namespaces()?,
        };
        for end in [NEAR, FAR] {
            network.run(
                end,
                "nft add table ip cut; add chain ip cut in { type filter hook input priority 0; }",
            )?;
        }
        Ok(network)
    }

    /// `tests/rdma/with-link` has made the link.
    fn on_soft_roce() -> io::Result<Self> {
        if env::var_os("XFERGUARD_TEST_RDMA_LINK").is_none() {
            return Err(io::Error::other("a real card's link is not ours to cut"));
        }
        Ok(Self {
            holder: None,
            cut: None,
        })
    }

    /// Moves this process, which has one thread, into new namespaces, as `unshare -rn` does.
    fn in_namespaces() -> io::Result<Self> {
        // SAFETY: these calls take no pointers.
        let (user, group) = unsafe {
            let ids = (libc::geteuid(), libc::getegid());
            check(libc::unshare(libc::CLONE_NEWUSER | libc::CLONE_NEWNET))?;
            ids
        };
        fs::write("/proc/self/setgroups", "deny")?;
        fs::write("/proc/self/uid_map", format!("0 {user} 1"))?;
        fs::write("/proc/self/gid_map", format!("0 {group} 1"))?;
        show_own_devices()?;
        let holder = support::peer("namespace", &[], |parent| {
            // SAFETY: the call takes no pointers.
            check(unsafe { libc::unshare(libc::CLONE_NEWNET) }).unwrap();
            parent.send("made");
            loop {
                std::thread::park();
            }
        });
        holder.expect("made");
        let pair = format!(
            "ip link add near type veth peer name far netns {}",
            holder.id()
        );
        let network = Self {
            holder: Some(holder),
            cut: None,
        };
        network.run(NEAR, &pair)?;
        for end @ (device, address) in [NEAR, FAR] {
            network.run(end, "ip link set lo up")?;
            network.run(end, &format!("ip address add {address}/24 dev {device}"))?;
            // One hardware address for both ends spares a healed link the wait for ARP.
            network.run(
                end,
                &format!("ip link set {device} address 02:00:00:00:00:01 arp off up"),
            )?;
        }
        Ok(network)
    }

    /// Where the survivor is, and where the victim is.
    pub fn places(&self) -> [Place; 2] {
        let place = |(device, address): (&str, &str), namespace| Place {
            devices: match self.holder {
                Some(_) => device.into(),
                None => format!("rxe_{device}:1"),
            },
            address: address.into(),
            namespace,
        };
        [
            place(NEAR, None),
            place(FAR, self.holder.as_ref().map(|holder| holder.id())),
        ]
    }

    pub fn cut(&mut self, cut: Cut) {
        // Soft-RoCE fails UCX's UD queue pair when its link goes down, and UCX aborts on that.
        let cut = match (cut, &self.holder) {
            (Cut::LinkDown, None) => Cut::Firewall,
            _ => cut,
        };
        self.cut = Some(cut);
        match cut {
            Cut::LinkDown => self.run(FAR, "ip link set far down").unwrap(),
            Cut::Firewall => self.on_both("nft add rule ip cut in iifname END drop"),
            Cut::Slow => {
                self.on_both("tc qdisc add dev END root tbf rate 20mbit burst 128k latency 200ms")
            }
            Cut::Lossy => {
                self.on_both("nft add rule ip cut in iifname END numgen random mod 50 == 0 drop")
            }
        }
    }

    pub fn heal(&mut self) {
        match self.cut.take() {
            None => {}
            Some(Cut::LinkDown) => self.run(FAR, "ip link set far up").unwrap(),
            Some(Cut::Firewall | Cut::Lossy) => self.on_both("nft flush chain ip cut in"),
            Some(Cut::Slow) => self.on_both("tc qdisc delete dev END root"),
        }
        // UCX passes over a device that is not running, and the kernel says so a little later.
        let is_running = |end: (&str, &str)| {
            self.output(end, &format!("ip link show {}", end.0))
                .is_ok_and(|text| text.contains("state UP"))
        };
        support::eventually("the link runs", || is_running(NEAR) && is_running(FAR));
    }

    /// `END` stands for each end's device.
    fn on_both(&self, line: &str) {
        for end in [FAR, NEAR] {
            self.run(end, &line.replace("END", end.0)).unwrap();
        }
    }

    fn run(&self, end: (&str, &str), line: &str) -> io::Result<()> {
        self.output(end, line).map(drop)
    }

    fn output(&self, end: (&str, &str), line: &str) -> io::Result<String> {
        let line = match (end, &self.holder) {
            (FAR, Some(holder)) => &format!("nsenter --net=/proc/{}/ns/net {line}", holder.id()),
            _ => line,
        };
        let words: Vec<&str> = line.split(' ').collect();
        let path = env::var("PATH").unwrap_or_default() + ":/usr/sbin:/sbin";
        let failed = |why| io::Error::other(format!("`{line}` failed: {why}"));
        let output = Command::new(words[0])
            .args(&words[1..])
            .env("PATH", path)
            .output();
        match output.map_err(|error| failed(error.to_string()))? {
            output if output.status.success() => Ok(String::from_utf8_lossy(&output.stdout).into()),
            output => Err(failed(String::from_utf8_lossy(&output.stderr).into())),
        }
    }
}

/// Moves this process, which has one thread, into the network namespace of `holder`.
pub fn enter(holder: &str) -> io::Result<()> {
    let namespace = File::open(format!("/proc/{holder}/ns/net"))?;
    // SAFETY: the descriptor is open.
    check(unsafe { libc::setns(namespace.as_raw_fd(), libc::CLONE_NEWNET) })?;
    show_own_devices()
}

/// UCX lists devices in `/sys`, which shows those of the namespace that mounted it.
fn show_own_devices() -> io::Result<()> {
    let mount = |kind: &CStr, at: &CStr, flags| {
        // SAFETY: the strings outlive the call, and neither mount takes data.
        check(unsafe {
            libc::mount(
                kind.as_ptr(),
                at.as_ptr(),
                kind.as_ptr(),
                flags,
                ptr::null(),
            )
        })
    };
    // SAFETY: the call takes no pointers.
    check(unsafe { libc::unshare(libc::CLONE_NEWNS) })?;
    mount(c"none", c"/", libc::MS_REC | libc::MS_PRIVATE)?;
    mount(
        c"sysfs",
        c"/sys",
        libc::MS_RDONLY | libc::MS_NOSUID | libc::MS_NODEV | libc::MS_NOEXEC,
    )
}

fn check(result: libc::c_int) -> io::Result<()> {
    if result < 0 {
        Err(io::Error::last_os_error())
    } else {
        Ok(())
    }
}
