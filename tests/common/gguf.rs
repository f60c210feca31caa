//! Writes GGUF files, valid or not.
//!
//! ```ignore
//! let mut file = GgufWriter::new();
//! file.set("general.architecture", "llama").set("llama.block_count", 2u32);
//! file.floats("output_norm.weight", &[4], &[1.0; 4]).write(&path);
//! ```

use std::{
    fs,
    path::{Path, PathBuf},
};

use linattn_kernels::Storage;

/// A value of the metadata, with GGUF's number for its type.
pub trait Value {
    const TYPE: u32;

    fn encode(&self, out: &mut Vec<u8>);
}

macro_rules! numbers {
    ($($number:ty = $id:literal),*) => {$(
        impl Value for $number {
            const TYPE: u32 = $id;

            fn encode(&self, out: &mut Vec<u8>) {
                out.extend(self.to_le_bytes());
            }
        }
    )*};
}

numbers!(u8 = 0, i8 = 1, u16 = 2, i16 = 3, u32 = 4, i32 = 5, f32 = 6, u64 = 10, i64 = 11, f64 = 12);

impl Value for bool {
    const TYPE: u32 = 7;

    fn encode(&self, out: &mut Vec<u8>) {
        out.push((*self).into());
    }
}

impl Value for &str {
    const TYPE: u32 = 8;

    fn encode(&self, out: &mut Vec<u8>) {
        (self.len() as u64).encode(out);
        out.extend(self.bytes());
    }
}

impl Value for String {
    const TYPE: u32 = 8;

    fn encode(&self, out: &mut Vec<u8>) {
        self.as_str().encode(out);
    }
}

impl<T: Value> Value for Vec<T> {
    const TYPE: u32 = 9;

    fn encode(&self, out: &mut Vec<u8>) {
        T::TYPE.encode(out);
        (self.len() as u64).encode(out);
        self.iter().for_each(|item| item.encode(out));
    }
}

#[derive(Clone)]
pub struct GgufTensor {
    pub name: String,
    /// Outermost first, as in PyTorch.
    pub shape: Vec<usize>,
    pub ggml_type: u32,
    pub bytes: Vec<u8>,
}

#[derive(Clone)]
pub struct GgufWriter {
    pub version: u32,
    /// Each key with its encoded type and value.
    pub metadata: Vec<(String, Vec<u8>)>,
    pub tensors: Vec<GgufTensor>,
    alignment: usize,
}

impl GgufWriter {
    pub fn new() -> Self {
        Self { version: 3, metadata: Vec::new(), tensors: Vec::new(), alignment: 32 }
    }

    /// Adds a key, or replaces it.
    pub fn set<T: Value>(&mut self, key: &str, value: T) -> &mut Self {
        let mut bytes = T::TYPE.to_le_bytes().to_vec();
        value.encode(&mut bytes);
        self.remove(key).metadata.push((key.into(), bytes));
        self
    }

    pub fn remove(&mut self, key: &str) -> &mut Self {
        self.metadata.retain(|(name, _)| name != key);
        self
    }

    pub fn align(&mut self, alignment: u32) -> &mut Self {
        self.alignment = alignment as usize;
        self.set("general.alignment", alignment)
    }

    pub fn tensor(&mut self, name: &str, shape: &[usize], storage: Storage, bytes: Vec<u8>) -> &mut Self {
        self.tensors.push(GgufTensor { name: name.into(), shape: shape.into(), ggml_type: ggml_type(storage), bytes });
        self
    }

    pub fn floats(&mut self, name: &str, shape: &[usize], values: &[f32]) -> &mut Self {
        self.tensor(name, shape, Storage::F32, values.iter().flat_map(|value| value.to_le_bytes()).collect())
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let (mut out, mut data) = (b"GGUF".to_vec(), Vec::new());
        let pad = |bytes: &mut Vec<u8>| bytes.resize(bytes.len().next_multiple_of(self.alignment), 0);
        self.version.encode(&mut out);
        (self.tensors.len() as u64).encode(&mut out);
        (self.metadata.len() as u64).encode(&mut out);
        for (key, value) in &self.metadata {
            key.encode(&mut out);
            out.extend(value);
        }
        for tensor in &self.tensors {
            tensor.name.encode(&mut out);
            (tensor.shape.len() as u32).encode(&mut out);
            tensor.shape.iter().rev().for_each(|&size| (size as u64).encode(&mut out));
            tensor.ggml_type.encode(&mut out);
            (data.len() as u64).encode(&mut out);
            data.extend(&tensor.bytes);
            pad(&mut data);
        }
        pad(&mut out);
        [out, data].concat()
    }

    pub fn write(&self, path: &Path) {
        fs::write(path, self.to_bytes()).unwrap();
    }

    /// Divides the tensors among `parts` files, as llama.cpp does. The first has the metadata.
    pub fn split(&self, parts: usize) -> Vec<Self> {
        let count = self.tensors.len();
        let part = |index: usize| {
            let mut part = if index == 0 { self.clone() } else { Self::new() };
            part.tensors = self.tensors[count * index / parts..count * (index + 1) / parts].to_vec();
            part.set("split.no", index as u16).set("split.count", parts as u16);
            part.set("split.tensors.count", count as i32);
            part
        };
        (0..parts).map(part).collect()
    }

    /// Writes `STEM-00001-of-0000N.gguf` and the rest, and gives their paths.
    pub fn write_split(&self, folder: &Path, stem: &str, parts: usize) -> Vec<PathBuf> {
        let paths: Vec<_> =
            (1..=parts).map(|part| folder.join(format!("{stem}-{part:05}-of-{parts:05}.gguf"))).collect();
        self.split(parts).iter().zip(&paths).for_each(|(part, path)| part.write(path));
        paths
    }
}

/// The place of the type's name in ggml's list of types.
fn ggml_type(storage: Storage) -> u32 {
    const TYPES: &str = "f32 f16 q4_0 q4_1 - - q5_0 q5_1 q8_0 - q2_k q3_k q4_k q5_k q6_k - iq2_xxs iq2_xs \
        iq3_xxs iq1_s iq4_nl iq3_s iq2_s iq4_xs - - - - - iq1_m bf16 - - - tq1_0 tq2_0 - - - mxfp4 nvfp4 q1_0 q2_0";
    TYPES.split(' ').position(|name| name.eq_ignore_ascii_case(storage.name())).unwrap() as u32
}
