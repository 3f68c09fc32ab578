//! What travels on the control connection. `docs/formats-kv.md` specifies the bytes.

use std::sync::Arc;

use memory::engine::wire::{Format, Reader, Writer};

use super::extent::Extent;
use super::identity::Identity;
use super::limits::{MAX_NAME_BYTES, MAX_NOTIFICATION_BYTES, MAX_TRANSFER_BLOCKS};
use super::token::Nonce;
use crate::{Error, ErrorKind, Result};

/// The version of all that travels on the control connection.
const PROTOCOL: u16 = 2;

/// A value that is one envelope on the stream.
pub(super) trait Framed: Sized {
    const FORMAT: Format;

    fn encode(&self, writer: &mut Writer<'_>);

    fn decode(reader: &mut Reader<'_>) -> Result<Self>;

    fn to_bytes(&self) -> Vec<u8> {
        Self::FORMAT.seal(|writer| self.encode(writer))
    }

    fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let mut reader = Self::FORMAT.open(bytes)?;
        let value = Self::decode(&mut reader)?;
        reader.finish()?;
        Ok(value)
    }
}

/// One step of authentication, or why the sender hangs up.
#[derive(Debug)]
pub(super) struct Greeting(pub Result<Proof>);

#[derive(Debug)]
pub(super) struct Proof {
    pub nonce: Nonce,
    /// Empty if the sender proves nothing.
    pub mac: Vec<u8>,
}

/// Who a side is. A server's has no credential.
#[derive(Debug)]
pub(super) struct Hello {
    pub identity: Identity,
    pub incarnation: u64,
    pub credential: Vec<u8>,
}

/// How to reach a side's engine and pool, or why it will not say.
#[derive(Debug)]
pub(super) struct Welcome(pub Result<Keys>);

#[derive(Debug)]
pub(super) struct Keys {
    pub contact: Vec<u8>,
    pub descriptor: Vec<u8>,
}

/// One message of the call `ticket`. Ticket 0 stands for the connection itself.
#[derive(Debug)]
pub(super) struct Frame {
    pub ticket: u64,
    pub message: Message,
}

#[derive(Debug)]
pub(super) enum Message {
    /// The sender is connected and alive.
    Ping,
    /// Starts a call about the request `key`.
    Open { key: String, purpose: Purpose },
    /// The offered blocks to read, and the layers and heads that they hold.
    Grant(Arc<[u32]>, Extent),
    /// The blocks have been read.
    Done,
    /// Ends the call. In answer to `Done`, success says that the blocks were held all along.
    End(Result<()>),
    /// The callee has no room for the call to wait, so the caller makes it again later.
    Retry,
}

#[derive(Clone, Debug)]
pub(super) enum Purpose {
    Pull {
        blocks: Option<Arc<[u32]>>,
        last: bool,
    },
    Push {
        blocks: Arc<[u32]>,
        extent: Extent,
    },
    Notify(Vec<u8>),
    Abort,
}

/// An error's kind travels as its position here, from 1. Add only at the end.
const KINDS: [ErrorKind; 19] = {
    use ErrorKind::*;
    [
        Native,
        PeerLost,
        TimedOut,
        Cancelled,
        Stale,
        InvalidInput,
        OutOfRange,
        Forbidden,
        Busy,
        Malformed,
        Unsupported,
        LibraryMissing,
        OutOfMemory,
        LimitReached,
        Closed,
        Refused,
        Mismatch,
        NotFound,
        Io,
    ]
};

impl Framed for Greeting {
    // Every version begins with this tag, so that the versions are what two peers disagree on.
    const FORMAT: Format = Format {
        tag: *b"KVHI",
        version: PROTOCOL,
        name: "handshake",
        limit: 8 << 10,
    };

    fn encode(&self, writer: &mut Writer<'_>) {
        write_outcome(writer, self.0.as_ref().err());
        if let Ok(proof) = &self.0 {
            writer.raw(&proof.nonce).bytes(&proof.mac);
        }
    }

