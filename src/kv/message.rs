//! What travels on the control connection. `docs/formats-kv.md` specifies the bytes.

use std::ops::Range;
use std::sync::Arc;

use memory::engine::wire::{Codec, Format, Reader, Writer, codec};

use super::engine::Way;
use super::extent::KvExtent;
use super::identity::Identity;
use super::limits::{
    MAX_NAME_BYTES, MAX_NOTIFICATION_BYTES, MAX_PAYLOAD_BYTES, MAX_TRANSFER_BLOCKS, at_most,
};
use super::list::List;
use super::token::Nonce;
use crate::Result;

/// The version of all that travels on the control connection.
const PROTOCOL: u16 = 2;

/// A value that is one envelope on the stream.
pub(super) trait Framed: for<'a> Codec<'a> {
    const FORMAT: Format;

    fn to_bytes(&self) -> Vec<u8> {
        Self::FORMAT.encode(self)
    }

    fn from_bytes(bytes: &[u8]) -> Result<Self> {
        Self::FORMAT.decode(bytes)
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
    /// Whether its engine can do without ports of its own.
    pub shares_port: bool,
}

/// Bytes that mean nothing, to show that packets of the full size get through.
#[derive(Debug)]
pub(super) struct Padding(pub Vec<u8>);

/// How to reach a side's engine and pool, or why it will not say.
#[derive(Debug)]
pub(super) struct Welcome(pub Result<Keys>);

#[derive(Debug)]
pub(super) struct Keys {
    pub contact: Contact,
    /// One for each group.
    pub descriptors: List<Vec<u8>>,
}

#[derive(Debug)]
pub(super) struct Contact {
    /// The worker's address, or the agent's metadata.
    pub address: Vec<u8>,
    /// Where the engine's TCP transport listens, if the handshake is to make sockets for it.
    pub tcp: String,
    /// What the client shows on those sockets. The server chooses it.
    pub ticket: Nonce,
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
    /// The offered blocks to read.
    Grant(Grant),
    /// The blocks have been read, with an item for each way that they took. In a hold, the consumer has gone.
    Done(List<Moved>),
    /// Ends the call. In answer to `Done`, success says that the blocks were held all along.
    End(Result<()>),
    /// The callee has no room for the call to wait, so the caller makes it again later.
    Retry,
    /// The offer is held.
    Terms(Terms),
    /// In place of a grant, the very bytes that were wanted. The caller ends the call.
    Blocks(Vec<u8>),
}

#[derive(Clone, Debug)]
pub(super) enum Purpose {
    Pull(Pulled),
    /// With the caller's id for it.
    Hold(u64),
    Push(Pushed),
    Notify(Vec<u8>),
    Abort,
    /// Asks to hear of an abort.
    Watch,
    /// Asks for a sign of life.
    Probe,
    /// Asks for known bytes to read.
    Sample,
    /// The sender closes the connection by choice. Nothing follows.
    Goodbye,
}

#[derive(Clone, Debug)]
pub(super) struct Pulled {
    /// Whether it counts as one of the offer's consumers.
    pub last: bool,
    /// The hold that it is made through, or 0.
    pub hold: u64,
    pub picks: List<Pick>,
    /// One for each pick if the bytes may come inline, and otherwise empty.
    pub inline: List<Wanted>,
}

/// The blocks that a pull wants of one group.
#[derive(Clone, Debug)]
pub(super) struct Pick {
    pub group: usize,
    pub which: Which,
}

/// What the lease of a pick takes.
#[derive(Clone, Debug)]
pub(super) struct Wanted {
    pub blocks: usize,
    pub extent: KvExtent,
}

#[derive(Clone, Debug)]
pub(super) enum Which {
    All,
    Ids(Arc<[u32]>),
    Positions(Range<usize>),
}

#[derive(Debug)]
pub(super) struct Grant {
    pub offer: u64,
    /// One for each pick.
    pub groups: List<Granted>,
}

/// Blocks, and the layers and heads that they hold.
#[derive(Debug)]
pub(super) struct Granted {
    pub blocks: Arc<[u32]>,
    pub extent: KvExtent,
}

/// What a reader says of its reads that took one way.
#[derive(Clone, Copy, Debug)]
pub(super) struct Moved {
    pub way: Way,
    pub bytes: u64,
}

#[derive(Debug)]
pub(super) struct Terms {
    pub offer: u64,
    pub payload: Vec<u8>,
    /// How many each group has.
    pub blocks: List<usize>,
}

#[derive(Clone, Debug)]
pub(super) struct Pushed {
    pub group: usize,
    pub placement: Placement,
    pub blocks: Arc<[u32]>,
    pub extent: KvExtent,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Placement {
    /// The blocks are all that the request has in their group.
    Whole,
    At(usize),
}

codec!(struct Greeting { 0 });
codec!(struct Proof { nonce, mac });
codec!(struct Hello { identity, incarnation, credential, shares_port } checked by Self::check);
codec!(struct Padding { 0 });
codec!(struct Welcome { 0 });
codec!(struct Contact { address, tcp, ticket });
codec!(struct Keys { contact, descriptors });
codec!(enum Message {
    0 => Ping,
    1 => Open { key, purpose },
    2 => Grant(grant),
    3 => Done(reads),
    4 => End(outcome),
    5 => Retry,
    6 => Terms(terms),
    7 => Blocks(bytes),
});
codec!(enum Purpose {
    0 => Pull(pull),
    1 => Hold(id),
    2 => Push(push),
    3 => Notify(payload),
    4 => Abort,
    5 => Watch,
    6 => Probe,
    7 => Sample,
    8 => Goodbye,
});
codec!(struct Pulled { last, hold, picks, inline });
codec!(struct Pick { group, which });
codec!(struct Wanted { blocks, extent });
codec!(enum Which {
    0 => All,
    1 => Ids(ids),
    2 => Positions(range),
});
codec!(struct Grant { offer, groups });
codec!(struct Granted { blocks, extent });
codec!(struct Moved { way, bytes });
codec!(struct Terms { offer, payload, blocks } checked by Self::check);
codec!(struct Pushed { group, placement, blocks, extent });
codec!(enum Placement {
    0 => Whole,
    1 => At(position),
});

const fn format(tag: &[u8; 4], name: &'static str, limit: usize) -> Format {
    Format {
        tag: *tag,
        version: PROTOCOL,
        name,
        limit,
    }
}

impl Framed for Greeting {
    // Every version begins with this tag, so that the versions are what two peers disagree on.
    const FORMAT: Format = format(b"KVHI", "handshake", 8 << 10);
}

impl Framed for Hello {
    const FORMAT: Format = format(b"KVID", "peer's identity", 32 << 10);
}

impl Framed for Padding {
    const FORMAT: Format = format(b"KVPD", "padding", 32 << 10);
}

impl Framed for Welcome {
    const FORMAT: Format = format(b"KVWE", "answer to the handshake", 32 << 20);
}

impl Framed for Frame {
    const FORMAT: Format = format(b"KVCT", "control message", 4 * MAX_TRANSFER_BLOCKS + 2048);
}

impl Codec<'_> for Frame {
    fn encode(&self, writer: &mut Writer<'_>) {
        writer.u64(self.ticket).put(&self.message);
    }

