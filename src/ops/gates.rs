//! What steers the state of gated attention, besides q, k and v.

use super::{Heads, Qkv, Rows};
use crate::{Error, Result};

/// The decay, the write strength and the rank-1 term of [`GatedAttention`](crate::GatedAttention).
/// Which of them are given picks the rule.
///
/// They are checked against the other inputs when they are used. H counts value heads.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct Gates<'a> {
    decay: Option<Heads<'a>>,
    beta: Option<Heads<'a>>,
    rank_one: Option<[Heads<'a>; 2]>,
}

impl<'a> Gates<'a> {
    /// No decay, and plain additive writes.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the decay, in log space: `[B, T, H, 1]`, or `[B, T, H, K]` for each key channel.
    ///
    /// −∞ resets the state. A positive decay is legal, but slow.
    pub fn with_decay(self, decay: Heads<'a>) -> Self {
        Self { decay: Some(decay), ..self }
    }

    /// Writes by the delta rule, with this strength: `[B, T, H, 1]`, or `[B, T, 1, 1]` for all heads.
    pub fn with_beta(self, beta: Heads<'a>) -> Self {
        Self { beta: Some(beta), ..self }
    }

    /// Makes the transition a diagonal plus a rank-1 matrix, as in RWKV-7. `a` and `b` are `[B, T, H, K]`.
    ///
    /// ```text
    /// S ← exp(decay)·S + b ⊗ Sᵀa + k ⊗ v
    /// ```
    ///
    /// It does not go with a beta, with normalised queries and keys, or with more query heads than value heads.
    pub fn with_rank_one(self, a: Heads<'a>, b: Heads<'a>) -> Self {
        Self { rank_one: Some([a, b]), ..self }
    }

    pub(super) fn checked(self, qkv: &Qkv<'_>, qk_l2norm: bool) -> Result<GateRows<'a>> {
        let ([batch, tokens, ..], [_, heads, key_dim, _]) = (qkv.output_shape(), qkv.state_shape());
        let check = |name, gate: Option<Heads<'a>>, other: [usize; 2]| match gate {
            Some(Heads { shape, .. })
                if shape[..2] != [batch, tokens] || ![[heads, 1], other].contains(&[shape[2], shape[3]]) =>
            {
                let [heads, width] = if other[0] == 1 || shape[3] == 1 { [heads, 1] } else { other };
                Err(Error::shape(name, &[batch, tokens, heads, width], &shape))
            }
            _ => Ok(gate.map(Heads::rows)),
        };
        if let Some([a, b]) = self.rank_one {
            let expected = [batch, tokens, heads, key_dim];
            if let Some((name, factor)) = [("a", a), ("b", b)].iter().find(|(_, factor)| factor.shape != expected) {
                return Err(Error::shape(*name, &expected, &factor.shape));
            }
            if self.beta.is_some() || qk_l2norm || qkv.output_shape()[2] > heads {
                let reason =
                    "a rank-1 transition does not go with beta, qk_l2norm, or more query heads than value heads";
                return Err(Error::invalid(reason));
            }
        }
        Ok(GateRows {
            decay: check("decay", self.decay, [heads, key_dim])?,
            beta: check("beta", self.beta, [1, 1])?,
            rank_one: self.rank_one.map(|factors| factors.map(Heads::rows)),
        })
    }
}

/// Gates whose shapes agree with the other inputs.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct GateRows<'a> {
    pub decay: Option<Rows<'a>>,
    pub beta: Option<Rows<'a>>,
    /// a and b.
    pub rank_one: Option<[Rows<'a>; 2]>,
}
