//! The porting page against UCX's headers and this crate's source.

use std::collections::BTreeSet;
use std::fs;

const PAGE: &str = include_str!("../../../docs/porting-ucx.md");

/// The cells of each row of the two tables of functions.
fn rows() -> impl Iterator<Item = (&'static str, &'static str)> {
    let (_, tables) = PAGE.split_once("## Functions with a safe form").unwrap();
    let rows = tables
        .lines()
        .filter_map(|line| line.strip_prefix("| `ucp_").map(|_| line));
    rows.map(|row| row.trim_matches('|').split_once('|').unwrap())
}

fn quoted(cell: &str) -> impl Iterator<Item = &str> {
    cell.split('`').skip(1).step_by(2)
}

/// The functions and function-like macros that a header declares.
fn declared(header: &str) -> Vec<String> {
    let path = support::native("ucx/libucx/include/ucp/api").join(header);
    let text = fs::read_to_string(path).unwrap();
    let code: String = text
        .split("*/")
        .filter_map(|part| part.split("/*").next())
        .collect();
    let is_word = |each: char| each.is_ascii_alphanumeric() || each == '_';
    let called = code
        .split_inclusive('(')
        .filter_map(|part| part.strip_suffix('('));
    let names = called.filter_map(|part| part.rsplit(|each| !is_word(each)).next());
    names
        .filter(|name| name.starts_with("ucp_"))
        .map(String::from)
        .collect()
}

#[test]
fn every_function_of_the_headers_has_a_safe_form_or_a_reason() {
    let declared = BTreeSet::from_iter(["ucp.h", "ucp_compat.h"].into_iter().flat_map(declared));
    let mut listed = BTreeSet::new();
    for (names, answer) in rows() {
        assert!(!answer.trim().is_empty(), "{names} has no answer");
        for name in quoted(names) {
            assert!(listed.insert(name.to_owned()), "{name} is listed twice");
        }
    }
    assert!(declared.contains("ucp_put_nbx"));
    let differences: Vec<_> = declared.symmetric_difference(&listed).collect();
    assert!(
        differences.is_empty(),
        "the headers and the page differ in {differences:?}"
    );
}

#[test]
fn every_method_that_the_page_names_exists() {
    let files = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/src")).unwrap();
    let source: String = files
        .filter_map(|file| fs::read_to_string(file.unwrap().path()).ok())
        .collect();
    let paths = rows().flat_map(|(_, answer)| quoted(answer));
    let is_word = |each: char| each.is_alphanumeric() || each == '_';
    let blocks: Vec<_> = (source.split("\nimpl").skip(1))
        .filter_map(|block| block.split("\n}").next()?.split_once('{'))
        .collect();
    let methods = paths.filter_map(|path| path.split_once("::"));
    for (owner, method) in methods.filter(|(_, name)| name.starts_with(char::is_lowercase)) {
        let declares = |(head, body): &(&str, &str)| {
            let body = body.replace("pub unsafe fn", "pub fn");
            head.split(|each| !is_word(each)).any(|word| word == owner)
                && ["(", "<"]
                    .iter()
                    .any(|after| body.contains(&format!("pub fn {method}{after}")))
        };
        assert!(
            blocks.iter().any(declares),
            "{owner} has no method {method}"
        );
    }
}
