//! UCX's settings: where they come from, how UCX reads their values, and how an error names them.
//!
//! UCX itself refuses a value that it cannot read, so what these functions make of one does not matter.

use std::collections::BTreeMap;
use std::env;
use std::ffi::CString;

use crate::error::{Error, ErrorKind, Result};

/// The settings that the crates read, have a default for, or name in an error. A `ucx.conf` cannot
/// be listed, so UCX is asked for each of these.
const KNOWN: [&str; 29] = [
    "ADDRESS_VERSION",
    "BCOPY_THRESH",
    "CUDA_IPC_CACHE",
    "CUDA_IPC_ENABLE_GET_ZCOPY",
    "MAX_COMPONENT_MDS",
    "MEMTYPE_CACHE",
    "MEM_MMAP_HOOK_MODE",
    "MM_ERROR_HANDLING",
    "MODULES",
    "NET_DEVICES",
    "POSIX_ERROR_HANDLING",
    "PROTOS",
    "PROTO_EMULATION_ENABLE",
    "PROTO_ENABLE",
    "RNDV_THRESH",
    "SOCKADDR_TLS_PRIORITY",
    "SYSV_ERROR_HANDLING",
    "TCP_AF_PRIO",
    "TCP_CM_REUSEADDR",
    "TCP_CONN_NB",
    "TCP_MAX_IOV",
    "TCP_PORT_RANGE",
    "TCP_PUT_ENABLE",
    "TCP_RX_SEG_SIZE",
    "TCP_TX_SEG_SIZE",
    "TLS",
    "WARN_UNUSED_ENV_VARS",
    "XPMEM_ERROR_HANDLING",
    "ZCOPY_THRESH",
];

/// Settings that UCX does not check, each under all its names, and what keeps it from crashing,
/// hanging or delivering wrong bytes.
const HAZARDS: [Hazard; 7] = [
    Hazard {
        names: &["ALLOC_PRIO"],
        is_safe: |list| items(list).any(|method| ["mmap", "heap"].contains(&method)),
        transports: &[],
        rule: "list mmap or heap, or UCX crashes when the other methods fail",
    },
    Hazard {
        names: &[
            "ALLOC",
            "SM_ALLOC",
            "MM_ALLOC",
            "POSIX_ALLOC",
            "SYSV_ALLOC",
            "XPMEM_ALLOC",
        ],
        is_safe: |list| items(list).next().is_none_or(|method| method == "md"),
        transports: QUEUES,
        rule: "begin with md, or UCX's shared memory crashes",
    },
    Hazard {
        names: &["SEG_SIZE"],
        is_safe: |size| parse_size(size).is_some_and(|size| size >= 256),
        transports: &[],
        rule: "be a size of at least 256, or a message's header overruns its buffer",
    },
    Hazard {
        names: &[
            "MM_SEG_SIZE",
            "POSIX_SEG_SIZE",
            "SYSV_SEG_SIZE",
            "XPMEM_SEG_SIZE",
        ],
        is_safe: |size| parse_size(size).is_some_and(|size| (256..=65535).contains(&size)),
        transports: QUEUES,
        rule: "be from 256 to 65535, since shared memory needs room for a header and keeps a length in 16 bits",
    },
    Hazard {
        names: &[
            "FIFO_ELEM_SIZE",
            "MM_FIFO_ELEM_SIZE",
            "POSIX_FIFO_ELEM_SIZE",
            "SYSV_FIFO_ELEM_SIZE",
            "XPMEM_FIFO_ELEM_SIZE",
        ],
        is_safe: |number| number.trim().parse::<u16>().is_ok(),
        transports: QUEUES,
        rule: "be a number up to 65535, since shared memory keeps a length in 16 bits",
    },
    Hazard {
        names: &["SCOPY_SEG_SIZE", "CMA_SEG_SIZE", "KNEM_SEG_SIZE"],
        is_safe: |size| parse_size(size) != Some(0),
        transports: COPIES,
        rule: "not be 0, or no copy between processes ends",
    },
    Hazard {
        names: &[
            "TX_QUOTA",
            "SCOPY_TX_QUOTA",
            "CMA_TX_QUOTA",
            "KNEM_TX_QUOTA",
        ],
        is_safe: |number| parse_size(number) != Some(0),
        transports: COPIES,
        rule: "not be 0, or no copy between processes ends",
    },
];