    fn decode(reader: &mut Reader<'_>) -> Result<Self> {
        let ticket = reader.u64()?;
        let message = match reader.peek() {
            // A later release's optional message is only a sign of life here.
            Some(128..) => {
                reader.rest();
                Message::Ping
            }
            _ => reader.get()?,
        };
        if let Message::Open { key, purpose } = &message {
            let checked = purpose.check(key);
            checked.map_err(|error| reader.malformed(&error.to_string()))?;
        }
        Ok(Self { ticket, message })
    }
}

impl Hello {
    fn check(&self) -> Result<()> {
        check_credential(&self.credential)
    }
}

impl Terms {
    fn check(&self) -> Result<()> {
        check_payload(&self.payload)
    }
}

impl Moved {
    pub fn inline(bytes: usize) -> Self {
        let (way, bytes) = (Way::INLINE, bytes as u64);
        Self { way, bytes }
    }
}

impl Pushed {
    /// Where the blocks lie in the request. All of a request is every position.
    pub fn positions(&self) -> Range<usize> {
        match self.placement {
            Placement::Whole => 0..usize::MAX,
            Placement::At(first) => first..first.saturating_add(self.blocks.len()),
        }
    }
}

pub(super) fn check_payload(payload: &[u8]) -> Result<()> {
    at_most(
        "the length of the payload",
        payload.len(),
        MAX_PAYLOAD_BYTES,
    )
}

pub(super) fn check_credential(credential: &[u8]) -> Result<()> {
    let what = "the length of the credential";
    at_most(what, credential.len(), MAX_NOTIFICATION_BYTES)
}

pub(super) fn check_key(key: &str) -> Result<()> {
    at_most("the length of the key", key.len(), MAX_NAME_BYTES)
}

impl Purpose {
    /// Checks the sizes of a call about `key`.
    pub fn check(&self, key: &str) -> Result<()> {
        check_key(key)?;
        let Self::Notify(data) = self else {
            return Ok(());
        };
        let what = "the length of the notification";
        at_most(what, data.len(), MAX_NOTIFICATION_BYTES)
    }
}

impl Message {
    pub fn grant(self) -> Option<Grant> {
        match self {
            Self::Grant(grant) => Some(grant),
            _ => None,
        }
    }

