mod gated;

use linattn_kernels::{
    Activation, HeadsMut, Kernels, Keys, Random, Rule, StateMut, StateRef, StateShape, reference, scratch_len,
};

use crate::{Matrix, activation::ALL, assert_close, largest, on_every_backend, size};

/// One head's inputs, a non-zero state, and the reference that starts from the same state.
#[derive(Clone)]
struct Case {
    rule: Rule,
    shape: StateShape,
    heads: usize,
    q: Matrix,
    k: Matrix,
    v: Matrix,
    mask: Option<Vec<bool>>,
    out: Matrix,
    sums: Vec<f32>,
    residues: Vec<f32>,
    seen: u64,
    expected: reference::Head,
}

#[derive(Clone, Copy, PartialEq)]
enum Kernel {
    Update,
    Query,
    Scan,
}

impl Case {
    fn random(random: &mut Random, chunks: &[usize]) -> Self {
        let shape = StateShape { key_dim: size(random, 70), value_dim: size(random, 140) };
        let (tokens, heads) = (size(random, 80), random.pick(&[1, 1, 3]));
        let (feature_map, expected_map) = random.pick(&ALL[..3]);
        // Signed features can cancel in the normaliser, unless eps outweighs them.
        let eps = if feature_map == Activation::Identity { 1e3 } else { 1e-6 };
        let eps = random.pick(&[None, Some(eps), Some(eps)]);
        let rule = Rule { feature_map, eps, strict: random.pick(&[false, true]), chunk: random.pick(chunks) };

        let mut plain = random.uniform(shape.key_dim * (shape.value_dim + 1), 2.0);
        plain.chunks_mut(shape.value_dim + 1).for_each(|row| row[shape.value_dim] += 2.5);
        let mut sums = vec![0.0; shape.head_len()];
        shape.import(&plain, &mut sums);

        let mut k = Matrix::random(random, tokens, shape.key_dim, 2.0);
        let mut v = Matrix::random(random, tokens, shape.value_dim, 1.0);
        let mask: Vec<_> = (0..tokens).map(|_| random.between(0, 3) > 0).collect();
        let mask = random.pick(&[false, true]).then_some(mask);
        for token in (0..tokens).filter(|&token| mask.as_ref().is_some_and(|mask| !mask[token])) {
            k.view_mut().row(token).fill(f32::NAN);
            v.view_mut().row(token).fill(f32::INFINITY);
        }
        Self {
            q: Matrix::random(random, tokens, heads * shape.key_dim, 2.0),
            out: Matrix::random(random, tokens, heads * shape.value_dim, 1.0),
            residues: vec![0.0; sums.len()],
            // Before, across and after the start of compensation.
            seen: random.pick(&[0, 2040, 1 << 40]),
            expected: reference::Head {
                sums: reference::widen(&plain),
                value_dim: shape.value_dim,
                feature_map: expected_map,
            },
            rule,
            shape,
            heads,
            k,
            v,
            mask,
            sums,
        }
    }

    fn run(&mut self, kernels: Kernels, kernel: Kernel) {
        let Self { rule, shape, .. } = *self;
        let scratch = &mut vec![f32::NAN; scratch_len(shape, rule.chunk)];
        let keys = Keys { k: self.k.view(), v: self.v.view(), mask: self.mask.as_deref() };
        let state = StateMut { shape, sums: &mut self.sums, residues: &mut self.residues, tokens: self.seen };
        let (q, out) = (self.q.view(), HeadsMut::new(self.out.view_mut(), self.heads));
        match kernel {
            Kernel::Update => kernels.update(rule, keys, state, scratch),
            Kernel::Query => kernels.query(rule, q, StateRef { shape, sums: state.sums }, out, scratch),
            Kernel::Scan => kernels.scan(rule, q, keys, state, out, scratch),
        }
    }

    fn expect_update(&mut self, token: usize) {
        if self.mask.as_ref().is_none_or(|mask| mask[token]) {
            self.expected.update(&self.k.wide_row(token), &self.v.wide_row(token));
        }
    }

    fn expected_output(&self, token: usize) -> Vec<f64> {
        let (q, eps) = (self.q.wide_row(token), self.rule.eps.map(f64::from));
        q.chunks(self.shape.key_dim).flat_map(|q| self.expected.query(q, eps)).collect()
    }