    fn decode(reader: &mut Reader<'_>) -> Result<Self> {
        if let Err(error) = read_outcome(reader)? {
            return Ok(Self(Err(error)));
        }
        let mut nonce = Nonce::default();
        nonce.copy_from_slice(reader.take(size_of::<Nonce>())?);
        let mac = reader.bytes()?.into();
        Ok(Self(Ok(Proof { nonce, mac })))
    }
}

impl Framed for Hello {
    const FORMAT: Format = Format {
        tag: *b"KVID",
        version: PROTOCOL,
        name: "peer's identity",
        limit: 16 << 10,
    };

    fn encode(&self, writer: &mut Writer<'_>) {
        self.identity.encode(writer);
        writer.u64(self.incarnation).bytes(&self.credential);
    }

    fn decode(reader: &mut Reader<'_>) -> Result<Self> {
        Ok(Self {
            identity: Identity::decode(reader)?,
            incarnation: reader.u64()?,
            credential: read_payload(reader)?,
        })
    }
}

impl Framed for Welcome {
    const FORMAT: Format = Format {
        tag: *b"KVWE",
        version: PROTOCOL,
        name: "answer to the handshake",
        limit: 32 << 20,
    };

    fn encode(&self, writer: &mut Writer<'_>) {
        write_outcome(writer, self.0.as_ref().err());
        if let Ok(keys) = &self.0 {
            writer.bytes(&keys.contact).bytes(&keys.descriptor);
        }
    }

    fn decode(reader: &mut Reader<'_>) -> Result<Self> {
        Ok(Self(match read_outcome(reader)? {
            Ok(()) => Ok(Keys {
                contact: reader.bytes()?.into(),
                descriptor: reader.bytes()?.into(),
            }),
            Err(error) => Err(error),
        }))
    }
}

impl Framed for Frame {
    const FORMAT: Format = Format {
        tag: *b"KVCT",
        version: PROTOCOL,
        name: "control message",
        limit: 4 * MAX_TRANSFER_BLOCKS + 1024,
    };

    fn encode(&self, writer: &mut Writer<'_>) {
        writer.u64(self.ticket);
        match &self.message {
            Message::Ping => _ = writer.u8(0),
            Message::Open { key, purpose } => purpose.encode(writer.u8(1).bytes(key.as_bytes())),
            Message::Grant(blocks, extent) => {
                write_ids(writer.u8(2), blocks);
                extent.encode(writer);
            }
            Message::Done => _ = writer.u8(3),
            Message::End(outcome) => write_outcome(writer.u8(4), outcome.as_ref().err()),
            Message::Retry => _ = writer.u8(5),
        }
    }

    fn decode(reader: &mut Reader<'_>) -> Result<Self> {
        let ticket = reader.u64()?;
        let message = match reader.u8()? {
            0 => Message::Ping,
            1 => match reader.str()? {
                key if key.len() > MAX_NAME_BYTES => {
                    return Err(reader.malformed("its key is too long"));
                }
                key => Message::Open {
                    key: key.into(),
                    purpose: Purpose::decode(reader)?,
                },
            },
            2 => Message::Grant(read_ids(reader)?, Extent::decode(reader)?),
            3 => Message::Done,
            4 => Message::End(read_outcome(reader)?),
            5 => Message::Retry,
            // A later release's optional message is only a sign of life here.
            128.. => {
                reader.rest();
                Message::Ping
            }
            _ => return Err(reader.malformed("its type is unknown")),
        };
        Ok(Self { ticket, message })
    }
}

impl Message {
    pub fn grant(self) -> Option<(Arc<[u32]>, Extent)> {
        match self {
            Self::Grant(blocks, extent) => Some((blocks, extent)),
            _ => None,
        }
    }

    pub fn done(self) -> Option<()> {
        matches!(self, Self::Done).then_some(())
    }

