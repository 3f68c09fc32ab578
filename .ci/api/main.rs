//! `api-check RELEASED CURRENT CHANGELOG` compares two folders of rustdoc's JSON, and fails if
//! something that the release had is gone or changed and no upgrade step names it.

use std::collections::{BTreeSet, HashMap};
use std::error::Error;
use std::path::Path;
use std::process::ExitCode;
use std::{env, fs};

use public_api::tokens::Token;
use public_api::{Builder, PublicItem};
use serde_json::Value;

#[cfg(test)]
mod tests;

/// Modules that their docs put outside the promise.
const EXEMPT: [&str; 3] = [
    "memory::engine::",
    "memory::cuda::engine::",
    "memory::user::",
];

/// One thing that a program may rely on.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Fact {
    /// The item's path. An `impl` has that of its type.
    path: Vec<String>,
    text: String,
}

fn main() -> Result<ExitCode, Box<dyn Error>> {
    let [_, released, current, changelog] = &env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: api-check RELEASED CURRENT CHANGELOG".into());
    };
    let released = facts(released.as_ref())?;
    let current = facts(current.as_ref())?;
    let named = names_in_upgrade_steps(&fs::read_to_string(changelog)?);

    let broken = breaks(&released, &current);
    let mut missing = BTreeSet::new();
    for fact in &broken {
        println!("{}\n- {}", fact.path.join("::"), fact.text);
        for new in current.difference(&released) {
            if new.path == fact.path {
                println!("+ {}", new.text);
            }
        }
        if !is_named(&fact.path, &named) {
            missing.insert(short_name(&fact.path).join("::"));
        }
    }
    println!(
        "semver-check: {} of the release's {} declarations have changed",
        broken.len(),
        released.len()
    );
    for name in &missing {
        println!("semver-check: `{name}` breaks, and no upgrade step in {changelog} names it");
    }
    Ok(u8::from(!missing.is_empty()).into())
}

/// What is no longer true, less the members of items that are gone altogether.
fn breaks<'a>(released: &'a BTreeSet<Fact>, current: &'a BTreeSet<Fact>) -> Vec<&'a Fact> {
    let remaining: BTreeSet<_> = current.iter().map(|fact| &fact.path[..]).collect();
    let mut broken: Vec<&Fact> = Vec::new();
    for fact in released.difference(current) {
        let is_implied = broken.last().is_some_and(|last| {
            fact.path.starts_with(&last.path) && !remaining.contains(&last.path[..])
        });
        if !is_implied {
            broken.push(fact);
        }
    }
    broken
}

fn is_named(path: &[String], named: &[Vec<String>]) -> bool {
    let covers = |name: &Vec<String>| name.ends_with(short_name(path)) && path.ends_with(name);
    named.iter().any(covers)
}

/// `Type::member` for a member, and otherwise the item's own name.
fn short_name(path: &[String]) -> &[String] {
    let first_type = path
        .iter()
        .position(|name| name.starts_with(char::is_uppercase));
    &path[first_type.unwrap_or(path.len() - 1)..]
}

/// Each path in backticks under "Upgrade steps" of the changelog's "Unreleased".
fn names_in_upgrade_steps(changelog: &str) -> Vec<Vec<String>> {
    fn section<'a>(text: &'a str, level: &str, title: &str) -> &'a str {
        let rest = text.split(&format!("\n{level} {title}")).nth(1);
        let body = rest.and_then(|rest| rest.split(&format!("\n{level} ")).next());
        body.unwrap_or_default()
    }
    let steps = section(
        section(changelog, "##", "Unreleased"),
        "###",
        "Upgrade steps",
    );
    let code = steps.split('`').skip(1).step_by(2);
    code.flat_map(|code| code.split(|c: char| !c.is_alphanumeric() && !"_:".contains(c)))
        .map(|path| path.split("::").map(String::from).collect())
        .collect()
}

