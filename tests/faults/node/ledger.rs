//! What every byte of a link's two pools should be.
//!
//! A block of the owner holds a numbered version of a pattern, which only a write changes. Any
//! other block that no operation has holds the canary: it is painted the moment that the engine
//! gives it back, so a late write breaks the canary, and a late read sends it to the owner.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::LazyLock;

use fastrand::Rng;
use memory::engine::{SharedMemory, raw_pool};
use memory::{Exposed, Layout, Lease, Pool};

use crate::board::{self, BLOCKS, Board};
use crate::finding::Class;

const CANARY: u8 = 0xca;
/// No pattern is longer.
pub const LONGEST: usize = 1 << 20;
const OFFSETS: u64 = 65_521;
/// Only `Burst` uses the blocks from here on, in either pool. So it always finds some, even after
/// forgotten futures have taken all the others.
const RESERVED: u32 = 56;
/// Atomic operations add to the first word of this block, which no transfer is aimed at.
pub const WORD_BLOCK: usize = 63;

static PATTERN: LazyLock<Vec<u8>> =
    LazyLock::new(|| support::pattern::bytes(1, LONGEST + OFFSETS as usize));

pub struct Ledger {
    pub board: Board,
    pub rng: RefCell<Rng>,
    pub block_bytes: usize,
    pub pool: RefCell<Option<Pool<Exposed>>>,
    /// The owner's pool, as the initiator sees it behind the engine's back.
    peek: Option<SharedMemory>,
    local: [Cell<Block>; BLOCKS],
    /// A write to this block of the owner has not succeeded, and may land at any time.
    doubtful: [Cell<bool>; BLOCKS],
    fetched: RefCell<BTreeSet<u64>>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Block {
    Painted,
    Lent,
    /// Its future or failure was dropped, so it comes back through the pool.
    Abandoned,
}

/// Blocks that an operation has.
pub struct Loan {
    ledger: Rc<Ledger>,
    ids: Vec<u32>,
}

/// Bytes that differ for any two numbers near each other.
pub fn pattern(number: u64, len: usize) -> &'static [u8] {
    &PATTERN[(number % OFFSETS) as usize..][..len]
}

impl Ledger {
    /// The initiator is the one that is given the owner's pool.
    pub fn new(board: Board, rng: Rng, block_bytes: usize, owner: Option<&[u8]>) -> Rc<Self> {
        let pool = Pool::exposed(Layout::paged(BLOCKS, block_bytes)).unwrap();
        let mut all = pool.lease_all().unwrap();
        let ledger = Self {
            board,
            rng: rng.into(),
            block_bytes,
            pool: Some(pool).into(),
            peek: owner.map(|handle| board::map(handle, false)),
            local: [const { Cell::new(Block::Painted) }; BLOCKS],
            doubtful: [const { Cell::new(false) }; BLOCKS],
            fetched: RefCell::default(),
        };
        if owner.is_some() {
            all.fill(CANARY);
        } else {
            for id in 0..BLOCKS {
                all.write(id * block_bytes, ledger.version(id as u32, 0))
                    .unwrap();
            }
        }
        Rc::new(ledger)
    }

    pub fn pool_handle(&self) -> Vec<u8> {
        board::handle(
            raw_pool(self.pool.borrow().as_ref().unwrap())
                .shared()
                .unwrap(),
        )
    }

