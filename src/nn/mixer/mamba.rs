//! Mamba-1 (Gu and Dao, 2023): one state of `[N, channels]`, each value of which decays at its own rate.

use std::{array, sync::Arc};

use linattn_kernels::{Curve, MatMut, MatRef, STRIP, SelectiveInputs, even_runs};

use super::flops_of;
use crate::{
    Linear, Norm,
    exec::{Exec, Scratch},
    nn::{
        Activations, Convolution, Input, LayerState, Pointwise, Residual, Sequences,
        convolution::split_cols,
        project::{Projection, plain, project_each},
    },
    ops::HeadLayout,
};

/// A value of the state needs an exponential for each token, and so takes as long as this many FLOPs of a projection.
const FLOPS_PER_STATE_VALUE: usize = 32;

#[derive(Clone, Debug)]
pub(crate) struct Mamba {
    /// One head, with N for the width of its keys.
    pub layout: HeadLayout,
    pub x_proj: Linear,
    /// The output gate.
    pub z_proj: Linear,
    pub conv: Convolution,
    /// What the convolved x selects: the time steps in a few values, B and C.
    pub selections: [Linear; 3],
    /// Of those three.
    pub selection_norms: Option<[Norm; 3]>,
    /// Widens the first of them to a time step for each channel.
    pub dt_proj: Linear,
    /// Shared with the journals of streams that may go back.
    pub scan: Arc<SelectiveScan>,
    pub o_proj: Linear,
}

/// The weights of the recurrence.
#[derive(Debug)]
pub(crate) struct SelectiveScan {
    /// `−exp(A_log)`, as `[N, channels]`.
    pub decay_rates: Vec<f32>,
    /// D, for each channel.
    pub skip: Vec<f32>,
}

impl Mamba {
    pub(super) fn forward(&self, exec: Exec, residual: Residual<'_>, sequences: &mut Sequences) {
        let width = self.layout.value_width();
        let [x, gate] = project_each(exec, residual.input(), self.inputs());

        // x = silu(conv1d(x))
        let [x] = Convolution::forward(array::from_ref(&self.conv), exec, [&x], [Pointwise::SILU], sequences);

        // dt, B, C = norms(selections(x));  dt = softplus(dt_proj(dt))
        let mut selected = project_each(exec, (&x).into(), self.selections.each_ref().map(plain));
        for (norm, values) in self.selection_norms.iter().flatten().zip(&mut selected) {
            norm.apply_in_place(exec, values);
        }
        let [dt, b, c] = &selected;
        let softplus = Projection::Through(&self.dt_proj, Pointwise::Curve(Curve::Softplus, 1.0));
        let [dt] = project_each(exec, Input::from(dt), [Some(softplus)]);

        // S ← exp(dt · A) · S + B ⊗ dt·x;  out = SᵀC + D·x
        let scan = self.scan.clone();
        sequences.note_recurrence(exec, [&x, &dt, b, c], move |exec, kept, inputs| drop(scan.run(exec, kept, inputs)));
        let out = self.scan.run(exec, sequences, [&x, &dt, b, c]);

        // out = out · silu(z)
        let out = Activations::new(out, width, self.o_proj.rounding(exec)).finish(exec, &|out| {
            let gate = out.of(&gate);
            exec.kernels.multiply(out.values.reborrow(), gate);
        });
        self.o_proj.write(exec, &out, residual.output());
    }

    fn inputs(&self) -> [Option<Projection<'_>>; 2] {
        [plain(&self.x_proj), Some(Projection::Through(&self.z_proj, Pointwise::SILU))]
    }

    pub(super) fn flops_per_token(&self) -> usize {
        let inner = self.selections.iter().chain([&self.dt_proj, &self.o_proj]).map(Linear::flops_per_row);
        flops_of(self.inputs()) + inner.sum::<usize>() + 2 * self.conv.taps.len() + self.layout.flops(1, 2)
    }
}

impl SelectiveScan {
    /// Each sequence is divided among its threads by channels.
    fn run(&self, exec: Exec, sequences: &mut Sequences, [x, dt, b, c]: [&[f32]; 4]) -> Scratch {
        let (width, rates) = (self.skip.len(), MatRef::new(&self.decay_rates, self.skip.len()));
        let work = |rows: usize| rows * self.decay_rates.len() * FLOPS_PER_STATE_VALUE;
        let [out] = sequences.map(exec, [width], &|_, rows| work(rows), &|exec, sequence, [out]| {
            let [x, dt] = [x, dt].map(|all| MatRef::new(sequence.of(all, width), width));
            let [b, c] = [b, c].map(|all| MatRef::new(sequence.of(all, rates.rows()), rates.rows()));
            let inputs = SelectiveInputs { x, dt, b, c, rates, skip: &self.skip };

            let mut zeros = Scratch::new(if sequence.state.is_none() { self.decay_rates.len() } else { 0 });
            zeros.fill(0.0);
            let state = MatMut::new(sequence.state.map_or(&mut zeros[..], LayerState::matrices), width);
            let runs = even_runs(width, exec.tasks_for(work(out.rows())), STRIP);
            exec.for_each_run(runs, [state, out], split_cols, |exec, channels, [state, out]| {
                exec.kernels.selective_scan(inputs.slice_channels(channels), state, out);
            });
        });
        out
    }
}
