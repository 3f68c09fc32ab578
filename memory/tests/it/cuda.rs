//! GPU support as a build without it has it. The root package's tests/gpu has the rest.
#![cfg(not(feature = "cuda"))]

use memory::ErrorKind;
use memory::cuda::{self, Gpu};

#[test]
fn without_the_feature_asking_for_a_gpu_names_the_feature() {
    for error in [Gpu::new(0).unwrap_err(), cuda::devices().unwrap_err()] {
        assert_eq!(error.kind(), ErrorKind::Unsupported);
        assert!(error.to_string().contains("`cuda` feature"));
    }
}
