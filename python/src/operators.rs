//! The two attention operators and the norms.

use linattn::{AttentionState, GatedAttention, Gates, LinearAttention, Norm, Qkv};
use numpy::{PyUntypedArray, prelude::*};
use pyo3::prelude::*;

use crate::{
    arrays::{Array, Tensor, addresses, counts, dense, with_slice, writable},
    engine::{compute, detached},
    error::{check_shape, invalid, raise, state_in_use, variant},
    outputs::empty,
};

type Floats<'py> = Bound<'py, PyUntypedArray>;

/// Queries, keys, values and `cu_seqlens`, as both operators take them.
pub struct Inputs<'py> {
    tensors: [Tensor<'py>; 3],
    cu_seqlens: Option<Vec<usize>>,
}

impl<'py> FromPyObject<'_, 'py> for Inputs<'py> {
    type Error = PyErr;

    fn extract(tuple: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let (q, k, v, cu_seqlens): (Floats<'py>, Floats<'py>, Floats<'py>, _) = tuple.extract()?;
        let tensors = [Tensor::new("q", &q, &[4])?, Tensor::new("k", &k, &[4])?, Tensor::new("v", &v, &[4])?];
        Ok(Self { tensors, cu_seqlens: counts("cu_seqlens", cu_seqlens)? })
    }
}

impl Inputs<'_> {
    fn qkv(&self) -> PyResult<Qkv<'_>> {
        let [q, k, v] = &self.tensors;
        let qkv = Qkv::new(q.heads()?, k.heads()?, v.heads()?).map_err(raise)?;
        self.cu_seqlens.as_deref().map_or(Ok(qkv), |offsets| qkv.with_cu_seqlens(offsets)).map_err(raise)
    }
}

/// The states of a batch under linear attention.
#[pyclass(module = "linattn._linattn")]
pub struct LinearStates {
    /// `[heads, K, V]`, which an empty batch has too.
    shape: [usize; 3],
    states: Vec<AttentionState>,
}

#[pymethods]
impl LinearStates {
    /// From `[sequences, 2, heads, K, V + 1]` and a token count for each sequence.
    #[new]
    fn new(array: Array<'_, f32>, tokens: Vec<u64>) -> PyResult<Self> {
        let (shape, len) = match *array.shape() {
            [sequences, 2, heads, key_dim, columns] if sequences == tokens.len() && columns > 0 => {
                ([heads, key_dim, columns - 1], 2 * heads * key_dim * columns)
            }
            _ => return Err(invalid(format!("{:?} is not the shape of a linear state's array", array.shape()))),
        };
        let values = dense("the state", &array)?;
        let values = values.as_slice()?;
        let state = |(at, tokens)| AttentionState::from_array(shape, &values[at * len..][..len], tokens);
        detached(array.py(), || tokens.into_iter().enumerate().map(state).collect())
            .map(|states| Self { shape, states })
    }

    fn shape(this: &Bound<'_, Self>) -> PyResult<(usize, usize, usize, usize)> {
        let Self { shape: [heads, key_dim, value_dim], ref states } = *this.try_borrow().map_err(state_in_use)?;
        Ok((states.len(), heads, key_dim, value_dim))
    }

    fn tokens(this: &Bound<'_, Self>) -> PyResult<Vec<u64>> {
        Ok(this.try_borrow().map_err(state_in_use)?.states.iter().map(AttentionState::tokens).collect())
    }

    fn to_array<'py>(this: &Bound<'py, Self>) -> PyResult<Array<'py, f32>> {
        let Self { shape: [heads, key_dim, value_dim], ref states } = *this.try_borrow().map_err(state_in_use)?;
        let (array, mut values) = empty(this.py(), &[states.len(), 2, heads, key_dim, value_dim + 1])?;
        let each = values.as_slice_mut()?.chunks_mut(2 * heads * key_dim * (value_dim + 1));
        each.zip(states).for_each(|(values, state)| values.copy_from_slice(&state.to_array()));
        Ok(array)
    }

    fn copy(this: &Bound<'_, Self>) -> PyResult<Self> {
        let Self { shape, ref states } = *this.try_borrow().map_err(state_in_use)?;
        Ok(Self { shape, states: detached(this.py(), || states.iter().map(AttentionState::try_clone).collect())? })
    }
}

