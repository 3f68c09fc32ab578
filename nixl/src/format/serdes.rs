//! NIXL's own metadata format.
//!
//! Reading it here keeps bad framing from NIXL, whose parser trusts lengths. Writing it lets a
//! peer be loaded under a name of our choosing, and lets addresses and a chosen set of keys share
//! one blob, which the C API cannot ask for.

use memory::Result;
use memory::engine::wire::{Reader, Writer};

use crate::info::MemoryKind;
use crate::native::Desc;

pub(crate) const MAX_BYTES: usize = 64 << 20;
const MAGIC: &[u8] = b"nixlSerDes|";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct RawMetadata {
    pub(crate) name: String,
    /// Each backend's name and address.
    pub(crate) addresses: Vec<(String, Vec<u8>)>,
    pub(crate) entries: Vec<Entry>,
}

/// One registered range.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Entry {
    pub(crate) backend: std::sync::Arc<str>,
    pub(crate) kind: MemoryKind,
    pub(crate) span: Desc,
    pub(crate) key: Vec<u8>,
}

impl RawMetadata {
    pub(crate) fn parse(bytes: &[u8]) -> Result<Self> {
        let reader = &mut Reader::new("NIXL metadata", bytes);
        if bytes.len() > MAX_BYTES {
            return Err(reader.malformed("it is larger than 64 MiB"));
        }
        expect(reader, MAGIC)?;
        let mut blob = Self {
            name: text(reader, "Agent")?.to_owned(),
            ..Self::default()
        };
        for _ in 0..number(reader, "Conns")? {
            let (backend, address) = (text(reader, "t")?, field(reader, "c")?);
            if address.is_empty() {
                return Err(reader.malformed("an address is empty"));
            }
            blob.addresses.push((backend.to_owned(), address.to_vec()));
        }
        if field(reader, "")? != b"MemSection" {
            return Err(reader.malformed("its memory section is missing"));
        }
        for _ in 0..number(reader, "nixlSecElms")? {
            blob.parse_section(reader)?;
        }
        reader.finish()?;
        Ok(blob)
    }

    fn parse_section(&mut self, reader: &mut Reader<'_>) -> Result<()> {
        let backend: std::sync::Arc<str> = text(reader, "bknd")?.into();
        if field(reader, "nixlDList")? != b"nixlSDList" {
            return Err(reader.malformed("a list is of the wrong type"));
        }
        let kind = <[u8; 4]>::try_from(field(reader, "t")?)
            .ok()
            .and_then(|code| MemoryKind::from_code(u32::from_le_bytes(code)))
            .ok_or_else(|| reader.malformed("a kind of memory is unknown"))?;
        for _ in 0..number(reader, "n")? {
            let mut entry = Reader::new("NIXL metadata", field(reader, "")?);
            let span = Desc {
                address: entry.usize()?,
                len: entry.usize()?,
                device: entry.u64()?,
            };
            let key = entry.rest().to_vec();
            if span.address.checked_add(span.len).is_none()
                || (key.is_empty() && &*backend == "UCX")
            {
                return Err(reader.malformed("a range wraps round or has no key"));
            }
            self.entries.push(Entry {
                backend: backend.clone(),
                kind,
                span,
                key,
            });
        }
        Ok(())
    }

    pub(crate) fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = MAGIC.to_vec();
        let mut put = |tag: &str, parts: &[&[u8]]| {
            let (mut writer, value) = (Writer::new(&mut bytes), parts.concat());
            writer.raw(tag.as_bytes()).usize(value.len());
            writer.raw(&value).raw(b"|");
        };
        let count = |count: usize| (count as u64).to_le_bytes();
        put("Agent", &[self.name.as_bytes()]);
        put("Conns", &[&count(self.addresses.len())]);
        for (backend, address) in &self.addresses {
            put("t", &[backend.as_bytes()]);
            put("c", &[address]);
        }
        put("", &[b"MemSection"]);
        let sections = self
            .entries
            .chunk_by(|a, b| (&a.backend, a.kind) == (&b.backend, b.kind));
        let sections = Vec::from_iter(sections);
        put("nixlSecElms", &[&count(sections.len())]);
        for section in sections {
            put("bknd", &[section[0].backend.as_bytes()]);
            put("nixlDList", &[b"nixlSDList"]);
            put("t", &[&section[0].kind.code().to_le_bytes()]);
            put("n", &[&count(section.len())]);
            for Entry { span, key, .. } in section {
                let (address, len) = (count(span.address), count(span.len));
                put("", &[&address, &len, &span.device.to_le_bytes(), key]);
            }
        }
        bytes
    }
}

fn expect(reader: &mut Reader<'_>, literal: &[u8]) -> Result<()> {
    if reader.take(literal.len())? == literal {
        return Ok(());
    }
    Err(reader.malformed(&format!("\"{}\" is missing", literal.escape_ascii())))
}

/// A tag, a `u64` length, the bytes and a bar.
fn field<'a>(reader: &mut Reader<'a>, tag: &str) -> Result<&'a [u8]> {
    expect(reader, tag.as_bytes())?;
    let len = reader.usize()?;
    let bytes = reader.take(len)?;
    expect(reader, b"|")?;
    Ok(bytes)
}

fn number(reader: &mut Reader<'_>, tag: &str) -> Result<u64> {
    let bytes = field(reader, tag)?.try_into();
    bytes
        .map(u64::from_le_bytes)
        .map_err(|_| reader.malformed("a count is of the wrong size"))
}

fn text<'a>(reader: &mut Reader<'a>, tag: &str) -> Result<&'a str> {
    str::from_utf8(field(reader, tag)?)
        .ok()
        .filter(|text| !text.is_empty() && text.len() <= 1024 && !text.contains('\0'))
        .ok_or_else(|| reader.malformed("a name is empty, too long or not text"))
}
