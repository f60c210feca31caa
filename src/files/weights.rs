//! Finds a model's weights among the names that people save them under.

use std::collections::BTreeMap;

use super::Tensors;
use crate::{
    Config, Error, Model, Result,
    model::{Matrix, WeightSource},
};

/// What DataParallel and `torch.compile` put into names, at whichever depth they wrap a module.
const WRAPPERS: [&str; 2] = ["module", "_orig_mod"];

fn unwrapped(name: &str) -> String {
    name.split('.').filter(|part| !WRAPPERS.contains(part)).collect::<Vec<_>>().join(".")
}

/// The tensors under a prefix.
struct Weights<'a> {
    tensors: &'a Tensors,
    prefix: String,
    /// From our name to the stored one, for each tensor that has not been taken yet.
    unused: BTreeMap<String, &'a str>,
}

impl<'a> Weights<'a> {
    fn new(tensors: &'a Tensors, prefix: &str) -> Result<Self> {
        let mut prefix = unwrapped(prefix);
        // `layers.1` must not take in `layers.10`; but `attn_`, as in `attn_w_q`, takes no dot.
        if prefix.ends_with(|last| !['.', '_'].contains(&last)) {
            prefix.push('.');
        }
        let mut unused = BTreeMap::new();
        for stored in tensors.names() {
            let Some(name) = unwrapped(stored).strip_prefix(&prefix).map(String::from) else { continue };
            if let Some(twin) = unused.insert(name, stored) {
                return Err(Error::format(format!("tensors {twin:?} and {stored:?} are the same weight")));
            }
        }
        Ok(Self { tensors, prefix, unused })
    }

    /// The stored name of a tensor that must be there.
    fn take(&mut self, name: &str, shape: &[usize]) -> Result<&'a str> {
        self.unused.remove(name).ok_or_else(|| self.tensors.missing(&format!("{}{name}", self.prefix), shape))
    }
}

/// kizzasi-model's name for a projection of a bare layer: `w_q` for `q_proj`.
fn kizzasi_name(module: &str) -> Option<String> {
    module.strip_suffix("_proj").filter(|letter| letter.len() == 1).map(|letter| format!("w_{letter}"))
}

impl WeightSource for Weights<'_> {
    fn shape(&self, module: &str) -> Option<&[usize]> {
        self.tensors.shape(self.unused.get(&format!("{module}.weight"))?)
    }

    fn matrix(&mut self, module: &str, shape @ [outputs, inputs]: [usize; 2]) -> Result<Matrix> {
        let name = format!("{module}.weight");
        // Taken tensors count too, so that a missing `w_o` is reported by that name.
        let is_kizzasi = || {
            let first = format!("{}w_", self.prefix);
            !self.unused.contains_key(&name) && self.tensors.names().any(|name| unwrapped(name).starts_with(&first))
        };
        let Some(name) = kizzasi_name(module).filter(|_| is_kizzasi()) else {
            return self.tensors.read_matrix(self.take(&name, &shape)?, &shape);
        };

        // Its matrices are `[inputs, outputs]`, often flattened.
        let is_flat =
            self.unused.get(&name).is_some_and(|stored| self.tensors.shape(stored) == Some(&[inputs * outputs]));
        let stored =
            if is_flat { self.tensor(&name, &[inputs * outputs]) } else { self.tensor(&name, &[inputs, outputs]) }?;
        Ok(Matrix::F32((0..outputs).flat_map(|output| stored[output..].iter().step_by(outputs).copied()).collect()))
    }

    fn tensor(&mut self, name: &str, shape: &[usize]) -> Result<Vec<f32>> {
        self.tensors.read(self.take(name, shape)?, shape)
    }

    fn bias(&mut self, module: &str, len: usize) -> Result<Option<Vec<f32>>> {
        self.unused.remove(&format!("{module}.bias")).map(|stored| self.tensors.read(stored, &[len])).transpose()
    }

    fn skip(&mut self, name: &str) {
        self.unused.remove(name);
    }
}

/// Runs `build` on the tensors under `prefix`, and fails unless it takes them all.
pub(super) fn assemble<T>(
    tensors: &Tensors,
    prefix: &str,
    build: impl FnOnce(&mut dyn WeightSource) -> Result<T>,
) -> Result<T> {
    tensors.naming_file(|| {
        let mut weights = Weights::new(tensors, prefix)?;
        let model = build(&mut weights)?;
        if !weights.unused.is_empty() {
            return Err(Error::UnusedTensors { names: weights.unused.into_values().map(String::from).collect() });
        }
        Ok(model)
    })
}

impl Model {
    /// Builds a model from the tensors whose names start with `prefix`, which may be empty.
    ///
    /// `module.` and `_orig_mod.` in names are ignored. A tensor under the prefix that `config`
    /// has no use for is an error.
    pub fn from_tensors(config: &Config, tensors: &Tensors, prefix: &str) -> Result<Self> {
        config.check()?;
        assemble(tensors, prefix, |weights| Self::assemble(config, weights))
    }
}
