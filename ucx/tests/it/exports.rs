//! The owner's side: permissions, revocation, and holders that freeze or die.

use std::env;

use support::{Channel, PATIENCE, Peer, eventually, pattern};
use ucx::*;

use crate::common::*;

/// Imports on the path that the environment names, and then does as it is told.
fn hold(parent: Channel) {
    let contact = Contact::receive(|| parent.recv());
    let index = |name| env::var(name).unwrap().parse::<usize>().unwrap();
    let endpoint = contact.connect(&worker(), LINKS[index("LINK")]);
    let import = endpoint.import(&contact.descriptor);
    let remote = match PATHS.get(index("PATH_INDEX")) {
        Some(&path) => import.path(path),
        None => import,
    };
    let remote = remote.wait().unwrap();
    let all = remote.slice(0..remote.layout().blocks() * BLOCK).unwrap();
    // By the reply, the owner knows which path was chosen.
    endpoint.send(ECHO, vec![0]).wait().unwrap();
    endpoint.receive(ECHO).wait().unwrap();
    parent.send("holding");
    loop {
        let (command, buffer) = (parent.recv_string(), vec![0xee; all.len()]);
        let transfer = match command.split(' ').next() {
            Some("get") => endpoint.get(buffer, all.clone()),
            Some("put") => endpoint.put(buffer, all.clone()),
            _ => endpoint.send(ECHO, buffer),
        };
        match command.ends_with("start") {
            true => parent.send("started"),
            false => parent.send(format!(
                "{:?}",
                transfer.wait().map(drop).map_err(|each| each.kind())
            )),
        }
    }
}

pub fn holder(contact: &Contact, link: Link, path: Option<Path>) -> Peer {
    let link = LINKS
        .iter()
        .position(|&each| each == link)
        .unwrap()
        .to_string();
    let index = PATHS
        .iter()
        .position(|&each| Some(each) == path)
        .unwrap_or(9)
        .to_string();
    let tls = if path.is_some() { "all" } else { transport() };
    let peer = support::peer(
        "holder",
        &[("LINK", &link), ("PATH_INDEX", &index), ("UCX_TLS", tls)],
        hold,
    );
    contact.send(|bytes| peer.send(bytes));
    peer.expect("holding");
    peer
}

#[test]
fn a_revoked_key_is_stale_on_every_path_and_writes_nothing() {
    for (link, path) in cases(&PATHS) {
        let (owner, worker) = (Owner::start(&[("BLOCKS", "16")]), worker());
        let (endpoint, remote) = owner.contact.open(&worker, link, path);
        assert_eq!(owner.ask("holders"), [1]);
        owner.ask("revoke");
        assert_eq!(owner.ask("holders"), [0]);
        for len in [8, 16 * BLOCK] {
            let range = remote.slice(0..len).unwrap();
            assert_eq!(
                kind(endpoint.put(vec![0; len], range.clone()).wait()),
                ErrorKind::Stale
            );
            assert_eq!(
                kind(endpoint.get(vec![0; len], range).wait()),
                ErrorKind::Stale
            );
        }
        assert_eq!(
            kind(endpoint.import(&owner.contact.descriptor).wait()),
            ErrorKind::Stale
        );
        pattern::check(SEED, &owner.ask("bytes"));
        owner.finish();
    }
}

#[test]
fn permissions_hold_on_every_path() {
    let (server, worker) = (Server::new(worker(), Layout::paged(4, BLOCK)), worker());
    let endpoint = server.contact.connect(&worker, Link::Socket);
    for path in PATHS {
        let exports =
            [Access::Read, Access::Write].map(|access| server.pool.export(access).unwrap());
        let [readable, writable] = exports.each_ref().map(|export| {
            let remote = endpoint
                .import(export.descriptor())
                .path(path)
                .wait()
                .unwrap();
            remote.slice(0..8).unwrap()
        });
        assert_eq!(
            kind(endpoint.put(vec![0; 8], readable.clone()).wait()),
            ErrorKind::Forbidden
        );
        assert_eq!(
            kind(endpoint.get(vec![0; 8], writable.clone()).wait()),
            ErrorKind::Forbidden
        );
        let bytes = endpoint.get(vec![0; 8], readable).wait().unwrap();
        endpoint.put(bytes, writable).wait().unwrap();
    }
    pattern::check(SEED, &server.bytes());
}

