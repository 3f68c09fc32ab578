use std::ops::Range;
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde_json::json;
use xferguard::kv::{Exchange, MAX_TRANSFER_BLOCKS, Peer, probe};
use xferguard::{Device, Error, ErrorKind, Exposed, Host, Lease, Result};

use crate::args::{MemoryName, Pull};
use crate::catalog::{CHECKSUM_BYTES, Catalog, KEY, checksum};
use crate::output::{Output, print};
use crate::place::Home;
use crate::signals;
use crate::waiting::{leave, within};

/// A file of any size passes through this much memory.
const BATCH_BYTES: usize = 128 << 20;

struct Client<P: Home> {
    exchange: Exchange<P>,
    addr: String,
    server: Peer,
    catalog: Catalog,
    /// The most blocks in one transfer.
    batch: usize,
}

pub async fn run(args: &Pull) -> Result<()> {
    let stop = signals::stop()?;
    let pull = async {
        match args.memory {
            MemoryName::Host => pull::<Host>(args).await,
            MemoryName::Cuda => pull::<Device>(args).await,
        }
    };
    tokio::select! {
        result = pull => result,
        () = stop => Err(Error::new(ErrorKind::Cancelled, "interrupted")),
    }
}

async fn pull<P: Home>(args: &Pull) -> Result<()> {
    P::check()?;
    let output = args.out.as_deref().map(Output::create).transpose()?;
    let client = Client::<P>::connect(args).await?;
    let lost = client.server.lost();
    let batch_bytes = client.batch * client.catalog.block_bytes;
    let Some(route) = client.server.route_of_pull(batch_bytes) else {
        return Err(lost.await);
    };
    let (bytes, median) = tokio::select! {
        biased;
        result = client.measure(args, output) => result?,
        // A server that comes back may hold other data.
        error = lost => return Err(error),
    };

    let engine = client.exchange.identity().engine();
    let (path, transport) = (route.path(), route.transport());
    let milliseconds = median.as_secs_f64() * 1e3;
    let rate = bytes as f64 / median.as_secs_f64() / 1e9;
    if args.json {
        print(
            json!({"engine": engine.to_string(), "path": path.to_string(), "transport": transport, "bytes": bytes, "median_ms": milliseconds, "verified": true}),
        )?;
    } else {
        print(format_args!(
            "{engine}: {bytes} bytes in {milliseconds:.2} ms, {rate:.2} GB/s, path {path} over {transport}, every byte verified"
        ))?;
    }
    leave(&client.exchange).await;
    Ok(())
}

impl<P: Home> Client<P> {
    async fn connect(args: &Pull) -> Result<Self> {
        let mut cause = "the host is down, or a firewall drops the connection";
        let inspect = async {
            let socket = probe::connect(&args.addr).await?;
            cause = "the port is open, so the server is frozen, or no exchange";
            probe::inspect_over(socket).await
        };
        let answer = within(args.timeout, async { Ok(inspect.await) }).await;
        let identity =
            answer.unwrap_or_else(|late| Err(Error::new(late.kind(), format!("{late}: {cause}"))));
        let identity = identity.map_err(|error| error.with_peer(&args.addr))?;
        let catalog = Catalog::of(&identity)?;
        let available = catalog.data_blocks().len();
        let batch = match args.blocks.map(|blocks| blocks as usize) {
            Some(blocks) if blocks > available => {
                let text = format!("cannot pull {blocks} blocks: the server has {available}");
                return Err(Error::new(ErrorKind::OutOfRange, text));
            }
            Some(blocks) => blocks,
            None => (BATCH_BYTES / catalog.block_bytes).clamp(1, available),
        };
        let batch = batch.min(MAX_TRANSFER_BLOCKS);
        // Twice the room, so that the destination is scattered too.
        let pool = P::pool(identity.shape().layout(available.min(2 * batch)))?;
        let name = format!("pull-{:016x}", fastrand::u64(..));
        let exchange = Exchange::builder(name, identity.shape().clone())
            .timeout(args.timeout)
            .build(args.engine.engine(args.path), &pool)
            .await?;
        let server = exchange.connect(&args.addr).await?;
        if server.identity().is_some_and(|now| now != identity) {
            let text = "the server was replaced during the handshake";
            return Err(Error::new(ErrorKind::Stale, text).with_peer(&args.addr));
        }
        Ok(Self {
            exchange,
            addr: args.addr.clone(),
            server,
            catalog,
            batch,
        })
    }

