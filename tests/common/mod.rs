#![allow(dead_code, unused_imports, reason = "each test file uses some of these")]

#[cfg(feature = "text")]
pub mod drafts;
pub mod files;
pub mod gguf;
pub mod oracle;

use linattn::{Backend, Engine};
pub use linattn_kernels::{Random, reference::widen};

/// One engine for each back end that this CPU has.
pub fn engines() -> impl Iterator<Item = Engine> {
    Backend::available().map(|backend| Engine::builder().backend(backend).build().unwrap())
}

pub fn engine() -> Engine {
    Engine::new().unwrap()
}

pub fn values(seed: u64, len: usize) -> Vec<f32> {
    Random::new(seed).uniform(len, 1.0)
}

/// The largest difference over the largest expected magnitude; infinite if there is a NaN.
pub fn error(got: &[f32], expected: &[impl Copy + Into<f64>]) -> f64 {
    assert_eq!(got.len(), expected.len());
    let (mut difference, mut magnitude) = (0.0f64, f64::MIN_POSITIVE);
    for (&got, &expected) in got.iter().zip(expected) {
        let gap = (f64::from(got) - expected.into()).abs();
        difference = difference.max(if gap.is_nan() { f64::INFINITY } else { gap });
        magnitude = magnitude.max(expected.into().abs());
    }
    difference / magnitude
}

#[track_caller]
pub fn assert_close(got: &[f32], expected: &[impl Copy + Into<f64>], tolerance: f64) {
    let error = error(got, expected);
    assert!(error <= tolerance, "error {error:.1e}, allowed {tolerance:.0e}");
}

#[track_caller]
pub fn assert_same_bits(a: &[f32], b: &[f32]) {
    assert_eq!(a.len(), b.len());
    assert_eq!(a.iter().zip(b).position(|(a, b)| a.to_bits() != b.to_bits()), None, "first difference");
}

/// Asserts that `result` is an error whose message has each of `words`.
#[track_caller]
pub fn assert_fails<T, E: ToString>(result: Result<T, E>, words: &[&str]) -> E {
    let Err(error) = result else { panic!("succeeded, but should fail with {words:?}") };
    let message = error.to_string();
    assert!(words.iter().all(|word| message.contains(word)), "{message:?} lacks one of {words:?}");
    error
}
