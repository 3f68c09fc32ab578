//! Agents with the UCX backend's `num_threads` and `num_workers`.

use std::collections::BTreeMap;
use std::mem::ManuallyDrop;
use std::net::{Shutdown, TcpStream};
use std::os::fd::FromRawFd;
use std::{env, fs, thread};

use nixl::{Access, AgentBuilder, Backend, Descriptor, ErrorKind, Metadata, Wait};
use support::{PATIENCE, Probe, eventually, pattern};

use crate::rig::*;

fn pooled(name: &str, tls: &str, (key, value): (&str, &str)) -> AgentBuilder {
    builder(name, tls).backend(Backend::new("UCX").parameter(key, value))
}

const THREADS: (&str, &str) = ("num_threads", "2");
const WORKERS: (&str, &str) = ("num_workers", "3");

/// An earlier NIXL must refuse one.
fn has_pool() -> bool {
    if !has_nixl_1_5() {
        let refused = pooled("agent", CMA, THREADS).build();
        assert_eq!(kind(refused), ErrorKind::Unsupported);
    }
    has_nixl_1_5()
}

/// How often each thread that has this one's name has gone to sleep. NIXL's inherit their maker's.
fn sleeps_of_namesakes() -> BTreeMap<String, u64> {
    let own = fs::read_link("/proc/thread-self").unwrap();
    let name = fs::read_to_string("/proc/thread-self/comm").unwrap();
    let tasks = fs::read_dir("/proc/self/task").unwrap().map(Result::unwrap);
    let others = tasks.filter(|task| !own.ends_with(task.file_name()));
    let sleeps = others.filter_map(|task| {
        let status = fs::read_to_string(task.path().join("status")).ok()?;
        status
            .starts_with(&format!("Name:\t{name}"))
            .then_some(())?;
        let count = status.split("\nvoluntary_ctxt_switches:\t").nth(1)?;
        let count = count.lines().next()?.parse().ok()?;
        Some((task.file_name().into_string().ok()?, count))
    });
    sleeps.collect()
}

#[test]
fn the_pools_threads_carry_large_transfers() {
    if !has_pool() {
        return;
    }
    support::on_loopback(&[], || {
        for (tls, parameter) in [(CMA, THREADS), (TCP, WORKERS)] {
            let owner = Owner::start(tls, 16);
            let body = || {
                let client = owner.client(pooled("client", tls, parameter));
                let before = sleeps_of_namesakes();
                assert_eq!(before.len(), 2);
                eventually("each thread has woken for requests", || {
                    let lease = client.start(Way::Read).wait().unwrap();
                    assert!(lease.to_vec() == contents(0..16));
                    let now = sleeps_of_namesakes();
                    before.iter().all(|(id, count)| now[id] > count + 3)
                });
                client.agent.shutdown(PATIENCE).wait().unwrap();
                eventually("they have ended", || sleeps_of_namesakes().is_empty());
            };
            let maker = thread::Builder::new().name("maker".into());
            thread::scope(|scope| maker.spawn_scoped(scope, body).map(drop).unwrap());
        }
    });
}

#[test]
fn several_threads_move_the_right_bytes_and_keep_their_notifications_in_order() {
    if !has_pool() {
        return;
    }
    const BLOCKS: u32 = 160;
    for (tls, parameter) in [(CMA, WORKERS), (transport(), THREADS)] {
        let server = pooled("server", tls, parameter).build().unwrap();
        let client = pooled("client", tls, parameter).build().unwrap();
        let [far, near] = [&server, &client].map(|it| exposed(it, 3 * BLOCKS as usize));
        let export = far.export(Access::ReadWrite).unwrap();
        let peer = client.connect(&server.metadata().unwrap()).wait().unwrap();
        let remote = peer.import(export.descriptor()).wait().unwrap();
        let work = |index: u32| {
            let ids = Vec::from_iter((index * BLOCKS..(index + 1) * BLOCKS).rev());
            let blocks = remote.blocks(&ids).unwrap();
            let write = peer.prepare_write(near.lease(&ids).unwrap(), blocks.clone());
            let mut write = write.unwrap();
            for round in 0..4 {
                let bytes = pattern::bytes((4 * index + round).into(), blocks.len());
                if round % 2 == 0 {
                    write.buffer_mut().write(0, &bytes).unwrap();
                    write = write.post().wait().unwrap();
                } else {
                    peer.write(bytes.clone(), blocks.clone()).wait().unwrap();
                }
                assert!(far.lease(&ids).unwrap().to_vec() == bytes);
                let read = peer.read(vec![0; bytes.len()], blocks.clone());
                assert!(read.wait().unwrap() == bytes);
            }
            let pull = peer.pull(write.into_buffer(), blocks).wait().unwrap();
            assert!(pull.to_vec() == far.lease(&ids).unwrap().to_vec());
        };
        let work = &work;
        thread::scope(|scope| (0..3).for_each(|index| drop(scope.spawn(move || work(index)))));
        // With several shared workers, each thread's would wait on another socket.
        let notify = |number: u32| peer.notify(number.to_le_bytes()).wait().unwrap();
        let from_a_thread = |number| thread::scope(|scope| drop(scope.spawn(|| notify(number))));
        let sent = server.with_raw(|_| (0..30).for_each(from_a_thread));
        sent.unwrap();
        let mut notifications = server.notifications();
        for number in 0..30_u32 {
            let notification = notifications.receive().wait().unwrap();
            assert_eq!(notification.data(), number.to_le_bytes());
        }
    }
}

