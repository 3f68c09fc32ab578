//! GPU leases in the rest of the API: messages, and the KV exchange.

use memory::{Exposed, Layout, Private, Wait};
use support::pattern;
use xferguard::kv::{Engine, Exchange, Shape};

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
fn the_exchange_offers_gpu_blocks_only_after_their_event() {
    #[tokio::main(flavor = "current_thread")]
    async fn exchange(engine: fn() -> Engine) {
        let shape = Shape::opaque(4096);
        let [from, to] = [(); 2].map(|()| gpu().pool::<Exposed>(shape.layout(4)).unwrap());
        let prefill = Exchange::builder("prefill", shape.clone()).listen(([127, 0, 0, 1], 0));
        let prefill = prefill.build(engine(), &from).await.unwrap();
        let decode = Exchange::builder("decode", shape)
            .build(engine(), &to)
            .await
            .unwrap();
        let producer = decode.connect(prefill.local_addr().unwrap()).await.unwrap();

        let (busy, mut blocks) = (BusyStream::new(), from.lease(&[1, 0]).unwrap());
        let start = from.as_raw().next().unwrap().as_ptr().cast();
        blocks.wait_for(&busy.fill(start, 8192, 9)).unwrap();
        let (offered, pulled, ()) = tokio::join!(
            biased;
            prefill.offer("request", blocks.into_shared()),
            decode.pull([&producer], "request", to.lease(&[3, 2]).unwrap()),
            async {
                // A later request goes all the way while the first waits.
                let (offered, pulled) = tokio::join!(
                    prefill.offer("later", from.lease(&[2]).unwrap().into_shared()),
                    decode.pull([&producer], "later", to.lease(&[0]).unwrap()),
                );
                assert!(offered.is_ok() && pulled.is_ok());
                busy.finish();
            },
        );
        offered.unwrap();
        assert_eq!(download(pulled.unwrap(), 8192), [9; 8192]);
    }
    on_gpu(&[], || exchange(Engine::ucx));
    on_gpu(&[], || exchange(Engine::nixl));
}
