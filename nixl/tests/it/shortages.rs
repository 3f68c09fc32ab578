//! An agent with too much work, or too few descriptors or threads, refuses some and goes on.

use std::fs::File;
use std::{iter, thread};

use nixl::{ErrorKind, Wait};
use support::{PATIENCE, limit};

use crate::rig::*;

#[test]
fn a_flood_of_reads_is_served_or_refused_and_stalls_nothing() {
    support::on_loopback(&[], || {
        let (owner, client) = pair(TCP, 1);
        let key = client.peer.import(&owner.descriptors[1]).wait().unwrap();
        let read = || client.peer.read(vec![0; 8], key.slice(0..8).unwrap());
        // All are queued before the engine has seen any.
        let flood = |_| Vec::from_iter((0..200_000).map(|_| read().timeout(10 * PATIENCE)));
        let reads = client.agent.with_raw(flood).unwrap();
        let mut reads = reads.into_iter();
        assert_eq!(
            kind(reads.next_back().unwrap().wait()),
            ErrorKind::LimitReached
        );
        for read in reads.by_ref().take(500) {
            assert_eq!(read.wait().unwrap(), contents([0])[..8]);
        }
        assert!(client.peer.error().is_none());
        std::mem::forget(reads);
    });
}

/// Each deregistration costs NIXL time for every registration that it has.
#[test]
fn a_flood_of_writes_from_buffers_in_no_pool_is_registered_a_few_at_a_time() {
    support::on_loopback(&[], || {
        let (mut owner, client) = pair(TCP, 1);
        let write = || {
            client
                .peer
                .write(vec![7; 8], client.remote.slice(0..8).unwrap())
        };
        let lib = nixl::sys::load().unwrap();
        let metadata_bytes = || {
            let (mut data, mut len) = (std::ptr::null_mut(), 0);
            // SAFETY: the agent is live, and the bytes are the caller's to free.
            let asked = client.agent.with_raw(|agent| unsafe {
                (lib.nixl_capi_get_local_md)(agent, &mut data, &mut len);
                libc::free(data.cast());
            });
            asked.map(|()| len).unwrap()
        };
        owner.process.freeze();
        let mut writes = Vec::new();
        let sizes = [(); 2].map(|()| {
            writes.extend((0..1000).map(|_| write()));
            assert_eq!(kind(write().timeout(BRIEF).wait()), ErrorKind::TimedOut);
            metadata_bytes()
        });
        assert!(sizes[0] > 0 && sizes[1] == sizes[0], "{sizes:?}");
        owner.process.resume();
        assert!(writes.into_iter().all(|write| write.wait().is_ok()));
        owner.finish();
    });
}

#[test]
fn with_few_free_descriptors_a_call_works_or_is_refused_and_peers_are_kept() {
    support::on_loopback(&[], || {
        let ((_old, client), owner) = (pair(TCP, 1), Owner::start(TCP, 1));
        limit(libc::RLIMIT_NOFILE, 256);
        for spare in [0, 1, 3, 8, 15, 16, 18, 24] {
            let mut files = Vec::from_iter(iter::from_fn(|| File::open("/dev/null").ok()));
            files.truncate(files.len() - spare);
            let built = builder("new", TCP).build();
            let connected = client
                .agent
                .connect(&owner.metadata)
                .timeout(PATIENCE)
                .wait();
            for way in WAYS {
                client.start(way).wait().unwrap();
            }
            if spare < 16 {
                assert_eq!([kind(built), kind(connected)], [ErrorKind::LimitReached; 2]);
            } else if let Ok(agent) = built {
                agent.shutdown(PATIENCE).wait().unwrap();
            }
        }
        owner
            .client(builder("later", TCP))
            .start(Way::Pull)
            .wait()
            .unwrap();
    });
}

#[test]
fn with_no_thread_to_be_had_an_agent_is_refused_and_a_later_one_works() {
    support::on_loopback(&[], || {
        // Another user may have no right to read the libraries.
        drop(
            builder("first", TCP)
                .build()
                .unwrap()
                .shutdown(PATIENCE)
                .wait(),
        );
        if !support::leave_root() {
            return;
        }
        // With no agent, UCX has no thread either. With one, only ours is wanting.
        let mut agents = Vec::new();
        for _ in 0..2 {
            limit(libc::RLIMIT_NPROC, 1);
            assert!(thread::Builder::new().spawn(|| ()).is_err());
            let error = builder("refused", TCP).build().unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Io, "{error}");
            assert!(error.to_string().contains("thread"), "{error}");
            limit(libc::RLIMIT_NPROC, libc::RLIM_INFINITY);
            agents.push(builder("later", TCP).build().unwrap());
        }
        let metadata = agents[0].metadata().unwrap();
        agents[1]
            .connect(&metadata)
            .timeout(PATIENCE)
            .wait()
            .unwrap();
    });
}
