//! Model folders as other programs would write them.

use std::{fs, path::Path};

use linattn::{Tensors, bf16, f16};
use safetensors::{Dtype, tensor::TensorView};

use super::values;

pub const LAYER_CONFIG: &str = r#"{"model_type": "linattn", "d_model": 8, "n_heads": 2}"#;

#[derive(Clone)]
pub struct Named {
    pub name: String,
    pub shape: Vec<usize>,
    pub values: Vec<f32>,
}

/// Seeded by its name, with values that every float type holds exactly.
pub fn named(name: &str, shape: &[usize]) -> Named {
    let seed = name.bytes().fold(0u64, |seed, byte| seed.wrapping_mul(31) ^ u64::from(byte));
    let values = values(seed, shape.iter().product()).iter().map(|value| (value * 32.0).round() / 64.0).collect();
    Named { name: name.into(), shape: shape.into(), values }
}

/// The four weights of a bare layer.
pub fn layer(width: usize) -> Vec<Named> {
    ["q", "k", "v", "o"].map(|name| named(&format!("{name}_proj.weight"), &[width, width])).into()
}

pub fn renamed(tensors: &[Named], rename: impl Fn(&str) -> String) -> Vec<Named> {
    tensors.iter().map(|tensor| Named { name: rename(&tensor.name), ..tensor.clone() }).collect()
}

pub fn in_memory(tensors: &[Named]) -> Tensors {
    let mut all = Tensors::new();
    tensors.iter().for_each(|tensor| all.insert(&tensor.name, &tensor.shape, tensor.values.clone()).unwrap());
    all
}

/// Little-endian bytes.
pub fn encode(values: &[f32], dtype: Dtype) -> Vec<u8> {
    let bytes = |&value: &f32| match dtype {
        Dtype::F16 => f16::from_f32(value).to_le_bytes().to_vec(),
        Dtype::BF16 => bf16::from_f32(value).to_le_bytes().to_vec(),
        Dtype::F32 => value.to_le_bytes().to_vec(),
        Dtype::F64 => f64::from(value).to_le_bytes().to_vec(),
        _ => (value as i64).to_le_bytes()[..dtype.bitsize() / 8].to_vec(),
    };
    values.iter().flat_map(bytes).collect()
}

pub fn write_model(folder: &Path, config: &str, tensors: &[Named], dtype: Dtype) {
    let data: Vec<_> = tensors.iter().map(|tensor| encode(&tensor.values, dtype)).collect();
    let views =
        tensors.iter().zip(&data).map(|(t, data)| (&t.name, TensorView::new(dtype, t.shape.clone(), data).unwrap()));
    fs::write(folder.join("model.safetensors"), safetensors::serialize(views, None).unwrap()).unwrap();
    fs::write(folder.join("config.json"), config).unwrap();
}

/// The names in a folder, sorted.
pub fn listing(folder: &Path) -> Vec<String> {
    let mut names: Vec<_> =
        folder.read_dir().unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}
