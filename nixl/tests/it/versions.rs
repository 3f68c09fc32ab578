//! An earlier NIXL, here or in the peer. Which one a process loads is chosen as it starts.

use std::io::Write;
use std::{env, io};

use nixl::{Agent, Backend, ErrorKind, Layout, Location, Metadata, Peer, Wait};
use support::{PATIENCE, Process, in_network_namespace, native, old_nixl, shell};

use crate::rig::*;

const SIZE: usize = 1000;

/// Runs `body` on the pinned NIXL and then on the earlier one. `OTHER` names the one that it is not on.
fn each_way(body: fn()) {
    let Some(old) = old_nixl() else { return };
    let new = native("nixl");
    for (own, other) in [(&new, &old), (&old, &new)] {
        let env = [("NIXL_PREFIX", own), ("OTHER", other)];
        in_network_namespace(&env.map(|(key, it)| (key, it.to_str().unwrap())), body);
    }
}

fn on_old_nixl(body: fn()) {
    let Some(old) = old_nixl() else { return };
    let env = [("NIXL_PREFIX", old.to_str().unwrap()), POISONED_HEAP[0]];
    in_network_namespace(&env, body);
}

/// A stock Python agent from the wheel that the variable `wheel` names, and a way to command it.
fn python(wheel: &str, devices: &str) -> impl FnMut(&str) -> String + use<> {
    let (mut command, (output, mut input)) = (support::python(), io::pipe().unwrap());
    let folders = [env::var_os(wheel).unwrap().into(), native("nixl")];
    command
        .args([concat!(env!("CARGO_MANIFEST_DIR"), "/tests/agent.py"), "0"])
        .env("PYTHONPATH", env::join_paths(folders).unwrap())
        .env("UCX_NET_DEVICES", devices)
        .stdin(output);
    let (mut process, mut count) = (Process::spawn("python", command), 0);
    move |command| {
        writeln!(input, "{command}").unwrap();
        count += 1;
        process.wait_for_line(&format!("{count}> "))
    }
}

fn unhex(text: &str) -> Vec<u8> {
    let byte = |index| u8::from_str_radix(&text[index..index + 2], 16).unwrap();
    (0..text.len()).step_by(2).map(byte).collect()
}

fn connect(agent: &Agent, metadata: &str) -> nixl::Result<Peer> {
    // SAFETY: the Python agent made it, and it came through a pipe.
    let connecting = unsafe { agent.connect_raw(&unhex(metadata)) };
    connecting.timeout(PATIENCE).wait()
}

#[track_caller]
fn assert_names_the_older_side(error: &nixl::Error) {
    let cause = match nixl::library().unwrap().version().unwrap().minor {
        ..4 => "this side's UCX is 1.21 or older",
        _ => "the peer's UCX is 1.21 or older",
    };
    assert_eq!(error.kind(), ErrorKind::Unsupported, "{error}");
    assert!(error.to_string().contains(cause), "{error}");
    support::provokes_row(
        "a connection over loopback would crash the older one",
        error,
    );
}

#[test]
fn a_stock_peer_that_loopback_would_crash_is_refused_and_lives() {
    each_way(|| {
        let (agent, mut tell) = (builder("rust", CMA).build().unwrap(), python("OTHER", "lo"));
        tell(&format!("allocate {SIZE}"));
        let connected = connect(&agent, &tell("metadata"));
        assert_eq!(tell("count 0"), "0");
        assert_names_the_older_side(&connected.unwrap_err());
    });
}

#[test]
fn an_agent_of_this_crate_is_refused_likewise() {
    each_way(|| {
        let other = env::var("OTHER").unwrap();
        let owner = support::peer("owner", &[("NIXL_PREFIX", &other)], |parent| {
            let agent = builder("owner", CMA).build().unwrap();
            parent.send(agent.metadata().unwrap().to_bytes());
            parent.recv();
        });
        let metadata = Metadata::from_bytes(&owner.recv()).unwrap();
        let agent = builder("rust", CMA).build().unwrap();
        let connected = agent.connect(&metadata).timeout(PATIENCE).wait();
        assert_names_the_older_side(&connected.unwrap_err());
    });
}

#[test]
fn that_peer_is_reached_on_another_device() {
    each_way(|| {
        shell("ip link add near type veth peer name far; ip address add 10.9.0.1/24 dev near");
        shell("ip link set far up; ip link set near up");
        support::mount_own_sysfs();
        support::eventually("the link runs", || {
            std::fs::read_to_string("/sys/class/net/near/operstate").unwrap() == "up\n"
        });
        // SAFETY: the process has one thread.
        unsafe { env::set_var("UCX_NET_DEVICES", "lo,near") };
        let agent = builder("rust", CMA).build().unwrap();
        let mut tell = python("OTHER", "lo,near");
        let memory = tell(&format!("allocate {SIZE}")).parse().unwrap();
        let peer = connect(&agent, &tell("metadata")).unwrap();
        // SAFETY: the Python agent keeps its memory registered for as long as it lives.
        let key = unsafe { peer.import_raw(Layout::paged(1, SIZE), Location::Host, &[memory]) };
        let key = key.unwrap();
        let write = peer.write(vec![0xAB; SIZE], key.slice(0..SIZE).unwrap());
        write.timeout(PATIENCE).wait().unwrap();
        assert_eq!(tell("contents"), "ab".repeat(SIZE));
    });
}

#[test]
fn the_keys_of_a_dead_peer_are_refused_by_a_nixl_that_has_freed_its_endpoint() {
    on_old_nixl(|| {
        let agent = builder("rust", TCP).build().unwrap();
        let mut tell = python("NIXL_PREFIX", "lo");
        // With no keys loaded, there is nothing to probe the endpoint with.
        let peer = connect(&agent, &tell("metadata")).unwrap();
        peer.notify([1]).wait().unwrap();
        tell("count 1");
        tell(&format!("allocate {SIZE}"));
        let keys = unhex(&tell("metadata"));
        drop(tell);
        catch_up(&agent);
        // SAFETY: the Python agent made it.
        assert_eq!(kind(unsafe { peer.load_raw(&keys) }), ErrorKind::PeerLost);
    });
}

#[test]
fn what_needs_a_later_nixl_says_so_and_names_this_one() {
    on_old_nixl(|| {
        let (_owner, client) = pair(CMA, 1);
        let backend = Backend::new("UCX").request_parameter(*b"worker_id=0");
        let version = nixl::library().unwrap().version().unwrap();
        for error in [
            client.local.view().unwrap_err(),
            client.agent.view([&client.remote]).unwrap_err(),
            builder("other", CMA).backend(backend).build().unwrap_err(),
        ] {
            let text = error.to_string();
            assert_eq!(error.kind(), ErrorKind::Unsupported, "{text}");
            assert!(text.contains(&format!("NIXL {version}")), "{text}");
            support::provokes_row("this needs NIXL 1.5 or later", text);
        }
    });
}
