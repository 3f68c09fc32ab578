//! Every measurement and its target.

use crate::plan::Program::{Baseline, C, Instructions, Nvidia, Ours, Perftest, Socket};
use crate::plan::Target::{AtMost, Faster, Under};
use crate::plan::{Group, Run};

/// The rounds of a group whose turns are short.
const TURNS: usize = 35;
/// More samples than a contender's turns ever take.
const ENDLESS: &str = "samples=1000000000";
const BLOCKS: &str = "pool=16384 count=4096 size=32768 samples=1000000000";
const NVIDIA: [&str; 2] = ["NVIDIA, defaults", "NVIDIA, tuned"];
const TCP: &str = "UCX_TLS=tcp";
/// It needs an RDMA device, so it runs only if a filter asks for `verbs`. Its tensors are
/// smaller, for the sake of an emulated device.
const VERBS: &str = "UCX_TLS=ib UCX_NET_DEVICES=all most=65536";
/// Without the second setting, UCX keeps an endpoint that handles errors off shared memory.
const SHARED: &str = "UCX_TLS=sm UCX_MM_ERROR_HANDLING=y";
/// The fastest settings that were found for the peers over TCP.
const TUNED: &str = "UCX_TCP_TX_SEG_SIZE=256k UCX_TCP_RX_SEG_SIZE=256k UCX_RNDV_THRESH=inf";
/// Without `cma`, which UCX would prefer to a plain copy into memory that it has mapped.
const SHARED_TUNED: &str = "UCX_TLS=posix,sysv";
/// The allocator then keeps what it has ever used, so resident memory shows the peak.
const PEAK: &str = "memory MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=1073741824";

pub fn all() -> Vec<Group> {
    let mut groups = vec![blocks_on_one_host(), adopted_blocks(), blocks_over_tcp()];
    groups.push(tensors("host", "direct", "", "polled delay=100000"));
    groups.push(tensors("tcp", "served", TCP, &format!("polled {TUNED}")));
    groups.push(tensors("verbs", "native", VERBS, "polled delay=100000"));
    groups.extend([pull("host", ""), pull("tcp", TCP), nixl_latency()]);
    groups.extend([
        instructions("put, pending", 500.0),
        instructions("send, inline", 300.0),
    ]);
    for transport in ["tcp", "shm"] {
        for op in ["put", "get", "tag", "am"] {
            groups.extend([64, 1024].map(|kib| bandwidth(transport, op, kib)));
        }
    }
    groups.extend([
        busy_ping("tcp", 1.1),
        busy_ping("shm", 1.3),
        sleeping_ping(),
    ]);
    groups.extend([rate("tcp"), rate("shm"), idle(), ticker()]);
    for (name, run) in [
        ("ucx-direct", "ucx-blocks path=direct"),
        ("ucx-served", "ucx-blocks path=served UCX_TLS=tcp"),
        ("nixl", "nixl-blocks"),
        ("kv-ucx", "kv-blocks engine=ucx"),
        ("kv-nixl", "kv-blocks engine=nixl"),
    ] {
        let run = Ours.with(run).and("pool=131072 size=4096 samples=3");
        groups.extend(growth(&format!("blocks-{name}"), &run, "count", 12_000));
    }
    for engine in ["ucx", "nixl"] {
        let run = Ours.with(&format!("{engine}-peers"));
        groups.extend(growth(&format!("peers-{engine}"), &run, "peers", 8));
        let run = Ours.with(&format!("{engine}-tensors tensors=2000 most=8192"));
        let [time, _] = growth(&format!("ranges-{engine}"), &run, "count", 10_000);
        groups.push(time);
    }
    groups
}

fn settings(transport: &str) -> &'static str {
    if transport == "tcp" { TCP } else { SHARED }
}

/// What our side of a small message needs to take `transport`, and what the table says of that.
fn our_settings(transport: &str) -> (String, &'static str) {
    match transport {
        "tcp" => (String::new(), "TCP"),
        _ => (format!("{SHARED} unguarded"), "shared memory (unguarded)"),
    }
}

fn blocks(name: &str, work: &str, memory: &str) -> Group {
    let nvidia = Nvidia.with("nixl-blocks").and(BLOCKS).and(memory);
    let ucx = Ours.with("ucx-blocks path=direct");
    Group::new(name, work, "ms", 21)
        .in_turns()
        .run("ucx", ucx.and(BLOCKS).and(memory))
        .run("nixl", Ours.with("nixl-blocks").and(BLOCKS).and(memory))
        .run(NVIDIA[0], nvidia.clone())
        .run(NVIDIA[1], nvidia.and("polled delay=100000 prepared"))
}

