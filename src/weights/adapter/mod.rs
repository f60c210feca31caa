//! PEFT's LoRA adapters. One is added to its base's matrices as they are read, so the model runs as any other does.

mod config;

use std::{collections::BTreeMap, path::Path};

pub(crate) use self::config::AdapterConfig;
use super::{
    Tensor, Tensors,
    matrix::transposed,
    names::{unnested, unwrapped},
    room,
    safetensors::PICKLE_ADVICE,
};
use crate::{Error, Result, error::in_file};

pub(crate) const ADAPTER_CONFIG: &str = "adapter_config.json";
pub(crate) const ADAPTER_WEIGHTS: &str = "adapter_model.safetensors";

const HEAD: &str = "lm_head.weight";

pub(crate) struct Adapter {
    pub config: AdapterConfig,
    /// By the names that the base's modules have in PyTorch.
    tensors: BTreeMap<String, Tensor>,
}

/// A base's names may be nested otherwise than its modules', so each is found by its [`key`].
struct Base<'a> {
    tensors: &'a mut Tensors,
    names: BTreeMap<String, String>,
}

fn key(name: &str) -> String {
    unnested(&unwrapped(name)).into()
}

impl Base<'_> {
    fn get(&self, name: &str) -> Option<&Tensor> {
        self.tensors.entries.get(self.names.get(&key(name))?)
    }

    fn set(&mut self, name: &str, tensor: Tensor) {
        let stored = self.names.entry(key(name)).or_insert_with(|| key(name));
        self.tensors.entries.insert(stored.clone(), tensor);
    }
}

impl Adapter {
    pub fn open(config: &Path) -> Result<Self> {
        let [weights, pickle] = [ADAPTER_WEIGHTS, "adapter_model.bin"].map(|name| config.with_file_name(name));
        let config = AdapterConfig::load(config)?;
        if !weights.exists() && pickle.exists() {
            let advice = PICKLE_ADVICE.replace("model.safetensors", ADAPTER_WEIGHTS);
            return in_file(&pickle, || Err(Error::format(advice)));
        }
        let stored = Tensors::open(&weights)?;
        stored.naming_file(|| room::check("the adapter", 2 * stored.bytes()))?;
        let own_name = |name: &str| name.trim_start_matches("base_model.model.").replace(".base_layer.", ".");
        Ok(Self { config, tensors: stored.entries.into_iter().map(|(name, it)| (own_name(&name), it)).collect() })
    }

    /// Whether it changes a module of this name.
    pub fn changes(&self, module: &str) -> bool {
        self.tensors.keys().any(|name| key(name).strip_prefix(module).is_some_and(|rest| rest.starts_with('.')))
    }

    /// Changes `tensors` into the tuned model's. If its embeddings are also its head and the adapter changes one of the
    /// two, `untie` is the embeddings' module.
    pub fn apply(mut self, tensors: &mut Tensors, untie: Option<&str>) -> Result<()> {
        let mut base = Base { names: tensors.names().map(|name| (key(name), name.into())).collect(), tensors };
        if let Some(embeddings) = untie.map(|module| format!("{module}.weight"))
            && let (None, Some(shared)) = (base.get(HEAD), base.get(&embeddings).cloned())
        {
            base.set(HEAD, shared);
        }
        let whole: Vec<_> = self.tensors.extract_if(.., |name, _| !name.contains(".lora_")).collect();
        whole.into_iter().for_each(|(name, tensor)| base.set(&name, tensor));
        while let Some((name, tensor)) = self.tensors.first_key_value() {
            let (module, file) = (name[..name.find(".lora_").unwrap_or(0)].to_owned(), tensor.clone());
            file.naming_file(|| {
                let weight = format!("{module}.weight");
                let absent = || Error::format(format!("the base model has no matrix {weight:?} for {:?}", file.name));
                let matrix = base.get(&weight).filter(|matrix| matrix.shape.len() == 2).ok_or_else(absent)?;
                self.tuned(&module, matrix.clone()).map(|tuned| base.set(&weight, tuned))
            })?;
        }
        Ok(())
    }

    /// Takes the tensors of `module`, and gives `matrix + scale · B · A`. DoRA then sets the length of each row.
    fn tuned(&mut self, module: &str, matrix: Tensor) -> Result<Tensor> {
        let (rows, columns) = (matrix.shape[0], matrix.shape[1]);
        let start = format!("{module}.");
        let own: Vec<_> = self.tensors.extract_if(.., |name, _| name.starts_with(&start)).collect();
        let parts: Vec<_> = own.iter().map(|(name, _)| name[start.len()..].trim_end_matches(".weight")).collect();
        let rank = own[0].1.shape.first().copied().unwrap_or(0).max(1);
        let read = |part: usize, shape: &[usize]| own[part].1.clone().with_shape(shape)?.read_all();
        // `[rows, rank]` and `[rank, columns]`.
        let (left, right) = match parts[..] {
            ["lora_A", "lora_B"] | ["lora_A", "lora_B", "lora_magnitude_vector"] => {
                (read(1, &[rows, rank])?, read(0, &[rank, columns])?)
            }
            ["lora_embedding_A", "lora_embedding_B"] => {
                (transposed(&read(0, &[rank, rows])?, rows), transposed(&read(1, &[columns, rank])?, rank))
            }
            _ => return Err(Error::format(format!("the parts {parts:?} of {module:?} are not those of LoRA or DoRA"))),
        };
        let lengths = (parts.len() == 3).then(|| read(2, &[rows])).transpose()?;
        let scale = self.config.scale(module, rank);
        Ok(matrix.clone().computed(move |first_row, values| {
            matrix.read_floats(first_row * columns, values)?;
            for (row, values) in (first_row..).zip(values.chunks_mut(columns)) {
                for (factor, terms) in left[row * rank..][..rank].iter().zip(right.chunks(columns)) {
                    values.iter_mut().zip(terms).for_each(|(value, term)| *value += scale * factor * term);
                }
                if let Some(lengths) = &lengths {
                    let length = values.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt() as f32;
                    values.iter_mut().for_each(|value| *value *= lengths[row] / length);
                }
            }
            Ok(())
        }))
    }
}
