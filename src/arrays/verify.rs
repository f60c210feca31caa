//! Compares a run with the `f64` reference as it goes.
//!
//! Each sequence is judged by itself, so that neither many right ones nor a loud one can hide one that is wrong.

use crate::{
    Error, Precision, Result, State,
    model::{Network, ReferenceState},
    nn::ends::Tokens,
};

/// The largest difference allowed, as a share of the largest expected magnitude.
const TOLERANCE: f64 = 1e-4;

/// With fast arithmetic: the root mean square of the differences, as a share of that of the expected values. Trained
/// models stay near 0.02, random ones magnify rounding up to about 0.2, and unrelated outputs differ by 1.4.
const FAST_TOLERANCE: f64 = 0.3;

pub(super) struct Verifier<'a> {
    network: &'a Network,
    /// How many leading sequences are compared.
    sequences: usize,
    current: Option<Comparison>,
    /// The largest error of a sequence that has ended, and that sequence.
    worst: (f64, usize),
    tokens: usize,
}

/// Of one sequence, so far.
struct Comparison {
    sequence: usize,
    state: ReferenceState,
    difference: Size,
    expected: Size,
}

#[derive(Default)]
struct Size {
    largest: f64,
    squares: f64,
}

impl Size {
    fn add(&mut self, value: f64) {
        let value = if value.is_nan() { f64::INFINITY } else { value.abs() };
        (self.largest, self.squares) = (self.largest.max(value), self.squares + value * value);
    }
}

impl<'a> Verifier<'a> {
    pub fn new(network: &'a Network, sequences: usize) -> Self {
        Self { network, sequences, current: None, worst: (0.0, 0), tokens: 0 }
    }

    pub fn covers(&self, sequence: usize) -> bool {
        sequence < self.sequences
    }

    /// Takes the next tokens of a sequence that began in the state `start`.
    pub fn compare(&mut self, sequence: usize, start: Option<&State>, x: Tokens<'_>, y: &[f32]) -> Result<()> {
        let mut own = match self.current.take_if(|current| current.sequence == sequence) {
            Some(current) => current,
            None => {
                self.end_sequence();
                let state = ReferenceState::new(self.network, start)?;
                Comparison { sequence, state, difference: Size::default(), expected: Size::default() }
            }
        };
        for (&got, expected) in y.iter().zip(self.network.advance_reference(x, &mut own.state)?) {
            own.difference.add(f64::from(got) - expected);
            own.expected.add(expected);
        }
        self.current = Some(own);
        self.tokens += x.len() / self.network.input.width();
        Ok(())
    }

    fn end_sequence(&mut self) {
        let Some(Comparison { sequence, difference, expected, .. }) = self.current.take() else { return };
        let error = match self.network.weights.precision {
            _ if difference.largest == 0.0 || difference.largest.is_infinite() => difference.largest,
            Precision::Exact => difference.largest / expected.largest,
            Precision::Fast => (difference.squares / expected.squares).sqrt(),
        };
        if error > self.worst.0 {
            self.worst = (error, sequence);
        }
    }

    /// A line for the report, if anything was to be compared, or an error if it differed.
    pub fn verdict(mut self) -> Result<Option<String>> {
        self.end_sequence();
        let ((error, sequence), tokens) = (self.worst, self.tokens);
        let (kind, allowed) = match self.network.weights.precision {
            Precision::Exact => ("error", TOLERANCE),
            Precision::Fast => ("fast arithmetic's RMS error", FAST_TOLERANCE),
        };
        let line = format!("{tokens} tokens against the f64 reference: {kind} {error:.1e}, allowed {allowed:.0e}");
        if error > allowed {
            return Err(Error::invalid(format!("verification failed on {line}, in sequence {sequence}")));
        }
        Ok((self.sequences > 0).then_some(line))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Batch, Config, Engine, Model};

    #[test]
    fn a_wrong_value_fails_though_another_sequence_is_far_louder() {
        let (model, x) = (Model::seeded(&Config::new(8, 2), 0).unwrap(), [[0.5; 24], [1e4; 24]]);
        let right = model.forward(&Engine::new().unwrap(), Batch::new(x.as_flattened(), 2, 3)).unwrap();
        for (fault, passes) in [(0.0, true), (1e-3, false), (f32::NAN, false)] {
            let (mut verifier, mut y) = (Verifier::new(&model.network, 2), right.clone());
            y[17] += fault;
            for (sequence, (x, y)) in x.iter().zip(y.chunks(24)).enumerate() {
                verifier.compare(sequence, None, Tokens::Vectors(x), y).unwrap();
            }
            assert_eq!(verifier.verdict().is_ok(), passes, "{fault}");
        }
    }
}
