//! GPU leases in the rest of the API: messages, and the KV exchange.

use memory::{Exposed, Layout, Private, Wait};
use support::{eventually, pattern};
use xferguard::kv::{Engine, Exchange, Shape};

use crate::allocators;
use crate::harness::{BusyStream, download, filled, gpu, on_gpu};

#[test]
fn scattered_gpu_leases_travel_as_active_and_tagged_messages() {
    on_gpu(&[], || {
        let [sender, receiver] =
            [(); 2].map(|()| ucx::Context::new().unwrap().worker().build().unwrap());
        let endpoint = sender
            .connect_to(&receiver.address().unwrap())
            .wait()
            .unwrap();
        for block in [24, 300_000] {
            let pool = gpu().pool::<Private>(Layout::paged(8, block)).unwrap();
            let lease = filled(pool.lease(&[5, 1]).unwrap(), 1);
            let sent = endpoint.send(3, lease);
            pattern::check(1, receiver.receive(3).wait().unwrap().data());

            let sent = endpoint.tag_send(4, sent.wait().unwrap());
            // A receive that is dropped once it has the message gives it back.
            receiver.tag_probe(4).wait().unwrap();
            let dropped = receiver.tag_receive(4, pool.lease(&[0, 2]).unwrap());
            let sent = sent.wait();
            drop(dropped);
            let received = receiver
                .tag_receive(4, pool.lease(&[7, 3]).unwrap())
                .wait()
                .unwrap();
            pattern::check(1, &download(received.into_buffer(), 2 * block));
            sent.unwrap();
        }
    });
}

#[test]
fn the_exchange_moves_each_groups_gpu_blocks_only_after_their_events() {
    #[tokio::main(flavor = "current_thread")]
    async fn exchange(engine: fn() -> Engine) {
        let (shape, state) = (Shape::opaque(4096), Shape::opaque(1000));
        let [from, to] = [(); 2].map(|()| gpu().pool::<Exposed>(shape.layout(4)).unwrap());
        // CUDA IPC does not share these, so the two groups take different paths.
        let [states_from, states_to] =
            [(); 2].map(|()| allocators::pool("cudarc", state.layout(4)));
        let prefill = Exchange::builder("prefill", shape.clone()).listen(([127, 0, 0, 1], 0));
        let prefill = prefill
            .group(state.clone(), &states_from)
            .build(engine(), &from)
            .await
            .unwrap();
        let decode = Exchange::builder("decode", shape).group(state, &states_to);
        let decode = decode.build(engine(), &to).await.unwrap();
        let producer = decode.connect(prefill.local_addr().unwrap()).await.unwrap();

        // In turn, a kernel is still writing one lease: either group's source, or a destination.
        for (turn, byte) in [(0, 7), (1, 8), (3, 9)] {
            let (busy, pools) = (BusyStream::new(), [&from, &states_from, &to, &states_to]);
            let mut leases = pools.map(|pool| filled(pool.lease(&[1, 0]).unwrap(), turn as u64));
            let mut expected = [0, 1].map(|at| pattern::bytes(turn as u64, leases[at].len()));
            let start = pools[turn].as_raw().next().unwrap().as_ptr().cast();
            let event = busy.fill(start, leases[turn].len(), byte);
            leases[turn].wait_for(&event).unwrap();
            expected
                .get_mut(turn)
                .into_iter()
                .for_each(|bytes| bytes.fill(byte));

            let [blocks, states, targets @ ..] = leases;
            let [key, later] = ["request", "later"].map(|name| format!("{name} {turn}"));
            let (offered, pulled, ()) = tokio::join!(
                biased;
                prefill.offer(&key, [blocks.into_shared(), states.into_shared()]),
                decode.pull([&producer], &key, targets),
                async {
                    // A later request goes all the way while the first waits.
                    let (offered, pulled) = tokio::join!(
                        prefill.offer(&later, from.lease(&[2]).unwrap().into_shared()),
                        decode.pull([&producer], &later, to.lease(&[3]).unwrap()),
                    );
                    assert!(offered.is_ok() && pulled.is_ok());
                    busy.finish();
                },
            );
            offered.unwrap();
            for (lease, expected) in pulled.unwrap().into_iter().zip(expected) {
                assert!(download(lease, expected.len()) == expected);
            }
            eventually("the blocks to return", || {
                pools.iter().all(|it| it.free_blocks() == 4)
            });
        }
    }
    on_gpu(&[], || exchange(Engine::ucx));
    on_gpu(&[], || exchange(Engine::nixl));
}
