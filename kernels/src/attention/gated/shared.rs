//! Scores that value heads have in common.

use crate::{PANEL, padded};

/// Keeps the scores of some queries and keys, before any decay, for all the value heads that share them. Mamba-2 has
/// dozens of those, for which scoring would be a third of the work.
///
/// Whichever head first needs a chunk's scores leaves them here. Each block of scores is followed by a mark.
pub struct SharedScores<'a> {
    blocks: &'a mut [f32],
    chunk: usize,
}

impl<'a> SharedScores<'a> {
    pub(super) const KNOWN: f32 = 1.0;
    /// The delta rule's, and the query's.
    const PASSES: usize = 2;

    /// The floats that [`new`](Self::new) needs, for `tokens` in runs of `chunk`.
    pub fn len(tokens: usize, chunk: usize) -> usize {
        tokens.div_ceil(chunk) * Self::PASSES * block_len(chunk.min(tokens))
    }

    /// Knows no scores yet. It serves only calls with the same q, k and rule, and one query head.
    pub fn new(buffer: &'a mut [f32], tokens: usize, chunk: usize) -> Self {
        let (blocks, chunk) = (&mut buffer[..Self::len(tokens, chunk)], chunk.min(tokens));
        for (index, block) in blocks.chunks_exact_mut(block_len(chunk)).enumerate() {
            let own = chunk.min(tokens - index / Self::PASSES * chunk);
            block[own * padded(own)] = 0.0;
        }
        Self { blocks, chunk }
    }

    /// Those from the chunk that starts at `token`.
    #[inline(always)]
    pub(super) fn starting_at(&mut self, token: usize) -> SharedScores<'_> {
        let start = token / self.chunk * Self::PASSES * block_len(self.chunk);
        SharedScores { blocks: &mut self.blocks[start..], chunk: self.chunk }
    }

    /// The scores of the first chunk, which has `tokens`, and their mark.
    #[inline(always)]
    pub(super) fn of_pass(&mut self, pass: usize, tokens: usize) -> &mut [f32] {
        assert!(pass < Self::PASSES);
        &mut self.blocks[pass * block_len(self.chunk)..][..=tokens * padded(tokens)]
    }
}

/// A mark has a cache line, so that the next block is aligned.
fn block_len(chunk: usize) -> usize {
    chunk * padded(chunk) + PANEL
}
