//! Every measurement and its target.

use crate::plan::Program::{C, Nvidia, Ours, Perftest};
use crate::plan::Target::{AtMost, Faster, Under};
use crate::plan::{Group, Run};

/// The rounds of a group whose turns are short.
const TURNS: usize = 35;
/// More samples than a contender's turns ever take.
const ENDLESS: &str = "samples=1000000000";
const BLOCKS: &str = "pool=16384 count=4096 size=32768 samples=1000000000";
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
    let mut groups = vec![blocks_on_one_host(), blocks_over_tcp(), nixl_latency()];
    groups.push(tensors("host", "direct", "", "polled delay=100000"));
    groups.push(tensors("tcp", "served", TCP, &format!("polled {TUNED}")));
    groups.push(tensors("verbs", "native", VERBS, "polled delay=100000"));
    for transport in ["tcp", "shm"] {
        for op in ["put", "get", "tag", "am"] {
            groups.extend([64, 1024].map(|kib| bandwidth(transport, op, kib)));
        }
    }
    groups.extend([
        busy_ping("tcp", 1.05),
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

fn blocks_on_one_host() -> Group {
    let ucx = Ours.with("ucx-blocks path=direct").and(BLOCKS);
    let nvidia = Nvidia.with("nixl-blocks").and(BLOCKS);
    let theirs = ["NVIDIA, defaults", "NVIDIA, tuned"];
    Group::new(
        "blocks-host",
        "4,096 scattered 32 KiB blocks on one host",
        "ms",
        21,
    )
    .in_turns()
    .run("ucx, defaults", ucx.clone())
    .run("ucx, one copy thread", ucx.clone().and("threads=1"))
    .run("ucx, two copy threads", ucx.and("threads=2"))
    .run("nixl", Ours.with("nixl-blocks").and(BLOCKS))
    .run(theirs[0], nvidia.clone())
    .run(theirs[1], nvidia.and("polled delay=100000 prepared"))
    .row("defaults", "ucx, defaults", &theirs[..1], Faster(1.5))
    .row(
        "one-thread",
        "ucx, one copy thread",
        &theirs[..1],
        Faster(2.0),
    )
    .row(
        "two-threads",
        "ucx, two copy threads",
        &theirs[..1],
        Faster(3.0),
    )
    .row("nixl", "nixl", &theirs, Faster(0.98))
}

fn blocks_over_tcp() -> Group {
    let work = |run: Run| run.and(BLOCKS).and(TCP);
    let (ucx, nixl) = (
        work(Ours.with("ucx-blocks path=served")),
        work(Ours.with("nixl-blocks")),
    );
    let (c, nvidia) = (work(C.with("blocks")), work(Nvidia.with("nixl-blocks")));
    Group::new(
        "blocks-tcp",
        "4,096 scattered 32 KiB blocks over TCP",
        "ms",
        9,
    )
    .in_turns()
    .run("C, defaults", c.clone().and("window=4096"))
    .run("C, tuned", c.and("window=64").and(TUNED))
    .run(
        "NVIDIA, tuned",
        nvidia.clone().and("polled prepared").and(TUNED),
    )
    .run("ucx", ucx.clone())
    .run("ucx, tuned", ucx.and(TUNED))
    .run("NVIDIA, defaults", nvidia)
    .run("nixl", nixl.clone())
    .run("nixl, tuned", nixl.clone().and(TUNED))
    .run("nixl, tuned pull", nixl.clone().and("pull").and(TUNED))
    .run("nixl, emulated READ", nixl.and("emulated"))
    .row("c-defaults", "ucx", &["C, defaults"], Faster(1.8))
    .row("nixl-defaults", "ucx", &["NVIDIA, defaults"], Faster(1.8))
    .row("best", "ucx", &["C, tuned", "NVIDIA, tuned"], Faster(1.0))
    .row("nixl", "nixl", &["NVIDIA, defaults"], Faster(0.98))
    .row(
        "nixl-tuned",
        "nixl, tuned pull",
        &["NVIDIA, tuned"],
        Faster(0.98),
    )
}

fn tensors(name: &str, path: &str, settings: &str, tuning: &str) -> Group {
    let work = format!("tensors=2000 count=2000 most=524288 {ENDLESS} {settings}");
    let nvidia = Nvidia.with("nixl-tensors").and(&work);
    let theirs = ["NVIDIA, defaults", "NVIDIA, tuned"];
    let title = "2,000 tensors of mixed sizes, in separate allocations";
    Group::new(&format!("tensors-{name}"), title, "ms", 11)
        .in_turns()
        .run(
            "ucx",
            Ours.with(&format!("ucx-tensors path={path}")).and(&work),
        )
        .run("nixl", Ours.with("nixl-tensors").and(&work))
        .run(theirs[0], nvidia.clone())
        .run(theirs[1], nvidia.and(tuning))
        .row("ucx", "ucx", &theirs, Faster(0.9))
        .row("nixl", "nixl", &theirs, Faster(0.9))
}

fn nixl_latency() -> Group {
    let work = &format!("nixl-latency pool=64 count=1 size=4096 repeats=200 {ENDLESS}");
    let polled = Nvidia.with(work).and("polled delay=100000");
    Group::new("nixl-latency", "one READ of 4 KiB on one host", "µs", TURNS)
        .in_turns()
        .run("nixl", Ours.with(work))
        .run("nixl, prepared", Ours.with(work).and("repost"))
        .run("NVIDIA, defaults", Nvidia.with(work))
        .run("NVIDIA, polled", polled.clone())
        .run("NVIDIA, polled and reposted", polled.and("repost"))
        .row(
            "",
            "nixl",
            &["NVIDIA, defaults", "NVIDIA, polled"],
            AtMost(1.25),
        )
        .row(
            "prepared",
            "nixl, prepared",
            &["NVIDIA, polled and reposted"],
            AtMost(1.25),
        )
}

fn bandwidth(transport: &str, op: &str, kib: usize) -> Group {
    let (size, is_tcp) = (kib << 10, transport == "tcp");
    let (count, window) = ((16 << 20) / size, if kib < 1024 { 16 } else { 4 });
    // In C, as in `ucx_perftest`, all lands in one buffer. In safe Rust only puts can.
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
    let ucx = Ours.with(&work).and(&format!("slots={slots} path=native"));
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
        .run("ucx", ucx.clone().and(tuned).and(memory).and("busy"))
        .run("C", c.clone().and(tuned).and(memory))
        .run("ucx_perftest", perftest.and(tuned))
        .run("ucx, defaults", ucx)
        .run("C, defaults", c.clone());
    group.scale = size as f64 / 1e3;
    let mut peers = vec!["C", "ucx_perftest", "C, defaults"];
    if !is_tcp {
        // UCX uses `cma` for a rendezvous only on an endpoint that handles no errors.
        group = group
            .run("C, no error handling", c.and("errors=none memory=ucx"))
            .row("same-mode", "ucx", &["C", "C, defaults"], Faster(0.97));
        peers.push("C, no error handling");
    }
    (group.pinned().in_turns()).row("", "ucx", &peers, Faster(0.97))
}

fn busy_ping(transport: &str, bound: f64) -> Group {
    let count = if transport == "tcp" { 20 } else { 200 };
    let settings = settings(transport);
    let work = format!("ping count={count} {ENDLESS} {settings}");
    let perftest = format!("-t ucp_am_lat -s 8 -w 1000 -n {} {settings}", count * 100);
    let title = format!("8-byte ping-pong over {transport}, busy poll, one way");
    Group::new(&format!("ping-{transport}"), &title, "µs", 2 * TURNS)
        .run("ucx", Ours.with(&work).and("busy"))
        .run("C", C.with(&work))
        .run("ucx_perftest", Perftest.with(&perftest))
        .pinned()
        .in_turns()
        .row("", "ucx", &["C", "ucx_perftest"], AtMost(bound))
}

fn sleeping_ping() -> Group {
    let work = format!("ping count=20 {ENDLESS} {TCP}");
    let title = "8-byte ping-pong over TCP, default driver, one way";
    Group::new("ping-tcp-sleeping", title, "µs", TURNS)
        .run("ucx", Ours.with(&work))
        .run("C, sleeping", C.with(&work).and("wait=sleep"))
        .pinned()
        .in_turns()
        .row("", "ucx", &["C, sleeping"], AtMost(1.1))
}

fn rate(transport: &str) -> Group {
    let count = if transport == "tcp" { 1024 } else { 32_768 };
    let settings = settings(transport);
    let work = format!("count={count} {ENDLESS} {settings}");
    let perftest = format!("-t ucp_am_bw -s 8 -w {count} -n {} {settings}", count * 8);
    let title = format!("8-byte messages over {transport}");
    Group::new(&format!("rate-{transport}"), &title, "M/s", TURNS)
        .run("ucx", Ours.with("rate busy").and(&work))
        .run(
            "C",
            C.with("stream op=am size=8 window=32 slots=32").and(&work),
        )
        .run("ucx_perftest", Perftest.with(&perftest))
        .pinned()
        .in_turns()
        .row("", "ucx", &["C", "ucx_perftest"], Faster(0.8))
}

fn idle() -> Group {
    let nvidia = Nvidia.with("nixl-idle peers=64");
    Group::new("idle", "share of a core with 64 idle peers", "%", 1)
        .run("ucx", Ours.with("ucx-peers peers=64 idle"))
        .run("nixl", Ours.with("nixl-peers peers=64 idle"))
        .run("NVIDIA, defaults", nvidia.clone())
        .run("NVIDIA, 100 ms delay", nvidia.and("delay=100000"))
        .row("ucx", "ucx", &["NVIDIA, defaults"], Under(1.0))
        .row("nixl", "nixl", &["NVIDIA, defaults"], Under(1.0))
}

fn ticker() -> Group {
    let work = "ticker pool=131072 count=120000 size=4096 samples=2";
    let nvidia = Nvidia.with("nixl-blocks").and(work);
    let tuned = nvidia.clone().and("polled delay=100000 prepared");
    let theirs = ["NVIDIA, defaults", "NVIDIA, tuned"];
    Group::new(
        "ticker",
        "p99 lateness of a 1 ms ticker during 120,000 descriptors",
        "ms",
        3,
    )
    .run("nixl", Ours.with("nixl-blocks").and(work))
    .run("ucx", Ours.with("ucx-blocks path=direct").and(work))
    .run(theirs[0], nvidia)
    .run(theirs[1], tuned.clone())
    .run("NVIDIA, on another thread", tuned.and("offload"))
    .row("nixl", "nixl", &theirs, AtMost(0.05))
    .row("ucx", "ucx", &theirs, AtMost(0.05))
}

/// The time and the memory of `run` with `small` of `what`, and with ten times that.
fn growth(name: &str, run: &Run, what: &str, small: usize) -> [Group; 2] {
    let group = |figure: &str, unit, rounds, extra: &str| {
        let with = |count: usize| run.clone().and(&format!("{what}={count} {extra}"));
        let title = format!("{figure} at {what}={small} and at ten times that");
        Group::new(&format!("growth-{name}-{figure}"), &title, unit, rounds)
            .run("a tenth", with(small))
            .run("all", with(small * 10))
            .row("", "all", &["a tenth"], AtMost(12.0))
    };
    let time = match what {
        // The KV exchange's owner makes an offer for each sample beforehand.
        "count" => group("time", "ms", 7, "samples=1000").in_turns(),
        _ => group("time", "ms", 3, ""),
    };
    [time, group("memory", "KiB", 1, PEAK)]
}
