//! A projection that some models make in two steps, and others in one.

use super::{
    Linear,
    project::{Projection, plain, project_each},
};
use crate::exec::{Exec, Scratch};

/// `up(down(x))`, or just `up(x)`.
#[derive(Clone, Debug)]
pub(crate) struct Factored {
    pub down: Option<Linear>,
    pub up: Linear,
}

impl Factored {
    /// What reads the input, beside a layer's other projections. `last` is the projection through `up`.
    pub(super) fn first<'a>(&'a self, last: Projection<'a>) -> Option<Projection<'a>> {
        plain(&self.down).or(Some(last))
    }

    /// The result, from that of [`first`](Self::first).
    pub(super) fn finish(&self, exec: Exec, first: Scratch, last: Projection<'_>) -> Scratch {
        if self.down.is_none() {
            return first;
        }
        let [y] = project_each(exec, (&first).into(), [Some(last)]);
        y
    }

    pub fn flops_per_row(&self) -> usize {
        self.down.iter().chain([&self.up]).map(Linear::flops_per_row).sum()
    }
}
