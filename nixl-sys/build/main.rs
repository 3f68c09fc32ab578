//! Finds NIXL and generates the bindings. Links nothing: the library is loaded at run time.

mod generate;
#[path = "../src/python.rs"]
mod python;

use std::fs;
use std::path::{Path, PathBuf};

/// Functions that NIXL lacks before 1.5.
const NEWER: &[&str] = &[
    "nixl_capi_create_remote_dlist",
    "nixl_capi_destroy_remote_dlist",
    "nixl_capi_opt_args_get_custom_param",
    "nixl_capi_opt_args_set_custom_param",
    "nixl_capi_prep_mem_view_local",
    "nixl_capi_prep_mem_view_remote",
    "nixl_capi_release_mem_view",
    "nixl_capi_remote_dlist_add_desc",
];

/// Functions that may load a plugin, and so NIXL's UCX.
const LOADING: &[&str] = &[
    "nixl_capi_create_agent",
    "nixl_capi_create_backend",
    "nixl_capi_create_configured_agent",
    "nixl_capi_get_available_plugins",
    "nixl_capi_get_plugin_params",
];

fn main() {
    let prefix = generate::variable("NIXL_PREFIX")
        .or_else(wheel)
        .or_else(|| generate::installed("nixl", "nixl"));
    generate::remember(prefix.as_deref());
    generate::write_bindings(header(prefix.as_deref()), NEWER, LOADING, |builder| {
        builder
            .header_contents("nixl.h", "#include <wrapper.h>")
            .allowlist_item("nixl_capi_.*")
    });
}

fn wheel() -> Option<PathBuf> {
    python::site_packages(generate::variable)
        .into_iter()
        .find(|folder| {
            ["nixl_cu12", "nixl_cu13"]
                .iter()
                .any(|name| folder.join(name).is_dir())
        })
}

/// Neither the wheel nor a source install has `wrapper.h`: it is there if somebody put it there.
fn header(prefix: Option<&Path>) -> Result<PathBuf, String> {
    let mut folders = prefix
        .map(|prefix| prefix.join("include"))
        .into_iter()
        .chain(generate::from_setup("nixl-header"));
    let is_current = |text: String| text.contains("NIXL_CAPI_ERROR_NOT_FOUND");
    folders
        .find(|folder| fs::read_to_string(folder.join("wrapper.h")).is_ok_and(is_current))
        .ok_or_else(|| "no wrapper.h of NIXL 1.5 or later was found".to_owned())
}
