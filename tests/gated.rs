//! The gated operator, through the public interface.

mod common;

use common::{Random, assert_close, assert_fails, assert_same_bits, engine, engines, values, widen};
use linattn::{Engine, GatedAttention, Gates, Heads, LinearAttention, Qkv, bf16, f16};
use linattn_kernels::{PANEL, reference};

/// q, k, v, decay and beta of packed sequences, and their first states.
struct Case {
    data: [Vec<f32>; 5],
    shapes: [[usize; 4]; 5],
    has_decay: bool,
    has_beta: bool,
    offsets: Vec<usize>,
    initial: Vec<f32>,
}

macro_rules! tensors {
    ($case:expr, $data:expr) => {
        std::array::from_fn(|i| Heads::new(&$data[i], $case.shapes[i]).unwrap())
    };
}

const OPERATOR_SCALE: f32 = 0.7;

fn operator() -> GatedAttention {
    GatedAttention::new().with_scale(OPERATOR_SCALE).with_qk_l2norm(true)
}

impl Case {
    fn random(seed: u64) -> Self {
        let random = &mut Random::new(seed);
        let lengths: Vec<_> = (0..random.between(1, 3)).map(|_| random.pick(&[0, 1, 3, 16, 17, 33, 270])).collect();
        let heads = random.pick(&[[1, 1, 1], [2, 2, 2], [4, 2, 2], [2, 2, 4], [1, 1, 3]]);
        let dims = [random.between(1, 20), random.between(1, 40)];
        Self::new(random, &lengths, heads, dims)
    }

    fn new(random: &mut Random, lengths: &[usize], heads: [usize; 3], [key_dim, value_dim]: [usize; 2]) -> Self {
        let offsets: Vec<_> = (0..=lengths.len()).map(|count| lengths[..count].iter().sum()).collect();
        let gates = [[heads[2], random.pick(&[1, key_dim])], [random.pick(&[1, heads[2]]), 1]];
        let shapes = [[heads[0], key_dim], [heads[1], key_dim], [heads[2], value_dim], gates[0], gates[1]]
            .map(|[heads, width]| [1, offsets[lengths.len()], heads, width]);
        // Multiples of 1/64, which every float type holds.
        let mut data = shapes.map(|shape| {
            random.uniform(shape.iter().product(), 64.0).iter().map(|x| x.round() / 64.0).collect::<Vec<_>>()
        });
        data[3].iter_mut().for_each(|decay| *decay = -decay.abs() / 2.0);
        data[4].iter_mut().for_each(|beta| *beta = beta.abs() * 2.0);
        let initial = random.uniform(lengths.len() * heads[2] * key_dim * value_dim, 1.0);
        Self {
            data,
            shapes,
            has_decay: random.between(0, 3) > 0,
            has_beta: random.pick(&[false, true]),
            offsets,
            initial,
        }
    }

    fn inputs<'a>(&'a self, [q, k, v, decay, beta]: [Heads<'a>; 5]) -> (Qkv<'a>, Gates<'a>) {
        let gates = if self.has_decay { Gates::new().with_decay(decay) } else { Gates::new() };
        let gates = if self.has_beta { gates.with_beta(beta) } else { gates };
        (Qkv::new(q, k, v).unwrap().with_cu_seqlens(&self.offsets).unwrap(), gates)
    }

