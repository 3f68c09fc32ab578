//! Notifications are binary, ordered and bounded.

use nixl::{Agent, ErrorKind, Notification, Peer, Wait};
use support::{PATIENCE, pattern};

use crate::rig::*;

fn agents() -> (Agent, Peer, Agent) {
    let [sender, receiver] =
        ["sender", "receiver"].map(|name| builder(name, transport()).build().unwrap());
    let peer = sender
        .connect(&receiver.metadata().unwrap())
        .wait()
        .unwrap();
    (sender, peer, receiver)
}

#[test]
fn any_bytes_arrive_in_order_with_their_sender() {
    let (sender, peer, receiver) = agents();
    let mut messages = vec![
        vec![],
        vec![0],
        b"XFGDNXCT\x01\x03".repeat(8),
        pattern::bytes(1, Notification::MAX_BYTES),
    ];
    messages.extend((0..500).map(|seed| pattern::bytes(seed, seed as usize * 7)));
    messages
        .iter()
        .for_each(|message| drop(peer.notify(message)));
    let mut notifications = receiver.notifications();
    for message in messages {
        let notification = notifications.receive().wait().unwrap();
        assert!(notification.data() == message);
        assert_eq!(
            (notification.sender(), notification.incarnation()),
            ("sender", Some(sender.metadata().unwrap().incarnation()))
        );
    }
    assert_eq!(
        kind(peer.notify(vec![0; Notification::MAX_BYTES + 1]).wait()),
        ErrorKind::LimitReached
    );
    receiver.shutdown(PATIENCE).wait().unwrap();
    assert!(notifications.receive().wait().is_none());
}

#[test]
fn a_sender_waits_for_a_receiver_that_takes_nothing() {
    let (_sender, peer, receiver) = agents();
    let message = |index: u8| vec![index; Notification::MAX_BYTES];
    (0..3).for_each(|index| peer.notify(message(index)).wait().unwrap());
    assert_eq!(
        kind(peer.notify(message(99)).timeout(BRIEF).wait()),
        ErrorKind::TimedOut
    );
    let waiting = Vec::from_iter((3..12).map(|index| peer.notify(message(index))));
    let mut notifications = receiver.notifications();
    (0..12).for_each(|index| {
        assert!(notifications.receive().wait().unwrap().data() == message(index))
    });
    waiting
        .into_iter()
        .for_each(|notify| notify.wait().unwrap());
    assert_eq!(receiver.dropped_notifications(), 0);
}

#[test]
fn a_plain_sender_cannot_grow_the_queue_without_limit() {
    let [sender, receiver] =
        ["sender", "receiver"].map(|name| builder(name, transport()).build().unwrap());
    // SAFETY: NIXL has just made the metadata.
    let peer = unsafe { sender.connect_raw(&receiver.raw_metadata([]).unwrap()) }
        .wait()
        .unwrap();
    let message = vec![1; Notification::MAX_BYTES];
    (0..260).for_each(|_| peer.notify(&message).wait().unwrap());
    support::eventually("four are dropped", || receiver.dropped_notifications() == 4);
    let first = receiver.notifications().try_receive().unwrap();
    assert_eq!((first.sender(), first.incarnation()), ("sender", None));
}

#[test]
fn control_traffic_never_reaches_the_stream() {
    let (owner, client) = pair(transport(), 4);
    client.start(Way::Pull).wait().unwrap();
    assert_eq!(owner.ask("revoke 0"), b"Ok(())");
    // Each side sends a heartbeat, which the close then follows.
    owner.ask("catch-up");
    catch_up(&client.agent);
    client.peer.close().wait().unwrap();
    assert!(client.agent.notifications().try_receive().is_none());
    assert_eq!(owner.ask("pending"), [0]);
}

#[test]
fn notifications_that_nobody_awaits_outlast_a_pause_and_dropped_receives() {
    let sender = builder("sender", transport()).drain_timeout(BRIEF);
    let [sender, receiver] =
        [sender, builder("receiver", transport())].map(|it| it.build().unwrap());
    let metadata = receiver.metadata().unwrap();
    let peer = sender.connect(&metadata).wait().unwrap();
    let message = |index: u8| vec![index; Notification::MAX_BYTES / 2];
    (0..12).for_each(|index| drop(peer.notify(message(index))));
    assert_eq!(
        peer.lost().timeout(3 * BRIEF).wait().kind(),
        ErrorKind::TimedOut
    );
    // Its timeout goes with its future.
    drop(peer.notify(message(12)).timeout(BRIEF));
    assert_eq!(
        kind(peer.notify("late").timeout(BRIEF).wait()),
        ErrorKind::TimedOut
    );
    let (mut notifications, mut taken) = (receiver.notifications(), 0);
    support::eventually("all have come", || {
        let receive = std::pin::pin!(notifications.receive());
        let context = &mut std::task::Context::from_waker(std::task::Waker::noop());
        if let std::task::Poll::Ready(notification) = receive.poll(context) {
            assert!(notification.unwrap().data() == message(taken));
            taken += 1;
        }
        taken == 13
    });
    assert!(peer.error().is_none());
}

