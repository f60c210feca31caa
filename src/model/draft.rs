//! Runs a model's draft block: it follows a stream as that is read, and guesses how it goes on.

use std::ops::Range;

use linattn_kernels::{Epilogue, MatMut, STRIP};

use super::{Network, network::Streams};
use crate::{
    Engine, Linear, Result,
    exec::{Exec, Scratch},
    nn::{Input, Role, Sequences, Stream, ends::Tokens},
    ops::Offsets,
};

/// Drafts come from this many rows of the head, and from those near the text's latest tokens. A vocabulary lists its
/// commonest tokens first, and reading all of a large one would cost several times as much as the block.
const COMMON_TOKENS: usize = 1 << 15;
const LATEST_TOKENS: usize = 1024;

/// The rows of the head that one task reads.
const SLAB: usize = 16 * STRIP;

/// A stream that has read all of `ids` but the last, and how many tokens should be drafted to follow that one.
pub(crate) struct DraftRequest<'a> {
    pub stream: &'a mut Stream,
    pub ids: &'a [u32],
    pub count: usize,
    pub drafts: &'a mut Vec<u32>,
}

impl Network {
    /// Sets whether the draft block, if there is one, follows a stream from now on. It drafts better the more of the
    /// stream it has followed. Its positions count from where it joined, since only their differences matter.
    pub fn set_drafting(&self, stream: &mut Stream, is_on: bool) -> Result<()> {
        match self.draft_block.as_ref().filter(|_| is_on) {
            Some(block) if stream.draft.is_none() => {
                stream.draft = Some(block.new_stream(self.weights.precision)?.into());
            }
            Some(_) => {}
            None => stream.draft = None,
        }
        Ok(())
    }

    /// Adds a block of tokens to the caches of the draft block. The streams have counted those tokens, and their
    /// readouts are still the hidden rows before them.
    pub(super) fn feed_draft_block(&self, exec: Exec, embeddings: &[f32], hidden: &[f32], sequences: &mut Sequences) {
        let Some(block) = self.draft_block.as_ref().filter(|_| sequences.has_drafting_stream()) else { return };
        let (width, mut offsets, mut drafts) = (self.width(), vec![0], Streams::new());
        let (mut next, mut before) = (Scratch::new(hidden.len()), Scratch::new(hidden.len()));
        for (sequence, stream) in sequences.streams.iter_mut().flat_map(|all| all.iter_mut()).enumerate() {
            let rows = sequences.offsets.rows(sequence..sequence + 1);
            let Some(draft) = stream.draft.as_deref_mut() else { continue };
            // A stream's first token follows no hidden row.
            let (is_new, mut end) = (stream.tokens == rows.len() as u64, offsets[drafts.len()]);
            for row in rows.clone().skip(is_new.into()) {
                let earlier = if row == rows.start { &stream.readout } else { &hidden[(row - 1) * width..][..width] };
                before[end * width..][..width].copy_from_slice(earlier);
                next[end * width..][..width].copy_from_slice(&embeddings[row * width..][..width]);
                end += 1;
            }
            offsets.push(end);
            drafts.push(draft);
        }
        let len = offsets[drafts.len()] * width;
        if len > 0 {
            let mut sequences = Sequences::new(drafts.len(), Offsets::Listed(&offsets), Some(&mut drafts));
            sequences.role = Role::Keys;
            block.forward(exec, &next[..len], &before[..len], &mut sequences);
        }
    }

