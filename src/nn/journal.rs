//! How a stream goes back: it takes a step of several tokens, and then keeps only the first few.
//!
//! Each kind of state has its own way. Cached keys and the histories of convolutions are cut. A recurrence is copied
//! once before the step, and then runs again on the inputs of the tokens that stay. No way reads a weight matrix.

use std::{
    fmt, mem,
    ops::Range,
    panic::{RefUnwindSafe, UnwindSafe},
    slice,
};

use super::{LayerState, Sequences, Stream};
use crate::{
    Result,
    exec::{Exec, memory},
    ops::Offsets,
};

/// What a journal can hold, so that a state stays as free to move and share as plain numbers are.
pub(super) trait Portable: Send + Sync + UnwindSafe + RefUnwindSafe + 'static {}

impl<T: Send + Sync + UnwindSafe + RefUnwindSafe + 'static> Portable for T {}

/// Puts a layer's state where it would be after the tokens that stay. Those are the rows of the one sequence.
type Redo = Box<dyn FnOnce(Exec, &mut Sequences) + Send + Sync + UnwindSafe + RefUnwindSafe>;

/// What a stream notes during a step, in order to go back.
#[derive(Default)]
pub(crate) struct Journal {
    /// The stream's tokens before the step, while it is open.
    start: Option<u64>,
    /// The recurrence of each layer before the step. The memory serves step after step.
    before: Vec<LayerState>,
    /// With their layers.
    redos: Vec<(usize, Redo)>,
    /// The stream's readout after each token of the step, end to end.
    pub readouts: Vec<f32>,
}

/// A fork has no step to go back in.
impl Clone for Journal {
    fn clone(&self) -> Self {
        Self::default()
    }
}

impl fmt::Debug for Journal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Journal").field("start", &self.start).finish_non_exhaustive()
    }
}

impl LayerState {
    /// A place for a copy of its recurrence.
    fn room_for_recurrence(&self) -> Result<Self> {
        Ok(match self {
            Self::Linear(state) => Self::Linear(state.try_clone()?),
            Self::Gated { matrices, .. } if !matrices.is_empty() => {
                Self::Gated { matrices: memory::buffer("a state", matrices.len())?, history: Default::default() }
            }
            _ => Self::Stateless,
        })
    }

    fn copy_recurrence(&self, exec: Exec, to: &mut Self) {
        match (self, to) {
            (Self::Linear(state), Self::Linear(to)) => to.copy_from(state),
            (Self::Gated { matrices, .. }, Self::Gated { matrices: to, .. }) => {
                exec.map_rows(to, 1, |at, to| to.copy_from_slice(&matrices[at]));
            }
            _ => {}
        }
    }

    fn swap_recurrence(&mut self, other: &mut Self) {
        match (self, other) {
            (Self::Linear(state), Self::Linear(other)) => mem::swap(state, other),
            (Self::Gated { matrices, .. }, Self::Gated { matrices: other, .. }) => mem::swap(matrices, other),
            _ => {}
        }
    }
}

impl Stream {
    /// Gets the memory that [`open_journal`](Self::open_journal) needs.
    pub fn reserve_journal(&mut self) -> Result<()> {
        if self.journal.before.is_empty() {
            self.journal.before = self.layers.iter().map(LayerState::room_for_recurrence).collect::<Result<_>>()?;
        }
        Ok(())
    }

    /// Lets it go back in its next step, which must be one block of tokens.
    pub fn open_journal(&mut self) {
        self.journal.start = Some(self.tokens);
        self.caches_mut().for_each(|cache| cache.hold());
    }

    pub fn has_open_journal(&self) -> bool {
        self.journal.start.is_some()
    }

    /// Closes an open journal, and forgets the step's last tokens. At least one must stay.
    pub fn go_back(&mut self, exec: Exec, dropped: usize) {
        let Some(start) = self.journal.start.take() else { return };
        let (mut journal, end) = (mem::take(&mut self.journal), self.tokens - dropped as u64);
        if dropped > 0 {
            let (kept, width) = ((end - start) as usize, self.readout.len());
            self.readout.copy_from_slice(&journal.readouts[(kept - 1) * width..][..width]);
            self.layers.iter_mut().zip(&mut journal.before).for_each(|(layer, before)| layer.swap_recurrence(before));
            self.tokens = start;
            let mut stream = &mut *self;
            let mut sequences = Sequences::new(1, Offsets::Even(kept), Some(slice::from_mut(&mut stream)));
            for (layer, redo) in journal.redos.drain(..) {
                sequences.layer = layer;
                redo(exec, &mut sequences);
            }
            self.draft.iter_mut().for_each(|draft| draft.cut(draft.tokens - dropped as u64));
        }
        self.cut(end);
        journal.redos.clear();
        self.journal = journal;
    }

    /// Cuts what grows with the stream to its first `tokens`.
    pub fn cut(&mut self, tokens: u64) {
        self.tokens = tokens;
        self.caches_mut().for_each(|cache| cache.cut(tokens));
    }
}

impl Sequences<'_, '_> {
    /// Call this before a recurrence moves the layer's state on, with all its `inputs` that have a row for each token.
    /// `again` must move the state on in the same way, given the first rows of those for one sequence.
    pub(super) fn note_recurrence<const N: usize>(
        &mut self,
        exec: Exec,
        inputs: [&[f32]; N],
        again: impl Fn(Exec, &mut Sequences, [&[f32]; N]) + Clone + Portable,
    ) {
        let (layer, all_rows) = (self.layer, self.rows());
        self.note(|rows, stream| {
            stream.layers[layer].copy_recurrence(exec, &mut stream.journal.before[layer]);
            let widths = inputs.map(|values| values.len() / all_rows);
            let own: [_; N] =
                std::array::from_fn(|at| inputs[at][rows.start * widths[at]..rows.end * widths[at]].to_vec());
            let again = again.clone();
            Box::new(move |exec, sequences| {
                let kept = std::array::from_fn(|at| &own[at][..sequences.rows() * widths[at]]);
                again(exec, sequences, kept);
            })
        });
    }

    /// Call this before the rows `x` enter the part `place` of the layer's history, and push out as many.
    pub(super) fn note_history(&mut self, place: Range<usize>, x: &[f32]) {
        let (layer, all_rows) = (self.layer, self.rows());
        self.note(|rows, stream| {
            let width = x.len() / all_rows;
            let (before, place) = (&stream.layers[layer].history()[place.clone()], place.clone());
            let all = [before, &x[rows.start * width..rows.end * width]].concat();
            Box::new(move |_, sequences| {
                let kept = &all[sequences.rows() * width..][..place.len()];
                for stream in sequences.streams.iter_mut().flat_map(|streams| streams.iter_mut()) {
                    stream.layers[layer].history()[place.clone()].copy_from_slice(kept);
                }
            })
        });
    }

    /// Adds to each open journal what `redo_of` makes of its sequence's rows and its stream.
    fn note(&mut self, redo_of: impl Fn(Range<usize>, &mut Stream) -> Redo) {
        let streams = self.streams.iter_mut().flat_map(|streams| streams.iter_mut()).enumerate();
        for (sequence, stream) in streams.filter(|(_, stream)| stream.has_open_journal()) {
            let redo = redo_of(self.offsets.rows(sequence..sequence + 1), stream);
            stream.journal.redos.push((self.layer, redo));
        }
    }
}
