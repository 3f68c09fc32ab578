//! Settings, questions, UCX's own memory and the native handles.

use std::cmp::Ordering;
use std::net::{Ipv6Addr, SocketAddr};
use std::time::Duration;

use support::{PATIENCE, pattern};
use ucx::*;

use crate::common::*;
use crate::partner::Partner;

fn tcp() -> ContextBuilder {
    context_builder().devices(["lo"]).transports(["tcp"])
}

#[test]
fn typed_settings_reach_ucx() {
    support::on_loopback(&[], || {
        let builder = tcp()
            .rendezvous_threshold(1000)
            .rails(1)
            .tcp_segment(128 << 10);
        let context = builder
            .keepalive(Duration::from_millis(1500))
            .build()
            .unwrap();
        let transports: Vec<_> = context
            .transports()
            .iter()
            .map(Transport::to_string)
            .collect();
        assert_eq!(transports, ["tcp/lo"]);
        let [client, server] = [0; 2].map(|_| context.worker().build().unwrap());
        let (endpoint, _accepted) = pair(&client, &server);
        endpoint
            .tag_send(1, vec![0; 900])
            .timeout(PATIENCE)
            .wait()
            .unwrap();
        let by_rendezvous = endpoint.tag_send(1, vec![0; 3000]).timeout(BRIEF);
        assert_eq!(kind(by_rendezvous.wait()), ErrorKind::TimedOut);
        assert_eq!(
            kind(tcp().tcp_segment(100).build()),
            ErrorKind::InvalidInput
        );
        assert_eq!(
            kind(tcp().transports(["none-such"]).build()),
            ErrorKind::Unsupported
        );
    });
}

#[test]
fn a_required_transport_that_was_not_chosen_fails_the_connection() {
    let owner = Owner::start(&[("UCX_TLS", transport())]);
    let worker = worker();
    let connect = || worker.connect(owner.contact.socket);
    let error = connect().require_transport("dc").wait().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    assert!(error.to_string().contains(&support::devices()), "{error}");
    support::provokes_row("the connection would use", error);
    assert_eq!(
        kind(connect().require_transport(&transport()[..1]).wait()),
        ErrorKind::Unsupported
    );
    connect().require_transport(transport()).wait().unwrap();
    owner.finish();
}

#[test]
fn peers_connect_and_transfer_over_ipv6() {
    support::on_loopback(&[], || {
        let worker = || tcp().ipv6().build().unwrap().worker().build().unwrap();
        let (client, server) = (worker(), worker());
        assert_eq!(kind(server.listen(any_port())), ErrorKind::Unsupported);
        let listener = server.listen((Ipv6Addr::LOCALHOST, 0).into()).unwrap();
        let connect = client.connect(listener.local_addr());
        let incoming = listener.accept().timeout(PATIENCE).wait().unwrap();
        assert!(incoming.peer_addr().is_ipv6());
        let (accepted, endpoint) = (incoming.accept().wait().unwrap(), connect.wait().unwrap());
        assert_eq!(endpoint.peer_addr().unwrap(), listener.local_addr());
        let send = endpoint.tag_send(1, pattern::bytes(1, 1 << 20));
        assert!(accepted.tag_receive_vec(1).wait().unwrap().into_buffer() == send.wait().unwrap());
    });
}

#[test]
fn ipv6_is_refused_where_tcp_uses_ipv4_and_would_overrun_its_heap() {
    for context in [tcp(), tcp().set("TCP_AF_PRIO", "inet6,inet")] {
        let worker = context.build().unwrap().worker().build().unwrap();
        let address = SocketAddr::from((Ipv6Addr::LOCALHOST, 0));
        let kinds = [
            kind(worker.listen(address)),
            kind(worker.connect(address).wait()),
        ];
        assert_eq!(kinds, [ErrorKind::Unsupported; 2]);
    }
}

