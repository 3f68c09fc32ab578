//! The two engines have the same word and error kind for the same thing.

use support::PATIENCE;
use xferguard::{Access, ErrorKind, Layout, NativeStatus, Pool, Wait, nixl, ucx};

const LAYOUT: Layout = Layout::paged(1, 8);

/// The same statements for each crate. `$connect` joins two of what `$new` makes.
macro_rules! for_both {
    (|$new:ident, $connect:ident, $get:ident| $body:block) => {{
        let $new = |_: &str| ucx::Context::new().unwrap().worker().build().unwrap();
        let $connect = |from: &ucx::Worker, to: &ucx::Worker| from.connect_to(&to.address().unwrap());
        let $get = ucx::Endpoint::get::<Vec<u8>>;
        $body
        let $new = |name: &str| nixl::Agent::builder(name).build().unwrap();
        let $connect = |from: &nixl::Agent, to: &nixl::Agent| from.connect(&to.metadata().unwrap());
        let $get = nixl::Peer::read::<Vec<u8>>;
        $body
    }};
}

#[test]
fn another_peers_descriptor_or_key_is_stale() {
    support::isolated(&[], || {
        for_both!(|new, connect, get| {
            let [client, owner, other] = ["client", "owner", "other"].map(new);
            let pool = owner.register(&Pool::exposed(LAYOUT).unwrap()).unwrap();
            let export = pool.export(Access::Read).unwrap();
            let [right, wrong] = [&owner, &other].map(|to| connect(&client, to).wait().unwrap());
            let import = wrong.import(export.descriptor()).wait();
            assert_eq!(import.unwrap_err().kind(), ErrorKind::Stale);
            let key = right.import(export.descriptor()).wait().unwrap();
            let read = get(&wrong, vec![0; 8], key.blocks(&[0]).unwrap()).wait();
            assert_eq!(read.unwrap_err().kind(), ErrorKind::Stale);
        })
    });
}

#[test]
fn a_cancelled_wait_for_a_loss_leaves_the_connection_up() {
    support::isolated(&[], || {
        for_both!(|new, connect, _get| {
            let [client, server] = ["client", "server"].map(new);
            let peer = connect(&client, &server).wait().unwrap();
            let lost = peer.lost().timeout(PATIENCE);
            lost.cancel();
            assert_eq!(lost.wait().kind(), ErrorKind::Cancelled);
            assert!(peer.error().is_none());
        })
    });
}

#[test]
fn a_native_status_names_its_library() {
    support::isolated(&[], || {
        let context = ucx::Context::builder().set("TLS", "none").build();
        let status = context.unwrap_err().status();
        assert!(matches!(status, Some(NativeStatus::Ucx(..0))), "{status:?}");
    });
}
