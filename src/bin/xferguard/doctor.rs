use std::env;
use std::time::Duration;

use serde_json::{Value, json};
use xferguard::kv::{Exchange, Shape};
use xferguard::{Error, ErrorKind, Pool, Result, cuda};

use crate::args::{Doctor, EngineName, PathName};
use crate::diagnosis::{Diagnosis, Fault};
use crate::output::print;
use crate::waiting::leave;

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

pub async fn run(args: &Doctor) -> Result<()> {
    match &args.peer {
        Some(addr) => peer(addr, args).await,
        None => this_host(args).await,
    }
}

async fn peer(addr: &str, args: &Doctor) -> Result<()> {
    let (mut steps, mut printed) = (Vec::new(), Ok(()));
    let mut note = |step: &str, ok: bool, detail: String| {
        if !args.json && printed.is_ok() {
            let verdict = if ok { "ok" } else { "FAILED" };
            printed = print(format_args!("{step:<23}{verdict:<8}{detail}"));
        }
        steps.push(json!({"step": step, "ok": ok, "detail": detail}));
    };
    let mut diagnosis = Diagnosis {
        timeout: args.timeout,
        engine: args.engine,
        passed: |step, detail| note(step, true, detail),
    };
    let (mut report, outcome) = match diagnosis.run(addr).await {
        Ok(figures) => (figures, Ok(())),
        Err(Fault {
            step,
            error,
            remedy,
        }) => {
            note(step, false, error.to_string());
            let report = json!({"failed_step": step, "error": error.to_string(), "remedy": remedy});
            let text = format!("{addr} fails at the step {step:?}: {error}; {remedy}");
            (report, Err(Error::new(error.kind(), text)))
        }
    };
    if args.json {
        report["peer"] = addr.into();
        report["ok"] = outcome.is_ok().into();
        report["steps"] = steps.into();
        printed = print(report);
    }
    outcome.and(printed)
}

async fn this_host(args: &Doctor) -> Result<()> {
    let sections = [
        ("ucx", section(EngineName::Ucx, args.timeout).await),
        ("nixl", section(EngineName::Nixl, args.timeout).await),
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

/// The facts that were found before the checks ended, and how they ended.
async fn section(engine: EngineName, timeout: Duration) -> Value {
    let mut facts = json!({"ok": true});
    let (gathered, install) = match engine {
        EngineName::Ucx => (ucx_facts(&mut facts), INSTALL_UCX),
        EngineName::Nixl => (nixl_facts(&mut facts), INSTALL_NIXL),
    };
    let checked = async {
        gathered?;
        let failed = |error: Error| error.context("a transfer within this host fails");
        facts["transfer"] = transfer(engine, timeout).await.map_err(failed)?.into();
        Ok::<_, Error>(())
    };
    if let Err(error) = checked.await {
        facts["ok"] = false.into();
        facts["error"] = error.to_string().into();
        facts["remedy"] = match error.kind() {
            ErrorKind::LibraryMissing => format!("{install}; in a checkout, run scripts/setup"),
            ErrorKind::LimitReached => "raise the limit that the error names".into(),
            _ => format!("check {}, and run again with RUST_LOG=debug", settings()),
        }
        .into();
    }
    facts
}

/// Moves a sample between two exchanges of this process, and says how it went.
async fn transfer(engine: EngineName, timeout: Duration) -> Result<String> {
    let shape = Shape::opaque(4096);
    let pool = Pool::exposed(shape.layout(1))?;
    let server = Exchange::builder("doctor", shape).timeout(timeout);
    let server = server.listen(([127, 0, 0, 1], 0));
    let server = server.build(engine.engine(PathName::Auto), &pool).await?;
    let addr = server.local_addr().map(|addr| addr.to_string());
    let mut diagnosis = Diagnosis {
        timeout,
        engine: None,
        passed: |_, _| {},
    };
    let figures = diagnosis.run(&addr.unwrap_or_default()).await;
    leave(&server).await;
    let figures = figures.map_err(|fault| fault.error)?;
    let [bytes, path, transport] = ["bytes", "path", "transport"].map(|it| text(&figures[it]));
    Ok(format!(
        "{bytes} bytes verified, path {path} over {transport}"
    ))
}

/// The variables that may be at fault.
fn settings() -> String {
    let all = env::vars_os().map(|(name, value)| format!("{}={}", name.display(), value.display()));
    let native = |it: &String| ["UCX_", "NIXL_"].iter().any(|start| it.starts_with(start));
    match Vec::from_iter(all.filter(|it| native(it) && !it.contains("_LOG_"))) {
        set if set.is_empty() => "UCX's and NIXL's configuration files".into(),
        set => set.join(" and "),
    }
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
