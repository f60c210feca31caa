//! The argument `--shape`.

use std::{fmt, str::FromStr};

/// The most floats in one tensor of a workload: 1 GiB.
const MAX_FLOATS: u128 = 1 << 28;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Kind {
    Projection,
    Layer,
    Causal,
    Bidirectional,
    Gated,
    GatedDelta,
}

const KINDS: [(&str, Kind); 6] = [
    ("projection", Kind::Projection),
    ("layer", Kind::Layer),
    ("causal", Kind::Causal),
    ("bidirectional", Kind::Bidirectional),
    ("gated", Kind::Gated),
    ("gated_delta", Kind::GatedDelta),
];

#[derive(Clone, Debug)]
pub(crate) struct Shape {
    pub kind: Kind,
    /// `[rows, inputs, outputs]` of a projection, and otherwise `[batch, tokens, heads, head size]`.
    pub sizes: Vec<usize>,
}

impl FromStr for Shape {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, sizes) = text.split_once(':').unwrap_or((text, ""));
        let Some(&(_, kind)) = KINDS.iter().find(|(known, _)| *known == name.replace('-', "_")) else {
            return Err(format!("the kind must be one of {}", KINDS.map(|(name, _)| name).join(", ")));
        };
        let sizes: Vec<_> = sizes.split('x').map(|size| size.parse::<u32>().map_or(0, u128::from)).collect();
        let tensors = match (kind, &sizes[..]) {
            (Kind::Projection, &[rows, inputs, outputs]) => [rows * inputs, rows * outputs, inputs * outputs],
            (Kind::Projection, _) => return Err("expected projection:ROWSxINPUTSxOUTPUTS".into()),
            (_, &[batch, tokens, heads, size]) => {
                let weights = if kind == Kind::Layer { (heads * size).saturating_pow(2) } else { 1 };
                [batch * tokens * heads * size, batch * heads * size * size, weights]
            }
            _ => return Err(format!("expected {name}:BATCHxTOKENSxHEADSxHEAD_SIZE")),
        };
        if !tensors.iter().all(|floats| (1..=MAX_FLOATS).contains(floats)) {
            return Err(format!("sizes must be whole numbers from 1, and a tensor may have {MAX_FLOATS} values"));
        }
        Ok(Self { kind, sizes: sizes.into_iter().map(|size| size as usize).collect() })
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (name, _) = KINDS.iter().find(|(_, kind)| *kind == self.kind).expect("every kind has a name");
        write!(f, "{name}:{}", self.sizes.iter().map(usize::to_string).collect::<Vec<_>>().join("x"))
    }
}
