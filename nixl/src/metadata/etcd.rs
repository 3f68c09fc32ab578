//! Metadata in etcd, under NIXL's keys.
//!
//! An agent has a key `namespace/name/` that marks it as present, and a key for each label after
//! that. Names may have slashes, so one agent's keys can lie among another's.

use std::net::SocketAddr;
use std::thread;
use std::time::Duration;

use memory::{Error, ErrorKind, Result};

use super::request::{Deadline, SLICE};
use crate::format::metadata::{EtcdEntry, etcd_entries, etcd_request};

/// How long a member has to answer before the next is asked. It doubles with each round.
const FIRST_PATIENCE: Duration = Duration::from_secs(1);

/// One exchange with a cluster about one agent.
pub(super) struct Etcd<'a> {
    /// The member that answered last is the first.
    pub(super) members: Vec<SocketAddr>,
    pub(super) marker: String,
    pub(super) deadline: &'a Deadline,
}

impl Etcd<'_> {
    /// Waits for the value. An address that has never answered is likely to be wrong, and fails at
    /// once. An etcd that has answered may be restarting, and is waited for.
    pub(super) fn fetch(&mut self, label: &str) -> Result<Vec<u8>> {
        let key = format!("{}{label}", self.marker);
        let fields = [("key", key.as_bytes())];
        let mut entries = self.range(&fields)?;
        loop {
            if let Some(entry) = entries.pop().filter(|entry| !entry.value.is_empty()) {
                return Ok(entry.value);
            }
            thread::sleep((5 * SLICE).min(self.deadline.left()?));
            match self.range(&fields) {
                Ok(found) => entries = found,
                Err(error) if error.kind() == ErrorKind::LimitReached => return Err(error),
                Err(error) => tracing::debug!(%error, "waiting for etcd to come back"),
            }
        }
    }

    pub(super) fn publish(&mut self, label: &str, metadata: &[u8]) -> Result<()> {
        if label.is_empty() || label.contains('/') {
            return Err(Error::new(
                ErrorKind::InvalidInput,
                format!("the label {label:?} is empty or has a slash, so its key is another's"),
            ));
        }
        let marker = self.marker.clone();
        // This finds a member that answers.
        self.range(&[("key", marker.as_bytes())])?;
        // NIXL watches the marker, and forgets the agent when it goes.
        self.call(self.deadline, "put", &[("key", marker.as_bytes())])?;
        let key = format!("{marker}{label}");
        let fields = [("key", key.as_bytes()), ("value", metadata)];
        self.call(self.deadline, "put", &fields).map(drop)
    }

    pub(super) fn withdraw(&mut self) -> Result<()> {
        let marker = self.marker.clone().into_bytes();
        // A range's end is excluded, and `0` is the byte after `/`.
        let end = [&marker[..marker.len() - 1], b"0"].concat();
        let entries = self.range(&[("key", &marker), ("range_end", &end)])?;
        let keys = entries.iter().map(|entry| &entry.key);
        let others = keys
            .clone()
            .filter(|key| key.ends_with(b"/") && **key != marker);
        let others = Vec::from_iter(others);
        // Keys come in order, so the marker goes last.
        for key in keys.rev() {
            if !others.iter().any(|other| key.starts_with(other)) {
                self.call(self.deadline, "deleterange", &[("key", key)])?;
            }
        }
        Ok(())
    }

    /// Reads from whichever member answers. Only reads go from one member to the next: a write
    /// that a frozen member took could be applied at any later time.
    fn range(&mut self, fields: &[(&str, &[u8])]) -> Result<Vec<EtcdEntry>> {
        let mut patience = FIRST_PATIENCE;
        loop {
            let mut failure = Error::new(ErrorKind::InvalidInput, "no address of etcd was given");
            let mut is_slow = false;
            for _ in 0..self.members.len() {
                match self.call(&self.deadline.within(patience), "range", fields) {
                    Ok(entries) => return Ok(entries),
                    Err(error) => failure = error,
                }
                is_slow |= failure.kind() == ErrorKind::TimedOut;
                self.members.rotate_left(1);
            }
            if !is_slow {
                return Err(failure);
            }
            patience = (2 * patience).min(self.deadline.left()?);
        }
    }

    fn call(
        &self,
        deadline: &Deadline,
        method: &str,
        fields: &[(&str, &[u8])],
    ) -> Result<Vec<EtcdEntry>> {
        let mut socket = deadline.connect(self.members[0])?;
        socket.send(&etcd_request(method, fields))?;
        let mut answer = Vec::new();
        while socket.receive(&mut answer)? {}
        etcd_entries(&answer)
    }
}
