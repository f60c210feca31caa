//! What the reference remembers of a stream, and the steps that read and change it.

use std::{array, mem};

use linattn_kernels::reference::{self, widen};

use super::layers::{Rows, combine, linear, map, pointwise};
use crate::{
    GatedAttention, Linear,
    nn::{Branch, Convolution, LayerState, QkvConvolution, TokenShift},
    ops::{HeadLayout, KvCache},
};

/// What one branch remembers.
#[derive(Default)]
pub(super) struct Memory {
    /// For each value head: `[K, V]`, or `[K, V + 1]` with a normaliser.
    heads: Rows,
    /// The last inputs of each convolution.
    pub histories: Vec<Rows>,
    /// For each key/value head: each kept token's key and then its value. An indexer's head comes last.
    pub caches: Vec<Rows>,
}

impl Memory {
    pub fn new(branch: &Branch, state: &LayerState, tokens: u64) -> Self {
        let per_head = |all: Vec<f64>| match branch.mixer() {
            Some(mixer) if !all.is_empty() => {
                all.chunks(all.len() / mixer.layout().value_heads).map(<[f64]>::to_vec).collect()
            }
            _ => Vec::new(),
        };
        match state {
            LayerState::Stateless => Self::default(),
            LayerState::Linear(state) => {
                let mut sums = widen(&state.to_array());
                let residues = sums.split_off(sums.len() / 2);
                sums.iter_mut().zip(residues).for_each(|(sum, residue)| *sum += residue);
                Self { heads: per_head(sums), ..Self::default() }
            }
            LayerState::Gated { matrices, history } => {
                let mut history = &history[..];
                let own = |filters: &Convolution| {
                    let own;
                    (own, history) = history.split_at(filters.history_len());
                    own.chunks(filters.channels()).map(widen).collect()
                };
                let histories = branch.convolutions().iter().map(own).collect();
                Self { heads: per_head(widen(matrices)), histories, ..Self::default() }
            }
            LayerState::Softmax(_) | LayerState::Indexed(_) => {
                let rows = |cache: &KvCache, head| {
                    let (mut row, copies) = (vec![0.0; cache.shape.row_len()], 1 + usize::from(cache.shape.keys_only));
                    let read = |token| {
                        cache.read(head, token, &mut row);
                        widen(&row.repeat(copies))
                    };
                    cache.kept(tokens).map(read).collect()
                };
                let heads =
                    state.caches().iter().flat_map(|cache| (0..cache.heads()).map(move |head| rows(cache, head)));
                Self { caches: heads.collect(), ..Self::default() }
            }
        }
    }

    pub fn qkv(&mut self, projections: [&Linear; 3], conv: &QkvConvolution, x: &Rows) -> [Rows; 3] {
        array::from_fn(|index| {
            let rows = linear(projections[index], x);
            let rows = conv.filters.iter().fold(rows, |rows, filters| self.convolve(index, &filters[index], rows));
            pointwise(conv.activations[index], &rows)
        })
    }

    /// The layer's convolution number `index`.
    pub fn convolve(&mut self, index: usize, filters: &Convolution, mut rows: Rows) -> Rows {
        let (taps, bias, history) = (widen(&filters.taps), widen(&filters.bias), &mut self.histories[index]);
        for row in &mut rows {
            history.push(mem::take(row));
            *row = reference::convolve(history, &taps, &bias);
            history.remove(0);
        }
        rows
    }

    pub fn shift<const N: usize>(&mut self, shift: &TokenShift<N>, x: &Rows) -> [Rows; N] {
        let difference = self.convolve(0, &shift.difference, x.clone());
        let blend =
            |mix: &Vec<f32>| combine(x, &map(&difference, |column, d| d * f64::from(mix[column])), |x, d| x + d);
        shift.mixes.each_ref().map(blend)
    }

    /// The gates are the decay and beta.
    pub fn gated_attention(
        &mut self,
        operator: GatedAttention,
        layout: HeadLayout,
        qkv: [&Rows; 3],
        gates: [Option<&Rows>; 2],
    ) -> Rows {
        let prepare = |x: &[f64]| if operator.qk_l2norm { reference::l2_norm(x) } else { x.to_vec() };
        let width = layout.shape.key_dim;
        let scale = operator.scale.map_or((width as f64).sqrt().recip(), f64::from);
        self.each_head(layout, qkv, gates, |[q, k, v], [decay, beta], state| {
            let token = |t: usize| {
                reference::gated_update(state, &prepare(&k[t]), &v[t], &decay[t], beta[t].first().copied());
                q[t].chunks(width).flat_map(|q| reference::gated_query(state, &prepare(q), scale)).collect()
            };
            (0..q.len()).map(token).collect()
        })
    }

    /// Joins what `run` makes of each value head's q, k, v and gates. Its q has every query head that reads its state.
    pub fn each_head<const N: usize>(
        &mut self,
        layout: HeadLayout,
        [q, k, v]: [&Rows; 3],
        gates: [Option<&Rows>; N],
        run: impl Fn([Rows; 3], [Rows; N], &mut Vec<f64>) -> Rows,
    ) -> Rows {
        let (mut out, none) = (vec![Vec::new(); q.len()], vec![Vec::new(); q.len()]);
        let part = |x: &Rows, index: usize, parts: usize| -> Rows {
            x.iter().map(|row| row[index * row.len() / parts..(index + 1) * row.len() / parts].to_vec()).collect()
        };
        for (head, state) in self.heads.iter_mut().enumerate() {
            let [q, k] = [q, k].map(|x| part(x, layout.key_head(head), layout.key_heads));
            let own = |x: Option<&Rows>| part(x.unwrap_or(&none), head, layout.value_heads);
            out.iter_mut().zip(run([q, k, own(Some(v))], gates.map(own), state)).for_each(|(row, own)| row.extend(own));
        }
        out
    }
}
