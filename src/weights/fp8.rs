//! Matrices of 8-bit floats, with a scale for each block of them, as transformers' `fp8` method stores them.

use std::array::from_fn;

use safetensors::Dtype;

use super::{
    Tensor, Tensors,
    tensor::{Data, Element},
};
use crate::{Error, Result, error::try_zeros};

/// Despite this name, the weights are multiplied by the scale.
const SCALE_SUFFIX: &str = "_scale_inv";

impl Tensors {
    /// Makes `f32` of each FP8 matrix and its scales. `block` is the rows and the columns that share one.
    pub(crate) fn apply_fp8_scales(&mut self, block: [usize; 2]) -> Result<()> {
        // They are for rounding a product's inputs to 8 bits too, which would only lose precision.
        self.entries.retain(|name, _| !name.ends_with(".activation_scale") && !name.ends_with("_activation_scale"));
        let all_scales: Vec<_> = self.entries.extract_if(.., |name, _| name.ends_with(SCALE_SUFFIX)).collect();
        for (name, scales) in all_scales {
            let matrix = self.entries.get_mut(&name[..name.len() - SCALE_SUFFIX.len()]);
            let matrix = matrix.ok_or_else(|| Error::format(format!("tensor {name:?} scales no matrix")))?;
            *matrix = scaled(matrix, &scales, block)?;
        }
        Ok(())
    }
}

/// `matrix` may be a stack of them.
fn scaled(matrix: &Tensor, scales: &Tensor, block: [usize; 2]) -> Result<Tensor> {
    if let Data::Absent(Element::Other(Dtype::F8_E4M3)) = matrix.data {
        return Ok(matrix.computed(|_, _| Ok(())));
    }
    let (Data::Stored { source, offset, element: Element::Other(Dtype::F8_E4M3) }, &[.., rows, columns]) =
        (matrix.data.clone(), &matrix.shape[..])
    else {
        return Err(Error::format(format!("tensor {:?} has scales, but is no matrix of F8_E4M3", matrix.name)));
    };
    let stacked = &matrix.shape[..matrix.shape.len() - 2];
    // A lone scale is for a whole matrix.
    let [height, width] = if scales.len() == stacked.iter().product::<usize>() { [usize::MAX; 2] } else { block };
    let [down, across] = [rows.div_ceil(height), columns.div_ceil(width)];
    if down * across != 1 {
        scales.clone().with_shape(&[stacked, &[down, across]].concat())?;
    }
    let (scales, levels) = (scales.read_all()?, from_fn::<_, 256, _>(|byte| e4m3(byte as u8)));
    Ok(matrix.computed(move |first_row, values| {
        let mut bytes = try_zeros(values.len())?;
        source.read_at(offset + (first_row * columns) as u64, &mut bytes)?;
        for (row, (values, bytes)) in (first_row..).zip(values.chunks_mut(columns).zip(bytes.chunks(columns))) {
            let scales = &scales[(row / rows * down + row % rows / height) * across..];
            for ((values, bytes), scale) in values.chunks_mut(width).zip(bytes.chunks(width)).zip(scales) {
                values.iter_mut().zip(bytes).for_each(|(value, &byte)| *value = levels[usize::from(byte)] * scale);
            }
        }
        Ok(())
    }))
}

/// A sign, four bits of exponent with a bias of 7, and three of fraction. There is one NaN, and no infinity.
fn e4m3(byte: u8) -> f32 {
    let magnitude = match (byte >> 3 & 15, byte & 7) {
        (15, 7) => f32::NAN,
        (0, fraction) => f32::from(fraction) / 512.0,
        (exponent, fraction) => f32::from(8 + fraction) * f32::from(1u16 << exponent) / 1024.0,
    };
    if byte < 128 { magnitude } else { -magnitude }
}
