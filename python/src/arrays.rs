//! NumPy arrays as slices.

use std::ops::Range;

use half::{bf16, f16, slice::HalfBitsSliceExt};
use linattn::Heads;
use numpy::{BorrowError, Element, PyArrayDyn, PyReadonlyArrayDyn, PyReadwriteArrayDyn, PyUntypedArray, prelude::*};
use pyo3::{prelude::*, sync::PyOnceLock};

use crate::error::{invalid, raise};

/// Copying this many values takes less time than asking NumPy for a view of them.
const SMALL: usize = 2048;

pub type Array<'py, T> = Bound<'py, PyArrayDyn<T>>;

fn in_use(name: &str, error: BorrowError) -> PyErr {
    match error {
        BorrowError::NotWriteable => invalid(format!("{name} is read-only")),
        _ => invalid(format!("{name} is in use by a call that changes it in place")),
    }
}

fn is_dense<T: Element>(array: &Array<'_, T>) -> bool {
    array.is_c_contiguous() && array.is_aligned()
}

/// The values in row-major order, copied only if they do not lie so.
pub fn dense<'py, T: Element>(name: &str, array: &Array<'py, T>) -> PyResult<PyReadonlyArrayDyn<'py, T>> {
    let array = if is_dense(array) { array.clone() } else { array.cast_array(false)? };
    array.try_into_readonly().map_err(|error| in_use(name, error))
}

/// The values of an array that is changed in place, and so cannot be copied.
pub fn writable<'py>(name: &str, array: &Array<'py, f32>) -> PyResult<PyReadwriteArrayDyn<'py, f32>> {
    if !is_dense(array) {
        return Err(invalid(format!("{name} must be contiguous and aligned to be changed in place")));
    }
    array.try_readwrite().map_err(|error| in_use(name, error))
}

/// Lengths or offsets.
pub fn counts(name: &str, array: Option<Array<'_, i64>>) -> PyResult<Option<Vec<usize>>> {
    let Some(array) = array else { return Ok(None) };
    if array.ndim() != 1 {
        return Err(invalid(format!("{name} must have one axis, but has shape {:?}", array.shape())));
    }
    let count = |(at, &value)| usize::try_from(value).map_err(|_| invalid(format!("{name} has {value} at index {at}")));
    dense(name, &array)?.as_slice()?.iter().enumerate().map(count).collect::<PyResult<_>>().map(Some)
}

pub fn addresses<T>(values: &[T]) -> Range<usize> {
    values.as_ptr().addr()..values.as_ptr().addr() + size_of_val(values)
}

