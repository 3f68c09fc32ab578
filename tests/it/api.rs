//! What the public types promise of threads and lifetimes. A change to a private field can break
//! these promises with no change to any signature, and then this file does not compile.

use std::fmt::Debug;
use std::time::Duration;

use xferguard::*;

/// Checks that each type has the bounds, and can be printed and moved to another thread.
macro_rules! assert_all {
    ($($bound:ident),*: $($type:ty),+ $(,)?) => {{
        fn check<T: $($bound +)* Debug + Send + Unpin + 'static>() {}
        $(check::<$type>();)+
    }};
}

fn sendable(_: impl Future + Send) {}

fn spawnable(_: impl IntoFuture<IntoFuture: Send + 'static>) {}

#[test]
fn memory_can_cross_threads() {
    use cuda::*;

    assert_all!(Clone, Sync:
        Access, Error, ErrorKind, Layout, Location, Quarantined, Window,
        Pool, Pool<Exposed, Device>, SharedLease, SharedLease<Exposed, Device>,
        DeviceInfo, Event, Gpu, MappingLifetime,
    );
    assert_all!(Sync:
        Failure<Lease>, Lease, Lease<Exposed, Device>, Piece, SharedPiece, Split, Copying<Lease, Lease>,
    );
    let _ = |pool: &Pool, lease: &Lease, split: Split, failure: Failure<Lease>| {
        spawnable(pool.reserve(1));
        spawnable(lease.ready());
        spawnable(split.join());
        spawnable(failure.buffer());
    };
}

#[test]
fn ucx_can_cross_threads() {
    use ucx::*;

    assert_all!(Clone, Sync:
        Address, Atomic<u64>, Context, ContextBuilder, Descriptor, Endpoint, Export,
        Library, Path, RawRegion, Registration, Registration<Exposed, Device>, RemoteBlocks,
        RemoteKey, Tags, Transport, Version, Worker, WorkerBuilder,
    );
    assert_all!(Sync:
        Incoming, Listener, Message, Message<Lease>, RemoteMapping, Stream, Tagged<Lease>,
    );
    assert_all!(Future, Sync:
        Accept, Completion, Connect, Fetch<u64>, FlushAll, Import, Lost, Receive,
        ReceiveInto<Lease>, TagProbe, TagReceive<Lease>, Transfer<Lease>,
    );
}

#[test]
fn nixl_can_cross_threads() {
    use nixl::*;

    assert_all!(Clone, Sync:
        Agent, AgentBuilder, Announcement, Backend, Cost, Descriptor, Directory, Export, Library,
        MemoryKind, Metadata, Notification, Peer, Registration, Registration<Exposed, Device>,
        RemoteBlocks, RemoteKey, Storage, Telemetry, Transport, Version,
    );
    assert_all!(Sync: MemoryView, MetadataListener, Notifications, Prepared<Lease>, StorageSource);
    assert_all!(Future, Sync:
        Completion, Completion<Peer>, DirectoryRequest<Vec<u8>>, Lost, Posted<Lease>,
        Transfer<Lease>,
    );
    let _ = |notifications: &mut Notifications, listener: &mut MetadataListener| {
        sendable(notifications.receive());
        sendable(listener.receive());
    };
}

#[test]
fn the_exchange_can_cross_threads() {
    use kv::*;

    assert_all!(Clone, Sync:
        Engine, EngineKind, Exchange, Exchange<Device>, Identity, Notification, Order, Peer, Route,
        Shape, Element, TestNetwork,
    );
    assert_all!(Sync: Applicant, ExchangeBuilder, HeldOffer);
    assert_all!(IntoFuture:
        Hold, Notifications, Offer<Host>, Pull<Host>, Push<Lease>, Receive<Host>, Signal, Operation<()>,
    );
    let _ = |offer: Offer<Host>, pull: Pull<Host>, push: Push<Lease>, receive: Receive<Host>| {
        spawnable(offer);
        spawnable(pull);
        spawnable(push);
        spawnable(receive);
    };
    let _ = |builder: ExchangeBuilder, exchange: &Exchange, peer: &Peer| {
        sendable(builder.build(Engine::ucx(), exchange.pool()));
        sendable(exchange.connect(""));
        sendable(exchange.shutdown(Duration::ZERO));
        sendable(peer.connected());
        spawnable(exchange.notifications("", 1));
        spawnable(inspect(""));
        spawnable(inspect_with_token("", ""));
        spawnable(peer.abort(""));
        spawnable(peer.lost());
    };
}
