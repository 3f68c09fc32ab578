//! The client's side of both kinds of exchange.

use std::net::SocketAddr;
use std::thread;

use memory::{Error, ErrorKind, Result};

use super::request::{Deadline, DirectoryRequest, SLICE};
use crate::format::exchange::{Command, MAX_BYTES, etcd_request, etcd_value};
use crate::format::serdes::Blob;

/// Somewhere that metadata is fetched from and published to: an agent's listener, or etcd.
///
/// It carries any bytes up to 16 MiB. For a plain NIXL agent those are
/// [`raw_metadata`](crate::Agent::raw_metadata), and what is fetched goes to the unsafe
/// [`connect_raw`](crate::Agent::connect_raw). Agents of this crate exchange their checked
/// [`Metadata`](crate::Metadata) and need no `unsafe`.
#[derive(Clone, Debug)]
pub struct Directory {
    server: SocketAddr,
    is_etcd: bool,
    namespace: String,
    label: String,
}

impl Directory {
    /// The metadata listener of one agent: NIXL's own, or a
    /// [`MetadataListener`](crate::MetadataListener).
    #[doc(
        alias = "nixl_capi_opt_args_set_ip_addr",
        alias = "nixl_capi_opt_args_set_port"
    )]
    pub fn listener(server: SocketAddr) -> Self {
        Self {
            server,
            is_etcd: false,
            namespace: "/nixl/agents/".into(),
            label: "metadata".into(),
        }
    }

    /// An etcd of version 3.4 or later, with its JSON gateway on, as it is by default. Like NIXL,
    /// this uses neither TLS nor a password.
    pub fn etcd(server: SocketAddr) -> Self {
        Self {
            is_etcd: true,
            ..Self::listener(server)
        }
    }

    /// In etcd, the prefix of the keys, which for NIXL is `NIXL_ETCD_NAMESPACE`. The default is NIXL's.
    #[must_use]
    pub fn namespace(mut self, namespace: impl Into<String>) -> Self {
        self.namespace = namespace.into();
        self
    }

    /// In etcd, the label of an agent's partial metadata. The default is that of the full.
    #[must_use]
    pub fn label(mut self, label: impl Into<String>) -> Self {
        self.label = label.into();
        self
    }

    /// The metadata of the agent `name`. From etcd this waits until it has been published. NIXL
    /// metadata of another agent is a `Mismatch`.
    #[doc(alias = "nixl_capi_fetch_remote_md")]
    pub fn fetch(&self, name: &str) -> DirectoryRequest<Vec<u8>> {
        self.start(name, |this, name, deadline| {
            let metadata = loop {
                if !this.is_etcd {
                    break this.ask(deadline, None)?;
                }
                match this.call(deadline, "range", &[("key", &this.key(name, &this.label))])? {
                    Some(metadata) => break metadata,
                    None => thread::sleep((5 * SLICE).min(deadline.left()?)),
                }
            };
            match Blob::parse(&metadata) {
                Ok(blob) if blob.name != name => Err(Error::new(
                    ErrorKind::Mismatch,
                    format!("the metadata is of {}, not {name}", blob.name),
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
            if !this.is_etcd {
                return this.ask(deadline, Some(Command::Load(&metadata))).map(drop);
            }
            // NIXL watches this key, and forgets the agent when it goes.
            this.call(deadline, "put", &[("key", &this.key(name, ""))])?;
            this.call(
                deadline,
                "put",
                &[("key", &this.key(name, &this.label)), ("value", &metadata)],
            )
            .map(drop)
        })
    }

    /// Takes back all that was published for `name`. Plain NIXL agents then forget that agent,
    /// whatever they have in flight to it.
    #[doc(alias = "nixl_capi_invalidate_local_md")]
    pub fn withdraw(&self, name: &str) -> DirectoryRequest<()> {
        self.start(name, |this, name, deadline| {
            if !this.is_etcd {
                return this
                    .ask(deadline, Some(Command::Invalidate(name)))
                    .map(drop);
            }
            // A range's end is excluded, and `0` is the byte after `/`.
            let end = format!("{}/{name}0", this.namespace);
            this.call(
                deadline,
                "deleterange",
                &[("key", &this.key(name, "")), ("range_end", end.as_bytes())],
            )
            .map(drop)
        })
    }

    fn start<T: Send + 'static>(
        &self,
        name: &str,
        work: impl FnOnce(&Self, &str, &Deadline) -> Result<T> + Send + 'static,
    ) -> DirectoryRequest<T> {
        let (this, name) = (self.clone(), name.to_owned());
        DirectoryRequest::start(self.server, move |deadline| work(&this, &name, deadline))
    }

    /// Fetches a listener's metadata. It answers nothing else, so that also confirms `first`.
    fn ask(&self, deadline: &Deadline, first: Option<Command<'_>>) -> Result<Vec<u8>> {
        let mut socket = deadline.connect(self.server)?;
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

    fn call(
        &self,
        deadline: &Deadline,
        method: &str,
        fields: &[(&str, &[u8])],
    ) -> Result<Option<Vec<u8>>> {
        let mut socket = deadline.connect(self.server)?;
        socket.send(&etcd_request(method, fields))?;
        let mut answer = Vec::new();
        while socket.receive(&mut answer)? {}
        etcd_value(&answer)
    }

    fn key(&self, name: &str, label: &str) -> Vec<u8> {
        format!("{}/{name}/{label}", self.namespace).into_bytes()
    }
}
