//! A file beside the exchange, on the same pool.

use nixl::{Agent, Backend, RangeList, StorageSource};

use super::*;

#[test]
fn blocks_go_to_scattered_slots_of_a_file_while_offered_and_come_back() {
    on_each_path(|| {
        run(async {
            let (mut child, exchange, peer) = pair(|parent| run(offload(parent))).await;
            for key in ["before", "after"] {
                let blocks = exchange
                    .pull([&peer], key, lease(&exchange, &[0, 1, 2]))
                    .await
                    .unwrap();
                assert!(blocks.to_vec() == pattern::bytes(1, blocks.len()));
            }
            child.join();
        })
    });
}

async fn offload(parent: Channel) {
    let exchange = producer(&parent).await;
    let agent = Agent::builder("offload")
        .backend(Backend::new("POSIX"))
        .build()
        .unwrap();
    let _registration = agent.register(exchange.pool()).unwrap();
    let size = exchange.pool().layout().block_bytes();
    let folder = support::TempDir::new();
    let file = std::fs::File::create_new(folder.path().join("slots")).unwrap();
    file.set_len(10 * size as u64).unwrap();
    let disk = agent
        .register_storage(StorageSource::file(file, 10 * size))
        .unwrap();
    let (mut list, bytes) = (RangeList::new(), |at: usize| at * size..(at + 1) * size);
    for (at, slot) in [7, 0, 4].into_iter().enumerate() {
        list.push((0, bytes(at)), (&disk, bytes(slot)));
    }

    let blocks = filled(&exchange, &[9, 3, 5], 1);
    let offer = begun(exchange.offer("before", blocks.clone()));
    agent.write_ranges(vec![blocks], &list).await.unwrap();
    offer.await.unwrap();

    let read = agent.read_ranges(vec![lease(&exchange, &[20, 21, 11])], &list);
    let blocks = read.await.unwrap().remove(0).into_shared();
    exchange.offer("after", blocks).await.unwrap();
}
