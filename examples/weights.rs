//! Serves a safetensors file from its map to any number of replicas, which load tensors by name.
//!
//!     cargo run --example weights serve 127.0.0.1:7000 model.safetensors
//!     cargo run --example weights load 127.0.0.1:7000 model.norm.weight model.embed_tokens.weight

use std::error::Error;
use std::fs::File;
use std::time::Duration;

use bytes::Bytes;
use ucx::{Access, Context, Descriptor, Endpoint, Exposed, Pool, RangeList, Worker};

/// The id of the message that carries the descriptor.
const DESCRIPTOR: u16 = 0;
const LIMIT: Duration = Duration::from_secs(60);

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let worker = Context::new()?.worker().build()?;
    match &arguments[..] {
        [role, addr, file] if role == "serve" => serve(&worker, addr, &File::open(file)?).await,
        [role, addr, names @ ..] if role == "load" => {
            let server = worker.connect(addr.parse()?).await?;
            for (name, tensor) in names.iter().zip(load(&server, names).await?) {
                let sum: u64 = tensor.iter().map(|&byte| u64::from(byte)).sum();
                println!("{name}: {} bytes that add up to {sum}", tensor.len());
            }
            Ok(())
        }
        _ => Err("usage: weights serve ADDR FILE | weights load ADDR NAME...".into()),
    }
}

async fn serve(worker: &Worker, addr: &str, file: &File) -> Result<(), Box<dyn Error>> {
    // SAFETY: nothing changes the file while it is served.
    let map = Bytes::from_owner(unsafe { memmap2::Mmap::map(file) }?);
    let pool = Pool::<Exposed>::from_tensors(vec![map])?;
    let export = worker.register(&pool)?.export(Access::Read)?;
    let listener = worker.listen(addr.parse()?)?;
    println!("listening on {}", listener.local_addr());
    loop {
        let (incoming, descriptor) = (listener.accept().await?, export.descriptor().to_bytes());
        tokio::spawn(async move {
            let replica = incoming.accept().await?;
            replica.send(DESCRIPTOR, descriptor).await?;
            Ok::<_, ucx::Error>(replica.lost().await)
        });
    }
}

/// Reads the file's own header, and then all the tensors in one transfer, each into its own allocation.
async fn load(server: &Endpoint, names: &[String]) -> Result<Vec<Vec<u8>>, Box<dyn Error>> {
    let descriptor = server.receive(DESCRIPTOR).timeout(LIMIT).await?;
    let file = server
        .import(&Descriptor::from_bytes(descriptor.data())?)
        .timeout(LIMIT)
        .await?;
    let len = server
        .get(vec![0; 8], file.slice(0..8)?)
        .timeout(LIMIT)
        .await?;
    let data = usize::from_le_bytes(len[..].try_into()?).saturating_add(8);
    let header = file.slice(8..data)?;
    let header = server
        .get(vec![0; header.len()], header)
        .timeout(LIMIT)
        .await?;
    let header: serde_json::Value = serde_json::from_slice(&header)?;

    let (mut tensors, mut list, mut at) = (Vec::new(), RangeList::new(), 0);
    for name in names {
        let offsets = serde_json::from_value::<[usize; 2]>(header[name]["data_offsets"].clone());
        let offsets = offsets.map_err(|_| format!("the file has no tensor {name:?}"))?;
        let [start, end] = offsets.map(|offset| offset.saturating_add(data));
        let len = file.slice(start..end)?.len();
        tensors.push(vec![0; len]);
        list.push((0, at..at + len), (&file, start..end));
        at += len;
    }
    let pool: Pool = Pool::from_tensors(tensors)?;
    server
        .get_ranges(vec![pool.lease_all()?], &list)
        .timeout(LIMIT)
        .await?;
    Ok(pool.reclaim().await?)
}
