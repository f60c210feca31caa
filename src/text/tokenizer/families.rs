//! How byte-level tokenizers divide a text into words, for files that do not hold the patterns.

use tokenizers::{
    PreTokenizerWrapper, SplitDelimiterBehavior,
    pre_tokenizers::{
        byte_level::ByteLevel,
        sequence::Sequence,
        split::{Split, SplitPattern},
    },
};

use super::{Pipeline, failed};
use crate::Result;

/// How a family of byte-level tokenizers divides a text into words.
pub(super) struct Family {
    /// The values of `tokenizer.ggml.pre`.
    pub names: &'static [&'static str],
    /// Each divides further what those before it have left.
    pub patterns: &'static [&'static str],
    /// Whether a word that is a token is taken as it is.
    pub whole_words: bool,
    /// Whether a text gets a start token, if the file does not say.
    pub adds_start: bool,
}

const GPT2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
const GPT4: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const QWEN2: &str =
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const QWEN35: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}",
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const TEKKEN: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*",
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
/// Tekken's words with their contractions, but Chinese characters stand apart.
pub(super) const KIMI: &str = concat!(
    r"\p{Han}+",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+",
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*",
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);

pub(super) const FAMILIES: &[Family] = &[
    Family { names: &["qwen35"], patterns: &[QWEN35], whole_words: false, adds_start: false },
    Family {
        names: &["qwen2", "deepseek-r1-qwen", "bailingmoe", "bailingmoe2"],
        patterns: &[QWEN2],
        whole_words: false,
        adds_start: false,
    },
    Family {
        names: &["llama-bpe", "llama3", "llama-v3", "falcon3", "falcon-h1", "lfm2"],
        patterns: &[GPT4],
        whole_words: true,
        adds_start: true,
    },
    Family { names: &["dbrx", "smaug-bpe"], patterns: &[GPT4], whole_words: false, adds_start: false },
    Family {
        names: &["smollm", "refact", "starcoder"],
        patterns: &[r"\p{N}", GPT2],
        whole_words: false,
        adds_start: false,
    },
    Family {
        names: &["gpt-2", "granite-docling", "mpt", "olmo"],
        patterns: &[GPT2],
        whole_words: false,
        adds_start: false,
    },
    Family {
        names: &["falcon"],
        patterns: &[r"[\p{P}$+<=>^~|`]+", GPT2, "[0-9]{3}"],
        whole_words: false,
        adds_start: false,
    },
    Family { names: &["tekken", "pixtral"], patterns: &[TEKKEN], whole_words: true, adds_start: true },
    Family { names: &["glm4", "glm5"], patterns: &[GPT4], whole_words: true, adds_start: false },
    Family { names: &["kimi-k2"], patterns: &[KIMI], whole_words: true, adds_start: false },
];

/// Has the pipeline divide a text by `patterns`, and spell each word's bytes as characters.
pub(super) fn split_into_words(pipeline: &mut Pipeline, patterns: &[&str]) -> Result<()> {
    let (mut steps, bytes) = (Vec::<PreTokenizerWrapper>::new(), ByteLevel::new(false, false, false));
    for &pattern in patterns {
        let split = Split::new(SplitPattern::Regex(pattern.into()), SplitDelimiterBehavior::Isolated, false);
        steps.push(split.map_err(failed)?.into());
    }
    steps.push(bytes.into());
    pipeline.with_pre_tokenizer(Some(Sequence::new(steps))).with_decoder(Some(bytes));
    Ok(())
}
