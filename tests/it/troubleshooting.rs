//! Each row of `docs/troubleshooting.md` is provoked by a test, wherever that is: see [`support::provokes_row`].

use std::collections::BTreeSet;
use std::fs;

use crate::manual::{files, root};

#[test]
fn each_row_has_a_test_that_provokes_it_and_each_such_test_a_row() {
    let page = fs::read_to_string(root().join("docs/troubleshooting.md")).unwrap();
    let rows = page.lines().filter_map(|line| line.strip_prefix("| "));
    let mut messages = BTreeSet::new();
    for row in rows.filter(|row| !row.starts_with("Message |")) {
        let cell = row.split('|').next().unwrap();
        assert!(cell.contains('`'), "this row quotes no message: {row}");
        messages.extend(cell.split('`').skip(1).step_by(2));
    }
    assert!(messages.len() > 20);

    let packages = [".", "memory", "ucx", "ucx-sys", "nixl", "nixl-sys"];
    let tests = packages.map(|package| files(&root().join(package).join("tests"), "rs"));
    // Only this script builds without the optional features.
    let tests = [tests.concat(), vec![root().join("tests/install/run")]].concat();
    let source = String::from_iter(tests.iter().map(|file| fs::read_to_string(file).unwrap()));
    let literal = |call: &str| {
        let argument = call.trim_start_matches('(').trim_start();
        Some(argument.strip_prefix('"')?.split('"').next()?.to_owned())
    };
    let calls = source.split(stringify!(provokes_row)).skip(1);
    let provoked = Vec::from_iter(calls.filter_map(literal));
    let provoked = BTreeSet::from_iter(provoked.iter().map(String::as_str));

    let (untested, unlisted) = (&messages - &provoked, &provoked - &messages);
    assert!(untested.is_empty(), "no test provokes {untested:?}");
    assert!(unlisted.is_empty(), "no row has {unlisted:?}");
}