    pub fn terms(self) -> Option<Terms> {
        match self {
            Self::Terms(terms) => Some(terms),
            _ => None,
        }
    }

    pub fn done(self) -> Option<List<Moved>> {
        match self {
            Self::Done(reads) => Some(reads),
            _ => None,
        }
    }

    pub fn end(self) -> Option<()> {
        matches!(self, Self::End(_)).then_some(())
    }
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
    survives::<Padding>(bytes);
    survives::<Welcome>(bytes);
    survives::<Frame>(bytes);
}

/// One valid message of each kind.
#[cfg(any(test, fuzzing))]
pub fn fuzz_seeds() -> Vec<Vec<u8>> {
    use super::identity::EngineKind;
    use super::shape::Shape;
    use crate::{Error, ErrorKind};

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
        shapes: List(vec![
            shape.clone(),
            shape
                .with_element(super::element::Element::Bf16)
                .with_stage(1..2),
        ]),
        label: vec![7],
    };
    let blocks = Arc::<[u32]>::from([9, 2]);
    let refusal = Error::new(ErrorKind::Stale, "no");
    let extent = KvExtent {
        layers: 0..1,
        heads: 2..4,
    };
    let open = |purpose| Message::Open {
        key: "k".into(),
        purpose,
    };
    let push = |placement| {
        open(Purpose::Push(Pushed {
            group: 1,
            placement,
            blocks: blocks.clone(),
            extent: extent.clone(),
        }))
    };
    let picks = [
        Which::All,
        Which::Ids(blocks.clone()),
        Which::Positions(3..5),
    ];
    let picks = picks.into_iter().enumerate();
    let messages = [
        Message::Ping,
        open(Purpose::Pull(Pulled {
            last: true,
            hold: 5,
            picks: picks.map(|(group, which)| Pick { group, which }).collect(),
            inline: List(vec![Wanted {
                blocks: 2,
                extent: extent.clone(),
            }]),
        })),
        open(Purpose::Hold(5)),
        push(Placement::Whole),
        push(Placement::At(7)),
        open(Purpose::Notify(vec![8])),
        open(Purpose::Abort),
        open(Purpose::Watch),
        open(Purpose::Probe),
        open(Purpose::Sample),
        open(Purpose::Goodbye),
        Message::Grant(Grant {
            offer: 6,
            groups: List(vec![Granted { blocks, extent }]),
        }),
        Message::Terms(Terms {
            offer: 6,
            payload: vec![8],
            blocks: List(vec![2, 0]),
        }),
        Message::Done(List(vec![Moved {
            way: Way {
                path: super::Path::Served,
                medium: super::engine::Medium::Rdma,
            },
            bytes: 9,
        }])),
        Message::End(Ok(())),
        Message::End(Err(refusal.clone())),
        Message::Retry,
        Message::Blocks(vec![8]),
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
            shares_port: true,
        }
        .to_bytes(),
        Padding(vec![0; 2]).to_bytes(),
        Welcome(Ok(Keys {
            contact: Contact {
                address: vec![1],
                tcp: "[::1]:7".into(),
                ticket: [9; 32],
            },
            descriptors: List(vec![vec![2]]),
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
    use crate::ErrorKind;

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
            Some(b"KVPD") => Padding::from_bytes(bytes).map(|it| it.to_bytes()),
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
