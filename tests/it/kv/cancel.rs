//! `cancel` on the futures of the exchange.

use xferguard::ErrorKind::Cancelled;
use xferguard::kv::Operation;

use super::*;

/// Starts the operation, and cancels it while it waits.
async fn cancelled<T>(operation: impl IntoFuture<IntoFuture = Operation<T>>) -> T {
    let operation = begun(operation);
    operation.cancel();
    operation.await
}

#[test]
fn a_cancelled_operation_returns_its_blocks_and_leaves_its_key_free() {
    on_each_path(|| {
        run(async {
            let producer = build(builder("producer").listen((support::host(), 0))).await;
            let consumer = build(builder("consumer")).await;
            let addr = producer.local_addr().unwrap();
            let peer = consumer.connect(addr).await.unwrap();
            let blocks = consumer.pool().lease(&[1]).unwrap();

            let pull = cancelled(consumer.pull([&peer], "r", blocks)).await;
            let failure = pull.unwrap_err();
            assert_eq!(failure.kind(), Cancelled);
            let blocks = failure.buffer().await.unwrap();
            let failure = cancelled(consumer.receive("r", blocks)).await.unwrap_err();
            assert_eq!(failure.kind(), Cancelled);
            let blocks = failure.buffer().await.unwrap();
            let push = cancelled(consumer.push(&peer, "r", blocks)).await;
            let failure = push.unwrap_err();
            assert_eq!(failure.kind(), Cancelled);
            let blocks = failure.buffer().await.unwrap();

            let offer = cancelled(consumer.offer("r", consumer.pool().share(&[2]).unwrap())).await;
            let wait = cancelled(consumer.notifications("r", 1)).await;
            let signal = cancelled(consumer.peer("absent").notify("r", [])).await;
            for error in [offer.unwrap_err(), wait.unwrap_err(), signal.unwrap_err()] {
                assert_eq!(error.kind(), Cancelled);
            }
            assert_eq!(consumer.pool().free_blocks(), BLOCKS - 1);

            let mut computed = producer.pool().lease(&[3]).unwrap();
            computed.fill(7);
            let (offered, pulled) = tokio::join!(
                producer.offer("r", computed.into_shared()),
                consumer.pull([&peer], "r", blocks),
            );
            offered.unwrap();
            assert!(pulled.unwrap().to_vec().iter().all(|&byte| byte == 7));
        })
    });
}
