//! An owner in another process, and the pieces that many tests use.

use std::net::SocketAddr;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{env, thread};

use support::{Channel, Env, PATIENCE, Peer, pattern};
pub use support::{any_port, transport};
use ucx::*;

pub const BLOCK: usize = 32 << 10;
pub const SEED: u64 = 1;
pub const PATHS: [Path; 3] = [Path::Direct, Path::Native, Path::Served];
pub const TCP_PATHS: [Path; 2] = [Path::Native, Path::Served];
pub const LINKS: [Link; 2] = [Link::Socket, Link::Address];
/// The owner returns each message with this id.
pub const ECHO: u16 = 1;
/// A deadline that is meant to pass.
pub const BRIEF: Duration = Duration::from_millis(100);
/// An owner with a pool of 64 MiB, more than the sockets hold.
pub const LARGE: Env = &[("BLOCKS", "2048")];
/// Freed memory is overwritten, so that a use of it inside UCX crashes.
pub const PERTURB: Env = &[(
    "GLIBC_TUNABLES",
    "glibc.malloc.perturb=165:glibc.malloc.tcache_count=0",
)];
pub const LARGE_BYTES: usize = 2048 * BLOCK;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Link {
    Socket,
    Address,
}

/// The automatic path to memory that cannot be mapped.
pub fn network_path() -> Path {
    if support::on_verbs() {
        Path::Native
    } else {
        Path::Served
    }
}

/// The paths that a frozen owner holds up. An RDMA card would serve the native one by itself.
pub fn stalling_paths() -> &'static [Path] {
    &TCP_PATHS[usize::from(support::on_verbs())..]
}

pub fn context_builder() -> ContextBuilder {
    // SAFETY: the tests that kill a peer on an emulated path allow for the abort.
    unsafe { Context::builder().allow_unguarded() }.devices([support::devices()])
}

pub fn context() -> Context {
    context_builder().build().unwrap()
}

/// A loaded machine must not look like a frozen peer.
pub fn builder() -> WorkerBuilder {
    context()
        .worker()
        .heartbeat(Duration::from_secs(1), PATIENCE)
}

pub fn worker() -> Worker {
    builder().build().unwrap()
}

/// Every path over every kind of link.
pub fn cases(paths: &[Path]) -> impl Iterator<Item = (Link, Path)> {
    let all = LINKS
        .into_iter()
        .flat_map(move |link| paths.iter().map(move |&path| (link, path)));
    all.inspect(|case| println!("case {case:?}"))
}

/// The two ends of a connection between two workers of this process.
pub fn pair(client: &Worker, server: &Worker) -> (Endpoint, Endpoint) {
    let listener = server.listen(any_port()).unwrap();
    let connect = client.connect(listener.local_addr());
    let accepted = listener.accept().timeout(PATIENCE).wait().unwrap().accept();
    (connect.wait().unwrap(), accepted.wait().unwrap())
}

/// Like [`pair`], where each side takes the other for a plain UCX program.
pub fn plain_pair(client: &Worker, server: &Worker) -> (Endpoint, Endpoint) {
    let listener = server.listen(any_port()).unwrap();
    let connect = client.connect_plain(listener.local_addr());
    let incoming = listener.accept().timeout(PATIENCE).wait().unwrap();
    let accepted = incoming.accept_plain();
    (connect.wait().unwrap(), accepted.wait().unwrap())
}

#[track_caller]
pub fn kind<T, E: Into<Error>>(result: Result<T, E>) -> ErrorKind {
    match result {
        Ok(_) => panic!("it succeeded"),
        Err(error) => error.into().kind(),
    }
}

/// How to reach an owner and its export.
pub struct Contact {
    pub socket: SocketAddr,
    pub address: Address,
    pub descriptor: Descriptor,
}

impl Contact {
    pub fn send(&self, send: impl Fn(Vec<u8>)) {
        send(self.socket.to_string().into_bytes());
        send(self.address.to_bytes());
        send(self.descriptor.to_bytes());
    }

    pub fn receive(receive: impl Fn() -> Vec<u8>) -> Self {
        Self {
            socket: String::from_utf8(receive()).unwrap().parse().unwrap(),
            address: Address::from_bytes(&receive()).unwrap(),
            descriptor: Descriptor::from_bytes(&receive()).unwrap(),
        }
    }

    pub fn connect(&self, worker: &Worker, link: Link) -> Endpoint {
        match link {
            Link::Socket => worker.connect(self.socket),
            Link::Address => worker.connect_to(&self.address),
        }
        .wait()
        .unwrap()
    }

    pub fn open(&self, worker: &Worker, link: Link, path: Path) -> (Endpoint, RemoteKey) {
        let endpoint = self.connect(worker, link);
        let remote = endpoint.import(&self.descriptor).path(path).wait().unwrap();
        (endpoint, remote)
    }
}

/// A worker that exports a pool filled from [`SEED`], accepts every peer and echoes messages.
pub struct Server {
    pub worker: Worker,
    pub pool: Registration<Exposed>,
    pub export: Export,
    pub contact: Contact,
}

