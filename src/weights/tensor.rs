//! One tensor, whose values are read when they are asked for.

use std::{panic::RefUnwindSafe, sync::Arc};

use linattn_kernels::{Random, Storage};
use positioned_io::ReadAt;
use safetensors::Dtype;

use crate::{
    Error, Result,
    error::{check_finite, in_file, try_zeros},
    files::watch::Watch,
};

/// Bytes that many threads can read at once.
pub(crate) enum Source {
    File(Watch),
    Memory(Vec<u8>),
}

impl Source {
    pub fn read_at(&self, offset: u64, bytes: &mut [u8]) -> Result<()> {
        match self {
            Self::File(Watch { path, file, .. }) => in_file(path, || Ok(file.read_exact_at(offset, bytes)?)),
            Self::Memory(all) => Ok(all.read_exact_at(offset, bytes)?),
        }
    }

    /// Runs `work`, naming the file, if this is one, in any error.
    pub fn naming_file<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        match self {
            Self::File(Watch { path, .. }) => in_file(path, work),
            Self::Memory(_) => work(),
        }
    }
}

/// The type of a tensor's values in its file.
#[derive(Clone, Copy)]
pub(super) enum Element {
    Known(Storage),
    /// It is narrowed to `f32` as it is read.
    F64,
    Other(Dtype),
}

impl From<Dtype> for Element {
    fn from(dtype: Dtype) -> Self {
        match dtype {
            Dtype::F16 => Self::Known(Storage::F16),
            Dtype::BF16 => Self::Known(Storage::Bf16),
            Dtype::F32 => Self::Known(Storage::F32),
            Dtype::F64 => Self::F64,
            other => Self::Other(other),
        }
    }
}

#[derive(Clone)]
pub(super) enum Data {
    Stored {
        source: Arc<Source>,
        offset: u64,
        element: Element,
    },
    Values(Arc<Vec<f32>>),
    /// Made from other tensors as it is read.
    Computed(Arc<ComputeRows>),
    /// It has not been downloaded. It reads as ones, so that a model can be tried without it.
    #[cfg_attr(not(feature = "hub"), expect(dead_code))]
    Absent(Element),
}

/// Fills whole rows, from the one with this number on.
type ComputeRows = dyn Fn(usize, &mut [f32]) -> Result<()> + Send + Sync + RefUnwindSafe;

#[derive(Clone)]
pub(crate) struct Tensor {
    pub(super) name: String,
    pub(super) shape: Vec<usize>,
    pub(super) data: Data,
}

impl Tensor {
    /// `values` are finite, and fill `shape`.
    pub(super) fn from_values(name: &str, shape: &[usize], values: Vec<f32>) -> Self {
        Self { name: name.into(), shape: shape.into(), data: Data::Values(values.into()) }
    }

    /// Xavier-uniform if it is a matrix, and otherwise ones.
    pub(super) fn made_up(random: &mut Random, name: &str, shape: &[usize]) -> Result<Self> {
        let mut values = try_zeros(shape.iter().product())?;
        match *shape {
            [outputs, inputs] => {
                let limit = (6.0 / (outputs + inputs) as f32).sqrt();
                values.chunks_mut(inputs).for_each(|row| row.copy_from_slice(&random.uniform(inputs, limit)));
            }
            _ => values.fill(1.0),
        }
        Ok(Self::from_values(name, shape, values))
    }

    /// A tensor of the same name and shape, whose rows `compute` fills.
    pub(super) fn computed(
        &self,
        compute: impl Fn(usize, &mut [f32]) -> Result<()> + Send + Sync + RefUnwindSafe + 'static,
    ) -> Self {
        let data = match self.data {
            Data::Absent(_) => Data::Absent(Element::Known(Storage::F32)),
            _ => Data::Computed(Arc::new(compute)),
        };
        Self { data, ..self.clone() }
    }

    pub(super) fn len(&self) -> usize {
        self.shape.iter().product()
    }

    pub(super) fn row_len(&self) -> usize {
        self.shape.last().map_or(1, |&len| len)
    }

    /// Its size in memory, in a type whose blocks divide its rows.
    pub(super) fn bytes_as(&self, storage: Storage) -> u64 {
        self.len()
            .checked_div(self.row_len())
            .filter(|&rows| rows > 0)
            .map_or(0, |rows| rows as u64 * storage.row_bytes(self.row_len()) as u64)
    }

