//! The operator on q, k and v, against the quadratic oracle.

mod common;

use std::ops::Range;

use common::{
    Random, assert_close, assert_fails, assert_same_bits, engine, engines,
    oracle::{Oracle, sequence},
    values,
};
use linattn::{AttentionState, Engine, Error, FeatureMap, Heads, LinearAttention, Mode, Qkv};

const MODES: [Mode; 3] = [Mode::Causal, Mode::Strict, Mode::Bidirectional];

#[derive(Clone)]
struct Case {
    oracle: Oracle,
    shapes: [[usize; 4]; 3],
    data: [Vec<f32>; 3],
    mask: Vec<bool>,
}

impl Case {
    fn new(oracle: Oracle, shapes: [[usize; 4]; 3], random: &mut Random) -> Self {
        let data = shapes.map(|shape| random.uniform(shape.iter().product(), 2.0));
        Self {
            oracle,
            shapes,
            data,
            mask: (0..shapes[1][0] * shapes[1][1]).map(|_| random.between(0, 4) > 0).collect(),
        }
    }

    fn random(seed: u64, batch: usize, modes: &[Mode], cross: bool) -> Self {
        let random = &mut Random::new(seed);
        let feature_map = random.pick(&[FeatureMap::Elu, FeatureMap::Relu, FeatureMap::Identity]);
        // Signed features can cancel in the normaliser, unless eps outweighs them.
        let eps = Some(if feature_map == FeatureMap::Identity { 500.0 } else { 1e-6 });
        let oracle = Oracle { mode: random.pick(modes), feature_map, eps: random.pick(&[None, eps, eps]) };
        let queries = random.pick(&[0, 1, 5, 16, 33, 70]);
        let keys = if cross && oracle.mode == Mode::Bidirectional { random.between(0, 80) } else { queries };
        let [hq, hk, hv] = random.pick(&[[1, 1, 1], [3, 3, 3], [4, 2, 2], [2, 2, 4], [3, 1, 1]]);
        let (key_dim, value_dim) = (random.between(1, 20), random.between(1, 36));
        Self::new(
            oracle,
            [[batch, queries, hq, key_dim], [batch, keys, hk, key_dim], [batch, keys, hv, value_dim]],
            random,
        )
    }

    fn qkv(&self) -> Qkv<'_> {
        let [q, k, v] = [0, 1, 2].map(|i| Heads::new(&self.data[i], self.shapes[i]).unwrap());
        Qkv::new(q, k, v).unwrap().with_key_mask(&self.mask).unwrap()
    }

    /// One sequence of these query and key rows.
    fn rows(&self, queries: Range<usize>, keys: Range<usize>) -> Self {
        let mut part = Self { mask: self.mask[keys.clone()].to_vec(), ..self.clone() };
        for (i, rows) in [queries, keys.clone(), keys].into_iter().enumerate() {
            let [_, _, heads, width] = self.shapes[i];
            part.data[i] = self.data[i][rows.start * heads * width..rows.end * heads * width].to_vec();
            part.shapes[i] = [1, rows.len(), heads, width];
        }
        part
    }

    fn expected(&self) -> Vec<f64> {
        let ([batch, queries, heads, value_dim], keys) = (self.qkv().output_shape(), self.shapes[1][1]);
        let attend = |b: usize| {
            let one = self.rows(b * queries..(b + 1) * queries, b * keys..(b + 1) * keys);
            let qkv = [0, 1, 2].map(|i| sequence(&one.data[i], one.shapes[i][2], one.shapes[i][3]));
            self.oracle.attend(qkv.each_ref(), &one.mask, [heads, value_dim])
        };
        (0..batch).flat_map(attend).collect()
    }

    fn forward(&self, engine: &Engine) -> Vec<f32> {
        self.oracle.operator().forward(engine, &self.qkv()).unwrap()
    }

    fn new_state(&self) -> AttentionState {
        AttentionState::new(self.shapes[2][2], self.shapes[1][3], self.shapes[2][3]).unwrap()
    }
}

