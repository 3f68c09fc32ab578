//! Pools, and copies between the host and the device.

use std::ptr;

use fastrand::Rng;
use memory::cuda::cudarc::driver::{CudaContext, sys};
use memory::cuda::{self, Gpu};
use memory::{ErrorKind, Exposed, Layout, Location, Pool, Private, Wait};
use support::{eventually, pattern};

use crate::harness::{download, filled, gpu, on_gpu, scattered};

/// Reads device memory without the kernel.
pub fn read_with_the_driver(address: usize, len: usize) -> Vec<u8> {
    let _context = CudaContext::new(0).unwrap();
    let mut bytes = vec![0u8; len];
    // SAFETY: the vector holds `len` bytes, and the driver checks the address.
    let status = unsafe { sys::cuMemcpyDtoH_v2(bytes.as_mut_ptr().cast(), address as u64, len) };
    status.result().unwrap();
    bytes
}

#[test]
fn the_listing_describes_each_gpu_and_an_unknown_ordinal_is_not_found() {
    on_gpu(&[], || {
        let devices = cuda::devices().unwrap();
        assert!(cuda::driver_version().unwrap() >= (12, 0));
        assert!(!devices[0].name().is_empty() && devices[0].compute_capability() >= (6, 0));
        assert!(gpu().free_bytes().unwrap() < devices[0].memory_bytes());
        for ordinal in [devices.len() as u32, u32::MAX] {
            assert_eq!(Gpu::new(ordinal).unwrap_err().kind(), ErrorKind::NotFound);
        }
    });
}

#[test]
fn a_new_pool_is_zeroed_and_its_memory_returns_after_its_last_lease() {
    on_gpu(&[], || {
        let (gpu, size) = (gpu(), 256 << 20);
        let before = gpu.free_bytes().unwrap();
        let pool = gpu.pool::<Private>(Layout::paged(256, 1 << 20)).unwrap();
        assert_eq!(pool.location(), Location::Cuda(0));
        let lease = pool.lease(&[255, 0]).unwrap();
        drop(pool);
        assert!(gpu.free_bytes().unwrap() < before - size / 2);
        assert_eq!(download(lease, 2 << 20), vec![0; 2 << 20]);
        eventually("the memory to return", || {
            gpu.free_bytes().unwrap() > before - size / 2
        });
    });
}

#[test]
fn every_kind_of_host_buffer_goes_to_the_device_and_back() {
    on_gpu(&[], || {
        let (gpu, random) = (gpu(), &mut Rng::with_seed(1));
        // More than two staging buffers, in parts that divide neither them nor a word.
        let layout = Layout::paged(200, 10_007).with_regions(3);
        let len = 150 * layout.block_bytes();
        let device = gpu.pool::<Exposed>(layout).unwrap();
        let mut on_device = || device.lease(&scattered(random, 200, 150)).unwrap();
        let ids: Vec<_> = (25..175).rev().collect();

        let bytes = pattern::bytes(1, len);
        let links = vec![bytes[..5].to_vec(), Vec::new(), bytes[5..].to_vec()];
        let (_, lease) = gpu.copy(links, on_device()).wait().unwrap();
        let links = vec![vec![0; 3 << 20], vec![0; len - (3 << 20)]];
        pattern::check(1, &gpu.copy(lease, links).wait().unwrap().1.concat());

        for (seed, host) in [(2, Pool::new(layout)), (3, gpu.pinned_pool(layout))] {
            let mut host = host.unwrap().lease(&ids).unwrap();
            host.write(0, &pattern::bytes(seed, len)).unwrap();
            let (mut host, lease) = gpu.copy(host, on_device()).wait().unwrap();
            host.fill(0);
            pattern::check(seed, &gpu.copy(lease, host).wait().unwrap().1.to_vec());
        }

        let shared = gpu.pinned_pool::<Exposed>(layout).unwrap();
        assert!(memory::engine::raw_pool(&shared).shared().is_some());
        let copy = gpu.copy(filled(on_device(), 4), shared.lease(&ids).unwrap());
        pattern::check(4, &copy.wait().unwrap().1.to_vec());
    });
}

#[test]
fn a_refused_copy_or_pool_is_a_typed_error_and_the_buffers_come_back() {
    on_gpu(&[], || {
        let gpu = gpu();
        let pool = gpu.pool::<Private>(Layout::paged(2, 8)).unwrap();
        let failure = gpu
            .copy(vec![1; 9], pool.lease(&[1]).unwrap())
            .wait()
            .unwrap_err();
        assert_eq!(failure.kind(), ErrorKind::Mismatch);
        let (bytes, lease) = failure.try_buffer().unwrap();
        assert_eq!((bytes, download(lease, 8)), (vec![1; 9], vec![0; 8]));

        let failure = gpu.copy(vec![1; 8], vec![0; 8]).wait().unwrap_err();
        assert_eq!(failure.kind(), ErrorKind::InvalidInput);
        gpu.copy(Vec::<u8>::new(), pool.lease(&[]).unwrap())
            .wait()
            .unwrap();

        let error = |layout| gpu.pool::<Private>(layout).unwrap_err().kind();
        assert_eq!(
            error(Layout::paged(1 << 20, 1 << 25)),
            ErrorKind::OutOfMemory
        );
        assert_eq!(error(Layout::paged(0, 8)), ErrorKind::InvalidInput);
    });
}

#[test]
fn many_copies_from_many_threads_all_arrive() {
    on_gpu(&[], || {
        let pool = gpu().pool::<Private>(Layout::paged(400, 1000)).unwrap();
        let work = |first: u32| {
            let copies: Vec<_> = (first..first + 50)
                .map(|id| filled(pool.lease(&[id]).unwrap(), id.into()))
                .collect::<Vec<_>>()
                .into_iter()
                .zip(first + 200..)
                .map(|(source, id)| gpu().copy(source, pool.lease(&[id]).unwrap()))
                .collect();
            for (copy, seed) in copies.into_iter().zip(first..) {
                pattern::check(seed.into(), &download(copy.wait().unwrap().1, 1000));
            }
        };
        std::thread::scope(|scope| {
            for first in [0, 50, 100, 150] {
                scope.spawn(move || work(first));
            }
        });
    });
}

#[test]
fn the_callers_current_context_is_left_as_it_was() {
    on_gpu(&[], || {
        let pool = gpu().pool::<Private>(Layout::paged(1, 8)).unwrap();
        download(filled(pool.lease_all().unwrap(), 1), 8);
        drop(pool);
        let mut current = ptr::dangling_mut();
        // SAFETY: the pointer is to a live handle.
        unsafe { sys::cuCtxGetCurrent(&mut current) }
            .result()
            .unwrap();
        assert!(current.is_null());
    });
}

#[test]
fn cudarc_slices_become_a_pool_without_a_copy() {
    on_gpu(&[], || {
        let stream = CudaContext::new(0).unwrap().new_stream().unwrap();
        let values = [[1u16; 64], [2; 64]];
        let slices = values
            .each_ref()
            .map(|values| stream.clone_htod(values).unwrap());
        let layout = Layout::paged(4, 32).with_regions(2);

        let too_few = gpu().pool_from_slices::<Private, _>(layout.with_regions(3), slices.into());
        let failure = too_few.unwrap_err();
        assert_eq!(failure.kind(), ErrorKind::Mismatch);
        let pool = gpu().pool_from_slices::<Private, _>(layout, failure.try_buffer().unwrap());
        let expected = [[1, 0].repeat(16), [2, 0].repeat(16)].concat();
        assert_eq!(download(pool.unwrap().lease(&[3]).unwrap(), 64), expected);
    });
}
