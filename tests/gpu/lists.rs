//! Tensor sets, range lists and pieces of device memory, and taking that memory back.

use std::ops::Range;
use std::time::Duration;

use memory::cuda::cudarc::driver::{CudaContext, CudaSlice};
use memory::engine::RemoteMemory;
use memory::{Device, ErrorKind, Exposed, Layout, Lease, Location, Pool, RangeList, Wait, Window};
use support::{Channel, PATIENCE, is_pending, pattern};

use crate::allocators::{allocate, region};
use crate::engines::{DIRECT, EVERY_PATH, NIXL, STAGED, on_each};
use crate::harness::{BusyStream, download, filled, gpu, is_simulated, on_gpu, simulator};
use crate::pair::{Engine, Link, Owner, Transfer, is, original};

const TENSORS: usize = 60;
const LARGEST: usize = 70_000;

/// A lease's position, its bytes and the key's.
type Pair = (usize, Range<usize>, Range<usize>);
type Leases = Vec<Lease<Exposed, Device>>;

fn sizes() -> impl Iterator<Item = usize> {
    (0..TENSORS).map(|at| {
        if at == 7 {
            0
        } else {
            1 + at * at * 997 % LARGEST
        }
    })
}

/// Tensors that take turns among three allocations, as a caching allocator leaves them.
fn tensor_set() -> Pool<Exposed, Device> {
    let context = CudaContext::new(0).unwrap();
    let allocations = [(); 3].map(|()| allocate(TENSORS * LARGEST));
    let place = |(at, len)| region(allocations[at % 3] + (at * LARGEST) as u64, len);
    let regions: Vec<_> = sizes().enumerate().map(place).collect();
    // SAFETY: nothing else knows the memory, which is never freed.
    unsafe { Pool::from_raw_parts(None, Location::Cuda(0), &regions, context) }.unwrap()
}

fn own_tensors(parent: Channel) {
    let (engine, pool) = (Engine::new(), tensor_set());
    filled(pool.lease_all().unwrap(), 1);
    let (contact, revoke) = engine.export(&pool);
    contact.iter().for_each(|part| parent.send(part));
    parent.expect("written");
    revoke.wait().unwrap();
    parent.send(download(pool.lease_all().unwrap(), sizes().sum()));
}

impl Link {
    /// Moves pairs of a lease's bytes and the key's as one transfer.
    fn ranges(
        &self,
        write: bool,
        leases: Leases,
        pairs: &[Pair],
        limit: Duration,
    ) -> Transfer<Leases> {
        match self {
            Self::Ucx(endpoint, key) => Box::pin(match write {
                true => endpoint
                    .put_ranges(leases, &list(key, pairs))
                    .timeout(limit),
                false => endpoint
                    .get_ranges(leases, &list(key, pairs))
                    .timeout(limit),
            }),
            Self::Nixl(peer, key) => Box::pin(match (write, is("ENGINE", "nixl-pull")) {
                (true, _) => peer.write_ranges(leases, &list(key, pairs)).timeout(limit),
                (false, true) => peer.pull_ranges(leases, &list(key, pairs)).timeout(limit),
                (false, false) => peer.read_ranges(leases, &list(key, pairs)).timeout(limit),
            }),
        }
    }
}

fn list<K: RemoteMemory>(key: &K, pairs: &[Pair]) -> RangeList<K> {
    let mut list = RangeList::new();
    for (lease, here, there) in pairs.iter().cloned() {
        list.push((lease, here), (key, there));
    }
    list
}

