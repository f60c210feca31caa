use linattn_kernels::Buffer;

use crate::AttentionState;

/// What one layer remembers of a stream.
#[derive(Clone, Debug)]
pub(crate) struct LayerState {
    pub memory: Memory,
    /// The history of each convolution, in the order of the branches.
    pub history: Vec<f32>,
}

/// The state of the layer's operator.
#[derive(Clone, Debug)]
pub(crate) enum Memory {
    Linear(AttentionState),
    /// `[value heads, K, V]`.
    Gated(Buffer),
}

const MADE_BY_THE_LAYER: &str = "a state is checked against the model before it is used";

impl LayerState {
    pub fn linear(&mut self) -> &mut AttentionState {
        let Memory::Linear(state) = &mut self.memory else { unreachable!("{MADE_BY_THE_LAYER}") };
        state
    }

    pub fn gated(&mut self) -> &mut [f32] {
        let Memory::Gated(state) = &mut self.memory else { unreachable!("{MADE_BY_THE_LAYER}") };
        state
    }

    pub fn reset(&mut self) {
        match &mut self.memory {
            Memory::Linear(state) => state.reset(),
            Memory::Gated(state) => state.fill(0.0),
        }
        self.history.fill(0.0);
    }

    /// Appends the plain form, which state files hold: the operator's state, and then the history.
    pub fn export(&self, plain: &mut Vec<f32>) {
        match &self.memory {
            Memory::Linear(state) => state.export(plain),
            Memory::Gated(state) => plain.extend_from_slice(state),
        }
        plain.extend(&self.history);
    }

    /// Replaces the state with a plain form.
    pub fn import(&mut self, plain: &[f32], tokens: u64) {
        let (memory, history) = plain.split_at(plain.len() - self.history.len());
        match &mut self.memory {
            Memory::Linear(state) => state.import(memory, tokens),
            Memory::Gated(state) => state.copy_from_slice(memory),
        }
        self.history.copy_from_slice(history);
    }
}
