//! Compares a run with the `f64` reference as it goes.

use super::any_model::AnyModel;
use crate::{Error, Precision, Result, State, model::ReferenceState};

/// The largest difference allowed, as a share of the largest expected magnitude.
const TOLERANCE: f64 = 1e-4;

/// With fast arithmetic: the root mean square of the differences, as a share of that of the expected values. Trained
/// models stay near 0.02, random ones magnify rounding up to about 0.2, and unrelated outputs differ by 1.4.
const FAST_TOLERANCE: f64 = 0.3;

pub(super) struct Verifier<'a> {
    model: &'a AnyModel,
    /// How many leading sequences are compared.
    sequences: usize,
    /// The sequence in progress, and the reference's state of it.
    current: Option<(usize, ReferenceState)>,
    tokens: usize,
    largest_difference: f64,
    largest_value: f64,
    squared_differences: f64,
    squared_values: f64,
}

impl<'a> Verifier<'a> {
    pub fn new(model: &'a AnyModel, sequences: usize) -> Self {
        Self {
            model,
            sequences,
            current: None,
            tokens: 0,
            largest_difference: 0.0,
            largest_value: 0.0,
            squared_differences: 0.0,
            squared_values: 0.0,
        }
    }

    pub fn covers(&self, sequence: usize) -> bool {
        sequence < self.sequences
    }

    /// Takes the next tokens of a sequence that began in the state `start`.
    pub fn compare(&mut self, sequence: usize, start: Option<&State>, x: &[f32], y: &[f32]) -> Result<()> {
        let mut state = match self.current.take() {
            Some((current, state)) if current == sequence => state,
            _ => ReferenceState::new(self.model.stack(), start)?,
        };
        for (&got, expected) in y.iter().zip(self.model.advance_reference(x, &mut state)?) {
            let difference = (f64::from(got) - expected).abs();
            self.largest_difference =
                self.largest_difference.max(if difference.is_nan() { f64::INFINITY } else { difference });
            self.largest_value = self.largest_value.max(expected.abs());
            self.squared_differences += difference * difference;
            self.squared_values += expected * expected;
        }
        self.current = Some((sequence, state));
        self.tokens += x.len() / self.model.widths()[0];
        Ok(())
    }

    /// A line for the report, if anything was to be compared, or an error if it differed.
    pub fn verdict(&self) -> Result<Option<String>> {
        let (kind, error, allowed) = match self.model.stack().weights.precision {
            Precision::Exact => ("error", self.largest_difference / self.largest_value, TOLERANCE),
            Precision::Fast => {
                ("fast arithmetic's RMS error", (self.squared_differences / self.squared_values).sqrt(), FAST_TOLERANCE)
            }
        };
        let error = if self.largest_difference == 0.0 { 0.0 } else { error };
        let line =
            format!("{} tokens against the f64 reference: {kind} {error:.1e}, allowed {allowed:.0e}", self.tokens);
        if error <= allowed {
            Ok((self.sequences > 0).then_some(line))
        } else {
            Err(Error::invalid(format!("verification failed on {line}")))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Batch, Config, Engine, Model};

    #[test]
    fn a_wrong_value_fails() {
        let (model, x) = (Model::seeded(&Config::new(8, 2), 0).unwrap(), [0.5; 24]);
        let right = model.forward(&Engine::new().unwrap(), Batch::new(&x, 1, 3)).unwrap();
        let model = AnyModel::Plain(model.into());
        for (fault, passes) in [(0.0, true), (1e-3, false), (f32::NAN, false)] {
            let (mut verifier, mut y) = (Verifier::new(&model, 1), right.clone());
            y[17] += fault;
            verifier.compare(0, None, &x, &y).unwrap();
            assert_eq!(verifier.verdict().is_ok(), passes, "{fault}");
        }
    }
}
