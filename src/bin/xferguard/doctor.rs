use serde_json::{Value, json};
use xferguard::{Error, ErrorKind, Result, cuda};

use crate::args::Doctor;
use crate::output::print;

/// What no wrapper can prevent. docs/safety.md has the causes.
const LIMITS: [&str; 4] = [
    "a C or Python peer that uses emulated RMA (no RDMA hardware) is not checked, and can crash the owner",
    "over TCP, a reader that dies in a plain NIXL READ or on UCX's native path can abort the owner; the default paths avoid both",
    "stray bytes on the ports that UCX opens itself can abort it: keep them behind a firewall",
    "apart from its sockets, UCX's own descriptors are not close-on-exec",
];

const INSTALL_UCX: &str = "pip install libucx-cu12 in the active environment, or set UCX_PREFIX";
const INSTALL_NIXL: &str =
    "pip install --no-deps nixl-cu12 in the active environment, or set NIXL_PREFIX";

pub fn run(args: &Doctor) -> Result<()> {
    let sections = [
        ("ucx", section(ucx_facts, INSTALL_UCX)),
        ("nixl", section(nixl_facts, INSTALL_NIXL)),
        ("gpu", gpu_section()),
    ];
    if args.json {
        let mut report = json!({"limits": LIMITS});
        for (name, facts) in &sections {
            report[name] = facts.clone();
        }
        print(report)?;
    } else {
        for (name, facts) in &sections {
            print(name)?;
            for (fact, value) in facts.as_object().into_iter().flatten() {
                let value = text(value).replace('\n', "\n             ");
                print(format_args!("  {fact:<11}{value}"))?;
            }
        }
        print(format_args!("limits\n  {}", LIMITS.join("\n  ")))?;
    }
    let broken: Vec<_> = sections
        .iter()
        .filter(|(_, facts)| facts["ok"] == false)
        .map(|&(name, _)| name)
        .collect();
    if !broken.is_empty() {
        let text = format!("cannot use {}", broken.join(" or "));
        return Err(Error::new(ErrorKind::LibraryMissing, text));
    }
    Ok(())
}

/// The facts that `gather` found before it ended, and how it ended.
fn section(gather: fn(&mut Value) -> Result<()>, install: &str) -> Value {
    let mut facts = json!({"ok": true});
    if let Err(error) = gather(&mut facts) {
        facts["ok"] = false.into();
        facts["error"] = error.to_string().into();
        facts["remedy"] = match error.kind() {
            ErrorKind::LibraryMissing => format!("{install}; in a checkout, run scripts/setup"),
            ErrorKind::LimitReached => "raise the limit that the error names".into(),
            _ => "check the UCX_ and NIXL_ variables, and run again with RUST_LOG=debug".into(),
        }
        .into();
    }
    facts
}

fn ucx_facts(facts: &mut Value) -> Result<()> {
    let library = ucx::library()?;
    facts["path"] = library.path().to_string_lossy().into();
    facts["version"] = library.version().to_string().into();
    let context = ucx::Context::new()?;
    let transports = context.transports();
    facts["transports"] = transports.iter().map(ToString::to_string).collect();
    facts["rdma"] = rdma(context.rdma_devices());
    context.worker().build()?;
    Ok(())
}

fn nixl_facts(facts: &mut Value) -> Result<()> {
    let library = nixl::library()?;
    facts["path"] = library.path().to_string_lossy().into();
    let version = library.version().map(|version| version.to_string());
    facts["version"] = version.as_deref().unwrap_or("not stated").into();
    let agent = nixl::Agent::builder("doctor").build()?;
    facts["plugins"] = agent.plugins()?.into();
    facts["rdma"] = rdma(agent.rdma_devices());
    Ok(())
}

/// The devices, or why the host's cannot be used. TCP still works then, so this is no failure.
fn rdma(devices: Result<Vec<String>>) -> Value {
    devices.map_or_else(|error| error.to_string().into(), Value::from)
}

/// A machine without a GPU is not a broken one, so this has no `ok`.
fn gpu_section() -> Value {
    let describe = |device: &cuda::DeviceInfo| {
        let (major, minor) = device.compute_capability();
        let (name, memory) = (device.name(), device.memory_bytes() >> 20);
        let ordinal = device.ordinal();
        format!("{ordinal}: {name} ({memory} MiB; sm_{major}{minor})")
    };
    match cuda::driver_version().and_then(|version| Ok((version, cuda::devices()?))) {
        Ok(((major, minor), devices)) => json!({
            "available": true,
            "driver": format!("CUDA {major}.{minor}"),
            "devices": devices.iter().map(describe).collect::<Vec<_>>(),
        }),
        Err(error) => json!({"available": false, "reason": error.to_string()}),
    }
}

fn text(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Array(items) if items.is_empty() => "none".into(),
        Value::Array(items) => items.iter().map(text).collect::<Vec<_>>().join(", "),
        other => other.to_string(),
    }
}