/// The transports through queues in shared memory, and those that have the kernel copy.
const QUEUES: &[&str] = &["posix", "sysv", "xpmem"];
const COPIES: &[&str] = &["cma", "knem"];

/// The other names by which `TLS` knows a transport.
const ALIASES: [(&str, &[&str]); 13] = [
    ("cma", &["sm", "shm"]),
    ("cuda_ipc", &["cuda"]),
    ("dc_mlx5", &["ib", "dc", "dc_x"]),
    ("gga_mlx5", &["ib", "gga"]),
    ("knem", &["sm", "shm"]),
    ("posix", &["mm", "sm", "shm"]),
    ("rc_mlx5", &["ib", "rc", "rc_x"]),
    ("rc_verbs", &["ib", "rc", "rc_v"]),
    ("srd", &["ib"]),
    ("sysv", &["mm", "sm", "shm"]),
    ("ud_mlx5", &["ib", "ud", "ud_x"]),
    ("ud_verbs", &["ib", "ud", "ud_v"]),
    ("xpmem", &["mm", "sm", "shm"]),
];

/// The protocols that carry an active message of any size from any memory.
pub const MESSAGE_PROTOCOLS: [&str; 3] = [
    "am/egr/single/bcopy",
    "am/egr/single/bcopy/reply",
    "am/egr/multi/bcopy",
];

/// The cause in an error about settings that leave no way to a peer.
pub const NO_TRANSPORT: &str = "no transport is left that reaches a peer and reports its failure, \
                                as TCP and RDMA do";

struct Hazard {
    names: &'static [&'static str],
    is_safe: fn(&str) -> bool,
    /// If it names any, the setting is harmless where `TLS` admits none of them.
    transports: &'static [&'static str],
    /// What follows "must" in the error.
    rule: &'static str,
}

/// What a copy of UCX finds in the environment and in its files, by name without `UCX_`.
#[derive(Clone, Debug, Default)]
pub struct Variables {
    environment: BTreeMap<String, String>,
    files: BTreeMap<String, String>,
}