/// Advances `states` in place, or new ones.
#[pyfunction]
pub fn linear_attention<'py>(
    py: Python<'py>,
    inputs: Inputs<'py>,
    options: (String, String, bool, f32),
    key_mask: Option<Array<'py, bool>>,
    states: Option<Bound<'py, LinearStates>>,
) -> PyResult<(Array<'py, f32>, Bound<'py, LinearStates>)> {
    let (mode, feature_map, normalize, eps) = options;
    let operator = LinearAttention::new()
        .with_mode(variant("mode", &mode)?)
        .with_feature_map(variant("feature_map", &feature_map)?)
        .with_normalize(normalize)
        .with_eps(eps);
    let mut qkv = inputs.qkv()?;
    let key_mask = key_mask.map(|mask| dense("key_mask", &mask)).transpose()?;
    if let Some(mask) = &key_mask {
        check_shape("key_mask", mask.shape(), &inputs.tensors[1].shape[..2])?;
        qkv = qkv.with_key_mask(mask.as_slice()?).map_err(raise)?;
    }
    let (out, mut out_values) = empty(py, &qkv.output_shape())?;
    let out_values = out_values.as_slice_mut()?;

    let expected @ [sequences, heads, key_dim, value_dim] = qkv.state_shape();
    let Some(given) = states else {
        let states = compute(py, |engine| {
            let mut states = AttentionState::many(sequences, heads, key_dim, value_dim)?;
            operator.advance_into(engine, &qkv, &mut states, out_values).map(|()| states)
        })?;
        return Ok((out, Bound::new(py, LinearStates { shape: [heads, key_dim, value_dim], states })?));
    };
    check_shape("the state", &<[usize; 4]>::from(LinearStates::shape(&given)?), &expected)?;
    let states = &mut given.try_borrow_mut().map_err(state_in_use)?.states;
    compute(py, |engine| operator.advance_into(engine, &qkv, states, out_values))?;
    Ok((out, given.clone()))
}

#[pyfunction]
pub fn gated_attention<'py>(
    py: Python<'py>,
    inputs: Inputs<'py>,
    options: (Option<f32>, bool),
    gates: (Option<Floats<'py>>, Option<Floats<'py>>),
    rank_one: Option<[Floats<'py>; 2]>,
    state: Option<Array<'py, f32>>,
    inplace: bool,
) -> PyResult<(Array<'py, f32>, Array<'py, f32>)> {
    let ((scale, qk_l2norm), (decay, beta)) = (options, gates);
    let operator = scale.into_iter().fold(GatedAttention::new().with_qk_l2norm(qk_l2norm), GatedAttention::with_scale);
    let qkv = inputs.qkv()?;
    let decay = decay.map(|decay| Tensor::new("decay", &decay, &[3, 4])).transpose()?;
    let beta = beta.map(|beta| Tensor::new("beta", &beta, &[3])).transpose()?;
    let factors = rank_one.iter().flatten().zip(["a", "b"]).map(|(factor, name)| Tensor::new(name, factor, &[4]));
    let factors = factors.collect::<PyResult<Vec<_>>>()?;
    let mut gates = Gates::new();
    if let [a, b] = &factors[..] {
        gates = gates.with_rank_one(a.heads()?, b.heads()?);
    }
    if let Some(decay) = &decay {
        gates = gates.with_decay(decay.heads()?);
    }
    if let Some(beta) = &beta {
        gates = gates.with_beta(beta.heads()?);
    }
    if let Some(state) = &state {
        check_shape("the state", state.shape(), &qkv.state_shape())?;
    }
    let (out, mut out_values) = empty(py, &qkv.output_shape())?;
    let out_values = out_values.as_slice_mut()?;

    match state {
        Some(state) if inplace => {
            let mut values = writable("the state", &state)?;
            let values = values.as_slice_mut()?;
            let mut tensors = inputs.tensors.iter().chain(&decay).chain(&beta).chain(&factors);
            tensors.try_for_each(|tensor| tensor.check_apart(&addresses(values)))?;
            compute(py, |engine| operator.advance_into(engine, &qkv, &gates, values, out_values))?;
            Ok((out, state))
        }
        initial => {
            let initial = initial.map(|initial| dense("the state", &initial)).transpose()?;
            let initial = initial.as_ref().map(|initial| initial.as_slice()).transpose()?;
            let (state, mut values) = empty(py, &qkv.state_shape())?;
            let values = values.as_slice_mut()?;
            compute(py, |engine| operator.advance_from(engine, &qkv, &gates, initial, values, out_values))?;
            Ok((out, state))
        }
    }
}

/// LayerNorm if `center`, and otherwise RMSNorm.
#[pyfunction]
pub fn norm<'py>(
    x: Floats<'py>,
    weight: Array<'py, f32>,
    bias: Option<Array<'py, f32>>,
    eps: f32,
    center: bool,
) -> PyResult<Array<'py, f32>> {
    let &width = x.shape().last().ok_or_else(|| invalid("x must have at least one axis"))?;
    let vector = |name, array: &Array<'py, f32>| check_shape(name, array.shape(), &[width]).and(dense(name, array));
    let (weight, bias) = (vector("weight", &weight)?, bias.map(|bias| vector("bias", &bias)).transpose()?);
    let (weight, bias) = (weight.as_slice()?, bias.as_ref().map(|bias| bias.as_slice()).transpose()?);
    let norm = if center { Norm::layer(weight, bias, eps) } else { Norm::rms(weight, eps) }.map_err(raise)?;

    let rows = Tensor::rows("x", &x)?;
    let (values, [_, middle, inner, _], strides) = (rows.values()?, rows.shape, rows.strides);
    let (out, mut y) = empty(x.py(), x.shape())?;
    let y = y.as_slice_mut()?;
    compute(x.py(), |engine| {
        with_slice!(values, |x| match strides {
            None => norm.forward_into(engine, x, y),
            Some([a, b, c]) => y.chunks_mut(width).enumerate().try_for_each(|(row, y)| {
                let start = row / inner / middle * a + row / inner % middle * b + row % inner * c;
                norm.forward_into(engine, &x[start..][..width], y)
            }),
        })
    })?;
    Ok(out)
}