fn facts(folder: &Path) -> Result<BTreeSet<Fact>, Box<dyn Error>> {
    let mut facts = BTreeSet::new();
    for file in fs::read_dir(folder)? {
        let file = file?.path();
        let json: Value = serde_json::from_slice(&fs::read(&file)?)?;
        let api = Builder::from_rustdoc_json(&file)
            .omit_blanket_impls(true)
            .build()?;
        // An item may have several paths.
        let promised = api.items().filter(|item| !is_exempt(&path(item)));
        let by_id: HashMap<_, _> = promised.map(|item| (item.id(), item)).collect();
        for item in api.items() {
            let entry = &json["index"][item.id().0.to_string()];
            let inner = &entry["inner"];
            let path = match item.parent_id().map(|id| by_id.get(&id)) {
                Some(None) => continue,
                Some(Some(parent)) if inner["impl"].is_object() => path(parent),
                // The `impl` of a trait stands for its methods.
                Some(Some(parent)) if inner["function"].is_object() && is_trait_impl(parent) => {
                    continue;
                }
                _ => path(item),
            };
            let text = declaration(item);
            if is_exempt(&path)
                || entry["attrs"].to_string().contains("#[doc(hidden)]")
                || is_unstable_or_absent_impl(&text)
            {
                continue;
            }
            let mut texts = vec![text.replace("const fn", "fn")];
            if !text.contains("#[non_exhaustive]")
                && !is_sealed(&json, inner, &|id| by_id.keys().any(|known| id == known.0))
                && let Some(members) = closed_members(&json["index"], inner)
            {
                texts.push(format!("{} has exactly {members:?}", path.join("::")));
            }
            texts.push(text);
            facts.extend(texts.into_iter().map(|text| Fact {
                path: path.clone(),
                text,
            }));
        }
    }
    if facts.is_empty() {
        return Err(format!("{} has no API", folder.display()).into());
    }
    Ok(facts)
}

fn is_exempt(path: &[String]) -> bool {
    let path = path.join("::") + "::";
    EXEMPT.iter().any(|module| path.starts_with(module))
}

fn is_trait_impl(item: &PublicItem) -> bool {
    item.tokens()
        .any(|token| matches!(token, Token::Keyword(word) if word == "for"))
}

/// No program on stable Rust can depend on these.
fn is_unstable_or_absent_impl(text: &str) -> bool {
    [
        " !",
        "::Freeze for",
        "::UnsafeUnpin for",
        "::StructuralPartialEq for",
    ]
    .iter()
    .any(|mark| text.starts_with("impl") && text.contains(mark))
}

/// Whether this is a trait that no program can implement, as it cannot name a supertrait.
fn is_sealed(json: &Value, inner: &Value, is_public: &dyn Fn(&Value) -> bool) -> bool {
    let bounds = inner["trait"]["bounds"].as_array().into_iter().flatten();
    let mut supertraits = bounds.filter_map(|bound| bound.pointer("/trait_bound/trait/id"));
    supertraits.any(|id| {
        let key = id.to_string();
        let is_foreign = json["paths"][&key]["crate_id"].as_u64() > Some(0);
        !is_foreign && (!is_public(id) || is_sealed(json, &json["index"][&key]["inner"], is_public))
    })
}

/// The members that a program must list in full, so that one more breaks it: an enum's variants,
/// the fields of a structure that has no private one, and a trait's items that have no default.
fn closed_members<'a>(index: &'a Value, inner: &Value) -> Option<BTreeSet<&'a str>> {
    let fields = [
        &inner["struct"]["kind"]["plain"],
        &inner["variant"]["kind"]["struct"],
    ];
    let ids = fields
        .iter()
        .find(|fields| fields["has_stripped_fields"] == false)
        .and_then(|fields| fields["fields"].as_array())
        .or(inner["enum"]["variants"].as_array())
        .or(inner["trait"]["items"].as_array())?;
    let members = ids.iter().map(|id| &index[id.to_string()]);
    let required = members.filter(|member| member["inner"]["function"]["has_body"] != true);
    Some(
        required
            .filter_map(|member| member["name"].as_str())
            .collect(),
    )
}

/// The first path in the declaration, without its generic arguments.
fn path(item: &PublicItem) -> Vec<String> {
    let mut path = Vec::new();
    let mut depth = 0;
    for token in item.tokens() {
        match token {
            Token::Symbol(symbol) if symbol == "<" => depth += 1,
            Token::Symbol(symbol) if symbol == ">" => depth -= 1,
            _ if depth > 0 || token.text() == "::" => {}
            Token::Identifier(name) | Token::Type(name) | Token::Function(name) => {
                path.push(name.clone());
            }
            _ if path.is_empty() => {}
            _ => break,
        }
    }
    path
}

/// The declaration, less the modules in its paths: another crate's types come with the private
/// module that defines them.
fn declaration(item: &PublicItem) -> String {
    let mut text = String::new();
    let mut tokens = item.tokens().peekable();
    while let Some(token) = tokens.next() {
        let is_module = matches!(token, Token::Identifier(_))
            && text.ends_with("::")
            && tokens.next_if(|next| next.text() == "::").is_some();
        if !is_module {
            text.push_str(token.text());
        }
    }
    text
}