impl Variables {
    /// `ask` has that copy look a name up.
    pub fn read(ask: impl Fn(&'static str) -> Option<String>) -> Self {
        let environment = environment("UCX_");
        let unset = known().filter(|it| !environment.contains_key(*it));
        let files = unset.filter_map(|name| Some((name.to_owned(), ask(name)?)));
        Self {
            files: files.collect(),
            environment,
        }
    }

    /// The value that UCX takes unless the program gives one.
    pub fn get(&self, name: &str) -> Option<&str> {
        debug_assert!(
            known().any(|it| it == name),
            "files are not searched for {name}"
        );
        let value = self.environment.get(name).or(self.files.get(name));
        value.map(String::as_str)
    }

    /// Whether the environment has it, and not just a file.
    pub fn is_in_environment(&self, name: &str) -> bool {
        self.environment.contains_key(name)
    }

    /// Whether nothing is set that could keep UCX from working.
    pub fn is_empty(&self) -> bool {
        self.names(&[]).is_empty()
    }

    /// Refuses a value with which UCX crashes, hangs or corrupts, here or in what the program has
    /// `given`, whose names may be patterns.
    pub fn check_hazards(&self, given: &[(String, String)]) -> Result<()> {
        let value = |name: &str| {
            let set = given.iter().rfind(|(pattern, _)| matches(pattern, name));
            set.map(|(_, value)| &**value).or(self.get(name))
        };
        let is_used = |transport: &&str| allows(value("TLS"), transport);
        let applies = |it: &&Hazard| it.transports.is_empty() || it.transports.iter().any(is_used);
        for hazard in HAZARDS.iter().filter(applies) {
            let is_unsafe = |name: &&&str| !value(name).is_none_or(hazard.is_safe);
            if let Some(name) = hazard.names.iter().find(is_unsafe) {
                let text = format!("{name} must {}", hazard.rule);
                return Err(Error::new(ErrorKind::Unsupported, text));
            }
        }
        Ok(())
    }

    /// Says that `what` failed with these variables and with what the program has `given`, which
    /// outranks them, and quotes UCX's `complaints`.
    pub fn blame(&self, what: &str, given: &[(String, String)], complaints: &[String]) -> String {
        let mut text = what.to_owned();
        let names = self.names(given);
        if !names.is_empty() {
            text = format!("{text} with {}", names.join(", "));
        }
        if !complaints.is_empty() {
            text = format!("{text} (UCX says: {})", complaints.join("; "));
        }
        text
    }

    fn names(&self, given: &[(String, String)]) -> Vec<String> {
        let sources = [
            (&self.environment, "UCX_", ""),
            (&self.files, "UCX_", " from a ucx.conf"),
            (&given.iter().cloned().collect(), "", " from the program"),
        ];
        let mut names = BTreeMap::new();
        for (values, prefix, source) in sources {
            for (name, value) in values.iter().filter(|(name, _)| !is_harmless(name)) {
                names.insert(name, format!("{prefix}{name}={value}{source}"));
            }
        }
        names.into_values().collect()
    }
}

fn known() -> impl Iterator<Item = &'static str> {
    let hazards = HAZARDS.iter().flat_map(|hazard| hazard.names);
    KNOWN.iter().chain(hazards).copied()
}

/// The variables whose names start with `prefix`, by the rest of the name.
pub fn environment(prefix: &str) -> BTreeMap<String, String> {
    let all = env::vars_os().filter_map(|(name, value)| {
        let name = name.to_str()?.strip_prefix(prefix)?;
        Some((name.into(), value.to_string_lossy().into()))
    });
    all.collect()
}

/// Whether a setting of this name only chooses the library, or what it logs.
pub fn is_harmless(name: &str) -> bool {
    name == "PREFIX" || name.starts_with("LOG_") || name.starts_with("WARN_")
}

/// The first of the `given` settings that UCX has complained it cannot read. It goes on without
/// one that is a transport's, and NIXL goes on without any.
pub fn check_taken(given: &[(String, String)], complaints: &[String]) -> Result<()> {
    for (complaint, (field, rest)) in complaints.iter().filter_map(|it| Some((it, invalid(it)?))) {
        let is_meant = |(name, value): &&(String, String)| {
            name.ends_with(field) && rest.starts_with(&format!("'{value}'"))
        };
        if let Some((name, value)) = given.iter().find(is_meant) {
            let text = format!("cannot set UCX's {name} to {value:?} (UCX says: {complaint})");
            return Err(Error::new(ErrorKind::InvalidInput, text));
        }
    }
    Ok(())
}

/// The name without its prefix and the rest of the line, if a complaint is of a value's syntax.
pub fn invalid(complaint: &str) -> Option<(&str, &str)> {
    complaint
        .strip_prefix("Invalid value for ")?
        .split_once(": ")
}

/// A size such as `65536`, `64k` or `1MB`. UCX reads no more than two letters of the unit.
pub fn parse_size(text: &str) -> Option<u32> {
    let text = text.trim_start().to_ascii_lowercase();
    let text = text.strip_prefix('+').unwrap_or(&text);
    let unit = text.trim_start_matches(|it: char| it.is_ascii_digit());
    let number: u32 = text[..text.len() - unit.len()].parse().ok()?;
    let power = match unit.as_bytes() {
        [] => 0,
        [unit] | [unit, b'b', ..] => b"bkmgt".iter().position(|it| it == unit)?,
        _ => return None,
    };
    number.checked_mul(1024_u32.checked_pow(power as u32)?)
}