#[test]
fn a_notification_that_fails_unseen_ends_its_connection() {
    let large = vec![0; Notification::MAX_BYTES];
    for expected in [ErrorKind::LimitReached, ErrorKind::TimedOut] {
        let (_sender, peer, receiver) = agents();
        (0..3).for_each(|_| drop(peer.notify(&large)));
        drop(match expected {
            ErrorKind::TimedOut => {
                let unseen = peer.notify(&large).timeout(BRIEF);
                // This one's deadline is later.
                assert_eq!(kind(peer.notify(&large).timeout(BRIEF).wait()), expected);
                unseen
            }
            _ => peer.notify([&large[..], &[0]].concat()),
        });
        let error = peer.lost().timeout(PATIENCE).wait();
        assert_eq!(Some(error.kind()), peer.error().map(|error| error.kind()));
        assert_eq!(error.kind(), expected);
        assert_eq!(kind(peer.notify("next").wait()), expected);
        assert_eq!(kind(peer.close().wait()), expected);
        let mut notifications = receiver.notifications();
        assert_eq!(
            std::iter::from_fn(|| notifications.try_receive()).count(),
            3
        );
    }
}

#[test]
fn a_server_that_never_connects_replies_and_writes_to_each_sender() {
    let server = support::peer("server", &[], |parent| {
        let agent = builder("server", transport()).build().unwrap();
        parent.send(agent.metadata().unwrap().to_bytes());
        let mut requests = agent.notifications();
        for round in 0..4 {
            let request = requests.receive().wait().unwrap();
            let peer = request.peer().unwrap();
            assert_eq!(peer.incarnation(), request.incarnation());
            let descriptor = nixl::Descriptor::from_bytes(request.data()).unwrap();
            let key = peer.import(&descriptor).wait().unwrap();
            let write = peer.write(contents([round]), key.blocks(&[0]).unwrap());
            write.notify([round as u8]).wait().unwrap();
        }
        parent.recv();
    });
    let metadata = nixl::Metadata::from_bytes(&server.recv()).unwrap();
    let clients = [(); 2].map(|()| {
        let agent = builder("client", transport()).build().unwrap();
        let peer = agent.connect(&metadata).wait().unwrap();
        (agent, peer)
    });
    // The second request of each finds that the server's dropped handle has closed nothing.
    for (round, (agent, peer)) in (0..4).zip(clients.iter().cycle()) {
        let pool = exposed(agent, 1);
        let export = pool.export(nixl::Access::Write).unwrap();
        peer.notify(export.descriptor().to_bytes()).wait().unwrap();
        let reply = agent.notifications().receive().wait().unwrap();
        assert_eq!(reply.data(), [round as u8]);
        assert!(pool.lease_all().unwrap().to_vec() == contents([round]));
    }
}

#[test]
fn a_reply_to_a_sender_that_has_gone_reaches_no_namesake() {
    let (sender, peer, receiver) = agents();
    peer.notify("request").wait().unwrap();
    let request = receiver.notifications().receive().wait().unwrap();
    sender.shutdown(PATIENCE).wait().unwrap();
    let namesake = builder("sender", transport()).build().unwrap();
    let metadata = receiver.metadata().unwrap();
    let _connected = namesake.connect(&metadata).wait().unwrap();
    let reply = request.peer().unwrap().notify("reply");
    assert_eq!(kind(reply.wait()), ErrorKind::PeerLost);
    let mut notifications = receiver.notifications();
    drop(receiver);
    assert!(notifications.receive().wait().is_none());
    assert_eq!(kind(request.peer()), ErrorKind::Closed);
}

#[test]
fn a_plain_sender_has_a_peer_once_this_side_has_connected_to_it() {
    let [client, server] =
        ["client", "server"].map(|name| builder(name, transport()).build().unwrap());
    // SAFETY: NIXL has just made the metadata.
    let connect = |from: &Agent, to: &Agent| unsafe {
        let metadata = to.raw_metadata([]).unwrap();
        from.connect_raw(&metadata).wait().unwrap()
    };
    let peer = connect(&client, &server);
    let request = || {
        peer.notify("request").wait().unwrap();
        server.notifications().receive().wait().unwrap()
    };
    assert_eq!(kind(request().peer()), ErrorKind::NotFound);
    let _connected = connect(&server, &client);
    request().peer().unwrap().notify("reply").wait().unwrap();
    let reply = client.notifications().receive().wait().unwrap();
    assert_eq!(reply.data(), b"reply");
}
