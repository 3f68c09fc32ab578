//! The figures that are not a plain stopwatch reading.

use std::time::{Duration, Instant};

use tokio::sync::oneshot;
use tokio::time::{interval, sleep};

use crate::Result;
use crate::side::Side;

/// The milliseconds that `transfer` takes or, with the option `ticker`, its [`lateness`].
pub async fn of_transfer(side: &Side, transfer: impl Future<Output = Result>) -> Result<f64> {
    if side.has("ticker") {
        return lateness(transfer).await;
    }
    let start = Instant::now();
    transfer.await?;
    Ok(start.elapsed().as_secs_f64() * 1e3)
}

/// The share of one core that this process uses over two quiet seconds, in percent.
pub async fn idle_percent() -> f64 {
    sleep(Duration::from_millis(300)).await;
    let (start, used) = (Instant::now(), processor_time());
    sleep(Duration::from_secs(2)).await;
    (processor_time() - used).div_duration_f64(start.elapsed()) * 100.0
}

fn processor_time() -> Duration {
    let mut time = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    // SAFETY: `time` is valid for the call.
    unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// The 99th percentile of how late a 1 ms ticker on this runtime is during `work`, in milliseconds.
pub async fn lateness(work: impl Future<Output = Result>) -> Result<f64> {
    let (end, mut ended) = oneshot::channel();
    let ticker = tokio::spawn(async move {
        let (mut ticks, mut late) = (interval(Duration::from_millis(1)), Vec::new());
        let mut last = None;
        loop {
            let due = ticks.tick().await.into_std();
            late.push(due.elapsed().as_secs_f64() * 1e3);
            last = last.or(ended.try_recv().ok());
            if last.is_some_and(|last| due > last) {
                return late;
            }
        }
    });
    tokio::task::yield_now().await;
    work.await?;
    _ = end.send(Instant::now());
    Ok(quantile(&ticker.await?, 0.99))
}

/// Like [`private_kib`], without the allocator's free pages, which would hide what is allocated next.
pub fn baseline_kib() -> Result<f64> {
    // SAFETY: it has no preconditions.
    unsafe { libc::malloc_trim(0) };
    private_kib()
}

/// The process's private resident memory in KiB. With the allocator told to give nothing back,
/// that is its peak.
pub fn private_kib() -> Result<f64> {
    let rollup = std::fs::read_to_string("/proc/self/smaps_rollup")?;
    let line = rollup
        .lines()
        .find_map(|line| line.strip_prefix("Anonymous:"));
    let kib = line.and_then(|line| line.split_whitespace().next());
    Ok(kib
        .ok_or("the kernel reports no resident memory")?
        .parse()?)
}

/// Interpolates between the nearest two of `values`, which must not be empty.
pub fn quantile(values: &[f64], share: f64) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    let rank = (sorted.len() - 1) as f64 * share;
    let (low, high) = (sorted[rank.floor() as usize], sorted[rank.ceil() as usize]);
    low + (high - low) * rank.fract()
}
