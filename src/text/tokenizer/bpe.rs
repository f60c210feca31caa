//! Byte-pair encoding over a compact vocabulary.
//!
//! The tokenizers crate's own is built from four strings for each token, which for a large vocabulary
//! takes much of the time and memory that loading the model does. It also cannot merge by scores.

use std::{
    cmp::Reverse,
    collections::BinaryHeap,
    hash::{BuildHasher, RandomState},
};

use hashbrown::HashTable;
use tokenizers::Token;

use crate::{Error, Result};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Normal,
    /// A marker, such as an end token. No text merges into one.
    Control,
    /// Found in a text before that is divided into words.
    UserDefined,
    /// Pads the vocabulary, and has no text.
    Unused,
    /// Like `<0x0A>`.
    Byte,
}

/// The tokens' spellings end to end, with an index.
pub(super) struct Tokens {
    text: String,
    /// One more than there are tokens.
    bounds: Vec<u32>,
    pub kinds: Vec<Kind>,
    ids: HashTable<u32>,
    hasher: RandomState,
}

impl Tokens {
    /// The spellings total less than 4 GiB. If one is there twice, the first is found.
    pub fn new<'a>(spellings: impl Iterator<Item = &'a [u8]>, kinds: Vec<Kind>) -> Self {
        let (mut text, mut bounds) = (String::new(), vec![0]);
        for spelling in spellings {
            text += &String::from_utf8_lossy(spelling);
            bounds.push(text.len() as u32);
        }
        let mut ids = HashTable::with_capacity(kinds.len());
        let tokens = Self { text, bounds, kinds, ids: HashTable::new(), hasher: RandomState::new() };
        let hash = |&id: &u32| tokens.hasher.hash_one(tokens.spelling(id));
        for id in 0..tokens.len() {
            ids.entry(hash(&id), |&other| tokens.spelling(other) == tokens.spelling(id), hash).or_insert(id);
        }
        Self { ids, ..tokens }
    }

    pub fn len(&self) -> u32 {
        self.kinds.len() as u32
    }

    pub fn spelling(&self, id: u32) -> &str {
        &self.text[self.bounds[id as usize] as usize..self.bounds[id as usize + 1] as usize]
    }

    /// The spelling, unless the token is padding or lies past the end.
    pub fn used(&self, id: u32) -> Option<&str> {
        self.kinds.get(id as usize).filter(|&&kind| kind != Kind::Unused).map(|_| self.spelling(id))
    }

    pub fn id(&self, spelling: &str) -> Option<u32> {
        self.ids.find(self.hasher.hash_one(spelling), |&id| self.spelling(id) == spelling).copied()
    }

    /// The token that stands for `text` itself.
    fn of_text(&self, text: &str) -> Option<u32> {
        self.id(text).filter(|&id| matches!(self.kinds[id as usize], Kind::Normal | Kind::UserDefined))
    }
}

/// One way to make the token `id`: from its first `left_len` bytes and the rest.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Merge {
    id: u32,
    left_len: u32,
    rank: u32,
}

/// Gives a pair of neighbours its rank. The lowest is merged first, and of equal ones the leftmost.
enum Rule {
    /// GPT-2's: the pairs that merge are listed, here sorted. With `whole_words`, a word that is a token needs none.
    Listed { merges: Vec<Merge>, whole_words: bool },
    /// tiktoken's: any pair that spells a token merges, and that token's id is its rank. A word that is a token needs none.
    ById,
    /// SentencePiece's: any pair that spells a token merges. Characters that are left over go as bytes.
    Scored { ranks: Vec<u32>, unknown: u32 },
}

pub(super) struct Bpe {
    pub tokens: Tokens,
    rule: Rule,
}

/// A run of a word's characters. It is dead, with `start == end`, once merged into the one before it.
#[derive(Clone, Copy)]
struct Symbol {
    start: usize,
    end: usize,
    id: Option<u32>,
    previous: Option<usize>,
    next: usize,
}

