//! The client's side of both kinds of exchange.

use std::net::SocketAddr;

use memory::{Error, ErrorKind, Result};

use super::etcd::Etcd;
use super::request::{Deadline, DirectoryRequest};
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
        self.start(name, |this, name, deadline| {
            let metadata = match &this.server {
                Server::Listener(server) => ask(*server, deadline, None)?,
                Server::Etcd(members) => this.open(members, name, deadline).fetch(&this.label)?,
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
        self.start(name, move |this, name, deadline| {
            if metadata.is_empty() || metadata.len() > MAX_BYTES {
                return Err(Error::new(
                    ErrorKind::InvalidInput,
                    "metadata has 1 byte to 16 MiB",
                ));
            }
            match &this.server {
                Server::Listener(server) => {
                    ask(*server, deadline, Some(Command::Load(&metadata))).map(drop)
                }
                Server::Etcd(members) => this
                    .open(members, name, deadline)
                    .publish(&this.label, &metadata),
            }
        })
    }

    /// Takes back all that was published for `name`. Plain NIXL agents then forget that agent,
    /// whatever they have in flight to it.
    #[doc(alias = "nixl_capi_invalidate_local_md")]
    pub fn withdraw(&self, name: &str) -> DirectoryRequest<()> {
        self.start(name, |this, name, deadline| match &this.server {
            Server::Listener(server) => {
                ask(*server, deadline, Some(Command::Invalidate(name))).map(drop)
            }
            Server::Etcd(members) => this.open(members, name, deadline).withdraw(),
        })
    }

    fn start<T: Send + 'static>(
        &self,
        name: &str,
        work: impl FnOnce(&Self, &str, &Deadline) -> Result<T> + Send + 'static,
    ) -> DirectoryRequest<T> {
        let (this, name) = (self.clone(), name.to_owned());
        let server = match &self.server {
            Server::Listener(server) => server.to_string(),
            Server::Etcd(members) => {
                Vec::from_iter(members.iter().map(|member| member.to_string())).join(", ")
            }
        };
        DirectoryRequest::start(server, move |deadline| work(&this, &name, deadline))
    }

    fn open<'a>(&self, members: &[SocketAddr], name: &str, deadline: &'a Deadline) -> Etcd<'a> {
        Etcd {
            members: members.to_vec(),
            marker: format!("{}/{name}/", self.namespace),
            deadline,
        }
    }
}

/// Fetches a listener's metadata. It answers nothing else, so that also confirms `first`.
fn ask(server: SocketAddr, deadline: &Deadline, first: Option<Command<'_>>) -> Result<Vec<u8>> {
    first.iter().try_for_each(Command::check)?;
    let mut socket = deadline.connect(server)?;
    socket.reset_on_close()?;
    for command in first.into_iter().chain([Command::Send]) {
        socket.send(&command.to_bytes())?;
    }
    let mut answer = Vec::new();
    while socket.receive(&mut answer)? {
        match Command::parse(&answer)? {
            Some((Command::Load(metadata), _)) => return Ok(metadata.to_vec()),
            Some(_) => {
                return Err(Error::new(
                    ErrorKind::Malformed,
                    "the listener answered out of turn",
                ));
            }
            None => {}
        }
    }
    Err(Error::new(
        ErrorKind::PeerLost,
        "the listener hung up without an answer",
    ))
}
