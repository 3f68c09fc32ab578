use std::fs::File;
use std::io::{self, BufReader, Read};
use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use metrics_exporter_prometheus::PrometheusBuilder;
use xferguard::kv::{Exchange, Shape};
use xferguard::{Device, Error, ErrorKind, Exposed, Host, Lease, Pool, Result};

use crate::args::{MemoryName, PathName, Serve};
use crate::catalog::{CHECKSUM_BYTES, Catalog, KEY, checksum};
use crate::output::print;
use crate::place::Home;
use crate::signals;

/// How long clients get to let go of the pool when the server stops.
const PARTING: Duration = Duration::from_secs(3);

pub async fn run(args: &Serve) -> Result<()> {
    match args.memory {
        MemoryName::Host => serve::<Host>(args).await,
        MemoryName::Cuda => serve::<Device>(args).await,
    }
}

async fn serve<P: Home>(args: &Serve) -> Result<()> {
    P::check()?;
    args.metrics.map(expose_metrics).transpose()?;
    let block_bytes = args.block_size as usize;
    let (catalog, pool, blocks) = match &args.file {
        Some(path) => load_file(path, block_bytes)?,
        None => {
            let mut random = fastrand::Rng::new();
            let catalog = Catalog::new(args.blocks as usize * block_bytes, block_bytes)?;
            load(catalog, |block| {
                random.fill(block);
                Ok(())
            })?
        }
    };
    let (pool, blocks) = P::take((pool, blocks)).await?;
    let stop = signals::stop()?;
    let mut builder = Exchange::builder("serve", Shape::opaque(block_bytes)).label(catalog.label());
    if args.allow_anyone {
        builder = builder.allow_anyone();
    }
    let exchange = builder
        .listen(args.listen)
        .build(args.engine.engine(PathName::Auto), &pool)
        .await?;
    let offer = exchange
        .offer(KEY, blocks.into_shared())
        .consumers(usize::MAX)
        .lease_duration(Duration::MAX);
    let addr = exchange.local_addr().unwrap_or(args.listen);
    print(format_args!("listening on {addr}"))?;
    tokio::select! {
        ended = offer => ended?,
        () = stop => {}
    }
    match exchange.shutdown(PARTING).await {
        Err(error) if error.kind() == ErrorKind::TimedOut => {
            tracing::warn!(%error, "stopping without every client's answer")
        }
        result => result?,
    }
    Ok(())
}

fn expose_metrics(addr: SocketAddr) -> Result<()> {
    let installed = PrometheusBuilder::new().with_http_listener(addr).install();
    installed.map_err(|error| {
        let text = format!("cannot serve metrics on {addr}: {error}");
        Error::new(ErrorKind::Io, text)
    })
}

type Loaded = (Catalog, Pool<Exposed>, Lease<Exposed>);

fn load_file(path: &Path, block_bytes: usize) -> Result<Loaded> {
    let failed = |error| Error::io(format_args!("cannot read {}", path.display()), error);
    // Checked before opening, which would wait on a pipe.
    let metadata = path.metadata().map_err(failed)?;
    if !metadata.is_file() {
        return Err(failed(io::Error::other("it is not a regular file")));
    }
    let mut file = BufReader::with_capacity(1 << 20, File::open(path).map_err(failed)?);
    let catalog = Catalog::new(metadata.len() as usize, block_bytes)?;
    let loaded = load(catalog, |block| file.read_exact(block).map_err(failed))?;
    if file.read(&mut [0]).map_err(failed)? > 0 {
        return Err(failed(io::Error::other("it is longer than its size says")));
    }
    Ok(loaded)
}

fn load(catalog: Catalog, mut next: impl FnMut(&mut [u8]) -> Result<()>) -> Result<Loaded> {
    let (size, checksums) = (catalog.block_bytes, catalog.checksum_blocks());
    let pool = Pool::exposed(Shape::opaque(size).layout(checksums.end as usize))?;
    let (mut blocks, mut block) = (pool.lease_all()?, vec![0; size]);
    for id in catalog.data_blocks() {
        let (data, padding) = block.split_at_mut(catalog.bytes_in(id));
        next(data)?;
        padding.fill(0);
        blocks.write(id as usize * size, &block)?;
        let offset = checksums.start as usize * size + id as usize * CHECKSUM_BYTES;
        blocks.write(offset, &checksum(id, &block))?;
    }
    Ok((catalog, pool, blocks))
}