#[test]
fn matches_the_oracle() {
    for seed in 0..60 {
        let case = Case::random(seed, seed as usize % 3, &MODES, true);
        let expected = case.expected();
        engines().for_each(|engine| assert_close(&case.forward(&engine), &expected, 1e-5));
    }
}

#[test]
fn packed_sequences_are_separate() {
    for seed in 0..20 {
        let case = Case::random(seed, 1, &MODES, false);
        let tokens = case.shapes[0][1];
        let offsets = [0, tokens / 5, tokens / 5, tokens / 2, tokens];
        let expected: Vec<_> =
            offsets.windows(2).flat_map(|at| case.rows(at[0]..at[1], at[0]..at[1]).expected()).collect();
        let packed = case.qkv().with_cu_seqlens(&offsets).unwrap();
        assert_close(&case.oracle.operator().forward(&engine(), &packed).unwrap(), &expected, 1e-5);
    }
}

#[test]
fn any_split_and_chunk_size_agree() {
    for seed in 0..30 {
        let (case, mut random) = (Case::random(seed, 1, &MODES[..2], false), Random::new(seed));
        let (mut states, mut out, tokens) = ([case.new_state()], Vec::new(), case.shapes[0][1]);
        while (states[0].tokens() as usize) < tokens {
            let start = states[0].tokens() as usize;
            let rows = start..tokens.min(start + random.pick(&[0, 1, 1, 2, 19]));
            let engine = Engine::builder().chunk_size(random.pick(&[1, 3, 16, 64])).build().unwrap();
            out.extend(
                case.oracle.operator().advance(&engine, &case.rows(rows.clone(), rows).qkv(), &mut states).unwrap(),
            );
        }
        assert_close(&out, &case.expected(), 1e-5);
    }
}

#[test]
fn a_bidirectional_state_holds_keys_for_later_queries() {
    for case in (0..8).map(|seed| Case::random(seed, 1, &[Mode::Bidirectional], true)) {
        let (operator, mut states) = (case.oracle.operator(), [case.new_state()]);
        let [queries, keys] = [case.shapes[0][1], case.shapes[1][1]];
        operator.advance(&engine(), &case.rows(0..0, 0..keys).qkv(), &mut states).unwrap();
        let out = operator.advance(&engine(), &case.rows(0..queries, 0..0).qkv(), &mut states).unwrap();
        assert_close(&out, &case.expected(), 1e-5);
    }
}

#[test]
fn bits_do_not_depend_on_the_thread_count() {
    let engines = [1, 2, 5, 8].map(|threads| Engine::builder().threads(threads).build().unwrap());
    // Many sequences; many heads; one head, wide, narrow or shared. Some pass the start of compensation.
    let shapes = [(40, 40, 2, 2, 8), (1, 2100, 3, 3, 8), (1, 900, 1, 1, 56), (1, 9000, 1, 1, 8), (1, 60, 3, 1, 200)];
    for (mode, (batch, tokens, query_heads, heads, dim)) in
        MODES.into_iter().flat_map(|mode| shapes.map(|shape| (mode, shape)))
    {
        let oracle = Oracle { mode, feature_map: FeatureMap::Elu, eps: Some(1e-6) };
        let shapes = [query_heads, heads, heads].map(|heads| [batch, tokens, heads, dim]);
        let case = Case::new(oracle, shapes, &mut Random::new(0));
        let outputs = engines.each_ref().map(|engine| {
            let mut states = vec![case.new_state(); batch];
            let first = oracle.operator().advance(engine, &case.qkv(), &mut states).unwrap();
            assert_same_bits(&first, &case.forward(engine));
            [first, oracle.operator().advance(engine, &case.qkv(), &mut states).unwrap()].concat()
        });
        outputs[1..].iter().for_each(|output| assert_same_bits(output, &outputs[0]));
    }
}

