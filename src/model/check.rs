//! Checks drafted tokens: one pass gives the logits after each, and the streams then drop those that were wrong.

use super::{Network, Output, batch::Spans, forward::Pass};
use crate::{
    Engine, Result,
    exec::{Exec, Scratch},
    nn::{
        Sequences, Stream, Target,
        ends::{Tokens, scale},
        work,
    },
};

impl Network {
    /// Continues each stream with its few `ids`, which lie between two of `offsets`, and gives the `logits` after every
    /// one. They have the same bits as after steps of one token. Each stream must then [go back](Self::go_back), if
    /// only by nothing, before it is used again. If it fails, the streams are as they were.
    pub fn check_drafts(
        &self,
        engine: &Engine,
        ids: &[u32],
        offsets: &[usize],
        streams: &mut [&mut Stream],
        logits: &mut [f32],
    ) -> Result<()> {
        let (spans, width) = (Spans::packed(offsets), self.width());
        self.check_batch(crate::Batch::packed(ids, offsets).into())?;
        self.prepare(spans, Some(streams))?;
        let has_drafts = |sequence: usize| spans.real_rows(sequence).len() > 1;
        let drafting = || (0..spans.sequences).filter(|&sequence| has_drafts(sequence));
        drafting().try_for_each(|sequence| streams[sequence].reserve_journal())?;
        drafting().for_each(|sequence| streams[sequence].open_journal());

        self.run_stepwise(engine, ids.len(), |exec| {
            let (mut hidden, pass) = (Scratch::new(ids.len() * width), Pass { network: self, output: Output::Hidden });
            let mut sequences = Sequences::new(spans.sequences, spans.offsets, Some(streams));
            pass.run_block(exec, Tokens::Ids(ids), &mut hidden, &mut sequences);
            scale(&mut hidden, self.output.scale);
            self.output.head.iter().for_each(|head| head.write(exec, &hidden, Target::Overwrite(logits)));
            for (sequence, rows) in drafting().map(|sequence| (sequence, spans.real_rows(sequence))) {
                hidden[rows.start * width..rows.end * width].clone_into(&mut streams[sequence].journal.readouts);
            }
        });
        Ok(())
    }

    /// Makes a stream as it would be if its last check had not had its last `dropped` tokens.
    pub fn go_back(&self, engine: &Engine, stream: &mut Stream, dropped: usize) {
        if stream.has_open_journal() {
            self.run_stepwise(engine, dropped, |exec| stream.go_back(exec, dropped));
        }
    }

    /// Runs work on about so many `tokens`, with every recurrence taking them one by one, as it does in decoding.
    pub(super) fn run_stepwise<T>(&self, engine: &Engine, tokens: usize, run: impl FnOnce(Exec) -> T) -> T {
        engine.tuned_for(self.tuning_key).run(work(tokens, self.flops_per_token), |mut exec| {
            exec.chunk_size = 1;
            run(exec.with_precision(self.weights.precision))
        })
    }
}
