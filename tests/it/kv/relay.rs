//! A relay for one control connection, which records what passes and can hold it up.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;

pub struct Relay {
    pub addr: SocketAddr,
    pub from_client: Arc<Mutex<Vec<u8>>>,
    pub from_server: Arc<Mutex<Vec<u8>>>,
    held: watch::Sender<Option<&'static [u8; 4]>>,
}

impl Relay {
    pub async fn to(server: String) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let relay = Self {
            addr: listener.local_addr().unwrap(),
            from_client: Arc::default(),
            from_server: Arc::default(),
            held: watch::Sender::default(),
        };
        let (up, down) = (relay.from_client.clone(), relay.from_server.clone());
        let held = relay.held.subscribe();
        tokio::spawn(async move {
            let client = listener.accept().await.unwrap().0.into_split();
            let data = pass_sockets(listener, server.clone());
            let server = TcpStream::connect(server).await.unwrap().into_split();
            tokio::join!(
                data,
                pass(client.0, server.1, up, held.clone()),
                pass(server.0, client.1, down, held)
            )
        });
        relay
    }

    /// Holds up envelopes with this tag, and all behind them.
    pub fn hold(&self, tag: &'static [u8; 4]) {
        self.held.send_replace(Some(tag));
    }

    pub fn release(&self) {
        self.held.send_replace(None);
    }
}

/// Where `part` begins in `bytes`.
pub fn find(bytes: &[u8], part: &[u8]) -> Option<usize> {
    bytes.windows(part.len()).position(|each| each == part)
}

/// Passes on the connections that follow, which are the engine's.
async fn pass_sockets(listener: TcpListener, server: String) {
    while let Ok((mut client, _)) = listener.accept().await {
        if let Ok(mut server) = TcpStream::connect(&server).await {
            tokio::spawn(
                async move { tokio::io::copy_bidirectional(&mut client, &mut server).await },
            );
        }
    }
}

async fn pass(
    mut from: OwnedReadHalf,
    mut to: OwnedWriteHalf,
    record: Arc<Mutex<Vec<u8>>>,
    mut held: watch::Receiver<Option<&'static [u8; 4]>>,
) -> std::io::Result<()> {
    loop {
        let envelope = read_envelope(&mut from).await?;
        record.lock().unwrap().extend(&envelope);
        _ = (held.wait_for(|tag| tag.is_none_or(|tag| *tag != envelope[4..8]))).await;
        to.write_all(&envelope).await?;
    }
}

async fn read_envelope(from: &mut OwnedReadHalf) -> std::io::Result<Vec<u8>> {
    let mut envelope = vec![0; 14];
    from.read_exact(&mut envelope).await?;
    let payload = u32::from_le_bytes(envelope[10..].try_into().unwrap());
    envelope.resize(14 + payload as usize + 4, 0);
    from.read_exact(&mut envelope[14..]).await?;
    Ok(envelope)
}

/// Passes on a handshake that makes so many `sockets` for its engines, all but the server's answer
/// on the last. It resolves when the server has sent that, to what keeps the socket open.
pub async fn stall(listener: TcpListener, server: SocketAddr, sockets: usize) -> impl Sized {
    let next = async || {
        let client = listener.accept().await.unwrap().0;
        (client, TcpStream::connect(server).await.unwrap())
    };
    for _ in 0..sockets {
        let (mut client, mut server) = next().await;
        tokio::spawn(async move { tokio::io::copy_bidirectional(&mut client, &mut server).await });
    }
    let (client, server) = next().await;
    let (mut client, mut server) = (client.into_split(), server.into_split());
    for (from, to) in [
        (&mut server.0, &mut client.1),
        (&mut client.0, &mut server.1),
    ] {
        let envelope = read_envelope(from).await.unwrap();
        to.write_all(&envelope).await.unwrap();
    }
    read_envelope(&mut server.0).await.unwrap();
    (client, server)
}
