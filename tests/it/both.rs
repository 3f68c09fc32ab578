use support::{PATIENCE, pattern};
use xferguard::Pool;
use xferguard::kv::{Engine, Exchange, Shape};

const SIZE: usize = 1 << 20;

/// An exchange with each engine over one pool, started in the order that `FIRST` says.
async fn start(name: &str) -> [Exchange; 2] {
    let pool = Pool::exposed(Shape::opaque(SIZE).layout(2)).unwrap();
    let build = |engine| {
        Exchange::builder(name, Shape::opaque(SIZE))
            .listen(support::any_port())
            .build(engine, &pool)
    };
    if std::env::var("FIRST").unwrap() == "ucx" {
        [
            build(Engine::ucx()).await.unwrap(),
            build(Engine::nixl()).await.unwrap(),
        ]
    } else {
        let nixl = build(Engine::nixl()).await.unwrap();
        [build(Engine::ucx()).await.unwrap(), nixl]
    }
}

#[tokio::main(flavor = "current_thread")]
async fn own(parent: support::Channel) {
    let exchanges = start("owner").await;
    let mut blocks = exchanges[0].pool().lease(&[1]).unwrap();
    blocks.write(0, &pattern::bytes(1, SIZE)).unwrap();
    let blocks = blocks.into_shared();
    for exchange in &exchanges {
        parent.send(exchange.local_addr().unwrap().to_string());
        exchange
            .offer("r", blocks.clone())
            .lease_duration(PATIENCE)
            .await
            .unwrap();
    }
}

#[tokio::main(flavor = "current_thread")]
async fn read() {
    let mut owner = support::peer("owner", &[("FIRST", "nixl")], own);
    for (id, exchange) in (0..).zip(start("reader").await) {
        let peer = exchange
            .connect(String::from_utf8(owner.recv_async().await).unwrap())
            .await
            .unwrap();
        let blocks = exchange
            .pull([&peer], "r", exchange.pool().lease(&[id]).unwrap())
            .await
            .unwrap();
        pattern::check(1, &blocks.to_vec());
    }
    owner.join();
}

#[test]
fn both_libraries_work_in_one_process_in_either_order() {
    support::isolated(&[("FIRST", "ucx")], read);
    support::isolated(&[("FIRST", "ucx"), ("UCX_TLS", support::transport())], read);
}
