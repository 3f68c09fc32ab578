//! Block pulls through the KV exchange.

use std::cell::Cell;

use xferguard::Pool;
use xferguard::kv::{Engine, Exchange, Shape};
use xferguard_benches::Result;
use xferguard_benches::data::{self, Draw};
use xferguard_benches::side::Side;

use crate::{blocks, leave};

pub async fn blocks(side: &Side) -> Result {
    let layout = Draw::new(side)?.layout;
    let builder = Exchange::builder(side.role(), Shape::opaque(layout.block_bytes()));
    let engine = match side.option("engine") {
        Some("nixl") => Engine::nixl(),
        _ => Engine::ucx(),
    };
    if side.is_owner() {
        let pool = data::source(layout)?;
        let exchange = builder
            .listen(([127, 0, 0, 1], 0))
            .build(engine, &pool)
            .await?;
        let address = exchange.local_addr().ok_or("it does not listen")?;
        let everything = pool.lease_all()?.into_shared();
        side.send(address.to_string().as_bytes())?;
        for request in 0..side.number("samples")? {
            exchange
                .offer(&request.to_string(), everything.clone())
                .await?;
        }
        return leave(side).await;
    }
    let pool = Pool::exposed(layout)?;
    let exchange = builder.build(engine, &pool).await?;
    let peer = exchange
        .connect(String::from_utf8(side.received().await?)?)
        .await?;
    let request = Cell::new(0);
    blocks::sample(side, &pool, async |draw| {
        let key = request.replace(request.get() + 1).to_string();
        exchange
            .pull([&peer], &key, pool.lease(draw.to())?)
            .blocks(draw.from())
            .await?;
        Ok(())
    })
    .await?;
    leave(side).await
}
