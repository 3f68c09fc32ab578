//! Drivers that are missing or broken. These need no GPU, and use none that there is.

use std::process::Command;

use memory::cuda::{self, Gpu};
use memory::{ErrorKind, Layout, Private, Wait};
use support::{TempDir, eventually};

use crate::harness::{BusyStream, gpu, on_simulator, simulator};

fn refused(kind: ErrorKind, text: &str) {
    for error in [Gpu::new(0).unwrap_err(), cuda::devices().unwrap_err()] {
        assert!(
            error.kind() == kind && error.to_string().contains(text),
            "{error:?}"
        );
    }
}

#[test]
fn with_no_gpu_visible_asking_for_one_is_a_typed_error() {
    support::isolated(&[("CUDA_VISIBLE_DEVICES", "")], || {
        match Gpu::new(0).unwrap_err().kind() {
            ErrorKind::LibraryMissing => refused(ErrorKind::LibraryMissing, "CUDA"),
            _ => refused(ErrorKind::Unsupported, "CUDA_ERROR_NO_DEVICE"),
        }
    });
    on_simulator(&[("SIMULATOR_INIT", "100")], || {
        refused(ErrorKind::Unsupported, "CUDA_ERROR_NO_DEVICE")
    });
}

#[test]
fn an_old_driver_or_an_unknown_status_is_a_typed_error() {
    on_simulator(&[("SIMULATOR_VERSION", "11080")], || {
        refused(ErrorKind::LibraryMissing, "CUDA 11.8")
    });
    on_simulator(&[("SIMULATOR_INIT", "4321")], || {
        refused(ErrorKind::Native, "4321")
    });
}

#[test]
fn a_driver_that_lacks_a_function_is_a_typed_error() {
    let folder = TempDir::new();
    let empty = Command::new("cc")
        .args(["-shared", "-x", "c", "/dev/null", "-o"])
        .arg(folder.path().join("libcuda.so.1"))
        .status();
    assert!(empty.unwrap().success());
    support::isolated(
        &[("LD_LIBRARY_PATH", folder.path().to_str().unwrap())],
        || refused(ErrorKind::LibraryMissing, "lacks cuInit"),
    );
}

#[test]
fn a_gpu_fault_fails_waiting_and_later_copies_and_returns_their_blocks() {
    on_simulator(&[], || {
        let pool = gpu().pool::<Private>(Layout::paged(2, 64)).unwrap();
        let busy = BusyStream::new();
        let mut lease = pool.lease(&[0]).unwrap();
        lease
            .wait_for(&cuda::Event::record(&busy.stream).unwrap())
            .unwrap();
        let waiting = gpu().copy(lease, vec![0; 64]);

        simulator(c"simulator_fault");
        for copy in [waiting, gpu().copy(pool.lease(&[1]).unwrap(), vec![0; 64])] {
            assert_eq!(copy.wait().unwrap_err().error().status(), Some(700));
        }
        eventually("the blocks to return", || pool.free_blocks() == 2);
    });
}