    /// The output and the last states.
    fn run_on(&self, engine: &Engine, tensors: [Heads<'_>; 5]) -> (Vec<f32>, Vec<f32>) {
        let ((qkv, gates), mut state) = (self.inputs(tensors), self.initial.clone());
        (operator().advance(engine, &qkv, &gates, &mut state).unwrap(), state)
    }

    fn run(&self, engine: &Engine) -> (Vec<f32>, Vec<f32>) {
        self.run_on(engine, tensors!(self, self.data))
    }

    fn expected(&self) -> (Vec<f64>, Vec<f64>) {
        let ([_, _, value_heads, value_dim], key_dim) = (self.shapes[2], self.shapes[1][3]);
        // The `head`th of `of` heads, where the tensor may have fewer.
        let at = |tensor: usize, token: usize, head: usize, of: usize| {
            let [_, _, heads, width] = self.shapes[tensor];
            widen(&self.data[tensor][(token * heads + head * heads / of) * width..][..width])
        };
        let (mut out, mut states, heads) = (Vec::new(), widen(&self.initial), value_heads.max(self.shapes[0][2]));
        for (bounds, states) in self.offsets.windows(2).zip(states.chunks_mut(value_heads * key_dim * value_dim)) {
            for token in bounds[0]..bounds[1] {
                for (head, state) in states.chunks_mut(key_dim * value_dim).enumerate() {
                    let [k, v, decay, beta] = [1, 2, 3, 4].map(|tensor| at(tensor, token, head, value_heads));
                    let decay = if self.has_decay { &decay[..] } else { &[] };
                    reference::gated_update(
                        state,
                        &reference::l2_norm(&k),
                        &v,
                        decay,
                        self.has_beta.then_some(beta[0]),
                    );
                    for reader in head * heads / value_heads..(head + 1) * heads / value_heads {
                        let q = reference::l2_norm(&at(0, token, reader, heads));
                        out.extend(reference::gated_query(state, &q, OPERATOR_SCALE.into()));
                    }
                }
            }
        }
        (out, states)
    }
}

#[test]
fn matches_the_reference() {
    for case in (0..30).map(Case::random) {
        let expected = case.expected();
        for engine in engines() {
            let (out, state) = case.run(&engine);
            assert_close(&out, &expected.0, 1e-5);
            assert_close(&state, &expected.1, 1e-5);
        }
    }
}

#[test]
fn every_way_to_pass_a_state_gives_the_same_bits() {
    for mut case in (30..45).map(Case::random) {
        for zeros in [false, true] {
            case.initial.iter_mut().filter(|_| zeros).for_each(|value| *value = 0.0);
            let (expected, (qkv, gates)) = (case.run(&engine()), case.inputs(tensors!(case, case.data)));
            let [mut out, mut state] = [&expected.0, &expected.1].map(|like| vec![f32::NAN; like.len()]);
            let initial = (!zeros).then_some(&case.initial[..]);
            operator().advance_from(&engine(), &qkv, &gates, initial, &mut state, &mut out).unwrap();
            assert_same_bits(&out, &expected.0);
            assert_same_bits(&state, &expected.1);
            if zeros {
                assert_same_bits(&operator().forward(&engine(), &qkv, &gates).unwrap(), &expected.0);
            }
        }
    }
}

#[test]
fn strides_and_half_precision_change_no_bit() {
    for case in (45..60).map(Case::random) {
        let (as_f16, as_bf16) = (
            case.data.each_ref().map(|data| data.iter().map(|&x| f16::from_f32(x)).collect::<Vec<_>>()),
            case.data.each_ref().map(|data| data.iter().map(|&x| bf16::from_f32(x)).collect::<Vec<_>>()),
        );
        // Head after head, with a NaN after each row.
        let strides = case.shapes.map(|[_, tokens, _, width]| [0, width + 1, tokens * (width + 1)]);
        let by_head: [Vec<_>; 5] = std::array::from_fn(|i| {
            let ([_, _, heads, width], data) = (case.shapes[i], &case.data[i]);
            let rows = (0..heads).flat_map(|head| data.chunks(width).skip(head).step_by(heads));
            rows.flat_map(|row| row.iter().copied().chain([f32::NAN])).collect()
        });
        let strided = std::array::from_fn(|i| Heads::strided(&by_head[i], case.shapes[i], strides[i]).unwrap());

        let results = |tensors| {
            let plain = LinearAttention::new().forward(&engine(), &case.inputs(tensors).0).unwrap();
            let (out, state) = case.run_on(&engine(), tensors);
            [plain, out, state].concat()
        };
        for tensors in [tensors!(case, as_f16), tensors!(case, as_bf16), strided] {
            assert_same_bits(&results(tensors), &results(tensors!(case, case.data)));
        }
    }
}

#[test]
fn a_batch_stride_of_zero_repeats_a_sequence() {
    let x = values(0, 20 * 6);
    let [one, three] = [1, 3].map(|batch| {
        let heads = Heads::strided(&x, [batch, 20, 2, 3], [0, 6, 3]).unwrap();
        operator().forward(&engine(), &Qkv::new(heads, heads, heads).unwrap(), &Gates::new()).unwrap()
    });
    assert_same_bits(&three, &one.repeat(3));
}

#[test]
fn bits_do_not_depend_on_the_threads() {
    for (seed, (lengths, heads)) in
        [(&[700][..], [1, 1, 1]), (&[300, 2, 90], [2, 2, 4])].into_iter().cycle().take(4).enumerate()
    {
        let case = Case::new(&mut Random::new(seed as u64), lengths, heads, [48, 80]);
        let [one, five] = [1, 5].map(|threads| case.run(&Engine::builder().threads(threads).build().unwrap()));
        assert_same_bits(&one.0, &five.0);
        assert_same_bits(&one.1, &five.1);
    }
}

#[test]
fn a_small_state_gives_the_same_bits_wherever_it_lies() {
    for (has_rank_one, dims) in [(false, [9, 13]), (true, [48, 72])] {
        let case = Case::new(&mut Random::new(1), &[300], [1, 1, 1], dims);
        let [q, k, v, decay, _] = tensors!(case, case.data);
        let weak: Vec<_> = case.data[0].iter().map(|x| x / 64.0).collect();
        let (qkv, mut gates) = (Qkv::new(q, k, v).unwrap(), Gates::new().with_decay(decay));
        if has_rank_one {
            gates = gates.with_rank_one(k, Heads::new(&weak, case.shapes[0]).unwrap());
        }
        // One of the offsets is aligned, and with one thread that state is used where it lies.
        let mut room = vec![f32::NAN; case.initial.len() + PANEL];
        let mut expected = None;
        for threads in [1, 5] {
            let engine = Engine::builder().threads(threads).build().unwrap();
            for offset in 0..PANEL {
                let (state, mut out) = (&mut room[offset..][..case.initial.len()], vec![f32::NAN; case.data[2].len()]);
                state.fill(f32::NAN);
                GatedAttention::new()
                    .advance_from(&engine, &qkv, &gates, Some(&case.initial), state, &mut out)
                    .unwrap();
                out.extend_from_slice(state);
                assert!(out.iter().all(|x| x.is_finite()));
                assert_same_bits(&out, expected.get_or_insert_with(|| out.clone()));
            }
        }
    }
}

#[test]
fn a_nan_stays_in_its_sequence() {
    for tensor in 0..5 {
        let mut case = Case::new(&mut Random::new(1), &[19, 19], [2, 2, 2], [5, 7]);
        (case.has_decay, case.has_beta) = (true, true);
        let clean = case.run(&engine());
        case.data[tensor][0] = f32::NAN;
        let (out, state) = case.run(&engine());
        assert!(out[0].is_nan());
        assert_same_bits(&out[out.len() / 2..], &clean.0[out.len() / 2..]);
        assert_same_bits(&state[state.len() / 2..], &clean.1[state.len() / 2..]);
    }
}

#[test]
fn bad_arguments_are_named_and_change_no_state() {
    let (data, engine) = (values(0, 100), engine());
    let heads = |shape: [usize; 4]| Heads::new(&data[..shape.iter().product()], shape).unwrap();
    let plain = heads([1, 4, 2, 3]);
    let (qkv, none) = (Qkv::new(plain, plain, plain).unwrap(), Gates::new());
    let refused = |operator: GatedAttention, qkv, gates, len: usize, words: &[&str]| {
        let mut state = data[..len].to_vec();
        assert_fails(operator.advance(&engine, &qkv, &gates, &mut state), words);
        assert_eq!(state, data[..len]);
    };
    refused(operator(), qkv, none.with_decay(heads([1, 4, 2, 2])), 18, &["decay", "[1, 4, 2, 3]", "[1, 4, 2, 2]"]);
    refused(operator(), qkv, none.with_decay(heads([1, 4, 1, 1])), 18, &["decay", "[1, 4, 2, 1]"]);
    refused(operator(), qkv, none.with_beta(heads([1, 5, 2, 1])), 18, &["beta", "[1, 4, 2, 1]"]);
    refused(operator(), qkv, none.with_beta(plain), 18, &["beta"]);
    refused(operator(), qkv, none, 17, &["state", "[1, 2, 3, 3]"]);
    refused(operator(), qkv.with_key_mask(&[true; 4]).unwrap(), none, 18, &["key mask"]);
    refused(operator(), Qkv::new(heads([1, 3, 2, 3]), plain, plain).unwrap(), none, 18, &["q has 3 tokens"]);
    refused(operator().with_scale(f32::NAN), qkv, none, 18, &["scale"]);
    assert_fails(
        operator().advance_from(&engine, &qkv, &none, Some(&data), &mut [0.0; 18], &mut [0.0; 24]),
        &["initial"],
    );
    assert_fails(operator().forward_into(&engine, &qkv, &none, &mut [0.0; 23]), &["output"]);
    assert_fails(Heads::strided(&data, [2, 4, 2, 3], [80, 6, 3]), &["strides", "100 values"]);
    assert_fails(Heads::strided(&data, [3, 4, 2, 3], [usize::MAX, 6, 3]), &["strides"]);
}