    /// The file that holds its values as they are, if one does.
    pub(super) fn file(&self) -> Option<&Watch> {
        let Data::Stored { source, .. } = &self.data else { return None };
        if let Source::File(file) = &**source { Some(file) } else { None }
    }

    pub(super) fn naming_file<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        match &self.data {
            Data::Stored { source, .. } => source.naming_file(work),
            _ => work(),
        }
    }

    /// The type that [`read_bytes`](Self::read_bytes) gives.
    pub(super) fn storage(&self) -> Result<Storage> {
        match self.data {
            Data::Stored { element: Element::Known(storage), .. } | Data::Absent(Element::Known(storage)) => {
                Ok(storage)
            }
            Data::Stored { element: Element::Other(dtype), .. } | Data::Absent(Element::Other(dtype)) => {
                Err(Error::format(format!(
                    "tensor {:?} is {dtype}; expected F32, F16, BF16 or F64. For a quantised model, use a GGUF file",
                    self.name
                )))
            }
            _ => Ok(Storage::F32),
        }
    }

    /// Fills `bytes` with whole blocks of values, or whole rows of computed ones, from the `first` value on.
    pub(super) fn read_bytes(&self, first: usize, bytes: &mut [u8]) -> Result<()> {
        let (storage, count) = (self.storage()?, bytes.len() / size_of::<f32>());
        match &self.data {
            Data::Values(values) => storage.encode(&values[first..][..count], bytes),
            Data::Computed(compute) => {
                let mut values = try_zeros(count)?;
                compute(first / self.row_len(), &mut values)?;
                storage.encode(&values, bytes);
            }
            Data::Absent(_) => bytes.fill(0),
            Data::Stored { source, offset, element: Element::F64 } => {
                let mut wide = vec![0; count * size_of::<f64>()];
                source.read_at(offset + (first * size_of::<f64>()) as u64, &mut wide)?;
                for (to, &from) in bytes.as_chunks_mut().0.iter_mut().zip(wide.as_chunks().0) {
                    *to = (f64::from_le_bytes(from) as f32).to_le_bytes();
                }
            }
            Data::Stored { source, offset, .. } => source.read_at(offset + storage.row_bytes(first) as u64, bytes)?,
        }
        Ok(())
    }

    /// Fills `values` with whole blocks, from the `first` value on. They must be finite.
    pub fn read_floats(&self, first: usize, values: &mut [f32]) -> Result<()> {
        match &self.data {
            Data::Computed(compute) => compute(first / self.row_len(), values)?,
            Data::Absent(_) => values.fill(1.0),
            _ => self.decode(first, values)?,
        }
        self.naming_file(|| check_finite(&format!("tensor {:?}", self.name), values, first, &self.shape))
    }

    fn decode(&self, first: usize, values: &mut [f32]) -> Result<()> {
        // A whole number of blocks of any type.
        const BATCH: usize = 8192;
        let storage = self.storage()?;
        let mut buffer = vec![0; storage.row_bytes(values.len().min(BATCH))];
        for (start, values) in (first..).step_by(BATCH).zip(values.chunks_mut(BATCH)) {
            let bytes = &mut buffer[..storage.row_bytes(values.len())];
            self.read_bytes(start, bytes)?;
            storage.decode(bytes, values);
        }
        Ok(())
    }

    pub(super) fn read_all(&self) -> Result<Vec<f32>> {
        let mut values = try_zeros(self.len())?;
        self.read_floats(0, &mut values).map(|()| values)
    }

    pub(super) fn read_integers(&self) -> Result<Vec<i64>> {
        let (source, offset) = match &self.data {
            Data::Stored { source, offset, element: Element::Other(Dtype::I64) } => (source, offset),
            Data::Absent(Element::Other(Dtype::I64)) => return Ok(vec![1; self.len()]),
            _ => return Err(Error::format(format!("tensor {:?} must be I64", self.name))),
        };
        let mut values = try_zeros::<[u8; 8]>(self.len())?;
        source.read_at(*offset, values.as_flattened_mut())?;
        Ok(values.into_iter().map(i64::from_le_bytes).collect())
    }

    /// Fails unless it has this shape.
    pub(super) fn with_shape(self, shape: &[usize]) -> Result<Self> {
        if self.shape != shape {
            return Err(Error::shape(format!("tensor {:?}", self.name), shape, &self.shape));
        }
        Ok(self)
    }
}
