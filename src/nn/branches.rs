//! Runs all the branches of a layer on one block of tokens.

use std::{array, mem};

use linattn_kernels::{MatRef, padded};

use super::{Branch, Mix, Norm, Pass, norm::FLOPS_PER_VALUE, write_together};
use crate::exec::Exec;

/// One `T` for each of q, k, v, the decay, beta and the output gate.
pub(super) type Each<T> = [T; 6];

/// The branches that a pass needs. A missing one has empty slices throughout.
pub(super) struct Branches<'a> {
    pub branches: Each<Option<&'a Branch>>,
    pub rows: usize,
    pub pass: Pass<'a>,
}

impl Branches<'_> {
    fn each(&self, size: impl Fn(&Branch) -> usize) -> Each<usize> {
        self.branches.map(|branch| branch.map_or(0, &size))
    }

    /// The widths of the projections, and of what the mixes make of them.
    fn widths(&self) -> [Each<usize>; 2] {
        let mixed = self.each(|branch| if branch.mix.is_some() { branch.outputs() } else { 0 });
        [self.each(|branch| branch.linear.outputs()), mixed]
    }

    pub fn scratch_len(&self) -> usize {
        self.widths().as_flattened().iter().map(|width| padded(self.rows * width)).sum()
    }

    /// The result of each branch for `norm(x)`. `histories` has one item per sequence.
    pub fn run<'h, 's>(
        &self,
        exec: Exec,
        x: (Option<&Norm>, &[f32]),
        histories: Option<impl Iterator<Item = &'h mut [f32]>>,
        mut scratch: &'s mut [f32],
    ) -> Each<&'s [f32]> {
        let mut carve = |len: usize| &mut take_front(&mut scratch, padded(len))[..len];
        let [mut values, mixed] = self.widths().map(|widths| widths.map(|width| carve(self.rows * width)));
        self.project(exec, x, reborrow(&mut values));
        if !self.branches.into_iter().flatten().all(Branch::is_plain) {
            // The result of a mix takes the place of the projection, which becomes its source.
            let mut sources: Each<&[f32]> = Default::default();
            for (index, mixed) in mixed.into_iter().enumerate().filter(|(_, mixed)| !mixed.is_empty()) {
                let projected = mem::replace(&mut values[index], mixed);
                sources[index] = projected;
            }
            let resumed = histories.is_some();
            for (sequence, history) in histories.into_iter().flatten().enumerate() {
                self.resume(exec, (sequence, history), sources, reborrow(&mut values));
            }
            self.refine(exec, resumed, sources, reborrow(&mut values));
        }
        values.map(|values| &*values)
    }

    fn project(&self, exec: Exec, (norm, x): (Option<&Norm>, &[f32]), y: Each<&mut [f32]>) {
        let (width, [widths, _]) = (x.len() / self.rows, self.widths());
        let cut = |y, rows| cut_each(y, widths, rows);
        exec.row_blocks(self.rows, 2 * width * widths.iter().sum::<usize>(), y, cut, |exec, rows, mut y| {
            let x = &x[rows.start * width..rows.end * width];
            let normed = norm.map(|norm| norm.to_scratch(exec, x));
            let jobs: Each<_> =
                array::from_fn(|i| self.branches[i].map(|branch| (&branch.linear, mem::take(&mut y[i]))));
            write_together(exec, MatRef::new(normed.as_deref().unwrap_or(x), width), jobs);
        });
    }

    /// The few rows of a sequence that need its state. The rest can then be divided freely.
    fn resume(&self, exec: Exec, (sequence, mut history): (usize, &mut [f32]), x: Each<&[f32]>, y: Each<&mut [f32]>) {
        let rows = self.pass.keys.rows(sequence..sequence + 1);
        for ((branch, x), y) in self.branches.into_iter().zip(x).zip(y) {
            let Some(convolution) = branch.and_then(Branch::convolution) else { continue };
            let at = rows.start * convolution.channels()..rows.end * convolution.channels();
            convolution.resume(exec, take_front(&mut history, convolution.history_len()), &x[at.clone()], &mut y[at]);
        }
    }

    /// The mixes, whose inputs are `x`, and the steps.
    fn refine(&self, exec: Exec, resumed: bool, x: Each<&[f32]>, y: Each<&mut [f32]>) {
        let widths = self.each(Branch::outputs);
        let cut = |y, rows| cut_each(y, widths, rows);
        exec.row_blocks(self.rows, widths.iter().sum::<usize>() * FLOPS_PER_VALUE, y, cut, |exec, rows, y| {
            for ((branch, x), y) in self.branches.into_iter().zip(x).zip(y) {
                let Some(branch) = branch else { continue };
                match &branch.mix {
                    None => {}
                    Some(Mix::Convolution(convolution)) => {
                        convolution.write(exec, (self.pass, resumed), x, rows.clone(), y);
                    }
                    Some(Mix::Expansion(linear)) => {
                        linear.write(exec, &x[rows.start * linear.inputs()..rows.end * linear.inputs()], y);
                    }
                }
                branch.run_steps(exec, y);
            }
        });
    }
}

fn take_front<'a>(slice: &mut &'a mut [f32], len: usize) -> &'a mut [f32] {
    slice.split_off_mut(..len).expect("the slice was sized for its parts")
}

fn reborrow<'a>(slices: &'a mut Each<&mut [f32]>) -> Each<&'a mut [f32]> {
    slices.each_mut().map(|slice| &mut **slice)
}

/// Splits each slice after `rows` rows of its own width.
fn cut_each(mut slices: Each<&mut [f32]>, widths: Each<usize>, rows: usize) -> (Each<&mut [f32]>, Each<&mut [f32]>) {
    (array::from_fn(|i| take_front(&mut slices[i], rows * widths[i])), slices)
}
