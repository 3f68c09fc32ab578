//! Metadata in etcd, under NIXL's keys.
//!
//! An agent has a key `namespace/name/` that marks it as present, and a key for each label after
//! that. Names may have slashes, so one agent's keys can lie among another's.

use std::net::SocketAddr;
use std::time::Duration;

use memory::{Error, ErrorKind, Result};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{sleep, timeout};

use super::request::{broken, connect};
use crate::format::metadata::{EtcdEntry, MAX_BYTES, etcd_entries, etcd_request};

/// How long a member has to answer before the next is asked. It doubles with each round.
const FIRST_PATIENCE: Duration = Duration::from_secs(1);
/// How often a fetch asks for a key that is not there yet.
const FETCH_INTERVAL: Duration = Duration::from_millis(100);

/// One exchange with a cluster about one agent.
pub(super) struct Etcd {
    /// The member that answered last is the first.
    pub(super) members: Vec<SocketAddr>,
    pub(super) marker: String,
}

impl Etcd {
    /// Waits for the value. An address that has never answered is likely to be wrong, and fails at
    /// once. An etcd that has answered may be restarting, and is waited for.
    pub(super) async fn fetch(&mut self, label: &str) -> Result<Vec<u8>> {
        let key = format!("{}{label}", self.marker);
        let fields = [("key", key.as_bytes())];
        let mut entries = self.range(&fields).await?;
        loop {
            if let Some(entry) = entries.pop().filter(|entry| !entry.value.is_empty()) {
                return Ok(entry.value);
            }
            sleep(FETCH_INTERVAL).await;
            match self.range(&fields).await {
                Ok(found) => entries = found,
                Err(error) if error.kind() == ErrorKind::LimitReached => return Err(error),
                Err(error) => tracing::debug!(%error, "waiting for etcd to come back"),
            }
        }
    }

    pub(super) async fn publish(&mut self, label: &str, metadata: &[u8]) -> Result<()> {
        if label.is_empty() || label.contains('/') {
            let text =
                format!("the label {label:?} is empty or has a slash, so its key is another's");
            return Err(Error::new(ErrorKind::InvalidInput, text));
        }
        let marker = self.marker.clone();
        // This finds a member that answers.
        self.range(&[("key", marker.as_bytes())]).await?;
        // NIXL watches the marker, and forgets the agent when it goes.
        self.call("put", &[("key", marker.as_bytes())]).await?;
        let key = format!("{marker}{label}");
        let fields = [("key", key.as_bytes()), ("value", metadata)];
        self.call("put", &fields).await.map(drop)
    }

    pub(super) async fn withdraw(&mut self) -> Result<()> {
        let marker = self.marker.clone().into_bytes();
        // A range's end is excluded, and `0` is the byte after `/`.
        let end = [&marker[..marker.len() - 1], b"0"].concat();
        let entries = self.range(&[("key", &marker), ("range_end", &end)]).await?;
        let keys = Vec::from_iter(entries.into_iter().map(|entry| entry.key));
        let is_other_marker = |key: &&Vec<u8>| key.ends_with(b"/") && **key != marker;
        let others = Vec::from_iter(keys.iter().filter(is_other_marker));
        // Keys come in order, so the marker goes last.
        for key in keys.iter().rev() {
            if !others.iter().any(|other| key.starts_with(other)) {
                self.call("deleterange", &[("key", key)]).await?;
            }
        }
        Ok(())
    }

    /// Reads from whichever member answers. Only reads go from one member to the next: a write
    /// that a frozen member took could be applied at any later time.
    async fn range(&mut self, fields: &[(&str, &[u8])]) -> Result<Vec<EtcdEntry>> {
        let mut patience = FIRST_PATIENCE;
        loop {
            let mut failure = Error::new(ErrorKind::InvalidInput, "no address of etcd was given");
            let mut is_slow = false;
            for _ in 0..self.members.len() {
                match timeout(patience, self.call("range", fields)).await {
                    Ok(Ok(entries)) => return Ok(entries),
                    Ok(Err(error)) => failure = error,
                    Err(_) => is_slow = true,
                }
                self.members.rotate_left(1);
            }
            if !is_slow {
                return Err(failure);
            }
            patience *= 2;
        }
    }

    async fn call(&self, method: &str, fields: &[(&str, &[u8])]) -> Result<Vec<EtcdEntry>> {
        let mut stream = connect(self.members[0]).await?;
        let request = etcd_request(method, fields);
        stream.write_all(&request).await.map_err(broken)?;
        let mut answer = Vec::new();
        let mut limited = stream.take(2 * MAX_BYTES as u64);
        limited.read_to_end(&mut answer).await.map_err(broken)?;
        etcd_entries(&answer)
    }
}