#[test]
fn an_endpoint_answers_questions_until_it_ends() {
    support::on_loopback(&[], || {
        let worker = worker();
        for link in LINKS {
            let mut partner = Partner::start(&worker, link, &[]);
            let endpoint = &partner.endpoint;
            let sockets = [endpoint.local_addr(), endpoint.peer_addr()];
            match link {
                Link::Socket => assert!(
                    sockets
                        .iter()
                        .flatten()
                        .map(SocketAddr::ip)
                        .eq([any_port().ip(); 2])
                ),
                Link::Address => assert_eq!(sockets.map(kind), [ErrorKind::NotFound; 2]),
            }
            assert!(endpoint.estimate(8).unwrap() < endpoint.estimate(1 << 30).unwrap());
            assert!(
                endpoint
                    .transports()
                    .iter()
                    .all(|each| !each.device().is_empty())
            );
            assert!(endpoint.describe().unwrap().contains("tcp/lo"));
            partner.process.kill();
            endpoint.lost().wait();
            let refusals = [
                kind(endpoint.estimate(8)),
                kind(endpoint.describe()),
                kind(endpoint.peer_addr()),
            ];
            assert_eq!(refusals, [ErrorKind::PeerLost; 3]);
        }
    });
}

#[test]
fn a_context_and_its_workers_answer_questions() {
    let context = context();
    assert!(context.supports(Location::Host) && context.describe().contains(&support::devices()));
    let [client, server] = [0; 2].map(|_| context.worker().build().unwrap());
    let (endpoint, _accepted) = pair(&client, &server);
    let send = |len| endpoint.send_with_header(2, &vec![0; len], vec![0]).wait();
    send(client.max_header()).unwrap();
    assert_eq!(kind(send(client.max_header() + 1)), ErrorKind::LimitReached);
    assert!(client.describe().unwrap().contains("UCP worker"));
    client.shutdown(PATIENCE).wait().unwrap();
    assert_eq!(kind(client.describe()), ErrorKind::Closed);
}

#[test]
fn keys_are_compared_where_ucx_can() {
    let owner = Owner::start(&[("UCX_TLS", transport())]);
    let open = |worker: &Worker, path| owner.contact.open(worker, Link::Socket, path);
    let (ours, other) = (worker(), worker());
    let ((_a, native), (_b, served), (_c, foreign)) = (
        open(&ours, Path::Native),
        open(&ours, Path::Served),
        open(&other, Path::Native),
    );
    match library().unwrap().as_raw().ucp_rkey_compare {
        Some(_) => assert_eq!(native.compare(&native.clone()).unwrap(), Ordering::Equal),
        None => assert_eq!(kind(native.compare(&native)), ErrorKind::Unsupported),
    }
    assert_eq!(kind(native.compare(&served)), ErrorKind::Unsupported);
    assert_eq!(kind(native.compare(&foreign)), ErrorKind::InvalidInput);
    owner.finish();
}

#[test]
fn lists_are_refused_where_no_transport_takes_them() {
    assert_eq!(
        kind(tcp().build().unwrap().worker().put_lists(true).build()),
        ErrorKind::Unsupported
    );
}

#[test]
fn native_handles_are_given_under_their_own_lock_while_they_live() {
    let owner = Owner::start(&[]);
    let (worker, other) = (worker(), worker());
    let (endpoint, remote) = owner.contact.open(&worker, Link::Socket, Path::Native);
    let pool = worker.register(&Pool::new(layered()).unwrap()).unwrap();
    assert_eq!(pool.as_raw_handles().len(), layered().regions());
    let (ucp, mut word) = (library().unwrap().as_raw(), [0_u8; 8]);
    // SAFETY: only `as_raw` is called under a lock, and the word outlives its request.
    unsafe {
        assert_eq!(
            kind(endpoint.as_raw(&other.lock_raw())),
            ErrorKind::InvalidInput
        );
        let lock = worker.lock_raw();
        let (address, key) = remote.as_raw(&lock).unwrap()[0];
        let (raw, target) = (endpoint.as_raw(&lock).unwrap(), word.as_mut_ptr().cast());
        let request = (ucp.ucp_get_nbx)(raw, target, 8, address, key, &Default::default());
        if sys::UCS_PTR_IS_PTR(request) {
            support::eventually("the get ends", || {
                (ucp.ucp_worker_progress)(worker.as_raw(&lock).unwrap());
                (ucp.ucp_request_check_status)(request) == sys::UCS_OK
            });
            (ucp.ucp_request_free)(request);
        }
    }
    assert_eq!(word, owner.ask("bytes")[..8]);
    let listener = worker.listen(any_port()).unwrap();
    worker.shutdown(PATIENCE).wait().unwrap();
    // SAFETY: as above.
    let lock = unsafe { worker.lock_raw() };
    let kinds = [
        kind(worker.as_raw(&lock)),
        kind(endpoint.as_raw(&lock)),
        kind(remote.as_raw(&lock)),
        kind(listener.as_raw(&lock)),
    ];
    drop(lock);
    assert_eq!(kinds, [ErrorKind::Closed; 4]);
    owner.finish();
}

