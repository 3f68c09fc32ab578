//! The client's side of both kinds of exchange.

use std::net::SocketAddr;
use std::time::Duration;

use memory::{Error, ErrorKind, Result};
use socket2::SockRef;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::etcd::Etcd;
use super::request::{DirectoryRequest, broken, connect};
use crate::format::envelope::Metadata;
use crate::format::metadata::{Command, MAX_BYTES};
use crate::format::serdes::RawMetadata;

/// Somewhere that metadata is fetched from and published to: an agent's listener, or etcd.
///
/// It carries any bytes up to 16 MiB, or in etcd as many as that takes: 1.5 MiB by default.
/// For a plain NIXL agent those are
/// [`raw_metadata`](crate::Agent::raw_metadata), and what is fetched goes to the unsafe
/// [`connect_raw`](crate::Agent::connect_raw). Agents of this crate exchange their checked
/// [`Metadata`](crate::Metadata) and need no `unsafe`.
#[derive(Clone, Debug)]
pub struct Directory {
    server: Server,
    namespace: String,
    label: String,
}

#[derive(Clone, Debug)]
enum Server {
    Listener(SocketAddr),
    Etcd(Vec<SocketAddr>),
}

impl Directory {
    /// The metadata listener of one agent: NIXL's own, or a
    /// [`MetadataListener`](crate::MetadataListener).
    #[doc(
        alias = "nixl_capi_opt_args_set_ip_addr",
        alias = "nixl_capi_opt_args_set_port"
    )]
    pub fn listener(server: SocketAddr) -> Self {
        Self::new(Server::Listener(server))
    }

    /// An etcd of version 3.4 or later, with its JSON gateway on, as it is by default. Like NIXL,
    /// this uses neither TLS nor a password.
    pub fn etcd(server: SocketAddr) -> Self {
        Self::etcd_cluster([server])
    }

    /// Like [`etcd`](Self::etcd), for several members of one cluster. Each request goes to the
    /// first that answers.
    #[doc(alias = "NIXL_ETCD_ENDPOINTS")]
    pub fn etcd_cluster(members: impl IntoIterator<Item = SocketAddr>) -> Self {
        Self::new(Server::Etcd(Vec::from_iter(members)))
    }

    fn new(server: Server) -> Self {
        Self {
            server,
            namespace: "/nixl/agents/".into(),
            label: "metadata".into(),
        }
    }

    /// In etcd, the prefix of the keys, which for NIXL is `NIXL_ETCD_NAMESPACE`. The default is NIXL's.
    #[must_use]
    pub fn namespace(mut self, namespace: impl Into<String>) -> Self {
        self.namespace = namespace.into();
        self
    }

    /// In etcd, the label of an agent's partial metadata. The default is that of the full. Nothing
    /// is published under one that is empty or has a slash.
    #[must_use]
    pub fn label(mut self, label: impl Into<String>) -> Self {
        self.label = label.into();
        self
    }

    /// The metadata of the agent `name`. From etcd this waits until it has been published, also
    /// across a restart of etcd. Metadata of another agent, NIXL's or this crate's, is a `Mismatch`.
    #[doc(alias = "nixl_capi_fetch_remote_md")]
    pub fn fetch(&self, name: &str) -> DirectoryRequest<Vec<u8>> {
        self.start(name, async |this, name| {
            let metadata = match &this.server {
                Server::Listener(server) => ask(*server, None).await?,
                Server::Etcd(members) => this.open(members, &name).fetch(&this.label).await?,
            };
            let owner = Metadata::from_bytes(&metadata)
                .map(|metadata| metadata.name().to_owned())
                .or_else(|_| RawMetadata::parse(&metadata).map(|blob| blob.name));
            match owner {
                Ok(owner) if owner != name => Err(Error::new(
                    ErrorKind::Mismatch,
                    format!("the metadata is of {owner:?}, not {name:?}"),
                )),
                _ => Ok(metadata),
            }
        })
    }

    /// Publishes `metadata` as that of the agent `name`, and resolves once the server has taken it.
    #[doc(
        alias = "nixl_capi_send_local_md",
        alias = "nixl_capi_send_local_partial_md"
    )]
    pub fn publish(&self, name: &str, metadata: impl Into<Vec<u8>>) -> DirectoryRequest<()> {
        let metadata = metadata.into();
        self.start(name, async move |this, name| {
            if metadata.is_empty() || metadata.len() > MAX_BYTES {
                let text = "metadata has 1 byte to 16 MiB";
                return Err(Error::new(ErrorKind::InvalidInput, text));
            }
            match &this.server {
                Server::Listener(server) => tell(*server, Command::Load(&metadata)).await,
                Server::Etcd(members) => {
                    let mut etcd = this.open(members, &name);
                    etcd.publish(&this.label, &metadata).await
                }
            }
        })
    }

    /// Takes back all that was published for `name`. Plain NIXL agents then forget that agent,
    /// whatever they have in flight to it.
    #[doc(alias = "nixl_capi_invalidate_local_md")]
    pub fn withdraw(&self, name: &str) -> DirectoryRequest<()> {
        self.start(name, async |this, name| match &this.server {
            Server::Listener(server) => tell(*server, Command::Invalidate(&name)).await,
            Server::Etcd(members) => this.open(members, &name).withdraw().await,
        })
    }

    fn start<T: Send + 'static, F: Future<Output = Result<T>> + Send + 'static>(
        &self,
        name: &str,
        work: impl FnOnce(Self, String) -> F,
    ) -> DirectoryRequest<T> {
        let server = match &self.server {
            Server::Listener(server) => server.to_string(),
            Server::Etcd(members) => {
                Vec::from_iter(members.iter().map(|member| member.to_string())).join(", ")
            }
        };
        DirectoryRequest::start(server, work(self.clone(), name.to_owned()))
    }

    fn open(&self, members: &[SocketAddr], name: &str) -> Etcd {
        Etcd {
            members: members.to_vec(),
            marker: format!("{}/{name}/", self.namespace),
        }
    }
}

/// A listener answers only a request for its metadata, so that is what confirms `command`.
async fn tell(server: SocketAddr, command: Command<'_>) -> Result<()> {
    command.check()?;
    ask(server, Some(command)).await.map(drop)
}

/// Sends `first`, and fetches the listener's metadata.
async fn ask(server: SocketAddr, first: Option<Command<'_>>) -> Result<Vec<u8>> {
    let mut stream = connect(server).await?;
    // NIXL's listener takes an orderly end for a pause, and would keep its descriptor for good.
    let reset = SockRef::from(&stream).set_linger(Some(Duration::ZERO));
    reset.map_err(broken)?;
    for command in first.into_iter().chain([Command::Send]) {
        let frame = command.to_bytes();
        stream.write_all(&frame).await.map_err(broken)?;
    }
    let mut answer = Vec::new();
    while stream.read_buf(&mut answer).await.map_err(broken)? > 0 {
        match Command::parse(&answer)? {
            Some((Command::Load(metadata), _)) => return Ok(metadata.to_vec()),
            Some(_) => {
                let text = "the listener answered out of turn";
                return Err(Error::new(ErrorKind::Malformed, text));
            }
            None => {}
        }
    }
    let text = "the listener hung up without an answer";
    Err(Error::new(ErrorKind::PeerLost, text))
}