#[test]
fn a_killed_peer_fails_the_pools_transfers_and_leaves_nothing_behind() {
    if !has_pool() {
        return;
    }
    support::on_loopback(POISONED_HEAP, || {
        let agent = pooled("client", transport(), THREADS).build().unwrap();
        let (local, mut descriptors) = (exposed(&agent, LARGE), None);
        let other = Owner::start(transport(), 16);
        let (healthy, key) = other.connect(&agent);
        let probe = Probe::this();
        for way in [Way::Write, Way::Read] {
            let mut owner = Owner::start(transport(), LARGE);
            let (peer, remote) = owner.connect(&agent);
            owner.process.freeze();
            let all = remote.slice(0..LARGE * BLOCK).unwrap();
            let mut transfer = way.start(&peer, local.lease_all().unwrap(), all);
            let read = healthy.read(vec![0; 16 * BLOCK], key.slice(0..16 * BLOCK).unwrap());
            assert!(read.wait().unwrap() == contents(0..16));
            catch_up(&agent);
            assert!(is_pending(&mut transfer));
            owner.process.kill();
            let failure = transfer.wait().unwrap_err();
            assert_eq!(failure.kind(), ErrorKind::PeerLost, "{way:?}");
            failure.buffer().wait().unwrap();
            peer.close().wait().unwrap();
            drop(owner);
            let first = *descriptors.get_or_insert_with(|| probe.at_rest().descriptors());
            eventually("the descriptors are back", || probe.descriptors() <= first);
        }
        assert!(agent.quarantined().is_empty());
        // No thread has a request when this one ends.
        let owner = Owner::start(transport(), 1);
        owner.connect(&agent).0.close().wait().unwrap();
        owner.finish();
        let are_back = || Some(probe.descriptors()) <= descriptors;
        eventually("the descriptors are back", are_back);
    });
}

#[test]
fn a_shutdown_or_an_exit_stops_the_pools_transfers_to_a_frozen_peer() {
    if !has_pool() {
        return;
    }
    support::on_loopback(POISONED_HEAP, || {
        let mut owner = Owner::start(transport(), LARGE);
        let [stopped, left] =
            [(); 2].map(|()| owner.client(pooled("client", transport(), THREADS)));
        owner.process.freeze();
        let [write, other] = [&stopped, &left].map(|client| client.start(Way::Write));
        catch_up(&stopped.agent);
        assert_eq!(
            kind(stopped.agent.shutdown(BRIEF).wait()),
            ErrorKind::TimedOut
        );
        write.wait().unwrap_err().buffer().wait().unwrap();
        std::mem::forget((left, other));
    });
}

/// Shuts down the TCP connections to other processes whose `queue` has a chosen length, and counts them.
fn cut_sockets(queue: libc::Ioctl, is_chosen: impl Fn(usize) -> bool) -> usize {
    let describe = |fd: i32| {
        // SAFETY: the descriptor is only asked about, never closed, and the request fills an `int`.
        unsafe {
            let (socket, mut bytes) = (ManuallyDrop::new(TcpStream::from_raw_fd(fd)), 0_i32);
            let ends = (socket.local_addr().ok()?, socket.peer_addr().ok()?);
            (libc::ioctl(fd, queue, &mut bytes) == 0).then_some((socket, ends, bytes as usize))
        }
    };
    let sockets = Vec::from_iter((3..1024).filter_map(describe));
    let is_own = |&(near, far): &_| sockets.iter().any(|(_, ends, _)| *ends == (far, near));
    let chosen = (sockets.iter()).filter(|(_, ends, bytes)| is_chosen(*bytes) && !is_own(ends));
    (chosen.filter(|(socket, ..)| socket.shutdown(Shutdown::Both).is_ok())).count()
}