mod lifetime {
    use super::*;

    fn contents(mapping: &RemoteMapping) -> Vec<u8> {
        // SAFETY: the mapping is live, and its owner writes it no more.
        unsafe { mapping.as_raw()[0].as_ref() }.to_vec()
    }

    #[test]
    fn a_mapping_outlives_its_key_and_holds_up_revocation() {
        let server = Server::new(worker(), Layout::paged(4, BLOCK));
        let (endpoint, served) = server.contact.open(&worker(), Link::Socket, Path::Served);
        assert_eq!(kind(endpoint.map(&served)), ErrorKind::Unsupported);
        let direct = endpoint.import(&server.contact.descriptor).wait().unwrap();
        let mapping = endpoint.map(&direct).unwrap();
        drop((direct, endpoint));
        assert_eq!(
            kind(server.export.revoke().timeout(BRIEF * 3).wait()),
            ErrorKind::TimedOut
        );
        pattern::check(SEED, &contents(&mapping));
        drop(mapping);
        server.export.revoke().timeout(PATIENCE).wait().unwrap();
    }

    #[test]
    fn memory_from_ucx_is_mapped_by_its_native_key_and_outlives_its_owner() {
        let mut owner = support::peer("owner", &[], |parent| {
            let context = context();
            let worker = context.worker().build().unwrap();
            let pool = context
                .alloc_pool::<Exposed>(Layout::paged(4, BLOCK))
                .unwrap();
            // An earlier registration's end must not free the pool's own handle.
            drop(worker.register(&pool).unwrap());
            let pool = worker.register(&pool).unwrap();
            pool.prefetch().unwrap();
            assert!(pool.lease_all().unwrap().to_vec() == [0; 4 * BLOCK]);
            pool.lease_all()
                .unwrap()
                .write(0, &pattern::bytes(5, 4 * BLOCK))
                .unwrap();
            let export = pool.export(Access::Read).unwrap();
            parent.send(worker.address().unwrap().to_bytes());
            parent.send(export.descriptor().to_bytes());
            parent.recv();
        });
        let worker = worker();
        let endpoint = worker
            .connect_to(&Address::from_bytes(&owner.recv()).unwrap())
            .wait()
            .unwrap();
        let import = endpoint.import(&Descriptor::from_bytes(&owner.recv()).unwrap());
        let remote = import.path(Path::Native).wait().unwrap();
        let mapping = endpoint.map(&remote).unwrap();
        owner.kill();
        endpoint.lost().wait();
        assert_eq!(kind(endpoint.map(&remote)), ErrorKind::PeerLost);
        catch_up(&worker);
        pattern::check(5, &contents(&mapping));
    }

    #[test]
    fn memory_from_ucx_outlives_its_context_handle_and_is_then_freed() {
        support::isolated(&[], || {
            let pool = context()
                .alloc_pool::<Private>(Layout::paged(256, BLOCK))
                .unwrap();
            let start = pool.as_raw().next().unwrap().addr().get();
            let mut lease = pool.lease(&[255]).unwrap();
            drop(pool);
            lease.fill(1);
            drop(lease);
            support::eventually("it is unmapped", || !support::is_mapped(start));
            let huge = context().alloc_pool::<Private>(Layout::paged(1 << 20, 1 << 30));
            assert_eq!(kind(huge), ErrorKind::OutOfMemory);
        });
    }
}