impl Bpe {
    /// Each of `pairs` is two spellings with a space between them, in the order of their ranks.
    pub fn listed<'a>(tokens: Tokens, pairs: impl Iterator<Item = &'a [u8]>, whole_words: bool) -> Result<Self> {
        let (mut merges, mut joined) = (Vec::new(), Vec::new());
        for (pair, rank) in pairs.zip(0..) {
            let bad = || {
                Error::format(format!(
                    "the tokenizer's merge {:?} does not make a token",
                    String::from_utf8_lossy(pair)
                ))
            };
            let left_len = pair.iter().position(|&byte| byte == b' ').ok_or_else(bad)?;
            pair.clone_into(&mut joined);
            joined.remove(left_len);
            let id = tokens.id(&String::from_utf8_lossy(&joined)).ok_or_else(bad)?;
            merges.push(Merge { id, left_len: left_len as u32, rank });
        }
        merges.sort_unstable();
        Ok(Self { tokens, rule: Rule::Listed { merges, whole_words } })
    }

    pub fn by_id(tokens: Tokens) -> Self {
        Self { tokens, rule: Rule::ById }
    }

    /// There is a score for each token, and the highest merges first.
    pub fn scored(tokens: Tokens, scores: &[f64], unknown: u32) -> Self {
        // Adding zero makes −0 equal to 0.
        let highest_first = |a: &f64, b: &f64| (b + 0.0).total_cmp(&(a + 0.0));
        let mut sorted = scores.to_vec();
        sorted.sort_unstable_by(highest_first);
        let rank = |score| sorted.partition_point(|other| highest_first(other, score).is_lt()) as u32;
        Self { tokens, rule: Rule::Scored { ranks: scores.iter().map(rank).collect(), unknown } }
    }

    /// The tokens have ids and offsets, but no text.
    pub fn tokenize(&self, word: &str) -> Vec<Token> {
        if let Rule::Listed { whole_words: true, .. } | Rule::ById = self.rule
            && let Some(id) = self.tokens.of_text(word)
        {
            return vec![Token::new(id, String::new(), (0, word.len()))];
        }
        let mut tokens = Vec::new();
        for Symbol { start, end, id, .. } in self.merged(word).into_iter().filter(|symbol| symbol.start < symbol.end) {
            let token = |id| Token::new(id, String::new(), (start, end));
            match (id, &self.rule) {
                (Some(id), _) => tokens.push(token(id)),
                (None, &Rule::Scored { unknown, .. }) => {
                    let bytes = word[start..end].bytes().map(|byte| self.tokens.id(&format!("<0x{byte:02X}>")));
                    let ids = bytes.collect::<Option<Vec<_>>>().unwrap_or_else(|| vec![unknown]);
                    tokens.extend(ids.into_iter().map(token));
                }
                // Some vocabularies lack a few control bytes, which their models were trained without.
                (None, Rule::Listed { .. } | Rule::ById) => {}
            }
        }
        tokens
    }

    fn merged(&self, word: &str) -> Vec<Symbol> {
        let symbol = |(index, (start, character)): (usize, (usize, char))| {
            let end = start + character.len_utf8();
            Symbol {
                start,
                end,
                id: self.tokens.of_text(&word[start..end]),
                previous: index.checked_sub(1),
                next: index + 1,
            }
        };
        let mut symbols: Vec<_> = word.char_indices().enumerate().map(symbol).collect();
        let candidate = |symbols: &[Symbol], index: usize| {
            let (left, right) = (symbols[index], symbols.get(symbols[index].next)?);
            let id = self.tokens.of_text(&word[left.start..right.end])?;
            let rank = match &self.rule {
                Rule::Listed { merges, .. } => {
                    let (wanted, key) =
                        ((id, (left.end - left.start) as u32), |merge: &Merge| (merge.id, merge.left_len));
                    let first = merges.partition_point(|merge| key(merge) < wanted);
                    merges.get(first).filter(|merge| key(merge) == wanted)?.rank
                }
                Rule::ById => id,
                Rule::Scored { ranks, .. } => ranks[id as usize],
            };
            Some(Reverse((rank, index, right.end, id)))
        };
        let mut queue: BinaryHeap<_> = (0..symbols.len()).filter_map(|index| candidate(&symbols, index)).collect();
        while let Some(Reverse((_, index, end, id))) = queue.pop() {
            let left = symbols[index];
            // Either side may have merged with another since the pair was queued.
            let Some(right) = symbols.get_mut(left.next).filter(|right| left.start < left.end && right.end == end)
            else {
                continue;
            };
            let next = right.next;
            right.end = right.start;
            symbols[index] = Symbol { end, id: Some(id), next, ..left };
            if let Some(after) = symbols.get_mut(next) {
                after.previous = Some(index);
            }
            queue.extend(left.previous.into_iter().chain([index]).filter_map(|index| candidate(&symbols, index)));
        }
        symbols
    }
}