/// The peer lives, and the first endpoint is sound.
#[test]
fn the_failure_of_a_pools_endpoint_alone_ends_the_connection_on_both_sides() {
    if !has_pool() {
        return;
    }
    support::on_loopback(POISONED_HEAP, || {
        let (mut owner, agent) = (Owner::start(TCP, LARGE), pooled("client", TCP, THREADS));
        let client = owner.client(agent);
        owner.process.freeze();
        let write = client.start(Way::Write);
        // The first endpoint carries only heartbeats.
        eventually("a socket of the pool is cut", || {
            cut_sockets(libc::TIOCOUTQ, |unsent| unsent > BLOCK) > 0
        });
        let failure = write.wait().unwrap_err();
        assert_eq!(failure.kind(), ErrorKind::PeerLost);
        owner.process.resume();
        let lease = failure.buffer().wait().unwrap();
        assert_eq!(owner.ask("revoke 0"), b"Ok(())");
        let peer = client.agent.connect(&owner.metadata).wait().unwrap();
        let key = peer.import(&owner.descriptors[2]).wait().unwrap();
        let all = key.slice(0..LARGE * BLOCK).unwrap();
        peer.write(lease, all).wait().unwrap();
        assert!(owner.ask(&format!("block {}", LARGE - 1)) == vec![0; BLOCK]);
    });
}

/// Has a pool write to this process while that takes nothing, and revokes the export after `lose`.
fn revoke_from_lost_writer(
    tls: &str,
    lose: fn(&mut support::Peer),
    revive: fn(&mut support::Peer),
) {
    let agent = builder("owner", tls).build().unwrap();
    let local = exposed(&agent, LARGE);
    let export = local.export(Access::Write).unwrap();
    let mut writer = support::peer("writer", &[("TLS", tls)], |parent| {
        let agent = pooled("writer", &env::var("TLS").unwrap(), THREADS);
        let agent = agent.build().unwrap();
        let metadata = Metadata::from_bytes(&parent.recv()).unwrap();
        let descriptor = Descriptor::from_bytes(&parent.recv()).unwrap();
        let peer = agent.connect(&metadata).wait().unwrap();
        let key = peer.import(&descriptor).wait().unwrap();
        parent.send("ready");
        parent.recv();
        let write = peer.write(vec![1; LARGE * BLOCK], key.slice(0..LARGE * BLOCK).unwrap());
        catch_up(&agent);
        parent.send("posted");
        if let Err(failure) = write.wait() {
            failure.buffer().wait().unwrap();
            parent.send("failed");
        }
        parent.recv();
    });
    writer.send(agent.metadata().unwrap().to_bytes());
    writer.send(export.descriptor().to_bytes());
    writer.expect("ready");
    let revocation = agent.with_raw(|_| {
        writer.send("write");
        writer.expect("posted");
        lose(&mut writer);
        export.revoke()
    });
    revocation.unwrap().timeout(PATIENCE).wait().unwrap();
    let mut lease = local.lease_all().unwrap();
    lease.fill(0);
    revive(&mut writer);
    catch_up(&agent);
    assert!(lease.to_vec() == vec![0; LARGE * BLOCK]);
}

#[test]
fn no_write_of_a_killed_writers_pool_lands_after_a_revocation() {
    if !has_pool() {
        return;
    }
    for tls in [CMA, transport()] {
        revoke_from_lost_writer(tls, |writer| _ = writer.kill(), |_| {});
    }
}

#[test]
fn no_write_of_a_pool_lands_after_a_revocation_that_only_the_first_endpoints_failure_allowed() {
    if !has_pool() {
        return;
    }
    support::on_loopback(&[], || {
        let lose = |writer: &mut support::Peer| {
            eventually("the bytes have come", || {
                Probe::this().unread_bytes() > 2 * BLOCK
            });
            writer.freeze();
            assert!(cut_sockets(libc::FIONREAD, |unread| unread < BLOCK) > 0);
        };
        revoke_from_lost_writer(TCP, lose, |writer| {
            writer.resume();
            writer.expect("failed");
        });
    });
}

#[test]
fn a_count_that_cannot_be_honoured_is_refused() {
    for count in ["-1", "many", "", "1000"] {
        for key in ["num_threads", "num_workers"] {
            let refused = pooled("agent", CMA, (key, count)).build();
            assert_eq!(kind(refused), ErrorKind::InvalidInput);
        }
    }
    let backend = Backend::new("UCX").parameter("num_threads", "2");
    let backend = backend.parameter("split_batch_size", "1");
    let refused = builder("agent", CMA).backend(backend).build();
    assert_eq!(kind(refused), ErrorKind::Unsupported);
}
