//! The manual names only what exists.

use std::fs;
use std::path::{Path, PathBuf};

pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

pub fn files(folder: &Path, extension: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).unwrap();
    let paths = entries.map(|entry| entry.unwrap().path());
    let found = paths.flat_map(|path| match path.extension() {
        _ if path.is_dir() => files(&path, extension),
        Some(each) if each == extension => vec![path],
        _ => Vec::new(),
    });
    found.collect()
}

fn has_heading(page: &Path, anchor: &str) -> bool {
    let text = fs::read_to_string(page).unwrap().to_lowercase();
    text.lines()
        .filter(|line| line.starts_with('#'))
        .any(|line| line.replace(['#', '`', ','], "").trim().replace(' ', "-") == anchor)
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    let mut pages = files(&root().join("docs"), "md");
    pages.extend(["README.md", "CONTRIBUTING.md"].map(|name| root().join(name)));
    for page in pages {
        let text = fs::read_to_string(&page).unwrap();
        let links = text.split("](").skip(1);
        let links = links.map(|rest| rest.split(')').next().unwrap());
        for link in links.filter(|link| !link.contains("://")) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = match file {
                "" => page.clone(),
                file => page.with_file_name(file),
            };
            assert!(
                target.exists() && (anchor.is_empty() || has_heading(&target, anchor)),
                "{} links to {link}",
                page.display()
            );
        }
    }
}

#[test]
fn every_snippet_of_ours_is_compiled() {
    let words = |text: &str| Vec::from_iter(text.split_whitespace()).join(" ");
    let sources = ["tests/it", "tests/gpu"].into_iter();
    let sources = sources.flat_map(|folder| files(&root().join(folder), "rs"));
    let source = String::from_iter(sources.map(|file| fs::read_to_string(file).unwrap()));
    let (compiled, mut count) = (words(&source), 0);
    for page in files(&root().join("docs"), "md") {
        let text = fs::read_to_string(&page).unwrap();
        for rest in text.split("```rust\n").skip(1) {
            let snippet = rest.split("```").next().unwrap();
            assert!(
                compiled.contains(&words(snippet)),
                "the tests lack this of {page:?}:\n{snippet}"
            );
            count += 1;
        }
    }
    assert!(count > 0);
}
