//! Drivers that are missing or broken. These need no GPU, and use none that there is.

use memory::NativeStatus::Cuda;
use memory::cuda::{self, Gpu};
use memory::{ErrorKind, Layout, Private, Wait};
use support::eventually;

use crate::engines::LAYOUT;
use crate::harness::{BusyStream, gpu, on_simulator, simulator, simulator_folder};
use crate::pair::{Engine, Owner};
use crate::paths::{UCX, expect};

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
fn a_driver_that_cannot_be_loaded_is_a_typed_error() {
    let folder = support::TempDir::new();
    // This hides the real one, where there is one.
    std::fs::write(folder.path().join("libcuda.so.1"), "").unwrap();
    support::isolated(
        &[("LD_LIBRARY_PATH", folder.path().to_str().unwrap())],
        || {
            let error = Gpu::new(0).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::LibraryMissing);
            support::provokes_row("cannot load the CUDA driver", error);
        },
    );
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
    let folder = simulator_folder().join("empty");
    support::isolated(&[("LD_LIBRARY_PATH", folder.to_str().unwrap())], || {
        refused(ErrorKind::LibraryMissing, "lacks cuInit")
    });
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
            assert_eq!(copy.wait().unwrap_err().error().status(), Some(Cuda(700)));
        }
        eventually("the blocks to return", || pool.free_blocks() == 2);
    });
}

#[test]
fn where_cuda_ipc_is_refused_ucx_serves_and_nixl_reports_tcp() {
    let tcp = ("UCX_TLS", "tcp,cuda_copy");
    expect(on_simulator, &[UCX, ("SIMULATOR_NO_IPC", "1")], "served");
    expect(on_simulator, &[("ENGINE", "nixl"), tcp], "tcp");
    expect(
        on_simulator,
        &[
            ("ENGINE", "nixl"),
            ("UCX_CUDA_IPC_ENABLE_GET_ZCOPY", "auto"),
        ],
        "tcp",
    );
}

#[test]
fn a_ucx_that_would_ignore_the_mapping_lifetime_refuses_it() {
    on_simulator(&[], || {
        let built = ucx::Context::builder()
            .mapping_lifetime(cuda::MappingLifetime::Transfer)
            .build();
        let is_old = ucx::library().unwrap().version().minor < 17;
        assert_eq!(
            built.err().map(|error| error.kind()),
            is_old.then_some(ErrorKind::Unsupported)
        );
    });
}

#[test]
fn a_forced_direct_path_reports_why_mapping_failed() {
    on_simulator(
        &[UCX, ("WANTED", "direct"), ("SIMULATOR_NO_IPC", "1")],
        || {
            let error = Engine::new()
                .connect(&Owner::start(LAYOUT, &[]).contact)
                .err()
                .unwrap();
            assert_eq!(
                (error.kind(), error.status()),
                (ErrorKind::Native, Some(Cuda(1)))
            );
        },
    );
}