#[test]
fn a_range_list_moves_a_tensor_set_each_way_after_its_leases_events() {
    on_each(&[&EVERY_PATH[..], &[STAGED]].concat(), &[], || {
        let mut owner = support::peer("owner", &[], own_tensors);
        let (engine, tensors, len) = (Engine::new(), tensor_set(), sizes().sum());
        let paged = gpu().pool::<Exposed>(Layout::paged(4, 4096)).unwrap();
        let _local = [&tensors, &paged].map(|pool| engine.register(pool).unwrap());
        let link = engine.connect(&[owner.recv(), owner.recv()]).unwrap();
        let each = (0..TENSORS as u32)
            .rev()
            .map(|id| tensors.block_range(id).unwrap());
        let mut pairs: Vec<_> = each.map(|range| (0, range.clone(), range)).collect();

        // A kernel is yet to fill the second lease, which a read that came first would lose to.
        pairs.push((1, 5..8005, 993..8993));
        let (busy, start) = (
            BusyStream::new(),
            paged.as_raw().next().unwrap().as_ptr().cast(),
        );
        let event = busy.fill(start, 4 * 4096, 9);
        let [second, late] = [[2, 0], [1, 3]].map(|ids| {
            let mut lease = paged.lease(&ids).unwrap();
            lease.wait_for(&event).unwrap();
            lease
        });
        let launches = || is_simulated().then(|| simulator(c"simulator_launches"));
        let before = launches();
        let mut read = link.ranges(
            false,
            vec![tensors.lease_all().unwrap(), second],
            &pairs,
            PATIENCE,
        );
        let limit = Duration::from_millis(50);
        let failure = link
            .ranges(false, vec![late], &[(0, 0..9, 0..9)], limit)
            .wait()
            .unwrap_err();
        assert_eq!(failure.kind(), ErrorKind::TimedOut);
        let late = failure.buffer().wait().unwrap().remove(0);
        assert!(is_pending(&mut read));
        busy.finish();
        let [first, second] = read.wait().unwrap().try_into().unwrap();
        assert!(!is("WANTED", "direct") || launches() == before.map(|count| count + 2));
        let expected = pattern::bytes(1, len);
        assert!(download(first, len) == expected);
        assert!(download(second, 8192) == [&[9; 5], &expected[993..8993], &[9; 187]].concat());
        assert_eq!(download(late, 8192), [9; 8192]);

        pairs.pop();
        let (busy, mut lease) = (BusyStream::new(), filled(tensors.lease_all().unwrap(), 2));
        let last = tensors.as_raw().last().unwrap();
        lease
            .wait_for(&busy.fill(last.as_ptr().cast(), last.len(), 8))
            .unwrap();
        let write = link.ranges(true, vec![lease], &pairs, PATIENCE);
        engine.catch_up(&paged);
        busy.finish();
        write.wait().unwrap();
        owner.send("written");
        let mut expected = pattern::bytes(2, len);
        expected[len - last.len()..].fill(8);
        assert!(owner.recv() == expected);
        owner.join();
    });
}

#[test]
fn each_layer_of_a_block_travels_after_its_own_event() {
    on_each(&[DIRECT, NIXL], &[], || {
        let layout = Layout::paged(4, 4096).with_regions(2);
        let (owner, engine) = (Owner::start(layout, &[]), Engine::new());
        let pool = gpu().pool::<Exposed>(layout).unwrap();
        let _local = engine.register(&pool).unwrap();
        let link = engine.connect(&owner.contact).unwrap();
        let layer = |at| Window::all().parts(at..at + 1);
        let [mut first, second] = [0, 1].map(|at| pool.piece(&[0], layer(at)).unwrap());
        let (busy, start) = (
            BusyStream::new(),
            pool.as_raw().next().unwrap().as_ptr().cast(),
        );
        first.wait_for(&busy.fill(start, 4096, 9)).unwrap();

        let mut first = link.read_within(first, &[3], layer(0), PATIENCE);
        link.read_within(second, &[3], layer(1), PATIENCE)
            .wait()
            .unwrap();
        assert!(is_pending(&mut first));
        busy.finish();
        first.wait().unwrap();
        assert!(download(pool.lease(&[0]).unwrap(), 8192) == original(&layout, [3]));
    });
}

#[test]
fn slices_are_adopted_after_their_streams_work_and_reclaimed_after_the_pools() {
    on_gpu(&[], || {
        let stream = CudaContext::new(0).unwrap().new_stream().unwrap();
        let slices = [300, 70_001].map(|len| stream.alloc_zeros::<f32>(len).unwrap());
        let pool: Pool<Exposed, Device> = gpu().pool_from_slices(None, slices.into()).unwrap();
        assert_eq!(download(pool.share(&[0]).unwrap(), 1200), [0; 1200]);

        let (busy, mut lease) = (BusyStream::new(), pool.lease(&[0]).unwrap());
        let start = pool.as_raw().next().unwrap().as_ptr().cast();
        lease.wait_for(&busy.fill(start, 1200, 9)).unwrap();
        drop(gpu().copy(1.5_f32.to_ne_bytes().repeat(300), lease));
        let mut reclaimed = Box::pin(pool.reclaim::<Vec<CudaSlice<f32>>>());
        assert!(is_pending(&mut reclaimed));
        busy.finish();
        let slices = reclaimed.wait().unwrap();
        let floats = stream.clone_dtoh(&slices[0]).unwrap();
        stream.synchronize().unwrap();
        assert_eq!(floats, [1.5; 300]);
    });
}
