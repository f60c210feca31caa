//! Memory that is ready for the next copies of a state.
//!
//! Fresh memory takes far longer to fault in than to fill, above all in a virtual machine. A short turn makes several
//! copies, and would spend up to half of its time on that.

use linattn_kernels::Arena;

use crate::{LanguageModel, State};

/// What a reply's reading and the next turn need together.
const MOST: u64 = 5;

/// They take at most this part of a cache's budget.
const BUDGET_DIVISOR: u64 = 8;

pub(crate) struct Spares {
    arenas: Vec<Arena>,
    /// The floats in each.
    len: usize,
    wanted: usize,
}

impl Spares {
    /// Takes their size out of `budget`.
    pub(super) fn new(model: &LanguageModel, budget: &mut u64) -> Self {
        let len = model.new_state().map_or(0, |state| state.stream.arena_len());
        let bytes = (len * size_of::<f32>()) as u64;
        let wanted = (*budget / BUDGET_DIVISOR).checked_div(bytes).unwrap_or(0).min(MOST);
        *budget -= wanted * bytes;
        Self { arenas: Vec::new(), len, wanted: wanted as usize }
    }

    pub fn is_full(&self) -> bool {
        self.arenas.len() == self.wanted
    }

    /// Adds one, unless there are enough.
    pub fn prepare(&mut self) {
        if !self.is_full() {
            let arena = Arena::new(self.len);
            arena.fault_in();
            self.arenas.push(arena);
        }
    }

    /// A copy of `state`, unless memory is short.
    pub(super) fn fork(&mut self, state: &State) -> Option<State> {
        state.try_clone_in(self.arenas.pop().unwrap_or_else(|| Arena::new(self.len))).ok()
    }
}
