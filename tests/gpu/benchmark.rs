//! 4,096 scattered blocks of 32 KiB, from a pool of 16,384 in another process on the same GPU.
//!
//! Each row has two processes of its own, which stay up while the rows take turns. Times are
//! judged only on a GPU, when `scripts/test-gpu` names a file for the report; otherwise this is a
//! small run that checks the bytes.

use std::fmt::Write;
use std::sync::mpsc::channel;
use std::time::{Duration, Instant};
use std::{env, thread};

use fastrand::Rng;
use memory::cuda::cudarc::driver::{CudaContext, sys};
use memory::{Device, Exposed, Layout, Pool, Wait};
use support::{Channel, Env};

use crate::harness::{REPORT, download, gpu, is_simulated, on_gpu, report, scattered, verdict};
use crate::pair::{Engine, Owner, decode_ids, encode_ids, is, original, original_pool};
use crate::plain_nixl::PlainAgent;

const BLOCK: usize = 32 << 10;
/// NIXL's wheel cannot tell GPU memory from the host's without this or the CUDA runtime.
const DETECT: (&str, &str) = ("UCX_MEMTYPE_CACHE", "n");
const GETS: (&str, &str) = ("UCX_CUDA_IPC_ENABLE_GET_ZCOPY", "on");
const WRITE: (&str, &str) = ("OPERATION", "write");

type Row = (&'static str, Env<'static>, fn(Channel));

const ROWS: [Row; 8] = [
    ("ucx, defaults", &[("ENGINE", "ucx")], ours),
    ("one contiguous copy", &[], contiguous),
    ("nixl read, defaults", &[("ENGINE", "nixl")], ours),
    ("nixl pull, defaults", &[("ENGINE", "nixl-pull")], ours),
    ("plain NIXL READ, defaults", &[DETECT], plain),
    ("plain NIXL READ, IPC gets on", &[DETECT, GETS], plain),
    ("plain NIXL WRITE", &[DETECT, WRITE], plain),
    (
        "plain NIXL WRITE, SGL on",
        &[DETECT, WRITE, ("NIXL_UCX_SGL_ENABLE", "1")],
        plain,
    ),
];

fn is_judged() -> bool {
    env::var_os(REPORT).is_some() && !is_simulated()
}

/// The pool's layout, the blocks in a batch, and the rounds after the first.
fn scale() -> (Layout, usize, usize) {
    let (batch, rounds) = if is_judged() { (4096, 15) } else { (32, 1) };
    (Layout::paged(4 * batch, BLOCK), batch, rounds)
}

#[test]
fn every_row_delivers_every_byte_and_a_full_run_meets_the_targets() {
    on_gpu(&[], || {
        let rows = ROWS.map(|(name, env, body)| support::peer(name, env, body));
        rows.iter().for_each(|row| row.expect("ready"));
        let mut times = ROWS.map(|_| Vec::new());
        for _ in 0..=scale().2 {
            for (row, times) in rows.iter().zip(&mut times) {
                row.send("go");
                times.push(row.recv_string().parse::<f64>().unwrap());
            }
        }
        for mut row in rows {
            row.send("stop");
            row.join();
        }
        let (figures, met) = figures(times);
        report(figures.trim_end());
        assert!(met || !is_judged(), "{figures}");
    });
}

fn figures(times: [Vec<f64>; 8]) -> (String, bool) {
    let gpu = memory::cuda::devices().unwrap().remove(0);
    let mut text = format!(
        "{}, {} blocks of 32 KiB, every byte verified\n",
        gpu.name(),
        scale().1
    );
    let mut names = ROWS.iter().map(|row| row.0);
    let [direct, copy, nixl, _, defaults, tuned @ ..] = times.map(|mut times| {
        times.remove(0);
        times.sort_by(f64::total_cmp);
        let (median, low, high) = (times[times.len() / 2], times[0], times[times.len() - 1]);
        writeln!(
            text,
            "{:<30}{median:>10.3} ms  ({low:.3} to {high:.3})",
            names.next().unwrap()
        )
        .unwrap();
        median
    });
    let best = tuned.into_iter().fold(defaults, f64::min);
    let targets = [
        (
            "ucx against NIXL's best, at least 100",
            best / direct,
            best >= 100.0 * direct,
        ),
        (
            "ucx's time over one copy's, at most 1.5",
            direct / copy,
            direct <= 1.5 * copy,
        ),
        (
            "nixl against NIXL's defaults, at least 8",
            defaults / nixl,
            defaults >= 8.0 * nixl,
        ),
    ];
    for (target, ratio, met) in targets {
        writeln!(
            text,
            "{target:<42}{ratio:>9.2}  {}",
            if is_judged() {
                verdict(met)
            } else {
                "not judged"
            }
        )
        .unwrap();
    }
    (text, targets.iter().all(|target| target.2))
}