    pub fn version(&self, id: u32, version: u64) -> &'static [u8] {
        let number = self.board.token.get() % OFFSETS + version * BLOCKS as u64 + u64::from(id);
        pattern(number, self.block_bytes)
    }

    /// Up to `count` blocks that are `usable`, scattered or in runs. Every eighth is never chosen.
    pub fn choose(&self, count: usize, usable: impl Fn(u32) -> bool) -> Vec<u32> {
        let mut rng = self.rng.borrow_mut();
        let mut ids: Vec<u32> = (0..BLOCKS as u32)
            .filter(|&id| id % 8 != 7 && usable(id))
            .collect();
        if rng.bool() {
            rng.shuffle(&mut ids);
        } else {
            let start = rng.usize(..=ids.len());
            ids.rotate_left(start);
        }
        ids.truncate(count);
        ids
    }

    /// Blocks of the owner that no unfinished write can reach.
    pub fn targets(&self, count: usize, reserved: bool) -> Vec<u32> {
        self.choose(count, |id| {
            (id >= RESERVED) == reserved && !self.doubtful[id as usize].get()
        })
    }

    /// The next version of each target, which is in doubt until `confirm`.
    pub fn post(&self, targets: &[u32], source: &mut Lease<Exposed>) {
        for (index, &id) in targets.iter().enumerate() {
            self.doubtful[id as usize].set(true);
            let version = self.board.posted[id as usize].add(1);
            source
                .write(index * self.block_bytes, self.version(id, version))
                .unwrap();
        }
    }

    /// A write has succeeded, so its bytes are in the owner's memory, whether that lives or not.
    pub fn confirm(&self, targets: &[u32]) {
        let peek = self.peek.as_ref().unwrap();
        for &id in targets {
            let (index, board) = (id as usize, &self.board);
            let wanted = self.version(id, board.posted[index].get());
            // SAFETY: the block lies in the mapping. Only an owner that paints it changes it now,
            // and then the result is not used.
            let differs = unsafe {
                let block = peek.start().as_ptr().add(index * self.block_bytes);
                libc::memcmp(block.cast(), wanted.as_ptr().cast(), wanted.len()) != 0
            };
            let landed = || {
                board.reclaimed.get() != 0 && board.landed[index].get() == board.posted[index].get()
            };
            if differs && !landed() {
                Class::FalseSuccess
                    .exit(format!("a write succeeded, but block {id} lacks its bytes"));
            }
            self.doubtful[index].set(false);
        }
    }

    /// An addition of one has succeeded: it saw a count that no other did.
    pub fn check_fetch(&self, word: u64) {
        let count = self.additions(word);
        if count >= self.board.adding.get() || !self.fetched.borrow_mut().insert(count) {
            Class::FalseSuccess.exit(format!(
                "an addition fetched {word:#x}, which counts {count}"
            ));
        }
        self.board.added.add(1);
    }

    fn additions(&self, word: u64) -> u64 {
        word.wrapping_sub(u64::from_ne_bytes(
            *self.version(WORD_BLOCK as u32, 0).first_chunk().unwrap(),
        ))
    }

    /// A read has succeeded.
    pub fn check_read(&self, lease: &Lease<Exposed>, sources: &[u32]) {
        let mut block = vec![0; self.block_bytes];
        for (index, &id) in sources.iter().enumerate() {
            lease.read(index * self.block_bytes, &mut block).unwrap();
            let wanted = self.version(id, 0);
            if block != wanted {
                let at = block.iter().zip(wanted).position(|(a, b)| a != b).unwrap();
                let class = if block[at] == CANARY {
                    Class::FalseSuccess
                } else {
                    Class::Corrupt
                };
                class.exit(format!(
                    "a read succeeded with {:#04x} at byte {at} of block {id}",
                    block[at]
                ));
            }
        }
    }

    /// Up to `count` painted blocks, and at least one.
    pub fn lend(self: &Rc<Self>, count: usize, reserved: bool) -> Option<(Lease<Exposed>, Loan)> {
        let ids = self.choose(count, |id| {
            (reserved || id < RESERVED) && self.local[id as usize].get() == Block::Painted
        });
        ids.first()?;
        let lease = self.pool.borrow().as_ref()?.lease(&ids).unwrap();
        self.check_canary(&lease);
        self.mark(&ids, Block::Lent);
        Some((
            lease,
            Loan {
                ledger: self.clone(),
                ids,
            },
        ))
    }

    /// Paints the abandoned blocks that have come back, and says whether all blocks are here.
    pub fn sweep(&self) -> bool {
        let Some(pool) = &*self.pool.borrow() else {
            return true;
        };
        for (id, block) in self.local.iter().enumerate() {
            if block.get() == Block::Abandoned
                && let Ok(mut lease) = pool.lease(&[id as u32])
            {
                lease.fill(CANARY);
                block.set(Block::Painted);
            }
        }
        self.local.iter().all(|block| block.get() == Block::Painted)
    }

    /// Each byte of the owner's pool is of the last version posted or, if that write did not finish,
    /// of the one before. If no peer can reach it any more, it is painted.
    pub fn audit_owner(&self, paint: bool) {
        let Some(pool) = &*self.pool.borrow() else {
            return;
        };
        let (mut all, added) = (pool.lease_all().unwrap(), self.board.added.get());
        let mut block = vec![0; self.block_bytes];
        for (index, landed) in self.board.landed.iter().enumerate() {
            let id = index as u32;
            let first = self.board.posted[index].get().saturating_sub(1);
            all.read(index * self.block_bytes, &mut block).unwrap();
            if index == WORD_BLOCK {
                let count = self.additions(u64::from_ne_bytes(*block.first_chunk().unwrap()));
                if !(added..=self.board.adding.get()).contains(&count) {
                    Class::Corrupt.exit(format!(
                        "the owner counts {count} additions, and {added} succeeded"
                    ));
                }
                block[..8].copy_from_slice(&self.version(id, 0)[..8]);
            }
            let versions = first..=self.board.posted[index].get();
            if let Some(whole) = versions
                .clone()
                .find(|&version| block == self.version(id, version))
            {
                landed.set(whole);
                continue;
            }
            let versions: Vec<_> = versions.map(|version| self.version(id, version)).collect();
            for (chunk, bytes) in block.chunks(256).enumerate() {
                let holds = |at: usize, part: &[u8]| {
                    versions
                        .iter()
                        .any(|version| version[chunk * 256 + at..].starts_with(part))
                };
                if !holds(0, bytes)
                    && let Some(at) = (0..bytes.len()).find(|&at| !holds(at, &bytes[at..=at]))
                {
                    let (byte, at) = (bytes[at], chunk * 256 + at);
                    Class::Corrupt.exit(format!(
                        "the owner has {byte:#04x} at byte {at} of block {id}, which nobody wrote"
                    ));
                }
            }
        }
        if paint {
            self.board.reclaimed.set(1);
            all.fill(CANARY);
        }
    }

    /// Nothing has touched a block since it was painted.
    pub fn audit_canaries(&self) {
        let Some(pool) = &*self.pool.borrow() else {
            return;
        };
        let painted =
            (0..BLOCKS as u32).filter(|&id| self.local[id as usize].get() == Block::Painted);
        self.check_canary(&pool.lease(&painted.collect::<Vec<_>>()).unwrap());
    }

    fn check_canary(&self, lease: &Lease<Exposed>) {
        let mut block = vec![0; self.block_bytes];
        for (index, id) in lease.ids().enumerate() {
            lease.read(index * self.block_bytes, &mut block).unwrap();
            if block[0] != CANARY || block[1..] != block[..block.len() - 1] {
                let at = block.iter().position(|&byte| byte != CANARY).unwrap();
                Class::Corrupt.exit(format!(
                    "byte {at} of block {id} was written while no operation had it"
                ));
            }
        }
    }

    fn mark(&self, ids: &[u32], block: Block) {
        ids.iter()
            .for_each(|&id| self.local[id as usize].set(block));
    }
}

impl Loan {
    pub fn blocks(&self) -> usize {
        self.ids.len()
    }

    pub fn repay(mut self, mut lease: Lease<Exposed>) {
        lease.fill(CANARY);
        self.ledger
            .mark(&std::mem::take(&mut self.ids), Block::Painted);
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        self.ledger.mark(&self.ids, Block::Abandoned);
    }
}
