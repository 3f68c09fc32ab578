//! Computes the blocks that decode processes ask for, and offers or pushes them.

use std::pin::pin;
use std::time::Duration;

use futures_util::future::try_join_all;
use xferguard::Window;
use xferguard::kv::{Exchange, Notification};

use crate::Result;
use crate::model::{LAYER_BYTES, LAYERS, WORK, contents};

pub async fn run(exchange: &Exchange, stop: impl Future) -> Result {
    println!("listening {}", exchange.local_addr().ok_or("no address")?);
    let mut stop = pin!(stop);
    loop {
        let orders = tokio::select! {
            orders = exchange.notifications(WORK, 1).timeout(Duration::MAX) => orders?,
            _ = &mut stop => return Ok(()),
        };
        for order in orders {
            // The decode process reports how each request ends.
            tokio::spawn(serve(exchange.clone(), order));
        }
    }
}

async fn serve(exchange: Exchange, order: Notification) -> Result {
    let [mode, count, key] = str::from_utf8(order.data())?.split(' ').collect::<Vec<_>>()[..]
    else {
        return Err("an order has three words".into());
    };
    let (count, consumer) = (count.parse()?, exchange.peer(order.sender()));
    let split = exchange.pool().reserve(count).await?.split();
    let mut pushes = Vec::new();
    for layer in 0..LAYERS {
        let mut piece = split.piece(Window::all().parts(2 * layer..2 * layer + 2))?;
        for block in 0..count {
            piece.write(block * LAYER_BYTES, contents(key, block, layer))?;
        }
        if mode == "push" {
            // This layer travels while the next is computed.
            let push = exchange
                .push(&consumer, key, piece)
                .layers(layer..layer + 1);
            pushes.push(tokio::spawn(async { push.await.is_ok() }));
            tokio::task::yield_now().await;
        }
    }
    try_join_all(pushes).await?;
    if mode == "pull" {
        exchange
            .offer(key, split.join().await.into_shared())
            .await?;
    }
    Ok(())
}
