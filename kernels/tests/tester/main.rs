//! Checks every kernel on every back end against the `f64` reference.

mod activation;
mod attention;
mod board;
mod convolution;
mod curve;
#[cfg(unix)]
mod guard;
mod mapping;
mod norm;
mod peak;
mod projection;
mod quantized;
mod row_sums;
mod selective_scan;
mod softmax;
mod storage;

use std::io::Write;

use linattn_kernels::{Backend, Kernels, MatMut, MatRef, Random};

/// Runs `check` on each back end, with the same `cases` seeds.
fn on_every_backend(cases: u64, check: impl Fn(Kernels, &mut Random)) {
    for kernels in Kernels::available() {
        for seed in 0..cases {
            // Shown only on failure, where the last line names the case.
            println!("{} seed {seed}", kernels.backend());
            check(kernels, &mut Random::new(seed));
        }
    }
}

/// A size up to `max`, often next to a multiple of a vector's width.
fn size(random: &mut Random, max: usize) -> usize {
    let edge = random.pick(&[4, 8, 16, 32, 64, 128]) + random.between(0, 2) - 1;
    let any = random.between(1, max);
    random.pick(&[1, any, any, any, edge, edge]).min(max)
}

/// A misaligned, strided matrix set in NaNs, which expose reads and writes outside it. Half of them end with
/// their buffer instead, at a [`guard`] page.
#[derive(Clone)]
struct Matrix {
    data: Vec<f32>,
    start: usize,
    rows: usize,
    cols: usize,
    stride: usize,
}

impl Matrix {
    fn random(random: &mut Random, rows: usize, cols: usize, limit: f32) -> Self {
        let (start, stride) = (random.between(0, 17), cols + random.pick(&[0, 0, 1, 19]));
        let ends_with_buffer = rows > 0 && start % 2 == 0;
        let len = start + if ends_with_buffer { (rows - 1) * stride + cols } else { rows * stride + 20 };
        let mut matrix = Self { data: vec![f32::NAN; len], start, rows, cols, stride };
        for row in 0..rows {
            matrix.view_mut().row(row).copy_from_slice(&random.uniform(cols, limit));
        }
        matrix
    }

    fn view(&self) -> MatRef<'_> {
        MatRef::strided(&self.data[self.start..], self.rows, self.cols, self.stride)
    }

    fn view_mut(&mut self) -> MatMut<'_> {
        MatMut::strided(&mut self.data[self.start..], self.rows, self.cols, self.stride)
    }

    fn wide_row(&self, row: usize) -> Vec<f64> {
        linattn_kernels::reference::widen(self.view().row(row))
    }

    fn bits(&self) -> Vec<u32> {
        self.data.iter().map(|value| value.to_bits()).collect()
    }

    fn assert_surroundings_intact(&self) {
        for (i, value) in self.data.iter().enumerate() {
            let inside =
                i.checked_sub(self.start).is_some_and(|i| i / self.stride < self.rows && i % self.stride < self.cols);
            assert!(inside || value.to_bits() == f32::NAN.to_bits(), "wrote outside the matrix, at {i}");
        }
    }
}

#[track_caller]
fn assert_close(got: &[f32], expected: &[f64], tolerance: f64) {
    assert_eq!(got.len(), expected.len());
    for (i, (&got, &expected)) in got.iter().zip(expected).enumerate() {
        assert!((f64::from(got) - expected).abs() <= tolerance, "at {i}: {got}, not {expected} ± {tolerance:e}");
    }
}

fn largest(values: &[f64]) -> f64 {
    values.iter().fold(0.0, |largest, value| value.abs().max(largest))
}

/// Emulated runs set `LINATTN_EXPECT_BACKEND`, so that they cannot pass on the wrong kernels.
#[test]
fn reports_the_backends_under_test() {
    for &backend in Backend::ALL {
        let verdict = if Kernels::new(backend).is_some() { "tested" } else { "SKIPPED, this CPU lacks it" };
        // Written past the test harness, which would swallow it.
        writeln!(std::io::stderr(), "back end {backend}: {verdict}").unwrap();
    }
    assert!(Backend::available().count() >= 2);
    if let Ok(expected) = std::env::var("LINATTN_EXPECT_BACKEND") {
        assert_eq!(Kernels::best().backend().name(), expected);
    }
}
