//! New NumPy arrays for results.

use std::{ops::RangeInclusive, sync::Mutex};

use numpy::{PyArrayDyn, PyReadwriteArrayDyn, dtype, prelude::*};
use pyo3::{
    prelude::*,
    sync::PyOnceLock,
    types::{PySlice, PyTuple, PyWeakrefReference},
};

use crate::arrays::{Array, writable};

/// Outputs of this many values are worth aligning.
const LARGE: usize = 16384;

const CACHE_LINE: usize = 64;

/// The bytes of an array that is worth using again, up to the most that are kept in all. Such memory
/// comes straight from the system, which takes longer to clear it than a decoding step takes to fill it.
const KEPT_BYTES: RangeInclusive<usize> = 16 << 20..=256 << 20;

/// A new array with stale contents. A large one starts on a cache line, which NumPy's do not.
pub fn empty<'py>(py: Python<'py>, shape: &[usize]) -> PyResult<(Array<'py, f32>, PyReadwriteArrayDyn<'py, f32>)> {
    let len = shape.iter().try_fold(1usize, |len, &size| len.checked_mul(size));
    let array = match len.filter(|len| (LARGE..isize::MAX as usize).contains(len)) {
        None => allocate(py, shape)?,
        Some(len) => {
            let spacious = unused(py, len + CACHE_LINE / size_of::<f32>())?;
            let start = spacious.data().addr().wrapping_neg() % CACHE_LINE / size_of::<f32>();
            let aligned = spacious.get_item(PySlice::new(py, start as isize, (start + len) as isize, 1))?;
            aligned.cast_into::<PyArrayDyn<f32>>()?.reshape(shape)?
        }
    };
    writable("the output", &array).map(|values| (array, values))
}

fn allocate<'py>(py: Python<'py>, shape: &[usize]) -> PyResult<Array<'py, f32>> {
    static EMPTY: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    Ok(EMPTY.import(py, "numpy", "empty")?.call1((PyTuple::new(py, shape)?, dtype::<f32>(py)))?.cast_into()?)
}

struct Kept {
    memory: Py<PyArrayDyn<f32>>,
    /// The array that it was last lent as. Every view of that array keeps it alive.
    lent: Py<PyWeakrefReference>,
}

/// A vector that nothing else refers to: if possible, in the memory of an earlier result.
fn unused(py: Python<'_>, len: usize) -> PyResult<Array<'_, f32>> {
    static AS_ARRAY: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    static OLDEST_FIRST: Mutex<Vec<Kept>> = Mutex::new(Vec::new());

    // Waiting could deadlock, since allocating may run other Python code.
    let kept = KEPT_BYTES.contains(&len.saturating_mul(size_of::<f32>())).then(|| OLDEST_FIRST.try_lock().ok());
    let Some(mut kept) = kept.flatten() else { return allocate(py, &[len]) };
    let fits = |kept: &Kept| kept.memory.bind(py).len() == len && kept.lent.bind(py).upgrade().is_none();
    let memory = match kept.iter().position(fits) {
        Some(at) => kept.remove(at).memory.into_bound(py),
        None => allocate(py, &[len])?,
    };
    // Through a memoryview, or NumPy would make views refer to `memory` and not to `lent`.
    let lent = AS_ARRAY.import(py, "numpy", "asarray")?.call1((memory.getattr("data")?,))?;
    kept.push(Kept { memory: memory.unbind(), lent: PyWeakrefReference::new(&lent)?.unbind() });
    while kept.iter().map(|kept| kept.memory.bind(py).len() * size_of::<f32>()).sum::<usize>() > *KEPT_BYTES.end() {
        kept.remove(0);
    }
    Ok(lent.cast_into()?)
}
