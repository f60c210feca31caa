//! The layers that both kinds of model are made of.

use std::borrow::BorrowMut;

use super::State;
use crate::{
    Error, Mode, Norm, Result,
    error::check_len,
    exec::Exec,
    nn::{Layer, Operator, Pass, WEIGHT_TRAFFIC_IN_ROWS},
};

#[derive(Clone)]
pub(crate) struct Stack {
    /// At least one, and all of one shape.
    pub layers: Vec<Layer>,
    pub final_norm: Option<Norm>,
    /// Whether a state has the stream's last output, from which a language model predicts.
    pub keeps_last_hidden: bool,
    pub fingerprint: u128,
    /// The bytes of weights that one token reads, including those of a language model's head.
    #[cfg_attr(not(feature = "cli"), expect(dead_code, reason = "only the program reports it"))]
    pub bytes_per_token: usize,
}

impl Stack {
    pub fn width(&self) -> usize {
        self.layers[0].attention.width()
    }

    pub fn flops_per_token(&self) -> usize {
        self.layers.len() * self.layers[0].flops_per_token()
    }

    /// The FLOPs that would take as long as `tokens` tokens.
    pub fn work(tokens: usize, flops_per_token: usize) -> usize {
        tokens.max(WEIGHT_TRAFFIC_IN_ROWS).saturating_mul(flops_per_token)
    }

    /// A sequence that is cut at multiples of this gives the same bits as a whole one.
    pub fn chunk(&self, exec: Exec) -> usize {
        self.layers[0].attention.chunk(exec)
    }

    pub fn is_bidirectional(&self) -> bool {
        matches!(self.layers[0].attention.operator, Operator::Linear(operator) if operator.mode == Mode::Bidirectional)
    }

    pub fn check_streams(&self) -> Result<()> {
        if self.is_bidirectional() {
            return Err(Error::invalid("a bidirectional model needs whole sequences, so it has no state"));
        }
        Ok(())
    }

    pub fn check_states<S: BorrowMut<State>>(&self, sequences: usize, states: &[S]) -> Result<()> {
        self.check_streams()?;
        check_len("the states", states.len(), &[sequences])?;
        if states.iter().all(|state| state.borrow().model == self.fingerprint) {
            Ok(())
        } else {
            Err(Error::ForeignState)
        }
    }

    pub fn new_state(&self) -> Result<State> {
        self.check_streams().map(|()| self.zero_state())
    }

    pub fn zero_state(&self) -> State {
        let layers = self.layers.iter().map(|layer| layer.attention.zero_state()).collect();
        State { model: self.fingerprint, tokens: 0, layers, last_hidden: vec![0.0; self.last_hidden_len()] }
    }

    /// The number of floats in the plain form of a state.
    pub fn state_len(&self) -> usize {
        self.layers.len() * self.layers[0].attention.state_len() + self.last_hidden_len()
    }

    fn last_hidden_len(&self) -> usize {
        if self.keeps_last_hidden { self.width() } else { 0 }
    }

    /// Takes one block through every layer; in place without `x`.
    pub fn run_block<S: BorrowMut<State> + Send>(
        &self,
        exec: Exec,
        (mut x, y): (Option<&[f32]>, &mut [f32]),
        pass: Pass<'_>,
        mut states: Option<&mut [S]>,
    ) {
        if y.is_empty() {
            return;
        }
        for index in 0..self.layers.len() {
            self.run_layer(exec, index, (x.take(), y), pass, states.as_deref_mut());
        }
        self.run_final_norm(exec, y);
        for (sequence, state) in states.into_iter().flatten().enumerate() {
            state.borrow_mut().tokens += pass.keys.rows(sequence..sequence + 1).len() as u64;
        }
    }

    pub fn run_layer<S: BorrowMut<State> + Send>(
        &self,
        exec: Exec,
        index: usize,
        rows: (Option<&[f32]>, &mut [f32]),
        pass: Pass<'_>,
        states: Option<&mut [S]>,
    ) {
        self.layers[index].forward(exec, rows, pass, states, &|state| &mut state.borrow_mut().layers[index]);
    }

    pub fn run_final_norm(&self, exec: Exec, y: &mut [f32]) {
        if let Some(norm) = &self.final_norm {
            norm.apply(exec, None, y);
        }
    }
}