    fn check(mut self, kernels: Kernels, kernel: Kernel) {
        self.run(kernels, kernel);
        self.out.assert_surroundings_intact();
        let (mut got, mut expected) = (Vec::new(), Vec::new());
        for token in 0..self.q.rows {
            if kernel != Kernel::Query && !self.rule.strict {
                self.expect_update(token);
            }
            if kernel != Kernel::Update {
                got.extend(self.out.view().row(token));
                expected.extend(self.expected_output(token));
            }
            if kernel != Kernel::Query && self.rule.strict {
                self.expect_update(token);
            }
        }
        assert_close(&got, &expected, 5e-6 * largest(&expected));

        let mut plain = Vec::new();
        self.shape.export(&self.sums, &mut plain);
        assert_close(&plain, &self.expected.sums, 2e-6 * largest(&self.expected.sums));
        let key_sums = self.sums.chunks(self.shape.panel_len()).map(|panel| &panel[self.shape.key_dim * 16..]);
        assert!(key_sums.clone().all(|copy| Some(copy) == key_sums.clone().next()), "the copies of z differ");
    }
}

fn check_kernel(kernel: Kernel, chunks: &[usize]) {
    on_every_backend(50, |kernels, random| Case::random(random, chunks).check(kernels, kernel));
}

const CHUNKS: [usize; 6] = [2, 7, 16, 16, 33, 64];

#[test]
fn rank_one_update() {
    check_kernel(Kernel::Update, &[1]);
}

#[test]
fn single_query() {
    check_kernel(Kernel::Query, &[1]);
}

#[test]
fn fused_step() {
    check_kernel(Kernel::Scan, &[1]);
}

#[test]
fn chunked_update() {
    check_kernel(Kernel::Update, &CHUNKS);
}

#[test]
fn chunked_query() {
    check_kernel(Kernel::Query, &CHUNKS);
}

#[test]
fn chunked_scan() {
    check_kernel(Kernel::Scan, &CHUNKS);
}

#[test]
fn adding_a_chunk_gives_the_bits_of_updating_with_it() {
    on_every_backend(40, |kernels, random| {
        let mut whole = Case::random(random, &[80]);
        (whole.mask, whole.k, whole.v) = {
            let tokens = random.between(2, 80);
            let StateShape { key_dim, value_dim } = whole.shape;
            (None, Matrix::random(random, tokens, key_dim, 2.0), Matrix::random(random, tokens, value_dim, 1.0))
        };
        let (mut added, mut terms) = (whole.clone(), Case { seen: 0, ..whole.clone() });
        terms.sums.fill(0.0);
        terms.run(kernels, Kernel::Update);
        whole.run(kernels, Kernel::Update);
        let Case { shape, sums, residues, seen, .. } = &mut added;
        kernels.add_chunk(&terms.sums, StateMut { shape: *shape, sums, residues, tokens: *seen });
        assert_eq!(added.sums, whole.sums);
    });
}

#[test]
fn a_nan_reaches_no_earlier_token() {
    on_every_backend(30, |kernels, random| {
        let mut clean = Case::random(random, &CHUNKS);
        let mut poisoned = clean.clone();
        let token = random.between(0, clean.q.rows - 1);
        poisoned.k.view_mut().row(token).fill(f32::NAN);
        poisoned.v.view_mut().row(token).fill(f32::NAN);
        clean.run(kernels, Kernel::Scan);
        poisoned.run(kernels, Kernel::Scan);
        for earlier in 0..token + usize::from(clean.rule.strict) {
            assert_eq!(clean.out.view().row(earlier), poisoned.out.view().row(earlier));
        }
    });
}

#[test]
fn large_sums_still_grow() {
    on_every_backend(20, |kernels, random| {
        // Sums so large that every token's term would be rounded away.
        let mut case = Case::random(random, &[1, 16]);
        let plain = vec![1e9; case.expected.sums.len()];
        case.shape.import(&plain, &mut case.sums);
        case.expected.sums.fill(0.0);
        case.seen = 1 << 30;
        case.run(kernels, random.pick(&[Kernel::Update, Kernel::Scan]));
        (0..case.k.rows).for_each(|token| case.expect_update(token));

        let (mut sums, mut residues) = (Vec::new(), Vec::new());
        case.shape.export(&case.sums, &mut sums);
        case.shape.export(&case.residues, &mut residues);
        let growth: Vec<_> = sums.iter().zip(residues).map(|(sum, residue)| (sum - 1e9) + residue).collect();
        assert_close(&growth, &case.expected.sums, 1e-4);
    });
}