    /// Adds the draft block's guesses to each request whose stream it follows. No stream changes.
    pub fn draft(&self, engine: &Engine, mut requests: Vec<DraftRequest<'_>>) {
        let Some((block, head)) = self.draft_block.as_ref().zip(self.output.head.as_ref()) else { return };
        // A stream that is short of memory goes without drafts.
        requests.retain_mut(|own| own.stream.draft.as_mut().is_some_and(|draft| draft.reserve(own.count).is_ok()));
        // Those that have enough then leave from the end.
        requests.sort_by_key(|own| usize::MAX - own.count);
        let slabs = likely_rows(head.outputs(), requests.iter().map(|own| own.ids));
        let mut hidden: Vec<f32> = requests.iter().flat_map(|own| own.stream.readout.iter().copied()).collect();
        let mut ids: Vec<u32> = requests.iter().filter_map(|own| own.ids.last().copied()).collect();
        self.run_stepwise(engine, requests.len(), |exec| {
            for round in 0..requests.first().map_or(0, |own| own.count) {
                let count = requests.partition_point(|own| own.count > round);
                let drafts = requests[..count].iter_mut().filter_map(|own| own.stream.draft.as_deref_mut());
                let (mut drafts, mut room): (Streams<'_>, _) = (drafts.collect(), Scratch::default());
                let mut sequences = Sequences::new(count, Offsets::Even(1), Some(&mut drafts));
                let embeddings = self.input.forward(exec, Tokens::Ids(&ids[..count]), &sequences, &mut room);
                hidden = block.forward(exec, embeddings, &hidden[..count * self.width()], &mut sequences).to_vec();
                drop(sequences);
                drop(drafts);
                ids = likeliest(exec, head, &slabs, &hidden);
                requests.iter_mut().zip(&ids).for_each(|(own, &id)| own.drafts.push(id));
            }
        });
        for own in requests {
            own.stream.draft.iter_mut().for_each(|draft| draft.cut(draft.tokens - own.count as u64));
        }
    }
}

/// The runs of a head's rows that are worth reading for these texts: whole strips, up to a [`SLAB`] of them.
fn likely_rows<'a>(vocab_size: usize, texts: impl Iterator<Item = &'a [u32]>) -> Vec<Range<usize>> {
    let mut is_likely: Vec<_> = (0..vocab_size).step_by(STRIP).map(|first| first < COMMON_TOKENS).collect();
    texts.flat_map(|ids| ids.iter().rev().take(LATEST_TOKENS)).for_each(|&id| is_likely[id as usize / STRIP] = true);
    let mut slabs: Vec<Range<usize>> = Vec::new();
    for first in (0..vocab_size).step_by(STRIP).filter(|first| is_likely[first / STRIP]) {
        let end = vocab_size.min(first + STRIP);
        match slabs.last_mut() {
            Some(last) if last.end == first && last.len() < SLAB => last.end = end,
            _ => slabs.push(first..end),
        }
    }
    slabs
}

/// For each row of `hidden`, the token in `slabs` that has the largest logit.
fn likeliest(exec: Exec, head: &Linear, slabs: &[Range<usize>], hidden: &[f32]) -> Vec<u32> {
    let (rows, x) =
        (hidden.len() / head.inputs(), Input::from(hidden).prepare(exec, head.inputs(), head.rounding(exec)));
    let mut best = vec![(f32::NEG_INFINITY, 0); slabs.len() * rows];
    exec.for_each(slabs.iter().zip(best.chunks_mut(rows)), |exec, (slab, best)| {
        let mut logits = Scratch::new(rows * slab.len());
        head.write_tile(exec, (&x).into(), slab.start, Epilogue::default(), MatMut::new(&mut logits, slab.len()));
        for (logits, best) in logits.chunks(slab.len()).zip(best) {
            let largest = exec.kernels.largest(logits);
            *best = (largest, slab.start + logits.iter().position(|&logit| logit == largest).unwrap_or(0));
        }
    });
    let of_row = |row| best[row..].iter().step_by(rows).max_by(|a, b| a.0.total_cmp(&b.0)).map_or(0, |best| best.1);
    (0..rows).map(|row| of_row(row) as u32).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn drafts_come_from_the_common_tokens_and_from_those_near_the_latest() {
        let (old, late, last) = (100_000, 200_000, 248_299);
        let text = [vec![old], vec![7; LATEST_TOKENS - 2], vec![late, last]].concat();
        let slabs = likely_rows(248_300, [&text[..]].into_iter());
        let has = |id: u32| slabs.iter().any(|slab| slab.contains(&(id as usize)));
        assert_eq!([0, 32_767, 32_768, old, late, last].map(has), [true, true, false, false, true, true]);
        assert!(slabs.iter().all(|slab| slab.start % STRIP == 0 && slab.len() <= SLAB && slab.end <= 248_300));
    }

    #[test]
    fn the_likeliest_token_is_sought_in_the_given_rows_only() {
        // The logit of token n is n times the input.
        let head = Linear::new(&Vec::from_iter((0..4 * STRIP).map(|id| id as f32)), [4 * STRIP, 1], None).unwrap();
        let slabs = [STRIP..2 * STRIP, 3 * STRIP..4 * STRIP - 1];
        let found = Engine::new().unwrap().run(0, |exec| likeliest(exec, &head, &slabs, &[1.0, -1.0]));
        assert_eq!(found, [4 * STRIP as u32 - 2, STRIP as u32]);
    }
}