impl Server {
    pub fn new(worker: Worker, layout: Layout) -> Self {
        let pool = worker.register(&Pool::exposed(layout).unwrap()).unwrap();
        let mut all = pool.lease_all().unwrap();
        all.write(0, &pattern::bytes(SEED, all.len())).unwrap();
        let export = pool.export(Access::ReadWrite).unwrap();
        let listener = worker.listen(any_port()).unwrap();
        let contact = Contact {
            socket: listener.local_addr(),
            address: worker.address().unwrap(),
            descriptor: export.descriptor().clone(),
        };
        thread::spawn(move || {
            while let Ok(incoming) = listener.accept().wait() {
                let accept = incoming.accept();
                thread::spawn(|| accept.wait().map(|endpoint| endpoint.lost().wait()));
            }
        });
        let echo = worker.clone();
        thread::spawn(move || {
            loop {
                match echo.receive(ECHO).wait() {
                    Ok(message) => {
                        let header = message.header().to_vec();
                        if let Some(sender) = message.sender() {
                            drop(sender.send_with_header(ECHO, &header, message.into_vec()));
                        }
                    }
                    Err(error) if error.kind() == ErrorKind::Closed => return,
                    Err(_) => {}
                }
            }
        });
        Self {
            worker,
            pool,
            export,
            contact,
        }
    }

    pub fn bytes(&self) -> Vec<u8> {
        self.pool.lease_all().unwrap().to_vec()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.worker.shutdown(Duration::from_secs(1)).wait();
    }
}

/// A [`Server`] in another process.
pub struct Owner {
    pub process: Peer,
    pub contact: Contact,
}

impl Owner {
    pub fn start(env: Env) -> Self {
        let process = support::peer("owner", env, own);
        let contact = Contact::receive(|| process.recv());
        Self { process, contact }
    }

    pub fn ask(&self, command: &str) -> Vec<u8> {
        self.process.send(command);
        self.process.recv()
    }

    /// Checks that the owner still works, and exits cleanly.
    pub fn finish(mut self) {
        self.process.send("exit");
        self.process.join();
    }
}

fn own(parent: Channel) {
    let blocks = env::var("BLOCKS").map_or(256, |blocks| blocks.parse().unwrap());
    let layout = match env::var_os("LAYERED") {
        Some(_) => layered(),
        None => Layout::paged(blocks, BLOCK),
    };
    let server = Server::new(worker(), layout);
    server.contact.send(|bytes| parent.send(bytes));
    loop {
        match parent.recv_timeout(PATIENCE * 3).unwrap().as_slice() {
            b"bytes" => parent.send(server.bytes()),
            b"holders" => parent.send([server.export.holders() as u8]),
            b"revoke" => {
                server.export.revoke().timeout(PATIENCE).wait().unwrap();
                parent.send("revoked");
            }
            _ => return,
        }
    }
}

/// Three layers of keys and values.
pub fn layered() -> Layout {
    Layout::paged(64, 4096).with_parts(2).with_regions(3)
}

/// Foreign memory that keeps what it held when it was freed.
pub struct Witness {
    bytes: Vec<u8>,
    freed: Freed,
}

#[derive(Clone, Default)]
pub struct Freed(Arc<Mutex<Option<Vec<u8>>>>);

// SAFETY: the vector owns its elements.
unsafe impl Memory for Witness {
    fn bytes(&mut self) -> NonNull<[u8]> {
        NonNull::from(&mut self.bytes[..])
    }
}

impl Drop for Witness {
    fn drop(&mut self) {
        // A copy, so that the sanitizer sees any later access to the original.
        *self.freed.0.lock().unwrap() = Some(self.bytes.clone());
    }
}

impl Freed {
    pub fn pool<V: Visibility>(len: usize) -> (Pool<V>, Self) {
        let freed = Self::default();
        let witness = Witness {
            bytes: vec![0; len],
            freed: freed.clone(),
        };
        let pool = Pool::from_memory(Layout::paged(len / BLOCK, BLOCK), vec![witness]);
        (pool.unwrap(), freed)
    }

    pub fn has_happened(&self) -> bool {
        self.0.lock().unwrap().is_some()
    }

    /// Waits for the memory to be freed, and returns what it held then.
    #[track_caller]
    pub fn contents(&self) -> Vec<u8> {
        support::eventually("the memory is freed", || self.has_happened());
        self.0.lock().unwrap().take().unwrap()
    }
}

/// Returns once the worker's driver has run its periodic timers and taken several more turns, so
/// it has done whatever it would do with no news from a peer. Only a turn makes a deadline pass,
/// and `BRIEF` is the timers' longest period.
#[track_caller]
pub fn catch_up(worker: &Worker) {
    for limit in [BRIEF].into_iter().chain([BRIEF / 100; 8]) {
        let unsent = worker.receive(Message::MAX_ID).timeout(limit);
        assert_eq!(kind(unsent.wait()), ErrorKind::TimedOut);
    }
}
