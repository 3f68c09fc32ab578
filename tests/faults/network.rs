//! Two network namespaces and a link between them that can be cut.

use std::ffi::CStr;
use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::process::Command;
use std::{env, io, ptr};

use support::Peer;

/// The device and address of the survivor's end, and of the victim's.
pub const NEAR: (&str, &str) = ("near", "10.77.0.1");
pub const FAR: (&str, &str) = ("far", "10.77.0.2");

/// The far namespace. This process is in the near one.
pub struct Network {
    holder: Peer,
    cut: Option<Cut>,
}

#[derive(Clone, Copy)]
pub enum Cut {
    /// The victim loses its route.
    LinkDown,
    /// Packets vanish, and neither side is told.
    Firewall,
}

impl Network {
    /// Moves this process, which has one thread, into new namespaces, as `unshare -rn` does.
    pub fn new() -> io::Result<Self> {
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
        let network = Self { holder, cut: None };
        let pair = format!(
            "ip link add near type veth peer name far netns {}",
            network.holder()
        );
        network.run(NEAR, &pair)?;
        for end @ (device, address) in [NEAR, FAR] {
            network.run(end, "ip link set lo up")?;
            network.run(end, &format!("ip address add {address}/24 dev {device}"))?;
            // One hardware address for both ends spares a healed link the wait for ARP.
            network.run(
                end,
                &format!("ip link set {device} address 02:00:00:00:00:01 arp off up"),
            )?;
            network.run(
                end,
                "nft add table ip cut; add chain ip cut in { type filter hook input priority 0; }",
            )?;
        }
        Ok(network)
    }

    /// The process whose namespace [`enter`] takes.
    pub fn holder(&self) -> u32 {
        self.holder.id()
    }

    pub fn cut(&mut self, cut: Cut) {
        self.cut = Some(cut);
        match cut {
            Cut::LinkDown => self.run(FAR, "ip link set far down").unwrap(),
            Cut::Firewall => {
                for end in [FAR, NEAR] {
                    let rule = format!("nft add rule ip cut in iifname {} drop", end.0);
                    self.run(end, &rule).unwrap();
                }
            }
        }
    }

    pub fn heal(&mut self) {
        match self.cut.take() {
            None => {}
            Some(Cut::LinkDown) => self.run(FAR, "ip link set far up").unwrap(),
            Some(Cut::Firewall) => {
                for end in [FAR, NEAR] {
                    self.run(end, "nft flush chain ip cut in").unwrap();
                }
            }
        }
        // UCX passes over a device that is not running, and the kernel says so a little later.
        let is_running = |end: (&str, &str)| {
            self.output(end, &format!("ip link show {}", end.0))
                .is_ok_and(|text| text.contains("state UP"))
        };
        support::eventually("the link runs", || is_running(NEAR) && is_running(FAR));
    }

    fn run(&self, end: (&str, &str), line: &str) -> io::Result<()> {
        self.output(end, line).map(drop)
    }

    fn output(&self, end: (&str, &str), line: &str) -> io::Result<String> {
        let line = match end {
            FAR => &format!("nsenter --net=/proc/{}/ns/net {line}", self.holder()),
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
