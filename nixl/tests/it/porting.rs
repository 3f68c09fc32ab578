//! The porting page keeps up with NIXL's header.

use std::collections::BTreeSet;
use std::fs;

/// The names in `text` that start with NIXL's prefix and are followed by `end`.
fn names(text: &str, end: char) -> BTreeSet<&str> {
    let starts = text
        .match_indices("nixl_capi_")
        .map(|(start, _)| &text[start..]);
    let words = starts.map(|rest| {
        rest.split_at(
            rest.find(|c: char| !c.is_alphanumeric() && c != '_')
                .unwrap_or(rest.len()),
        )
    });
    words
        .filter(|(_, after)| after.starts_with(end))
        .map(|(name, _)| name)
        .collect()
}

#[test]
fn every_function_of_the_header_has_a_safe_form_or_a_reason() {
    let header = fs::read_to_string(support::native("nixl-header/wrapper.h")).unwrap();
    let page = fs::read_to_string(concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/../docs/porting-nixl.md"
    ))
    .unwrap();
    let rows = page
        .lines()
        .filter_map(|line| line.strip_prefix("| ")?.split_once(" | "));
    let first_cells: String = rows
        .filter(|(_, rest)| rest.len() > 4)
        .map(|(cell, _)| cell)
        .collect();
    let (declared, listed) = (names(&header, '('), names(&first_cells, '`'));
    assert!(declared.contains("nixl_capi_post_xfer_req"));
    let odd: Vec<_> = declared.symmetric_difference(&listed).collect();
    assert!(
        odd.is_empty(),
        "in the header or on the page, but not both: {odd:?}"
    );
}
