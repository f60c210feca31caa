//! RWKV's token shift, which blends each token with the one before it.

use super::{Convolution, Input, Pointwise, Sequences};
use crate::exec::{Exec, Scratch};

/// `N` blends `x + mix · (previous x − x)`, each with a `mix` for every channel.
#[derive(Clone, Debug)]
pub(crate) struct TokenShift<const N: usize> {
    pub mixes: [Vec<f32>; N],
    /// Gives `previous x − x`, and keeps the previous x in the stream.
    pub difference: Convolution,
}

impl<const N: usize> TokenShift<N> {
    pub fn new(mixes: [Vec<f32>; N]) -> Self {
        let difference = Convolution::new(&[1.0, -1.0].repeat(mixes[0].len()), 2, None);
        Self { mixes, difference }
    }

    pub(super) fn forward(&self, exec: Exec, x: Input<'_>, sequences: &mut Sequences) -> [Scratch; N] {
        let (x, filters) = (x.prepare(exec, self.mixes[0].len(), None), std::array::from_ref(&self.difference));
        let [difference] = Convolution::forward(filters, exec, [&x], [Pointwise::IDENTITY], sequences);
        self.mixes.each_ref().map(|mix| {
            let (width, mut y) = (mix.len(), Scratch::new(x.len()));
            exec.map_rows(&mut y, width, |rows, y| {
                for (row, y) in rows.zip(y.chunks_mut(width)) {
                    let terms = x[row * width..].iter().zip(&difference[row * width..]).zip(mix);
                    y.iter_mut().zip(terms).for_each(|(y, ((x, difference), mix))| *y = x + mix * difference);
                }
            });
            y
        })
    }
}
