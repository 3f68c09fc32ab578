//! A process that is short of descriptors or threads refuses newcomers, keeps its peers and recovers.

use std::fs::File;
use std::{iter, thread};

use support::{Channel, PATIENCE, limit};
use ucx::*;

use crate::common::*;

/// Takes every descriptor but `spare`.
fn hog(spare: usize) -> Vec<File> {
    limit(libc::RLIMIT_NOFILE, 256);
    let mut files = Vec::from_iter(iter::from_fn(|| File::open("/dev/null").ok()));
    files.truncate(files.len() - spare);
    files
}

fn serve(parent: Channel) {
    let server = Server::new(worker(), Layout::paged(4, BLOCK));
    server.contact.send(|bytes| parent.send(bytes));
    while let [spare] = parent.recv()[..] {
        let files = hog(spare.into());
        parent.send("short");
        parent.expect("release");
        drop(files);
        parent.send("released");
    }
}

fn echo(endpoint: &Endpoint) {
    endpoint.send(ECHO, vec![1]).wait().unwrap();
    endpoint.receive(ECHO).timeout(PATIENCE).wait().unwrap();
}

#[test]
fn a_server_out_of_descriptors_refuses_newcomers_keeps_its_peers_and_recovers() {
    support::on_loopback(&[("UCX_TLS", "tcp")], || {
        let mut server = support::peer("server", &[], serve);
        let contact = Contact::receive(|| server.recv());
        let old = contact.connect(&worker(), Link::Socket);
        for spare in [0, 1, 2, 3, 5] {
            println!("{spare} spare");
            server.send([spare]);
            server.expect("short");
            let newcomer = builder().heartbeat(BRIEF, BRIEF * 5).build().unwrap();
            let attempts = [
                newcomer.connect(contact.socket),
                newcomer.connect_to(&contact.address),
            ];
            for error in attempts.map(|attempt| kind(attempt.wait())) {
                use ErrorKind::{PeerLost, Refused, TimedOut};
                assert!(matches!(error, Refused | PeerLost | TimedOut), "{error:?}");
            }
            echo(&old);
            server.send("release");
            server.expect("released");
            for link in LINKS {
                echo(&contact.connect(&worker(), link));
            }
        }
        server.send("exit");
        server.join();
    });
}

#[test]
fn with_any_number_of_free_descriptors_a_call_works_or_fails_and_the_next_one_works() {
    support::isolated(&[], || {
        let (owner, client) = (Owner::start(&[]), worker());
        for spare in (0..48).step_by(3) {
            let files = hog(spare);
            let made = context_builder()
                .build()
                .and_then(|context| context.worker().build());
            let connected = client.connect(owner.contact.socket).wait();
            if spare < 8 {
                assert_eq!([kind(made), kind(connected)], [ErrorKind::LimitReached; 2]);
            } else if let Ok(made) = made {
                made.shutdown(PATIENCE).wait().unwrap();
            }
            drop(files);
        }
        echo(&owner.contact.connect(&worker(), Link::Socket));
        owner.finish();
    });
}

#[test]
fn the_first_operation_of_a_kind_needs_no_free_descriptor() {
    support::on_loopback(&[("UCX_TLS", "tcp")], || {
        let (owner, client) = (Owner::start(&[]), worker());
        let (endpoint, remote) = owner.contact.open(&client, Link::Socket, Path::Native);
        let files = hog(0);
        let get = endpoint.get(vec![0; BLOCK], remote.blocks(&[0]).unwrap());
        support::pattern::check(SEED, &get.wait().unwrap());
        drop(files);
        owner.finish();
    });
}

#[test]
fn a_first_context_with_no_thread_to_be_had_is_refused() {
    support::on_loopback(&[], || {
        library().unwrap();
        if !support::leave_root() {
            return;
        }
        limit(libc::RLIMIT_NPROC, 1);
        let worker = context_builder()
            .build()
            .and_then(|context| context.worker().build());
        assert_eq!(kind(worker), ErrorKind::Io);
    });
}

#[test]
fn with_no_thread_to_be_had_a_new_worker_is_refused_and_the_others_go_on() {
    support::on_loopback(&[], || {
        let (context, server) = (context(), worker());
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .unwrap();
        let client = runtime.block_on(async { worker() });
        let (from, to) = pair(&worker(), &server);
        if !support::leave_root() {
            return;
        }
        limit(libc::RLIMIT_NPROC, 1);
        assert!(thread::Builder::new().spawn(|| ()).is_err());
        assert_eq!(kind(context.worker().build()), ErrorKind::Io);
        drop(runtime);
        let timed_out = client.receive(7).timeout(BRIEF).wait();
        assert_eq!(kind(timed_out), ErrorKind::TimedOut);
        from.send(7, vec![1]).wait().unwrap();
        to.receive(7).timeout(PATIENCE).wait().unwrap();
        limit(libc::RLIMIT_NPROC, libc::RLIM_INFINITY);
        pair(&context.worker().build().unwrap(), &server);
    });
}
