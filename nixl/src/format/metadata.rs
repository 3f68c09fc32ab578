//! What NIXL's metadata listener and etcd speak.

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use memory::engine::wire::{Reader, Writer};
use memory::{Error, ErrorKind, Result};
use serde_json::Value;

/// The largest metadata that is exchanged.
pub(crate) const MAX_BYTES: usize = 16 << 20;
const PREFIX: &[u8] = b"NIXLCOMM:";
const VERB_BYTES: usize = 4;

/// One frame of the listener's protocol: a `u64` length, the prefix, a verb and its argument.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Command<'a> {
    /// Asks for a `Load` in return.
    Send,
    Load(&'a [u8]),
    Invalidate(&'a str),
}

impl<'a> Command<'a> {
    /// The frame at the start of `bytes` and its size, or `None` if more must be read.
    pub(crate) fn parse(bytes: &'a [u8]) -> Result<Option<(Self, usize)>> {
        let reader = &mut Reader::new("metadata listener's message", bytes);
        let Ok(len) = reader.usize() else {
            return Ok(None);
        };
        if len > PREFIX.len() + VERB_BYTES + MAX_BYTES {
            return Err(reader.malformed("it is larger than 16 MiB"));
        }
        let Some(frame) = bytes.get(8..8 + len) else {
            return Ok(None);
        };
        let rest = frame.strip_prefix(PREFIX);
        let command = match rest.and_then(|rest| rest.split_at_checked(VERB_BYTES)) {
            Some((b"SEND", [])) => Some(Self::Send),
            Some((b"LOAD", metadata)) => Some(Self::Load(metadata)),
            Some((b"INVL", name)) => str::from_utf8(name).ok().map(Self::Invalidate),
            _ => None,
        };
        let command = command.ok_or_else(|| reader.malformed("it is no command of NIXL's"))?;
        Ok(Some((command, 8 + len)))
    }

    /// Refuses what NIXL would take for two commands: it splits a frame at every prefix.
    pub(crate) fn check(&self) -> Result<()> {
        let (_, argument) = self.parts();
        if argument.windows(PREFIX.len()).any(|part| part == PREFIX) {
            let message = "a name or metadata for a listener cannot contain NIXLCOMM:";
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        Ok(())
    }

    fn parts(&self) -> (&[u8; VERB_BYTES], &[u8]) {
        match *self {
            Self::Send => (b"SEND", &[]),
            Self::Load(metadata) => (b"LOAD", metadata),
            Self::Invalidate(name) => (b"INVL", name.as_bytes()),
        }
    }

    pub(crate) fn to_bytes(&self) -> Vec<u8> {
        let (verb, argument) = self.parts();
        let mut bytes = Vec::new();
        Writer::new(&mut bytes)
            .usize(PREFIX.len() + VERB_BYTES + argument.len())
            .raw(PREFIX)
            .raw(verb)
            .raw(argument);
        bytes
    }
}

pub(crate) struct EtcdEntry {
    pub(crate) key: Vec<u8>,
    pub(crate) value: Vec<u8>,
}

/// A request to etcd's JSON gateway. HTTP/1.0 has the answer come in one piece and end with the
/// connection.
pub(crate) fn etcd_request(method: &str, fields: &[(&str, &[u8])]) -> Vec<u8> {
    let fields = fields
        .iter()
        .map(|&(name, bytes)| (name, STANDARD.encode(bytes)));
    let mut body = Value::from_iter(fields);
    if body.get("range_end").is_some() {
        // A listing needs no values, which together could be more than the gateway passes.
        body["keys_only"] = true.into();
    }
    let body = body.to_string();
    let len = body.len();
    format!("POST /v3/kv/{method} HTTP/1.0\r\nContent-Length: {len}\r\n\r\n{body}").into_bytes()
}

/// Checks that etcd's answer is a success, and returns the entries in it.
pub(crate) fn etcd_entries(answer: &[u8]) -> Result<Vec<EtcdEntry>> {
    let malformed = || {
        let text = "the answer is not etcd's, or is cut short";
        Error::new(ErrorKind::Malformed, text)
    };
    let mut headers = [httparse::EMPTY_HEADER; 64];
    let mut head = httparse::Response::new(&mut headers);
    let Ok(httparse::Status::Complete(len)) = head.parse(answer) else {
        return Err(malformed());
    };
    let body = String::from_utf8_lossy(&answer[len..]);
    let json: Value = serde_json::from_str(&body).unwrap_or_default();
    if head.code != Some(200) {
        return Err(refusal(json["message"].as_str().unwrap_or(&body)));
    }
    json.get("header").ok_or_else(malformed)?;
    // The gateway leaves out what is empty.
    let bytes = |field: &Value| STANDARD.decode(field.as_str().unwrap_or_default()).ok();
    let entry = |entry: &Value| {
        Some(EtcdEntry {
            key: bytes(&entry["key"])?,
            value: bytes(&entry["value"])?,
        })
    };
    let entries = json["kvs"].as_array().into_iter().flatten().map(entry);
    entries.collect::<Option<_>>().ok_or_else(malformed)
}

fn refusal(reason: &str) -> Error {
    let reason: String = reason.trim().chars().take(200).collect();
    if reason.contains("too large") || reason.contains("larger than max") {
        let message = format!(
            "the metadata is too large for etcd, which takes 1.5 MiB unless its \
             --max-request-bytes is raised, and in version 3.4 gives out 4 MiB at most: {reason:?}"
        );
        return Error::new(ErrorKind::LimitReached, message);
    }
    let text = format!("etcd refused the request: {reason:?}");
    Error::new(ErrorKind::Refused, text)
}
