//! Seeded bytes in which a misplaced, stale or missing range shows.

/// Fills `buffer` with the start of the pattern of `seed`.
pub fn fill(seed: u64, buffer: &mut [u8]) {
    let (words, tail) = buffer.as_chunks_mut::<8>();
    for (index, chunk) in words.iter_mut().enumerate() {
        *chunk = word(seed, index);
    }
    tail.copy_from_slice(&word(seed, words.len())[..tail.len()]);
}

/// The first `length` bytes of the pattern of `seed`.
pub fn bytes(seed: u64, length: usize) -> Vec<u8> {
    let mut buffer = vec![0; length];
    fill(seed, &mut buffer);
    buffer
}

/// The offset of the first byte that differs from the pattern of `seed`.
pub fn mismatch(seed: u64, buffer: &[u8]) -> Option<usize> {
    let (words, _) = buffer.as_chunks::<8>();
    let good = words
        .iter()
        .enumerate()
        .take_while(|(index, chunk)| **chunk == word(seed, *index))
        .count();
    let within = buffer[good * 8..]
        .iter()
        .zip(word(seed, good))
        .position(|(found, wanted)| *found != wanted)?;
    Some(good * 8 + within)
}

/// Asserts that `buffer` is the start of the pattern of `seed`.
#[track_caller]
pub fn check(seed: u64, buffer: &[u8]) {
    if let Some(offset) = mismatch(seed, buffer) {
        panic!(
            "byte {offset} of {} is {:#04x}, which is not pattern {seed}",
            buffer.len(),
            buffer[offset]
        );
    }
}

fn word(seed: u64, index: usize) -> [u8; 8] {
    let start = seed.wrapping_add(1).wrapping_mul(0xd6e8_feb8_6659_fd93);
    let mixed = start
        .wrapping_add(index as u64)
        .wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (mixed ^ (mixed >> 32)).to_le_bytes()
}
