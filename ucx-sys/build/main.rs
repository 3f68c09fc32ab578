//! Finds UCX and generates the bindings. Links nothing: the library is loaded at run time.

mod generate;
#[path = "../src/python.rs"]
mod python;

use std::fs;
use std::path::{Path, PathBuf};

/// The API that the snapshot holds. Older headers lack declarations that callers name.
const API_MINOR: u32 = 22;

/// Functions that UCX 1.13 lacks.
const NEWER: &[&str] = &[
    "ucp_dt_query",
    "ucp_memh_buffer_release",
    "ucp_memh_pack",
    "ucp_rkey_compare",
];

/// Functions that load UCX's modules.
const LOADING: &[&str] = &["ucp_config_read", "ucp_init_version"];

const HEADER: &str = "
#include <ucp/api/ucp.h>
#include <ucs/config/global_opts.h>
#include <ucs/debug/debug.h>
#include <ucs/debug/log_def.h>
";

fn main() {
    let prefix = generate::variable("UCX_PREFIX")
        .or_else(wheel)
        .or_else(|| generate::installed("ucx", "ucx/libucx"));
    generate::remember(prefix.as_deref());
    generate::write_bindings(headers(prefix.as_deref()), NEWER, LOADING, |builder| {
        builder
            .header_contents("ucx.h", HEADER)
            .allowlist_function("ucp_.*|ucs_status_string|ucs_debug_disable_signal")
            .allowlist_function("ucs_global_opts_[gs]et_value")
            .allowlist_function(
                "ucs_log_(push_handler|pop_handler|num_handlers|flush|dispatch|get_buffer_size)",
            )
            .allowlist_type("ucp_.*|ucs_log_func_rc_t|ucs_log_component_config_t")
            .allowlist_var("UCP_.*")
            .blocklist_type(
                "FILE|_IO_.*|__off(64)?_t|sockaddr|sockaddr_storage|(__)?socklen_t|sa_family_t",
            )
            // `va_list` differs between architectures, so the crate declares this one itself.
            .blocklist_type("ucs_log_func_t|.*va_list.*")
    });
}

fn wheel() -> Option<PathBuf> {
    python::site_packages(generate::variable)
        .into_iter()
        .map(|folder| folder.join("libucx"))
        .find(|prefix| prefix.is_dir())
}

fn headers(prefix: Option<&Path>) -> Result<PathBuf, String> {
    let include = prefix.ok_or("no UCX was found")?.join("include");
    let version = fs::read_to_string(include.join("ucp/api/ucp_version.h"))
        .map_err(|_| format!("{} has no UCX headers", include.display()))?;
    let minor = version.lines().find_map(|line| {
        line.strip_prefix("#define UCP_API_MINOR")?
            .trim()
            .parse::<u32>()
            .ok()
    });
    if minor < Some(API_MINOR) {
        return Err(format!(
            "the headers in {} are older than 1.{API_MINOR}",
            include.display()
        ));
    }
    Ok(include)
}
