//! What NIXL's metadata listener and etcd speak.

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use memory::engine::wire::{Reader, Writer};
use memory::{Error, ErrorKind, Result};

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
        let command = match frame
            .strip_prefix(PREFIX)
            .and_then(|rest| rest.split_at_checked(VERB_BYTES))
        {
            Some((b"SEND", [])) => Some(Self::Send),
            Some((b"LOAD", metadata)) => Some(Self::Load(metadata)),
            Some((b"INVL", name)) => str::from_utf8(name).ok().map(Self::Invalidate),
            _ => None,
        };
        let command = command.ok_or_else(|| reader.malformed("it is no command of NIXL's"))?;
        Ok(Some((command, 8 + len)))
    }

    pub(crate) fn to_bytes(&self) -> Vec<u8> {
        let (verb, argument) = match *self {
            Self::Send => (b"SEND", &[][..]),
            Self::Load(metadata) => (b"LOAD", metadata),
            Self::Invalidate(name) => (b"INVL", name.as_bytes()),
        };
        let mut bytes = Vec::new();
        Writer::new(&mut bytes)
            .usize(PREFIX.len() + VERB_BYTES + argument.len())
            .raw(PREFIX)
            .raw(verb)
            .raw(argument);
        bytes
    }
}

/// A request to etcd's JSON gateway. HTTP/1.0 has the answer come in one piece and end with the
/// connection.
pub(crate) fn etcd_request(method: &str, fields: &[(&str, &[u8])]) -> Vec<u8> {
    let fields: Vec<_> = fields
        .iter()
        .map(|(name, bytes)| format!("\"{name}\":\"{}\"", STANDARD.encode(bytes)))
        .collect();
    let body = format!("{{{}}}", fields.join(","));
    format!(
        "POST /v3/kv/{method} HTTP/1.0\r\nContent-Length: {}\r\n\r\n{body}",
        body.len()
    )
    .into_bytes()
}

/// Checks that etcd's answer is a success, and returns the first value in it. Every string in such
/// an answer is a number or base64, so a field is found by its name.
pub(crate) fn etcd_value(answer: &[u8]) -> Result<Option<Vec<u8>>> {
    let malformed = || {
        Error::new(
            ErrorKind::Malformed,
            "the answer is not etcd's, or is cut short",
        )
    };
    let (head, body) = str::from_utf8(answer)
        .ok()
        .and_then(|text| text.split_once("\r\n\r\n"))
        .ok_or_else(malformed)?;
    let status = head
        .strip_prefix("HTTP/1.")
        .and_then(|rest| rest.split(' ').nth(1))
        .ok_or_else(malformed)?;
    if status != "200" {
        let reason: String = body.trim().chars().take(200).collect();
        return Err(Error::new(
            ErrorKind::Refused,
            format!("etcd refused the request: {reason}"),
        ));
    }
    if !body.contains("\"header\"") || body.matches('{').count() != body.matches('}').count() {
        return Err(malformed());
    }
    let Some((_, rest)) = body.split_once("\"value\":") else {
        return Ok(None);
    };
    let value = rest
        .split('"')
        .nth(1)
        .and_then(|value| STANDARD.decode(value).ok());
    value.map(Some).ok_or_else(malformed)
}