    /// Returns the bytes of one repeat and the median of their times.
    async fn measure(&self, args: &Pull, mut output: Option<Output>) -> Result<(usize, Duration)> {
        let (catalog, checksums) = (self.catalog, self.checksums().await?);
        let bytes = args.blocks.map_or(catalog.bytes, |blocks| {
            blocks as usize * catalog.block_bytes
        });
        let progress = progress_bar((bytes as u64).saturating_mul(args.repeat.into()));
        let (mut times, mut block) = (Vec::new(), vec![0; catalog.block_bytes]);
        for _ in 0..args.repeat {
            let sources = match args.blocks {
                Some(count) => draw(catalog.data_blocks(), count as usize),
                None => catalog.data_blocks().collect(),
            };
            let mut time = Duration::ZERO;
            for ids in sources.chunks(self.batch) {
                let (blocks, elapsed) = self.fetch(ids).await?;
                time += elapsed;
                for (index, &id) in ids.iter().enumerate() {
                    blocks.read(index * block.len(), &mut block)?;
                    if !checksums[id as usize * CHECKSUM_BYTES..].starts_with(&checksum(id, &block))
                    {
                        let text = format!("block {id} does not match the server's checksum");
                        return Err(Error::new(ErrorKind::Mismatch, text));
                    }
                    if let Some(output) = output.as_mut().filter(|_| times.is_empty()) {
                        output.write(&block[..catalog.bytes_in(id)])?;
                    }
                    // Heartbeats and signals share this thread, and a slow disk would starve them.
                    tokio::task::coop::consume_budget().await;
                }
                progress.inc((ids.len() * block.len()) as u64);
            }
            times.push(time);
        }
        output.map_or(Ok(()), Output::finish)?;
        times.sort_unstable();
        let median = (times[times.len() / 2] + times[(times.len() - 1) / 2]) / 2;
        Ok((bytes, median))
    }

    async fn checksums(&self) -> Result<Vec<u8>> {
        let mut checksums = Vec::new();
        for ids in Vec::from_iter(self.catalog.checksum_blocks()).chunks(self.batch) {
            checksums.extend(self.fetch(ids).await?.0.to_vec());
        }
        Ok(checksums)
    }

    /// Pulls `ids` into random blocks, cleared first, and times only the pull.
    async fn fetch(&self, ids: &[u32]) -> Result<(Lease<Exposed>, Duration)> {
        let pool = self.exchange.pool();
        let blocks = pool.lease(&draw(0..pool.layout().blocks() as u32, ids.len()))?;
        let blocks = P::clear(blocks).await?;
        let started = Instant::now();
        let pull = self.exchange.pull([&self.server], KEY, blocks);
        let blocks = pull.blocks(ids).partial().await;
        let blocks = blocks.map_err(|failure| Error::from(failure).with_peer(&self.addr))?;
        let elapsed = started.elapsed();
        Ok((P::on_host(blocks).await?, elapsed))
    }
}

/// `count` distinct ids in random order.
fn draw(ids: Range<u32>, count: usize) -> Vec<u32> {
    let mut drawn = fastrand::choose_multiple(ids, count);
    fastrand::shuffle(&mut drawn);
    drawn
}

/// It draws only on a terminal.
fn progress_bar(bytes: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes}");
    ProgressBar::new(bytes)
        .with_style(style.expect("the template is valid"))
        .with_finish(ProgressFinish::AndClear)
}