    pub fn end(self) -> Option<()> {
        matches!(self, Self::End(_)).then_some(())
    }
}

impl Purpose {
    fn encode(&self, writer: &mut Writer<'_>) {
        match self {
            Self::Pull { blocks: None, last } => _ = writer.u8(0).u8((*last).into()),
            Self::Pull {
                blocks: Some(blocks),
                last,
            } => write_ids(writer.u8(1).u8((*last).into()), blocks),
            Self::Push { blocks, extent } => {
                write_ids(writer.u8(2), blocks);
                extent.encode(writer);
            }
            Self::Notify(payload) => _ = writer.u8(3).bytes(payload),
            Self::Abort => _ = writer.u8(4),
        }
    }

    fn decode(reader: &mut Reader<'_>) -> Result<Self> {
        Ok(match reader.u8()? {
            0 => Self::Pull {
                last: reader.u8()? != 0,
                blocks: None,
            },
            1 => Self::Pull {
                last: reader.u8()? != 0,
                blocks: Some(read_ids(reader)?),
            },
            2 => Self::Push {
                blocks: read_ids(reader)?,
                extent: Extent::decode(reader)?,
            },
            3 => Self::Notify(read_payload(reader)?),
            4 => Self::Abort,
            _ => return Err(reader.malformed("its purpose is unknown")),
        })
    }
}

fn write_ids(writer: &mut Writer<'_>, ids: &[u32]) {
    ids.iter()
        .fold(writer.u32(ids.len() as u32), |writer, &id| writer.u32(id));
}

fn read_ids(reader: &mut Reader<'_>) -> Result<Arc<[u32]>> {
    let count = reader.u32()? as usize;
    let (ids, _) = reader.take(count * 4)?.as_chunks();
    Ok(ids.iter().map(|&id| u32::from_le_bytes(id)).collect())
}

fn read_payload(reader: &mut Reader<'_>) -> Result<Vec<u8>> {
    match reader.bytes()? {
        payload if payload.len() > MAX_NOTIFICATION_BYTES => {
            Err(reader.malformed("its payload is too long"))
        }
        payload => Ok(payload.into()),
    }
}

fn write_outcome(writer: &mut Writer<'_>, error: Option<&Error>) {
    let Some(error) = error else {
        writer.u8(0);
        return;
    };
    let code = KINDS
        .iter()
        .position(|&kind| kind == error.kind())
        .unwrap_or(0)
        + 1;
    let text = error.to_string();
    writer
        .u8(code as u8)
        .bytes(&text.as_bytes()[..text.floor_char_boundary(MAX_NOTIFICATION_BYTES)]);
}

fn read_outcome(reader: &mut Reader<'_>) -> Result<Result<()>> {
    let Some(index) = reader.u8()?.checked_sub(1) else {
        return Ok(Ok(()));
    };
    let kind = match KINDS.get(usize::from(index)) {
        // What is closed there is lost here.
        Some(ErrorKind::Closed) => ErrorKind::PeerLost,
        kind => kind.copied().unwrap_or(ErrorKind::Native),
    };
    Ok(Err(Error::new(
        kind,
        format!("the peer reports: {}", reader.str()?),
    )))
}

/// Feeds `bytes` to every parser of the control connection.
#[cfg(fuzzing)]
pub fn fuzz(bytes: &[u8]) {
    fn survives<T: Framed>(payload: &[u8]) {
        if let Ok(value) = T::from_bytes(&T::FORMAT.seal(|writer| _ = writer.raw(payload))) {
            _ = value.to_bytes();
        }
        if let Ok(value) = T::from_bytes(payload) {
            _ = value.to_bytes();
        }
    }
    survives::<Greeting>(bytes);
    survives::<Hello>(bytes);
    survives::<Welcome>(bytes);
    survives::<Frame>(bytes);
}

/// One valid message of each kind.
#[cfg(any(test, fuzzing))]
pub fn fuzz_seeds() -> Vec<Vec<u8>> {
    use super::identity::EngineKind;
    use super::shape::Shape;

    let shape = Shape::new()
        .with_model("m")
        .with_layers(3)
        .with_heads(4)
        .with_head_size(5)
        .with_tokens(6)
        .with_shard(1, 2);
    let identity = Identity {
        name: "n".into(),
        engine: EngineKind::Nixl,
        shape,
        label: vec![7],
    };
    let (blocks, refusal) = (
        Arc::<[u32]>::from([9, 2]),
        Error::new(ErrorKind::Stale, "no"),
    );
    let open = |purpose| Message::Open {
        key: "k".into(),
        purpose,
    };
    let messages = [
        Message::Ping,
        open(Purpose::Pull {
            blocks: None,
            last: true,
        }),
        open(Purpose::Pull {
            blocks: Some(blocks.clone()),
            last: false,
        }),
        open(Purpose::Push {
            blocks: blocks.clone(),
            extent: Extent {
                layers: 0..1,
                heads: 2..4,
            },
        }),
        open(Purpose::Notify(vec![8])),
        open(Purpose::Abort),
        Message::Grant(
            blocks,
            Extent {
                layers: 0..1,
                heads: 2..4,
            },
        ),
        Message::Done,
        Message::End(Ok(())),
        Message::End(Err(refusal.clone())),
        Message::Retry,
    ];
    let handshake = [
        Greeting(Ok(Proof {
            nonce: [5; 32],
            mac: vec![6],
        }))
        .to_bytes(),
        Greeting(Err(refusal.clone())).to_bytes(),
        Hello {
            identity,
            incarnation: 4,
            credential: vec![8],
        }
        .to_bytes(),
        Welcome(Ok(Keys {
            contact: vec![1],
            descriptor: vec![2],
        }))
        .to_bytes(),
        Welcome(Err(refusal)).to_bytes(),
    ];
    handshake
        .into_iter()
        .chain(messages.map(|message| Frame { ticket: 3, message }.to_bytes()))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn golden() -> impl Iterator<Item = Vec<u8>> {
        let byte = |pair: &[u8]| u8::from_str_radix(str::from_utf8(pair).unwrap(), 16).unwrap();
        include_str!("version-2.hex")
            .lines()
            .map(move |line| line.as_bytes().chunks(2).map(byte).collect())
    }

    fn reread(bytes: &[u8]) -> Result<Vec<u8>> {
        match bytes.get(4..8) {
            Some(b"KVHI") => Greeting::from_bytes(bytes).map(|it| it.to_bytes()),
            Some(b"KVID") => Hello::from_bytes(bytes).map(|it| it.to_bytes()),
            Some(b"KVWE") => Welcome::from_bytes(bytes).map(|it| it.to_bytes()),
            _ => Frame::from_bytes(bytes).map(|it| it.to_bytes()),
        }
    }

    #[test]
    fn version_2_keeps_its_bytes() {
        assert_eq!(fuzz_seeds(), golden().collect::<Vec<_>>());
        for bytes in golden() {
            // An error gains words that say whose it is.
            let again = reread(&bytes).unwrap();
            assert!(again == bytes || again.escape_ascii().to_string().contains("reports: no"));
        }
    }

    #[test]
    fn an_unknown_type_is_refused_unless_it_is_optional() {
        let read = |kind| {
            Frame::from_bytes(&Frame::FORMAT.seal(|writer| _ = writer.u64(3).u8(kind).u32(7)))
        };
        assert_eq!(read(127).unwrap_err().kind(), ErrorKind::Malformed);
        assert!(matches!(read(128).unwrap().message, Message::Ping));
    }

    #[test]
    fn a_damaged_or_later_message_is_refused() {
        for mut bytes in golden() {
            for at in 0..bytes.len() {
                assert_eq!(
                    reread(&bytes[..at]).unwrap_err().kind(),
                    ErrorKind::Malformed
                );
                bytes[at] ^= 0x10;
                assert!(reread(&bytes).is_err());
                bytes[at] ^= 0x10;
            }
            bytes[8] += 1;
            assert!(reread(&bytes).unwrap_err().to_string().contains("upgrade"));
        }
    }
}