fn blocks_on_one_host() -> Group {
    blocks("blocks-host", "4,096 blocks, one host", "")
        .row("ucx", &NVIDIA, Faster(3.0))
        .row("nixl", &NVIDIA, Faster(1.3))
}

fn adopted_blocks() -> Group {
    blocks("blocks-adopted", "4,096 blocks, adopted memory", "adopted")
        .row("ucx", &NVIDIA, Faster(1.5))
        .row("nixl", &NVIDIA, Faster(0.98))
}

fn blocks_over_tcp() -> Group {
    let work = |run: Run| run.and(BLOCKS).and(TCP);
    let (c, nvidia) = (work(C.with("blocks")), work(Nvidia.with("nixl-blocks")));
    let (title, sockets) = (
        "4,096 blocks, TCP",
        ["bare socket", "bare socket, a core each"],
    );
    Group::new("blocks-tcp", title, "ms", 11)
        .in_turns()
        // The kernel tends to put both ends of a blocking socket on one core, with one cache.
        .run(
            "bare socket, a core each",
            Socket.with("blocks").and(BLOCKS),
        )
        .pinned()
        .run("bare socket", Socket.with("blocks").and(BLOCKS))
        .run("ucx", work(Ours.with("ucx-blocks path=served")))
        .run("nixl", work(Ours.with("nixl-blocks")))
        .run("C, tuned", c.and("window=64").and(TUNED))
        .run(NVIDIA[0], nvidia.clone())
        .run(NVIDIA[1], nvidia.and("polled prepared").and(TUNED))
        .row("ucx", &sockets, AtMost(1.05))
        .row("nixl", &sockets, AtMost(1.2))
        .row("ucx", &["C, tuned", NVIDIA[1]], Faster(1.0))
        .titled("the same against UCX: ucx")
        .row("nixl", &NVIDIA, Faster(0.98))
        .titled("the same against NIXL: nixl")
}

fn pull(name: &str, settings: &str) -> Group {
    let work = format!("kv-blocks pool=64 count=1 size=32768 {ENDLESS} {settings}");
    let title = format!("one block through the exchange, {}", place(name));
    let mut group = Group::new(&format!("pull-{name}"), &title, "µs", TURNS).in_turns();
    group.scale = 1e3;
    for (engine, old) in [("ucx", "ucx of d4db76c"), ("nixl", "nixl of d4db76c")] {
        let work = format!("{work} engine={engine}");
        group = group
            .run(engine, Ours.with(&work))
            .run(old, Baseline.with(&work))
            .row(engine, &[old], AtMost(0.5));
    }
    group
}

fn place(name: &str) -> &str {
    match name {
        "host" => "one host",
        "tcp" => "TCP",
        other => other,
    }
}

fn instructions(path: &str, limit: f64) -> Group {
    let name = format!("instructions-{}", path.replace(", ", "-"));
    let title = format!("8-byte {path}, beyond C's count");
    Group::new(&name, &title, "instructions", 1)
        .run("ucx", Instructions.with("ucx").and(path))
        .row("ucx", &["ucx"], Under(limit))
}

fn tensors(name: &str, path: &str, settings: &str, tuning: &str) -> Group {
    let work = format!("tensors=2000 count=2000 most=524288 {ENDLESS} {settings}");
    let nvidia = Nvidia.with("nixl-tensors").and(&work);
    let title = format!("2,000 tensors, {}", place(name));
    Group::new(&format!("tensors-{name}"), &title, "ms", 11)
        .in_turns()
        .run(
            "ucx",
            Ours.with(&format!("ucx-tensors path={path}")).and(&work),
        )
        .run("nixl", Ours.with("nixl-tensors").and(&work))
        .run(NVIDIA[0], nvidia.clone())
        .run(NVIDIA[1], nvidia.and(tuning))
        .row("ucx", &NVIDIA, Faster(0.9))
        .row("nixl", &NVIDIA, Faster(0.9))
}

