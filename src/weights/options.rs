//! How weights are loaded.

use std::{fmt, panic::RefUnwindSafe, sync::Arc};

use super::{Quantization, cache::WeightCache};
use crate::Precision;

/// Is told how many weights have been loaded, and how many there are.
#[derive(Clone)]
pub(crate) struct Progress(pub Arc<dyn Fn(u64, u64) + Send + Sync + RefUnwindSafe>);

impl fmt::Debug for Progress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Progress")
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct LoadOptions {
    pub prefix: String,
    pub precision: Option<Precision>,
    pub quantize: Option<Quantization>,
    pub progress: Option<Progress>,
    /// In place of the one that the environment names.
    pub cache: Option<WeightCache>,
}