#[test]
fn the_owner_learns_when_a_key_or_an_import_is_dropped() {
    let (server, worker) = (Server::new(worker(), Layout::paged(4, BLOCK)), worker());
    for (link, path) in cases(&PATHS) {
        let (endpoint, remote) = server.contact.open(&worker, link, path);
        assert_eq!(server.export.holders(), 1);
        drop((remote, endpoint.import(&server.contact.descriptor)));
        endpoint.send(ECHO, vec![0]).wait().unwrap();
        endpoint.receive(ECHO).wait().unwrap();
        eventually("the owner knows", || server.export.holders() == 0);
    }
}

#[test]
fn revocation_waits_for_a_frozen_holder_that_the_owner_cannot_stop() {
    for (link, path) in cases(&[Path::Direct, Path::Native]) {
        for resume in [true, false] {
            let server = Server::new(worker(), Layout::paged(4, BLOCK));
            let mut holder = holder(&server.contact, link, Some(path));
            holder.freeze();
            assert_eq!(
                kind(server.export.revoke().timeout(BRIEF).wait()),
                ErrorKind::TimedOut
            );
            if resume {
                holder.resume();
            } else {
                holder.kill();
            }
            server.export.revoke().timeout(PATIENCE).wait().unwrap();
        }
    }
}

#[test]
fn a_frozen_served_holder_delays_no_revocation_and_is_refused_when_it_wakes() {
    let server = Server::new(worker(), Layout::paged(4, BLOCK));
    let mut holder = holder(&server.contact, Link::Socket, Some(Path::Served));
    holder.freeze();
    server.export.revoke().timeout(PATIENCE).wait().unwrap();
    holder.send("put");
    holder.resume();
    holder.expect("Err(Stale)");
    pattern::check(SEED, &server.bytes());
}

#[test]
fn a_direct_holder_that_is_given_up_on_counts_until_it_is_proved_dead() {
    let hasty = builder().heartbeat(BRIEF, BRIEF * 20).build().unwrap();
    let server = Server::new(hasty, Layout::paged(4, BLOCK));
    let mut holder = holder(&server.contact, Link::Socket, Some(Path::Direct));
    holder.freeze();
    let outlasting = server.export.revoke().timeout(BRIEF * 40);
    assert_eq!(kind(outlasting.wait()), ErrorKind::TimedOut);
    holder.kill();
    server.export.revoke().timeout(PATIENCE).wait().unwrap();
}

/// The holder's driver is a task of a runtime that runs only in `block_on`, so outside that it
/// hears nothing.
#[test]
fn a_holder_that_has_not_heard_of_a_revocation_gets_no_reused_blocks_and_writes_none() {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .unwrap();
    for path in [Path::Direct, Path::Served] {
        let server = Server::new(worker(), Layout::paged(1024, BLOCK));
        let (endpoint, remote) = runtime.block_on(async {
            let endpoint = worker().connect(server.contact.socket).await.unwrap();
            let remote = endpoint
                .import(&server.contact.descriptor)
                .path(path)
                .await
                .unwrap();
            endpoint.send(ECHO, vec![0]).await.unwrap();
            endpoint.receive(ECHO).await.unwrap();
            (endpoint, remote)
        });
        let get = |len| endpoint.get(vec![0; len], remote.slice(0..len).unwrap());
        // As much as is asked for at once, which is more than the sockets hold.
        let overlapping = get(16 << 20);
        // This follows the request, so the owner has begun to serve that.
        drop(endpoint.send(7, vec![0]));
        server.worker.receive(7).timeout(PATIENCE).wait().unwrap();
        drop(server.export.revoke());
        server.pool.lease_all().unwrap().fill(1);
        let late = [
            get(8),
            get(1 << 20),
            endpoint.put(vec![2; 8], remote.slice(0..8).unwrap()),
        ];
        runtime.block_on(async {
            match overlapping.await {
                Ok(bytes) => pattern::check(SEED, &bytes),
                Err(failure) => assert_eq!(failure.kind(), ErrorKind::Stale),
            }
            for transfer in late {
                assert_eq!(kind(transfer.await), ErrorKind::Stale);
            }
            endpoint.close().await.unwrap();
        });
        assert_eq!(server.bytes()[..8], [1; 8]);
    }
}