fn nixl_latency() -> Group {
    let work = &format!("nixl-latency pool=64 count=1 size=4096 repeats=200 {ENDLESS}");
    let polled = Nvidia.with(work).and("polled delay=100000");
    let posted = "nixl, prepared and posted to NIXL";
    Group::new("nixl-latency", "one 4 KiB read, one host", "µs", TURNS)
        .in_turns()
        .run("nixl", Ours.with(work))
        .run("nixl, prepared", Ours.with(work).and("repost"))
        // By default a read on one host is a copy. This posts it to NIXL, as on RDMA.
        .run(posted, Ours.with(work).and("repost emulated"))
        .run("NVIDIA, defaults", Nvidia.with(work))
        .run("NVIDIA, polled", polled.clone())
        .run("NVIDIA, polled and reposted", polled.and("repost"))
        .row(
            "nixl",
            &["NVIDIA, defaults", "NVIDIA, polled"],
            AtMost(1.25),
        )
        .row(
            "nixl, prepared",
            &["NVIDIA, polled and reposted"],
            AtMost(1.1),
        )
        .row(posted, &["NVIDIA, polled and reposted"], AtMost(1.1))
}

fn bandwidth(transport: &str, op: &str, kib: usize) -> Group {
    let (size, is_tcp) = (kib << 10, transport == "tcp");
    let (count, window) = ((16 << 20) / size, if kib < 1024 { 16 } else { 4 });
    // In C, as in `ucx_perftest`, all lands in one buffer. In safe Rust only puts can, or one
    // operation at a time.
    let slots = match (op, is_tcp) {
        ("put", _) => 1,
        (_, true) => window,
        (_, false) => window.min(4),
    };
    let work = format!(
        "stream op={op} size={size} window={window} count={count} {ENDLESS} {}",
        settings(transport)
    );
    let test = match op {
        "put" => "ucp_put_bw",
        "get" => "ucp_get",
        "tag" => "tag_bw",
        _ => "ucp_am_bw",
    };
    let perftest = Perftest.with(&format!(
        "-t {test} -s {size} -O {window} -w {count} -n {} {}",
        count * if is_tcp { 4 } else { 16 },
        settings(transport)
    ));
    let ucx = Ours
        .with(&work)
        .and(&format!("slots={slots} path=native unguarded busy"));
    let variants = ["ucx, one buffer", "ucx, UCX's defaults"];
    let c = C.with(&work).and("slots=1");
    // `ucx_perftest` always has UCX allocate its memory, which a peer on the host can then map.
    let (tuned, memory) = match op {
        _ if is_tcp => (TUNED, ""),
        // Without rendezvous, UCX lets an endpoint that handles errors get through `cma`.
        "get" => ("UCX_RNDV_THRESH=inf", "memory=ucx"),
        _ => (SHARED_TUNED, "memory=ucx"),
    };
    let title = format!("{op} of {kib} KiB over {transport}, {window} in flight");
    let mut group = Group::new(&format!("{op}-{transport}-{kib}k"), &title, "GB/s", TURNS)
        .run("ucx", ucx.clone().and(tuned).and(memory))
        .run(
            variants[0],
            ucx.clone().and(tuned).and(memory).and("slots=1"),
        )
        .run(variants[1], ucx.and(if is_tcp { "" } else { "slots=1" }))
        .run("C", c.clone().and(tuned).and(memory))
        .run("ucx_perftest", perftest.and(tuned))
        .run("C, defaults", c.clone());
    group.scale = size as f64 / 1e3;
    let mut peers = vec!["C", "ucx_perftest", "C, defaults"];
    if !is_tcp {
        // UCX uses `cma` for a rendezvous only on an endpoint that handles no errors.
        group = group.run("C, no error handling", c.and("errors=none memory=ucx"));
        peers.push("C, no error handling");
    }
    let line = match is_tcp {
        true => "8 streams, TCP, tuned, busy poll (unguarded): ucx",
        false => "8 streams, shared memory, tuned, busy poll (unguarded): ucx",
    };
    let group = group.pinned().in_turns();
    group
        .row("ucx", &peers, Faster(0.97))
        .or(&variants)
        .titled(line)
}

