/// A result with a [`ModelError`].
pub type ModelResult<T> = Result<T, ModelError>;

/// kizzasi-model's error type, without the two variants that wrap errors of its dependencies
/// (`CoreError` and `CandleError`). As there, this module itself only gives `InvalidConfig`.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each message shows what its variant means")]
pub enum ModelError {
    #[error("Invalid model configuration: {message}")]
    InvalidConfig { message: String },
    #[error("{context}: expected a dimension of {expected}, got {got}")]
    DimensionMismatch { context: String, expected: usize, got: usize },
    #[error("the model is not initialised: {details}")]
    NotInitialized { details: String },
    #[error("cannot load tensor '{tensor_name}': {reason}")]
    WeightLoadError { tensor_name: String, reason: String },
    #[error("model '{model}' has no tensor '{name}'")]
    TensorNotFound { name: String, model: String },
    #[error("cannot load ({context}): {message}")]
    LoadError { context: String, message: String },
    #[error("layer {layer_idx} failed: {message}")]
    ForwardError { layer_idx: usize, message: String },
    #[error("{model} needs states for {expected} layers, got {got}")]
    StateCountMismatch { model: String, expected: usize, got: usize },
    #[error("expected a batch of {expected}, got {got}")]
    InvalidBatchSize { expected: usize, got: usize },
    #[error("{operation} is numerically unstable: {details}")]
    NumericalInstability { operation: String, details: String },
    #[error("{model_type} does not support {operation}")]
    UnsupportedOperation { operation: String, model_type: String },
    #[error("cannot quantise: {message}")]
    QuantizationError { message: String },
    #[error("cannot allocate {bytes} bytes for {purpose}")]
    AllocationError { bytes: usize, purpose: String },
    #[error("{context}: index {index} is past the limit of {limit}")]
    IndexOutOfBounds { index: usize, limit: usize, context: String },
    #[error(transparent)]
    IoError(#[from] std::io::Error),
}

/// Defines a constructor per variant. `text` fields take anything that converts to a string.
macro_rules! constructors {
    ($($name:ident => $variant:ident { $($field:ident: $kind:tt),* })*) => {
        impl ModelError {$(
            #[doc = concat!("Makes a [`ModelError::", stringify!($variant), "`].")]
            pub fn $name($($field: constructors!(@type $kind)),*) -> Self {
                Self::$variant { $($field: $field.into()),* }
            }
        )*}
    };
    (@type text) => { impl Into<String> };
    (@type count) => { usize };
}

constructors! {
    invalid_config => InvalidConfig { message: text }
    dimension_mismatch => DimensionMismatch { context: text, expected: count, got: count }
    not_initialized => NotInitialized { details: text }
    load_error => LoadError { context: text, message: text }
    forward_error => ForwardError { layer_idx: count, message: text }
    weight_load_error => WeightLoadError { tensor_name: text, reason: text }
    tensor_not_found => TensorNotFound { name: text, model: text }
    state_count_mismatch => StateCountMismatch { model: text, expected: count, got: count }
    numerical_instability => NumericalInstability { operation: text, details: text }
    unsupported_operation => UnsupportedOperation { operation: text, model_type: text }
    quantization_error => QuantizationError { message: text }
}

impl ModelError {
    /// Makes a [`ModelError::LoadError`] whose context is `general`.
    pub fn simple_load_error(message: impl Into<String>) -> Self {
        Self::load_error("general", message)
    }
}

impl From<crate::Error> for ModelError {
    fn from(error: crate::Error) -> Self {
        Self::invalid_config(error.to_string())
    }
}
