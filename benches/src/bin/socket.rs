//! The floor for TCP: the same blocks over one blocking socket, with no library and no copy but the
//! kernel's. The initiator sends the ids, and each side moves 1,024 blocks in a call.

use std::io::{IoSlice, IoSliceMut, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::slice;
use std::time::Instant;

use memory::{Pool, Visibility};
use xferguard_benches::Result;
use xferguard_benches::data::Draw;
use xferguard_benches::side::Side;

fn main() -> Result {
    let side = Side::new()?;
    match side.is_owner() {
        true => serve(&side),
        false => pull(&side),
    }
}

fn block<V: Visibility>(pool: &Pool<V>, id: u32) -> (*mut u8, usize) {
    assert!((id as usize) < pool.layout().blocks());
    let region = pool.as_raw().next().expect("a pool has a region");
    let size = pool.layout().block_bytes();
    let start = region.as_ptr().cast::<u8>();
    (start.wrapping_add(id as usize * size), size)
}

fn serve(side: &Side) -> Result {
    let pool = Draw::new(side)?.source()?;
    let listener = TcpListener::bind("127.0.0.1:0")?;
    side.send(listener.local_addr()?.to_string().as_bytes())?;
    let (mut socket, _) = listener.accept()?;
    socket.set_nodelay(true)?;
    let mut ids = vec![[0; 4]; side.number("count")?];
    for _ in 0..side.number("samples")? {
        socket.read_exact(ids.as_flattened_mut())?;
        let blocks = ids.iter().map(|&id| block(&pool, u32::from_ne_bytes(id)));
        // SAFETY: the blocks are inside the pool, which nothing writes.
        let blocks = blocks.map(|(start, len)| unsafe { slice::from_raw_parts(start, len) });
        let mut rest = &mut blocks.map(IoSlice::new).collect::<Vec<_>>()[..];
        while !rest.is_empty() {
            let sent = socket.write_vectored(rest)?;
            IoSlice::advance_slices(&mut rest, sent);
        }
    }
    Ok(())
}

fn pull(side: &Side) -> Result {
    let mut draw = Draw::new(side)?;
    let pool = draw.destination()?;
    let mut socket = TcpStream::connect(String::from_utf8(side.receive()?)?)?;
    socket.set_nodelay(true)?;
    for _ in 0..side.number("samples")? {
        draw.next(&pool)?;
        let start = Instant::now();
        let ids: Vec<_> = draw.from().iter().map(|id| id.to_ne_bytes()).collect();
        socket.write_all(ids.as_flattened())?;
        let blocks = draw.to().iter().map(|&id| block(&pool, id));
        // SAFETY: the blocks are inside the pool, none is drawn twice, and no lease is held.
        let blocks = blocks.map(|(start, len)| unsafe { slice::from_raw_parts_mut(start, len) });
        let mut rest = &mut blocks.map(IoSliceMut::new).collect::<Vec<_>>()[..];
        while !rest.is_empty() {
            match socket.read_vectored(rest)? {
                0 => return Err("the owner has gone".into()),
                received => IoSliceMut::advance_slices(&mut rest, received),
            }
        }
        println!("{}", start.elapsed().as_secs_f64() * 1e3);
        draw.check(&pool)?;
    }
    Ok(())
}