/// Whether a switch is off.
pub fn is_off(text: &str) -> bool {
    ["n", "no", "off", "0"].contains(&&*text.to_ascii_lowercase())
}

/// Whether a switch is on, and not left to UCX.
pub fn is_on(text: &str) -> bool {
    ["y", "yes", "on", "1"].contains(&&*text.to_ascii_lowercase())
}

/// Whether a threshold, such as `8k` or `intra:8k,inter:auto`, is `word` within a host and between hosts.
pub fn threshold_is(text: &str, word: &str) -> [bool; 2] {
    ["intra:", "inter:"].map(|key| {
        let own = text.rsplit(',').find_map(|item| item.strip_prefix(key));
        let value = own.or_else(|| text.rsplit(',').find(|item| !item.contains(':')));
        value.is_some_and(|value| value.eq_ignore_ascii_case(word))
    })
}

/// The items of a list. UCX skips empty ones, and takes a space as part of a name.
pub fn items(list: &str) -> impl Iterator<Item = &str> {
    list.split(',').filter(|item| !item.is_empty())
}

/// Whether an allow list admits what `is_meant` picks out. UCX takes even `^all` for all.
pub fn admits(list: Option<&str>, is_meant: impl FnMut(&str) -> bool) -> bool {
    let list = list.unwrap_or("all");
    let denied = list.strip_prefix('^');
    let items = || items(denied.unwrap_or(list));
    items().next() == Some("all") || items().any(is_meant) != denied.is_some()
}

/// Whether a `TLS` list admits `transport`. After a backslash, a name is no alias.
pub fn allows(list: Option<&str>, transport: &str) -> bool {
    let is_alias =
        |item: &str| (ALIASES.iter()).any(|it| it.0 == transport && it.1.contains(&item));
    admits(list, |item| {
        item.strip_prefix('\\').unwrap_or(item) == transport || is_alias(item)
    })
}

/// Refuses a `PROTOS` list, whose items are patterns, that leaves out one of the `needed`.
pub fn check_protocols(list: Option<&str>, needed: &[&str]) -> Result<()> {
    match (needed.iter()).find(|name| !admits(list, |pattern| matches(pattern, name))) {
        Some(name) => {
            let text = format!("PROTOS leaves out {name}, which peers need");
            Err(Error::new(ErrorKind::Unsupported, text))
        }
        None => Ok(()),
    }
}

fn matches(pattern: &str, name: &str) -> bool {
    match (CString::new(pattern), CString::new(name)) {
        // SAFETY: both are C strings.
        (Ok(pattern), Ok(name)) => unsafe {
            libc::fnmatch(pattern.as_ptr(), name.as_ptr(), 0) == 0
        },
        _ => false,
    }
}

#[test]
fn values_are_read_as_ucx_reads_them() {
    let cma = |list| allows(Some(list), "cma");
    assert!(allows(None, "cma"));
    for list in ["all", "^all", ",tcp,,sm", "^tcp", "\\cma", "^mm", "^ sm"] {
        assert!(cma(list), "{list}");
    }
    for list in ["", "tcp,all", "^ib,shm", "\\sm", "mm", "CMA", "tcp, cma"] {
        assert!(!cma(list), "{list}");
    }
    for size in ["65536", "65536b", " +64K", "64kB", "64kbytes"] {
        assert_eq!(parse_size(size), Some(1 << 16), "{size}");
    }
    for size in ["", "64 k", "64k ", "64KiB", "4g", "inf", "0x10"] {
        assert_eq!(parse_size(size), None, "{size}");
    }
    assert_eq!(threshold_is("Auto", "auto"), [true; 2]);
    assert_eq!(threshold_is("intra:8k,AUTO", "auto"), [false, true]);
}