#[test]
fn a_read_that_overlaps_a_revocation_never_returns_reused_blocks() {
    let worker = worker();
    for (link, path) in cases(&PATHS) {
        let server = Server::new(builder().build().unwrap(), Layout::paged(1024, BLOCK));
        let (endpoint, remote) = server.contact.open(&worker, link, path);
        let all = remote.slice(0..1024 * BLOCK).unwrap();
        let gets = [(); 2].map(|()| endpoint.get(vec![0; all.len()], all.clone()));
        server.export.revoke().timeout(PATIENCE).wait().unwrap();
        server.pool.lease_all().unwrap().fill(0);
        for get in gets {
            match get.wait() {
                Ok(bytes) => pattern::check(SEED, &bytes),
                Err(failure) => assert_eq!(failure.kind(), ErrorKind::Stale),
            }
        }
    }
}

#[test]
fn no_death_of_a_client_aborts_a_server_on_the_automatic_path() {
    let mut owner = Owner::start(&[("BLOCKS", "512")]);
    for link in LINKS {
        for command in ["get start", "put start", "send start"] {
            for paused in [false, true] {
                let mut holder = holder(&owner.contact, link, None);
                // With the owner paused, its first answer goes to a client that is already dead.
                if paused {
                    owner.process.freeze();
                }
                holder.send(command);
                holder.expect("started");
                holder.kill();
                owner.process.resume();
                eventually("the owner has let go", || owner.ask("holders") == [0]);
            }
        }
    }
    owner.finish();
}

#[test]
fn the_death_of_a_client_in_an_emulated_get_aborts_its_server() {
    support::on_loopback(&[], || {
        // Nearly always at the first attempt, but a reply may leave before the connection is reset.
        let last_words = (0..20).find_map(|_| {
            let mut owner = Owner::start(&[("BLOCKS", "512")]);
            let mut holder = holder(&owner.contact, Link::Socket, Some(Path::Native));
            owner.process.freeze();
            holder.send("get start");
            holder.expect("started");
            holder.kill();
            owner.process.send("revoke");
            owner.process.resume();
            _ = owner.process.recv_timeout(PATIENCE);
            Some(owner.process.output()).filter(|output| output.contains("Fatal"))
        });
        support::provokes_row("Fatal: unexpected error", last_words.unwrap_or_default());
    });
}

#[test]
fn a_frozen_reader_stalls_no_other() {
    let owner = Owner::start(LARGE);
    for link in LINKS {
        let mut holder = holder(&owner.contact, link, None);
        holder.send("get start");
        holder.expect("started");
        holder.freeze();
        let (endpoint, remote) = owner.contact.open(&worker(), link, Path::Served);
        let get = endpoint.get(vec![0; 8 << 20], remote.slice(0..8 << 20).unwrap());
        pattern::check(SEED, &get.timeout(PATIENCE).wait().unwrap());
        holder.kill();
    }
    owner.finish();
}

#[test]
fn memory_that_cannot_be_mapped_falls_back_or_is_reported() {
    let (client, server) = (worker(), worker());
    let (endpoint, _accepted) = pair(&client, &server);
    let foreign = server.register(&Freed::pool::<Exposed>(BLOCK).0).unwrap();
    let export = foreign.export(Access::ReadWrite).unwrap();
    assert_eq!(
        endpoint.import(export.descriptor()).wait().unwrap().path(),
        network_path()
    );
    let forced = endpoint.import(export.descriptor()).path(Path::Direct);
    assert_eq!(kind(forced.wait()), ErrorKind::Unsupported);
}

#[test]
fn a_failed_mapping_falls_back_or_is_reported() {
    support::isolated(&[("UCX_TLS", "all")], || {
        let owner = Owner::start(&[]);
        let endpoint = owner.contact.connect(&worker(), Link::Socket);
        let limit = libc::rlimit {
            rlim_cur: 256,
            rlim_max: 256,
        };
        // SAFETY: the pointer is to a limit.
        assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &limit) }, 0);
        let hoard: Vec<_> = std::iter::from_fn(|| std::fs::File::open("/dev/null").ok()).collect();
        let forced = endpoint
            .import(&owner.contact.descriptor)
            .path(Path::Direct)
            .wait();
        let remote = endpoint.import(&owner.contact.descriptor).wait().unwrap();
        drop(hoard);
        assert_eq!(
            (kind(forced), remote.path()),
            (ErrorKind::Io, network_path())
        );
        pattern::check(
            SEED,
            &endpoint
                .get(vec![0; 99], remote.slice(0..99).unwrap())
                .wait()
                .unwrap(),
        );
    });
}
