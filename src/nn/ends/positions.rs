//! Positions that are added to a model's input.

use crate::exec::Scratch;

/// Positions that share one evaluation of the sines and cosines.
const RUN: u64 = 64;

#[derive(Clone)]
pub(crate) enum Positions {
    /// `[length, d_model]`.
    Learned(Vec<f32>),
    Sinusoidal(Sinusoids),
}

impl Positions {
    /// Adds to the rows of `x` the positions from `first` on, which a learned table must have.
    pub(super) fn add(&self, first: u64, width: usize, x: &mut [f32]) {
        match self {
            Self::Learned(table) => x.iter_mut().zip(&table[first as usize * width..]).for_each(|(x, own)| *x += own),
            Self::Sinusoidal(sinusoids) => sinusoids.add(first, x),
        }
    }
}

/// Sines in the even columns and cosines in the odd ones (Vaswani and others, 2017).
///
/// A sine for every value would take as long as a small model does. But both waves obey
/// `f(a + b) = cos(a)·f(b) + sin(a)·f′(b)`, so `a` is the start of a run, and `f(b)` and `f′(b)` come from tables.
#[derive(Clone)]
pub(crate) struct Sinusoids {
    /// For each pair of columns.
    frequencies: Vec<f64>,
    /// `[RUN, d_model]`, like `slopes`.
    values: Vec<f32>,
    slopes: Vec<f32>,
}

impl Sinusoids {
    pub fn new(width: usize) -> Self {
        let frequency = |column: usize| 10_000f64.powf(-(column as f64) / width as f64);
        let frequencies: Vec<_> = (0..width).step_by(2).map(frequency).collect();
        let entry = |at: usize| {
            let (position, column) = (at / width, at % width);
            let (sin, cos) = (position as f64 * frequencies[column / 2]).sin_cos();
            if column % 2 == 0 { (sin as f32, cos as f32) } else { (cos as f32, -sin as f32) }
        };
        let (values, slopes) = (0..RUN as usize * width).map(entry).unzip();
        Self { frequencies, values, slopes }
    }

    fn add(&self, first: u64, x: &mut [f32]) {
        let width = self.values.len() / RUN as usize;
        let (mut sines, mut cosines) = (Scratch::new(width), Scratch::new(width));
        for (position, row) in (first..).zip(x.chunks_mut(width)) {
            let offset = position % RUN;
            if position == first || offset == 0 {
                for ((sines, cosines), frequency) in
                    sines.chunks_mut(2).zip(cosines.chunks_mut(2)).zip(&self.frequencies)
                {
                    let (sin, cos) = ((position - offset) as f64 * frequency).sin_cos();
                    sines.fill(sin as f32);
                    cosines.fill(cos as f32);
                }
            }
            let at = offset as usize * width;
            let (start, within) = (sines.iter().zip(cosines.iter()), self.values[at..].iter().zip(&self.slopes[at..]));
            for (x, ((sin, cos), (value, slope))) in row.iter_mut().zip(start.zip(within)) {
                *x += cos * value + sin * slope;
            }
        }
    }
}
