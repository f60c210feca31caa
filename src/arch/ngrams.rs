//! Qwen's tables of n-grams, which it calls per-layer embeddings.

use serde::Deserialize;

use super::{Fields, Size, attention::check_groups};
use crate::{
    Error, Linear, Norm, Result, limits,
    nn::{
        Convolution, Ffn,
        ffn::{HeadRows, NgramLayer, NgramTable},
    },
    weights::Weights,
};

/// The numbers of the hash. A folder has them as tensors, and a GGUF file as keys.
#[derive(Clone, Deserialize)]
struct Hash {
    multipliers: Vec<i64>,
    offsets: Vec<i64>,
    sizes: Vec<i64>,
}

pub(super) struct NgramConfig {
    /// Those that have a table, counted from 0.
    pub layers: Vec<usize>,
    /// The tokens in the longest n-gram.
    length: usize,
    heads: usize,
    /// Of all heads together.
    width: usize,
    taps: usize,
    end_token: u32,
    hash: Option<Hash>,
}

impl NgramConfig {
    /// `streams` is the number of residual streams.
    pub fn read(fields: &mut Fields, n_layers: usize, d_model: usize, streams: usize) -> Result<Self> {
        // What these give is stored with the weights.
        fields.ignore(&["ngram_vocab_size_base", "make_ngram_vocab_size_divisible_by", "seed", "split_ngram_parts"]);
        fields.ignore(&["number_of_conv_states"]);
        let layers: Vec<usize> = fields.take("ple_layer_ids")?.flatten().unwrap_or_default();
        if let Some(layer) = layers.iter().find(|layer| !(1..=n_layers).contains(layer)) {
            return Err(Error::invalid(format!("ple_layer_ids has {layer}, but the layers are 1 to {n_layers}")));
        }
        let (length, taps) = (fields.size("ngram_size", 3)?, fields.size("ple_conv_kernel_size", 4)?);
        let (heads, width) =
            ((length - 1) * fields.size("heads_per_ngram", 8)?, fields.size("ple_embed_dim", d_model)?);
        let ends = fields.peek("eos_token_id").and_then(|ids| ids.as_u64().or(ids[0].as_u64()));
        let end_token = fields.take::<Option<u64>>("ple_eos_token_id")?.flatten().or(ends);
        let hash: Option<Hash> = fields.take("ple_hash")?.flatten();
        if !layers.is_empty() {
            check_groups(Size::of("ple_embed_dim", width), Size::of("(ngram_size - 1) * heads_per_ngram", heads))?;
            let history = (taps * length) as u64 * (streams * d_model) as u64;
            limits::at_most("the size of the n-grams' convolution", history, limits::MAX_STATE_FLOATS as u64)?;
            let end_token = end_token.ok_or_else(|| Error::format("eos_token_id is missing, and n-grams end at it"))?;
            limits::at_most("eos_token_id", end_token, limits::MAX_WIDTH as u64)?;
            let numbers = hash.iter().flat_map(|hash| [&hash.multipliers, &hash.offsets, &hash.sizes]).flatten();
            fields.remember("ngrams", numbers.flat_map(|number| number.to_le_bytes()).chain(end_token.to_le_bytes()));
        }
        let layers = layers.into_iter().map(|layer| layer - 1).collect();
        Ok(Self { layers, length, heads, width, taps, end_token: end_token.unwrap_or(0) as u32, hash })
    }

    /// The layer in the module `at`, with the norms of its keys and of its convolution's input.
    pub fn build(&self, weights: &mut Weights<'_>, at: &str, [key_norm, conv_norm]: [Norm; 2]) -> Result<Ffn> {
        let (channels, d_model) = (key_norm.width(), key_norm.group);
        let [filters] = weights.convolutions(&format!("{at}.conv1d"), [channels], self.taps)?;
        let last_ids = Convolution::new(&vec![0.0; self.length], self.length, None);
        Ok(Ffn::Ngrams(Box::new(NgramLayer {
            table: self.table(weights, &format!("{at}.ple_embedding"))?,
            key_proj: weights.linear(&format!("{at}.key_proj"), [channels, self.width])?,
            value_proj: weights.linear(&format!("{at}.value_proj"), [d_model, self.width])?,
            key_norm,
            conv_norm,
            convolutions: [filters.dilated(self.length), last_ids],
        })))
    }

    fn table(&self, weights: &mut Weights<'_>, at: &str) -> Result<NgramTable> {
        let mut stored = |name, len| weights.integers(&format!("{at}.{name}"), len);
        let Hash { multipliers, offsets, sizes } = match &self.hash {
            Some(hash) => hash.clone(),
            None => Hash {
                multipliers: stored("layer_multipliers", self.length)?,
                offsets: stored("ngram_heads_offsets", self.heads)?,
                sizes: stored("ngram_heads_vocab_sizes", self.heads)?,
            },
        };
        if [multipliers.len(), offsets.len(), sizes.len()] != [self.length, self.heads, self.heads] {
            let (length, heads) = (self.length, self.heads);
            return Err(Error::format(format!("the n-grams need {length} multipliers, and {heads} offsets and sizes")));
        }
        let shards = self.shards(weights, &format!("{at}.ngram_embedding"))?;
        let rows = shards.iter().map(|(_, shard)| shard.outputs() as i64).sum::<i64>();
        let head = |(first, count): (i64, i64)| match first >= 0 && count > 0 && count <= rows - first {
            true => Ok(HeadRows { first: first as usize, count: count as usize }),
            false => {
                Err(Error::format(format!("an n-gram head has {count} rows from {first} on, of a table of {rows}")))
            }
        };
        let heads = offsets.into_iter().zip(sizes).map(head).collect::<Result<_>>()?;
        Ok(NgramTable { multipliers, heads, end_token: self.end_token, shards })
    }

    /// The table in the module `at`, which is whole or in numbered parts.
    fn shards(&self, weights: &mut Weights<'_>, at: &str) -> Result<Vec<(usize, Linear)>> {
        // A GGUF file has it outside its block.
        let whole = if weights.is_gguf() { "per_layer_token_embd" } else { at };
        let parts = (0..).map(|part| format!("{at}.shard_{part}")).take_while(|module| weights.has(module));
        let modules = Some(Vec::from_iter(parts)).filter(|parts| !parts.is_empty()).unwrap_or(vec![whole.into()]);
        let (bytes_before, mut first, mut shards) = (weights.summary.bytes_per_token, 0, Vec::new());
        for module in modules {
            let rows = weights.shape(&format!("{module}.weight")).and_then(|shape| shape.first().copied()).unwrap_or(1);
            let matrix = weights.matrix(&module, [rows, self.width / self.heads])?;
            if rows > 0 {
                shards.push((first, weights.pack(matrix)?));
            }
            first += rows;
        }
        // A token reads only a few rows.
        weights.summary.bytes_per_token = bytes_before;
        Ok(shards)
    }
}