fn busy_ping(transport: &str, bound: f64) -> Group {
    let count = if transport == "tcp" { 20 } else { 200 };
    let settings = settings(transport);
    let (work, (ours, named)) = (
        format!("ping count={count} {ENDLESS}"),
        our_settings(transport),
    );
    let perftest = format!("-t ucp_am_lat -s 8 -w 1000 -n {} {settings}", count * 100);
    let title = format!("8-byte ping-pong, {named}, busy poll");
    Group::new(&format!("ping-{transport}"), &title, "µs", 2 * TURNS)
        .run("ucx", Ours.with(&work).and(&ours).and("busy"))
        .run("C", C.with(&work).and(settings))
        .run("ucx_perftest", Perftest.with(&perftest))
        .pinned()
        .in_turns()
        .row("ucx", &["C", "ucx_perftest"], AtMost(bound))
}

fn sleeping_ping() -> Group {
    let work = format!("ping count=20 {ENDLESS}");
    let title = "8-byte ping-pong, TCP";
    Group::new("ping-tcp-sleeping", title, "µs", TURNS)
        .run("ucx", Ours.with(&work))
        .run("C, sleeping", C.with(&work).and("wait=sleep").and(TCP))
        .pinned()
        .in_turns()
        .row("ucx", &["C, sleeping"], AtMost(1.1))
}

fn rate(transport: &str) -> Group {
    let (count, bound, driver, note) = match transport {
        "tcp" => (1024, 0.95, "", ""),
        _ => (32_768, 0.8, "busy", ", busy poll"),
    };
    let (settings, (ours, named)) = (settings(transport), our_settings(transport));
    let work = format!("count={count} {ENDLESS}");
    let c = C.with("stream op=am size=8 window=32 slots=32");
    let perftest = format!("-t ucp_am_bw -s 8 -w {count} -n {} {settings}", count * 8);
    let title = format!("8-byte messages, {named}{note}");
    Group::new(&format!("rate-{transport}"), &title, "M/s", TURNS)
        .run("ucx", Ours.with("rate").and(&work).and(&ours).and(driver))
        .run("C", c.and(&work).and(settings))
        .run("ucx_perftest", Perftest.with(&perftest))
        .pinned()
        .in_turns()
        .row("ucx", &["C", "ucx_perftest"], Faster(bound))
}

fn idle() -> Group {
    let nvidia = Nvidia.with("nixl-idle peers=64");
    Group::new("idle", "a core's load with 64 idle peers", "%", 1)
        .run("ucx", Ours.with("ucx-peers peers=64 idle"))
        .run("nixl", Ours.with("nixl-peers peers=64 idle"))
        .run("NVIDIA, defaults", nvidia.clone())
        .run("NVIDIA, 100 ms delay", nvidia.and("delay=100000"))
        .row("ucx", &["NVIDIA, defaults"], Under(1.0))
        .row("nixl", &["NVIDIA, defaults"], Under(1.0))
}

fn ticker() -> Group {
    let work = "ticker pool=131072 count=120000 size=4096 samples=2";
    let nvidia = Nvidia.with("nixl-blocks").and(work);
    let tuned = nvidia.clone().and("polled delay=100000 prepared");
    Group::new("ticker", "a timer's lateness during a transfer", "ms", 3)
        .run("nixl", Ours.with("nixl-blocks").and(work))
        .run("ucx", Ours.with("ucx-blocks path=direct").and(work))
        .run(NVIDIA[0], nvidia)
        .run(NVIDIA[1], tuned.clone())
        .run("NVIDIA, on another thread", tuned.and("offload"))
        .row("nixl", &NVIDIA, AtMost(0.05))
        .row("ucx", &NVIDIA, AtMost(0.05))
}

/// The time and the memory of `run` with `small` of `what`, and with ten times that.
fn growth(name: &str, run: &Run, what: &str, small: usize) -> [Group; 2] {
    let group = |figure: &str, unit, rounds, extra: &str| {
        let with = |count: usize| run.clone().and(&format!("{what}={count} {extra}"));
        let title = format!("{figure} at {what}={small} and at ten times that");
        Group::new(&format!("growth-{name}-{figure}"), &title, unit, rounds)
            .run("a tenth", with(small))
            .run("all", with(small * 10))
            .row("all", &["a tenth"], AtMost(12.0))
            .titled("time and memory at ten times the size")
    };
    let time = match what {
        // The KV exchange's owner makes an offer for each sample beforehand.
        "count" => group("time", "ms", 7, "samples=1000").in_turns(),
        _ => group("time", "ms", 3, ""),
    };
    [time, group("memory", "KiB", 1, PEAK)]
}
