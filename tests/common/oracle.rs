//! Attention as a masked score matrix, in quadratic time. It has no state, unlike the kernels and
//! their reference, so it cannot share a mistake in the recurrence.

use linattn::{FeatureMap, LinearAttention, Mode};

#[derive(Clone, Copy, Debug)]
pub struct Oracle {
    pub mode: Mode,
    pub feature_map: FeatureMap,
    pub eps: Option<f32>,
}

/// `[token][head][column]`.
pub type Sequence = Vec<Vec<Vec<f64>>>;

pub fn sequence(values: &[impl Copy + Into<f64>], heads: usize, width: usize) -> Sequence {
    let head = |values: &[_]| values.iter().copied().map(Into::into).collect();
    values.chunks(heads * width).map(|token| token.chunks(width).map(head).collect()).collect()
}

impl Oracle {
    pub fn operator(self) -> LinearAttention {
        let operator = LinearAttention::new().with_mode(self.mode).with_feature_map(self.feature_map);
        self.eps.map_or(operator.with_normalize(false), |eps| operator.with_eps(eps))
    }

    fn phi(self, x: f64) -> f64 {
        match self.feature_map {
            FeatureMap::Elu => x.max(0.0) + x.min(0.0).exp(),
            FeatureMap::Relu => x.max(0.0),
            _ => x,
        }
    }

    /// Attends within one sequence, giving `[token][head][column]` flattened.
    pub fn attend(self, [q, k, v]: [&Sequence; 3], mask: &[bool], [heads, value_dim]: [usize; 2]) -> Vec<f64> {
        let mut out = Vec::new();
        for (t, head) in (0..q.len()).flat_map(|t| (0..heads).map(move |head| (t, head))) {
            let shared = |token: &Vec<Vec<f64>>| token[head * token.len() / heads].clone();
            let sees = |s: usize| match self.mode {
                Mode::Causal => s <= t,
                Mode::Strict => s < t,
                _ => true,
            };
            let (query, mut weighted, mut total) = (shared(&q[t]), vec![0.0; value_dim], 0.0);
            for s in (0..k.len()).filter(|&s| mask[s] && sees(s)) {
                let score: f64 = query.iter().zip(shared(&k[s])).map(|(&q, k)| self.phi(q) * self.phi(k)).sum();
                weighted.iter_mut().zip(shared(&v[s])).for_each(|(sum, v)| *sum += score * v);
                total += score;
            }
            out.extend(weighted.iter().map(|sum| self.eps.map_or(*sum, |eps| sum / (total + f64::from(eps)))));
        }
        out
    }
}
