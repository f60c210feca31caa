//! What a config says of how its folder was quantised.

use serde::Deserialize;
use serde_json::{Map, Value};

use super::json::config_error;
use crate::{Error, Result};

#[derive(Deserialize)]
struct Fp8 {
    weight_block_size: Option<[usize; 2]>,
}

/// Takes those fields out, and gives the rows and columns that share a scale if the method is FP8. Any other is refused.
pub(super) fn take_fp8_block(config: &mut Map<String, Value>) -> Result<Option<[usize; 2]>> {
    let take = |config: &mut Map<String, Value>| {
        let is_set = |value: &Value| !value.is_null() && value.as_object().is_none_or(|fields| !fields.is_empty());
        ["quantization_config", "quantization"].map(|name| config.remove(name).filter(is_set))
    };
    let inner = config.get_mut("text_config").and_then(Value::as_object_mut).map(take);
    let Some(settings) = take(config).into_iter().chain(inner.into_iter().flatten()).flatten().next() else {
        return Ok(None);
    };
    let method = match settings["quant_method"].as_str() {
        Some(method) => method,
        None if settings["load_in_4bit"] == true || settings["load_in_8bit"] == true => "bitsandbytes",
        None if settings["group_size"].is_number() && settings["bits"].is_number() => "MLX",
        None => "an unnamed method",
    };
    if method != "fp8" {
        return Err(Error::format(format!(
            "quantization_config: this model was quantised with {method}, which linattn does not read; use a GGUF file \
             of the model, or its unquantised folder with --quantize"
        )));
    }
    let Fp8 { weight_block_size } =
        serde_path_to_error::deserialize(settings).map_err(|error| config_error("quantization_config", error))?;
    match weight_block_size.unwrap_or([128; 2]) {
        [0, _] | [_, 0] => Err(Error::invalid("quantization_config.weight_block_size must be positive")),
        block => Ok(Some(block)),
    }
}
