//! The C compiler agrees with the bindings.

use nixl_sys::*;

use crate::common::{self, layouts};

const HEADERS: &str = "#include <wrapper.h>";

fn include() -> std::path::PathBuf {
    support::native("nixl-header")
}

#[test]
fn the_snapshot_is_what_the_pinned_headers_give() {
    common::assert_snapshot_is_current(&include());
}

#[test]
fn constants_match_the_headers() {
    common::assert_in_c(&include(), HEADERS, &common::constants());
}

#[test]
fn sizes_and_offsets_match_the_headers() {
    let facts = layouts! {
        nixl_capi_xfer_telemetry_s: start_time_us post_duration_us xfer_duration_us total_bytes
            desc_count;
        nixl_capi_agent_config_s: enable_prog_thread enable_listen_thread listen_port thread_sync
            num_workers pthr_delay_us lthr_delay_us capture_telemetry;
    };
    common::assert_every_structure_is_among(&facts);
    common::assert_in_c(&include(), HEADERS, &facts);
}