#[test]
fn a_compensated_state_moves_between_thread_counts() {
    // One thread treats the head as a whole, and eight divide it by columns.
    let [one, many] = [1, 8].map(|threads| Engine::builder().threads(threads).build().unwrap());
    let oracle = Oracle { mode: Mode::Causal, feature_map: FeatureMap::Elu, eps: Some(1e-6) };
    let case = Case::new(oracle, [[1, 2300, 1, 40]; 3], &mut Random::new(0));
    let [steady, changing] = [[&one; 3], [&one, &many, &one]].map(|engines| {
        let mut states = [case.new_state()];
        engines.map(|engine| oracle.operator().advance(engine, &case.qkv(), &mut states).unwrap()).concat()
    });
    assert_same_bits(&steady, &changing);
}

#[test]
fn a_nan_stays_in_its_sequence() {
    for (seed, engine) in (0..12).flat_map(|seed| engines().map(move |engine| (seed, engine))) {
        let clean = Case::random(seed, 3, &MODES, true);
        let mut poisoned = clean.clone();
        for data in &mut poisoned.data {
            let third = data.len() / 3;
            data[third..2 * third].fill(f32::NAN);
        }
        let (clean, poisoned) = (clean.forward(&engine), poisoned.forward(&engine));
        let third = clean.len() / 3;
        assert_same_bits(&clean[..third], &poisoned[..third]);
        assert_same_bits(&clean[2 * third..], &poisoned[2 * third..]);
    }
}

#[test]
fn a_query_that_sees_no_key_gives_zero_even_without_eps() {
    let ones = Heads::new(&[1.0; 3], [1, 3, 1, 1]).unwrap();
    let operator = LinearAttention::new().with_mode(Mode::Strict).with_eps(0.0);
    for chunk_size in [1, 16] {
        let engine = Engine::builder().chunk_size(chunk_size).build().unwrap();
        assert_eq!(operator.forward(&engine, &Qkv::new(ones, ones, ones).unwrap()).unwrap(), [0.0, 1.0, 1.0]);
    }
}

#[test]
fn bad_arguments_are_named() {
    let data = values(0, 1 << 16);
    let heads = |shape: [usize; 4]| Heads::new(&data[..shape.iter().product()], shape).unwrap();
    let (plain, operator, engine) = (heads([1, 4, 2, 3]), LinearAttention::new(), engine());
    let qkv = Qkv::new(plain, plain, plain).unwrap();

    assert_fails(Heads::new(&data[..5], [1, 2, 1, 3]), &["[1, 2, 1, 3]", "[5]"]);
    assert_fails(Heads::new::<f32>(&[], [2, usize::MAX, 2, 2]), &["expected shape"]);
    assert_fails(Heads::new::<f32>(&[], [1, 1, 0, 2]), &["heads", "at least 1"]);
    assert_fails(Qkv::new(plain, heads([1, 4, 2, 4]), plain), &["k:", "[1, 4, 2, 3]", "[1, 4, 2, 4]"]);
    assert_fails(Qkv::new(plain, plain, heads([1, 5, 2, 3])), &["v:"]);
    assert_fails(Qkv::new(heads([1, 4, 3, 3]), plain, plain), &["cannot group"]);
    assert_fails(Qkv::new(heads([1, 4, 4, 3]), plain, heads([1, 4, 4, 3])), &["cannot group"]);
    let huge = heads([1, 1, 1, 1 << 16]);
    assert!(matches!(Qkv::new(huge, huge, huge), Err(Error::Limit { .. })));
    assert_fails(qkv.with_key_mask(&[true; 3]), &["key mask"]);
    for offsets in [&[][..], &[1, 4], &[0, 3], &[0, 3, 2, 4]] {
        assert_fails(qkv.with_cu_seqlens(offsets), &["cu_seqlens"]);
    }
    assert_fails(operator.forward(&engine, &Qkv::new(heads([1, 3, 2, 3]), plain, plain).unwrap()), &["bidirectional"]);
    assert_fails(operator.with_eps(f32::NAN).forward(&engine, &qkv), &["eps"]);
    assert_fails(operator.forward_into(&engine, &qkv, &mut [0.0; 23]), &["output"]);
    assert_fails(
        operator.advance(&engine, &qkv, &mut [AttentionState::new(2, 3, 4).unwrap()]),
        &["state", "[2, 3, 4]"],
    );
    assert_fails(operator.advance::<AttentionState>(&engine, &qkv, &mut []), &["states"]);
}
