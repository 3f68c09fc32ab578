//! Adapters and memory that these machines lack, stood in for by those that they have.

use super::*;

/// EFA's own transport has never run. This is the context that it gets, on the network at hand.
#[test]
fn a_worker_with_no_wake_up_descriptor_serves_its_peers() {
    let builder = Context::builder().devices([support::devices()]);
    let context = builder.build_for_efa_if(|_| true).unwrap();
    assert!(!context.native.wakes);
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let on_thread = context.worker().build().unwrap();
    let in_task = runtime.block_on(async { context.worker().build().unwrap() });
    let endpoint = on_thread.connect_to(&in_task.address().unwrap());
    let endpoint = endpoint.timeout(PATIENCE).wait().unwrap();
    let send = endpoint.send(2, pattern::bytes(1, 1 << 20));
    let message = in_task.receive(2).timeout(PATIENCE).wait().unwrap();
    assert!(message.data() == send.wait().unwrap());
    endpoint.close().wait().unwrap();
}

/// UCX leaves GPU memory that the adapter cannot reach out of its key in this way.
#[test]
fn an_rdma_lane_counts_only_for_a_key_that_covers_it() {
    if !support::needs_verbs() {
        return;
    }
    let rig = Rig::new(Access::Read);
    let (endpoint, _) = rig.open(Path::Served);
    let mut key = rig.pool.inner.mapped.pack().unwrap().remove(0);
    let has_rdma = |key: &[u8]| {
        let state = rig.reader.lock();
        let native = state.connections[endpoint.connection].endpoint.as_ref();
        (state.native.as_ref().unwrap())
            .rdma_to(native.unwrap(), [key].into_iter())
            .is_some()
    };
    assert!(has_rdma(&key));
    key[..8].fill(0);
    assert!(!has_rdma(&key));
}