enum Borrowed<'py> {
    F32(PyReadonlyArrayDyn<'py, f32>),
    F16(PyReadonlyArrayDyn<'py, f16>),
    /// NumPy has no such type, so the package passes its bits.
    Bf16(PyReadonlyArrayDyn<'py, u16>),
}

#[derive(Clone, Copy)]
pub enum Values<'a> {
    F32(&'a [f32]),
    F16(&'a [f16]),
    Bf16(&'a [bf16]),
}

/// Evaluates an expression for whichever slice a [`Values`] holds.
macro_rules! with_slice {
    ($values:expr, |$slice:ident| $body:expr) => {
        match $values {
            $crate::arrays::Values::F32($slice) => $body,
            $crate::arrays::Values::F16($slice) => $body,
            $crate::arrays::Values::Bf16($slice) => $body,
        }
    };
}
pub(crate) use with_slice;

/// Four axes of floats, of which the last is contiguous.
pub struct Tensor<'py> {
    name: &'static str,
    /// From the first value to the last, with what lies between.
    span: Borrowed<'py>,
    pub shape: [usize; 4],
    /// In values. A dense tensor has none.
    pub strides: Option<[usize; 3]>,
}

impl<'py> Tensor<'py> {
    /// Takes `[batch, tokens, heads, width]`, or three axes as having a width of 1, if `ranks` allows.
    pub fn new(name: &'static str, array: &Bound<'py, PyUntypedArray>, ranks: &[usize]) -> PyResult<Self> {
        if !ranks.contains(&array.ndim()) {
            let layout = |&rank| if rank == 3 { "[batch, tokens, heads]" } else { "[batch, tokens, heads, width]" };
            let expected = ranks.iter().map(layout).collect::<Vec<_>>().join(" or ");
            return Err(invalid(format!("{name}: expected shape {expected}, found {:?}", array.shape())));
        }
        Self::placed(name, array, 0)
    }

    /// Takes rows along the last of up to four axes.
    pub fn rows(name: &'static str, array: &Bound<'py, PyUntypedArray>) -> PyResult<Self> {
        match (4usize.checked_sub(array.ndim()), array.shape()) {
            (Some(missing), _) => Self::placed(name, array, missing),
            (None, shape) => {
                let (outer, inner) = shape.split_at(shape.len() - 3);
                let merged = [outer.iter().product(), inner[0], inner[1], inner[2]];
                Self::placed(name, array.call_method1("reshape", (merged,))?.cast()?, 0)
            }
        }
    }

    /// The array's axes start at axis `first`, and the others have a size of 1.
    fn placed(name: &'static str, array: &Bound<'py, PyUntypedArray>, first: usize) -> PyResult<Self> {
        let (mut shape, mut bytes) = ([1; 4], [0; 4]);
        for (axis, (&size, &stride)) in (first..).zip(array.shape().iter().zip(array.strides())) {
            (shape[axis], bytes[axis]) = (size, if size == 1 { 0 } else { stride });
        }
        let (span, strides) = if let Ok(array) = array.cast() {
            span(name, array, shape, bytes).map(|(span, strides)| (Borrowed::F32(span), strides))?
        } else if let Ok(array) = array.cast() {
            span(name, array, shape, bytes).map(|(span, strides)| (Borrowed::F16(span), strides))?
        } else {
            span(name, array.cast()?, shape, bytes).map(|(span, strides)| (Borrowed::Bf16(span), strides))?
        };
        Ok(Self { name, span, shape, strides })
    }

    pub fn values(&self) -> PyResult<Values<'_>> {
        Ok(match &self.span {
            Borrowed::F32(span) => Values::F32(span.as_slice()?),
            Borrowed::F16(span) => Values::F16(span.as_slice()?),
            Borrowed::Bf16(span) => Values::Bf16(span.as_slice()?.reinterpret_cast()),
        })
    }

    pub fn heads(&self) -> PyResult<Heads<'_>> {
        let heads = with_slice!(self.values()?, |values| match self.strides {
            None => Heads::new(values, self.shape),
            Some(strides) => Heads::strided(values, self.shape, strides),
        });
        heads.map_err(raise)
    }

    /// Fails if writing to `state` would change this tensor. NumPy views of one PyTorch tensor have
    /// no common base, so borrowing them does not show that.
    pub fn check_apart(&self, state: &Range<usize>) -> PyResult<()> {
        let span = with_slice!(self.values()?, |values| addresses(values));
        if span.start.max(state.start) < span.end.min(state.end) {
            return Err(invalid(format!("the state cannot be changed in place: it shares memory with {}", self.name)));
        }
        Ok(())
    }
}

/// The memory that `array` spans and its strides there, or else its values in order.
fn span<'py, T: Element>(
    name: &str,
    array: &Array<'py, T>,
    shape: [usize; 4],
    bytes: [isize; 4],
) -> PyResult<(PyReadonlyArrayDyn<'py, T>, Option<[usize; 3]>)> {
    static AS_STRIDED: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let has_rows = shape[3] == 1 || bytes[3] == size_of::<T>() as isize;
    let is_viewable = has_rows && array.is_aligned() && bytes.iter().all(|&stride| stride >= 0);
    if is_dense(array) || array.len() <= SMALL || !is_viewable {
        return Ok((dense(name, array)?, None));
    }
    let strides = [0, 1, 2].map(|axis| bytes[axis] as usize / size_of::<T>());
    let len = shape[3] + (0..3).map(|axis| (shape[axis] - 1) * strides[axis]).sum::<usize>();
    let as_strided = AS_STRIDED.import(array.py(), "numpy.lib.stride_tricks", "as_strided")?;
    Ok((dense(name, as_strided.call1((array, (len,), (size_of::<T>(),)))?.cast()?)?, Some(strides)))
}
