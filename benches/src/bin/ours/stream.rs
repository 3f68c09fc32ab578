//! Single operations through `ucx`, a window of them at a time, as in `tests/c-peer/stream.c`.

use std::collections::VecDeque;
use std::time::Instant;

use ucx::{Access, Context, Endpoint, Exposed, Failure, Layout, Lease, Pool, Registration};
use ucx::{Private, Visibility, Worker};
use xferguard_benches::side::Side;
use xferguard_benches::{Result, data};

use crate::leave;
use crate::ucx_work::{self, DATA, SIGNAL};

const TAG: u64 = 1;

struct Stream<'a> {
    side: &'a Side,
    context: Context,
    worker: Worker,
    endpoint: Endpoint,
    layout: Layout,
    window: usize,
    samples: usize,
    count: usize,
}

pub async fn run(side: &Side) -> Result {
    let context = ucx_work::context(side)?;
    let worker = ucx_work::worker_in(&context, side)?;
    let stream = Stream {
        side,
        endpoint: ucx_work::connect(side, &worker).await?,
        context,
        worker,
        layout: Layout::paged(side.number("slots")?, side.number("size")?),
        window: side.number("window")?,
        samples: side.number("samples")?,
        count: side.number("count")?,
    };
    match (side.option("op").unwrap_or_default(), side.is_owner()) {
        (op @ ("put" | "get"), true) => stream.export(op == "put").await?,
        (op, true) => stream.receive(op == "tag").await?,
        (op, false) => stream.initiate(op).await?,
    }
    leave(side).await
}

impl Stream<'_> {
    async fn signal(&self) -> Result {
        self.endpoint.send(SIGNAL, Vec::<u8>::new()).await?;
        Ok(())
    }

    async fn signalled(&self) -> Result {
        self.endpoint.receive(SIGNAL).await?;
        Ok(())
    }

    /// Posts `count` operations. Each takes one of `buffers`, as soon as that has come back.
    async fn pump<B, T, F: Future<Output = ucx::Result<T, Failure<B>>> + Unpin>(
        &self,
        buffers: Vec<B>,
        post: impl Fn(usize, B) -> ucx::Result<F>,
        buffer_of: impl Fn(T) -> B,
    ) -> Result {
        let first = buffers
            .into_iter()
            .enumerate()
            .map(|(index, buffer)| post(index, buffer));
        let mut window = first.collect::<ucx::Result<VecDeque<F>>>()?;
        let mut posted = window.len();
        while let Some(oldest) = window.pop_front() {
            let buffer = buffer_of(oldest.await.map_err(ucx::Error::from)?);
            if posted < self.count {
                window.push_back(post(posted, buffer)?);
                posted += 1;
            }
        }
        Ok(())
    }

    /// The slots, all present: in UCX's memory if the option `memory` says so, or else from `own`.
    fn register<V: Visibility>(
        &self,
        own: fn(Layout) -> ucx::Result<Pool<V>>,
    ) -> Result<Registration<V>> {
        let pool = match self.side.option("memory") {
            Some("ucx") => self.context.alloc_pool(self.layout)?,
            _ => own(self.layout)?,
        };
        pool.lease_all()?.fill(0);
        Ok(self.worker.register(&pool)?)
    }

    fn slots(&self, pool: &Pool) -> ucx::Result<Vec<Lease>> {
        (0..self.layout.blocks() as u32)
            .map(|id| pool.lease(&[id]))
            .collect()
    }

    fn check_and_clear<V: Visibility>(&self, pool: &Pool<V>) -> Result {
        let mut slots = pool.lease_all()?;
        data::check(
            &slots,
            self.layout.block_bytes(),
            vec![0; self.layout.blocks()],
        )?;
        slots.fill(0);
        Ok(())
    }

    async fn export(&self, is_written: bool) -> Result {
        let pool = self.register::<Exposed>(Pool::exposed)?;
        if !is_written {
            data::fill(&mut pool.lease(&[0])?)?;
        }
        let export = pool.export(Access::ReadWrite)?;
        self.side.send(&export.descriptor().to_bytes())?;
        for _ in 0..self.samples {
            self.signal().await?;
            self.signalled().await?;
            if is_written {
                self.check_and_clear(&pool)?;
            }
        }
        self.signal().await
    }

    async fn receive(&self, tagged: bool) -> Result {
        let (endpoint, pool) = (&self.endpoint, self.register::<Private>(Pool::new)?);
        for _ in 0..self.samples {
            let slots = self.slots(&pool)?;
            self.signal().await?;
            if tagged {
                let post = |_, slot| Ok(endpoint.tag_receive(TAG, slot));
                self.pump(slots, post, ucx::Tagged::into_buffer).await?;
            } else {
                let post = |_, slot| Ok(endpoint.receive_into(DATA, slot));
                self.pump(slots, post, ucx::Message::into_buffer).await?;
            }
            self.signal().await?;
            self.signalled().await?;
            self.check_and_clear(&pool)?;
        }
        self.signal().await
    }

    async fn initiate(&self, op: &str) -> Result {
        let (endpoint, slots) = (&self.endpoint, self.layout.blocks());
        let pool = self.register::<Private>(Pool::new)?;
        let key = match op {
            "put" | "get" => Some(ucx_work::import(self.side, endpoint).await?),
            _ => None,
        };
        if op != "get" {
            data::fill(&mut pool.lease(&[0])?)?;
        }
        let sources = || pool.share(&[0]).map(|source| vec![source; self.window]);
        for _ in 0..self.samples {
            self.signalled().await?;
            let start = Instant::now();
            match (op, &key) {
                ("get", Some(key)) => {
                    let post = |_, slot| Ok(endpoint.get(slot, key.blocks(&[0])?));
                    self.pump(self.slots(&pool)?, post, |slot| slot).await?;
                }
                (_, Some(key)) => {
                    let post = |index, source| {
                        Ok(endpoint.put(source, key.blocks(&[(index % slots) as u32])?))
                    };
                    self.pump(sources()?, post, |source| source).await?;
                }
                ("tag", None) => {
                    let post = |_, source| Ok(endpoint.tag_send(TAG, source));
                    self.pump(sources()?, post, |source| source).await?;
                    self.signalled().await?;
                }
                _ => {
                    let post = |_, source| Ok(endpoint.send(DATA, source));
                    self.pump(sources()?, post, |source| source).await?;
                    self.signalled().await?;
                }
            }
            println!(
                "{}",
                self.count as f64 / start.elapsed().as_secs_f64() / 1e6
            );
            self.signal().await?;
            if op == "get" {
                self.check_and_clear(&pool)?;
            }
        }
        self.signalled().await
    }
}