/// Runs a round, with fresh source and destination blocks, each time that the parent asks.
fn rounds(parent: &Channel, mut round: impl FnMut(&[u32], &[u32]) -> Duration) {
    let ((layout, batch, _), random) = (scale(), &mut Rng::with_seed(1));
    parent.send("ready");
    while parent.recv_string() == "go" {
        let [from, to] = [(); 2].map(|()| scattered(random, layout.blocks(), batch));
        parent.send((round(&from, &to).as_secs_f64() * 1e3).to_string());
    }
}

fn clear(pool: &Pool<Exposed, Device>, ids: &[u32]) {
    gpu()
        .copy(vec![0; ids.len() * BLOCK], pool.lease(ids).unwrap())
        .wait()
        .unwrap();
}

fn verify(pool: &Pool<Exposed, Device>, to: &[u32], from: &[u32]) {
    let found = download(pool.share(to).unwrap(), to.len() * BLOCK);
    assert!(found == original(pool.layout(), from.iter().copied()));
}

fn timed(work: impl FnOnce()) -> Duration {
    let started = Instant::now();
    work();
    started.elapsed()
}

fn ours(parent: Channel) {
    let (owner, engine) = (Owner::start(scale().0, &[]), Engine::new());
    let pool = gpu().pool::<Exposed>(scale().0).unwrap();
    let (_local, link) = (
        engine.register(&pool).unwrap(),
        engine.connect(&owner.contact).unwrap(),
    );
    assert_eq!(
        link.path(),
        if is("ENGINE", "ucx") {
            "direct"
        } else {
            "cuda_ipc"
        }
    );
    rounds(&parent, |from, to| {
        // An owner gives up after a minute without a message, and a full run is longer.
        owner.blocks(&[0]);
        clear(&pool, to);
        let (lease, mut back) = (pool.lease(to).unwrap(), None);
        let time = timed(|| back = Some(link.read(lease, from).wait().unwrap()));
        drop(back);
        verify(&pool, to, from);
        time
    });
}

fn contiguous(parent: Channel) {
    let (source, target) = (original_pool(scale().0), gpu().pool(scale().0).unwrap());
    let stream = CudaContext::new(0).unwrap().new_stream().unwrap();
    let [from, to] =
        [&source, &target].map(|pool| pool.as_raw().next().unwrap().addr().get() as u64);
    let ids: Vec<_> = (0..scale().1 as u32).collect();
    rounds(&parent, |_, _| {
        clear(&target, &ids);
        let time = timed(|| {
            // SAFETY: both pools hold this many bytes, and the copy is waited for.
            let status = unsafe {
                sys::cuMemcpyDtoDAsync_v2(to, from, ids.len() * BLOCK, stream.cu_stream())
            };
            status.result().and_then(|()| stream.synchronize()).unwrap();
        });
        verify(&target, &ids, &ids);
        time
    });
}

/// Making the request is not timed, which favours NIXL.
fn plain(parent: Channel) {
    let write = is(WRITE.0, WRITE.1);
    let passive = support::peer("passive", &[], plain_passive);
    let pool = if write {
        original_pool(scale().0)
    } else {
        gpu().pool(scale().0).unwrap()
    };
    let mut agent = PlainAgent::new("active", &pool);
    agent.connect(&passive.recv());
    let base = passive.recv_string().parse().unwrap();
    rounds(&parent, |from, to| {
        let (here, there) = if write { (from, to) } else { (to, from) };
        if !write {
            clear(&pool, to);
        }
        passive.send(encode_ids(to));
        passive.expect("polling");
        let request = agent.request(write, [(agent.base, here), (base, there)], BLOCK);
        let time = timed(|| request.run());
        passive.send(encode_ids(from));
        passive.expect("done");
        if !write {
            verify(&pool, to, from);
        }
        time
    });
}

/// It polls NIXL, as a progress thread would, during its own row's transfers only.
fn plain_passive(parent: Channel) {
    let write = is(WRITE.0, WRITE.1);
    let pool = if write {
        gpu().pool(scale().0).unwrap()
    } else {
        original_pool(scale().0)
    };
    let agent = PlainAgent::new("passive", &pool);
    parent.send(agent.metadata());
    parent.send(agent.base.to_string());
    loop {
        let to = decode_ids(&parent.recv());
        if write {
            clear(&pool, &to);
        }
        parent.send("polling");
        let (sender, ended) = channel();
        thread::scope(|scope| {
            scope.spawn(|| sender.send(decode_ids(&parent.recv())));
            loop {
                match ended.try_recv() {
                    Ok(from) if write => return verify(&pool, &to, &from),
                    Ok(_) => return,
                    Err(_) => agent.progress(),
                }
            }
        });
        parent.send("done");
    }
}
