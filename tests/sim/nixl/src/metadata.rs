//! NIXL's metadata, in which an address is an agent's number and a key a registration's.

use crate::lists::Desc;

const MAGIC: &[u8] = b"nixlSerDes|";

pub(crate) struct Metadata {
    pub(crate) name: Vec<u8>,
    pub(crate) address: Option<usize>,
    pub(crate) keys: Vec<Key>,
}

/// A registered range.
#[derive(Clone, Copy)]
pub(crate) struct Key {
    pub(crate) desc: Desc,
    pub(crate) registration: usize,
}

impl Metadata {
    pub(crate) fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = MAGIC.to_vec();
        let mut put = |tag: &str, value: &[u8]| {
            bytes.extend([tag.as_bytes(), &value.len().to_le_bytes(), value, b"|"].concat());
        };
        put("Agent", &self.name);
        put("Conns", &self.address.iter().len().to_le_bytes());
        if let Some(address) = self.address {
            put("t", b"UCX");
            put("c", &address.to_le_bytes());
        }
        put("", b"MemSection");
        put("nixlSecElms", &self.keys.len().min(1).to_le_bytes());
        if !self.keys.is_empty() {
            put("bknd", b"UCX");
            put("nixlDList", b"nixlSDList");
            put("t", &real::NIXL_CAPI_MEM_DRAM.to_le_bytes());
            put("n", &self.keys.len().to_le_bytes());
        }
        for &Key { desc, registration } in &self.keys {
            // A UCX key starts with its memory domains.
            let words = [desc.address, desc.len, desc.device as _, 1, registration];
            put("", words.map(usize::to_le_bytes).as_flattened());
        }
        bytes
    }

    /// Panics where NIXL might crash.
    pub(crate) fn parse(bytes: &[u8]) -> Self {
        let mut rest = bytes.strip_prefix(MAGIC).expect("the metadata is NIXL's");
        let mut take = |tag: &str| {
            let field = rest.strip_prefix(tag.as_bytes()).expect("the tag is there");
            let (value, after) = field[8..].split_at(word(field, 0));
            rest = &after[1..];
            value
        };
        let name = take("Agent").to_vec();
        let address = (word(take("Conns"), 0) > 0).then(|| word([take("t"), take("c")][1], 0));
        take("");
        let mut keys = Vec::new();
        for _ in 0..word(take("nixlSecElms"), 0) {
            _ = ["bknd", "nixlDList", "t"].map(&mut take);
            for _ in 0..word(take("n"), 0) {
                let entry = take("");
                let desc = Desc {
                    address: word(entry, 0),
                    len: word(entry, 1),
                    device: word(entry, 2) as u64,
                };
                let registration = word(entry, 4);
                keys.push(Key { desc, registration });
            }
        }
        Self {
            name,
            address,
            keys,
        }
    }
}

fn word(bytes: &[u8], index: usize) -> usize {
    usize::from_le_bytes(bytes.as_chunks().0[index])
}
