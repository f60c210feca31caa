use std::collections::BTreeMap;

use crate::Precision;

/// What is known of a model's weights once they are loaded.
#[derive(Clone, Debug)]
pub(crate) struct Summary {
    pub fingerprint: u128,
    pub precision: Precision,
    /// The bytes of weights that one token reads.
    pub bytes_per_token: usize,
    /// The bytes in memory of the matrices of each storage type.
    pub storage: BTreeMap<&'static str, u64>,
    /// How many tensors of each kind the model does without, such as "vision".
    pub skipped: BTreeMap<&'static str, usize>,
    pub warnings: Vec<String>,
}

impl Summary {
    /// Before any weight has been read.
    pub(super) fn new() -> Self {
        let (storage, skipped, warnings) = Default::default();
        Self { fingerprint: 0, precision: Precision::Exact, bytes_per_token: 0, storage, skipped, warnings }
    }

    /// Whether most of its products are made in integers.
    #[cfg(feature = "cli")]
    pub fn multiplies_integers(&self) -> bool {
        let quantized = linattn_kernels::Storage::ALL.iter().filter(|storage| storage.is_quantized());
        let bytes: u64 = quantized.filter_map(|storage| self.storage.get(storage.name())).sum();
        self.precision == Precision::Fast && bytes > self.storage.values().sum::<u64>() / 2
    }
}
