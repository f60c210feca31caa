//! The `adapter_config.json` that PEFT saves.

use std::path::Path;

use regex_lite::Regex;
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::{Error, Result, error::in_file, weights::room};

/// These steer training, keep records, or say what the adapter's tensors show: which modules it has, and their ranks.
#[rustfmt::skip]
const HARMLESS: &[&str] = &[
    "auto_mapping", "bias", "eva_config", "exclude_modules", "fan_in_fan_out", "inference_mode", "layers_pattern",
    "layers_to_transform", "lora_dropout", "megatron_core", "modules_to_save", "peft_version", "qalora_group_size", "r",
    "rank_pattern", "runtime_config", "target_modules", "use_dora",
];

/// The other ways to start training change the base's weights too, and the adapter does not hold that change.
const PLAIN_STARTS: [&str; 3] = ["gaussian", "eva", "orthogonal"];

#[derive(Deserialize)]
#[serde(expecting = "an object")]
struct Fields {
    peft_type: Option<String>,
    task_type: Option<String>,
    base_model_name_or_path: Option<String>,
    revision: Option<String>,
    lora_alpha: Option<f64>,
    alpha_pattern: Option<Map<String, Value>>,
    use_rslora: Option<bool>,
    init_lora_weights: Option<Value>,
    #[serde(flatten)]
    others: Map<String, Value>,
}

pub(crate) struct AdapterConfig {
    /// A path, or a name on the hub with its revision.
    pub base: Option<String>,
    /// Such as `CAUSAL_LM` or `SEQ_CLS`.
    pub task: Option<String>,
    alpha: f64,
    /// The first that matches a module gives its alpha.
    alpha_patterns: Vec<(Regex, f64)>,
    is_rank_stabilized: bool,
}

impl AdapterConfig {
    /// Refuses whatever is more than LoRA, rsLoRA or DoRA.
    pub fn load(path: &Path) -> Result<Self> {
        in_file(path, || {
            let fields: Fields = serde_json::from_str(&room::read_config(path)?)
                .map_err(|error| Error::format(format!("not a valid config of an adapter: {error}")))?;
            fields.check()?;
            let pattern = |(pattern, alpha): (String, Value)| {
                let parsed = Regex::new(&format!(r"^(.*\.)?({pattern})$")).ok().zip(alpha.as_f64());
                parsed.ok_or_else(|| unsupported(&format!("the entry {pattern:?} of alpha_pattern")))
            };
            let at_revision = |name: String| match fields.revision {
                Some(revision) if !Path::new(&name).exists() => format!("{name}@{revision}"),
                _ => name,
            };
            Ok(Self {
                base: fields.base_model_name_or_path.filter(|name| !name.is_empty()).map(at_revision),
                task: fields.task_type,
                alpha: fields.lora_alpha.unwrap_or(8.0),
                alpha_patterns: fields.alpha_pattern.into_iter().flatten().map(pattern).collect::<Result<_>>()?,
                is_rank_stabilized: fields.use_rslora.unwrap_or(false),
            })
        })
    }

    /// What the product of a module's two matrices is multiplied by.
    pub(super) fn scale(&self, module: &str, rank: usize) -> f32 {
        let own = self.alpha_patterns.iter().find(|(pattern, _)| pattern.is_match(module));
        let divisor = if self.is_rank_stabilized { (rank as f64).sqrt() } else { rank as f64 };
        (own.map_or(self.alpha, |&(_, alpha)| alpha) / divisor) as f32
    }
}

impl Fields {
    fn check(&self) -> Result<()> {
        match self.peft_type.as_deref() {
            Some("LORA") => {}
            Some(other) => return Err(unsupported(&format!("peft_type {other:?}"))),
            None => return Err(unsupported("an adapter without a peft_type, such as MLX's,")),
        }
        if let Some(Value::String(start)) = &self.init_lora_weights
            && !PLAIN_STARTS.contains(&start.to_lowercase().as_str())
        {
            return Err(unsupported(&format!("init_lora_weights {start:?}")));
        }
        // PEFT saves a field for each of its variants, and every one is off by default.
        let is_off = |value: &Value| match value {
            Value::Array(items) => items.is_empty(),
            Value::Object(fields) => fields.is_empty(),
            other => matches!(other, Value::Null | Value::Bool(false)),
        };
        let unknown = self.others.iter().find(|(name, value)| !HARMLESS.contains(&name.as_str()) && !is_off(value));
        unknown.map_or(Ok(()), |(name, _)| Err(unsupported(&format!("the field {name:?}"))))
    }
}

fn unsupported(what: &str) -> Error {
    Error::format(format!("{what} is not supported; merge the adapter into its base model, and load the result"))
}
