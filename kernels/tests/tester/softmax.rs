use std::ops::Range;

use linattn_kernels::{Kernels, MatMut, MatRef, PAGE_TOKENS, Page, PageRef, PageShape, reference};

use crate::{Matrix, assert_close, on_every_backend, size};

/// The output for the queries `q`, of which row `i` sees the tokens `visible[i]`.
fn attend(kernels: Kernels, shape: PageShape, q: MatRef<'_>, pages: &[Page], visible: &[Range<usize>]) -> Vec<f32> {
    let (mut totals, mut scratch) = (Vec::new(), vec![f32::NAN; shape.scratch_len(q.rows())]);
    let (first, end) = (visible[0].start / PAGE_TOKENS, visible[q.rows() - 1].end.div_ceil(PAGE_TOKENS));
    for (page, stored) in pages[..end].iter().enumerate().skip(first) {
        let slot = |token: usize| token.saturating_sub(page * PAGE_TOKENS).min(PAGE_TOKENS);
        let slots = |row: usize| slot(visible[row].start)..slot(visible[row].end);
        let mut partials = vec![f32::NAN; q.rows() * shape.partial_len()];
        kernels.attend_page(shape, q, &slots, stored.view(), &mut partials, &mut scratch);
        if totals.is_empty() { totals = partials } else { kernels.merge_partials(shape, &partials, &mut totals) }
    }
    let mut out = vec![0.0; q.rows() * shape.head_dim];
    totals
        .chunks(shape.partial_len())
        .zip(out.chunks_mut(shape.head_dim))
        .for_each(|(total, out)| shape.finish(total, out));
    out
}

#[test]
fn pages_match_the_reference_and_each_query_stands_alone() {
    on_every_backend(60, |kernels, random| {
        let [half, keys_only] = [(); 2].map(|()| random.pick(&[false, true]));
        let shape = PageShape { head_dim: size(random, 140), half, keys_only };
        let (tokens, window) = (random.between(1, 3 * PAGE_TOKENS), random.pick(&[1, 20, 150, 1000, 1000]));
        let (rows, spread) = (size(random, 20).min(tokens), random.pick(&[0.1, 1.0, 30.0]));
        let q = Matrix::random(random, rows, shape.head_dim, spread);

        // Slots that were not written again hold what an earlier stream left, which may have turned the page into f32.
        let mut pages = vec![Page::new(shape); tokens.div_ceil(PAGE_TOKENS)];
        for page in &mut pages {
            let stale = vec![random.pick(&[f32::NAN, 6e4]); shape.head_dim];
            (0..PAGE_TOKENS).for_each(|slot| page.write(shape, slot, [&stale, &stale]));
        }
        let mut cache = Vec::new();
        for token in 0..tokens {
            let (page, row) = (&mut pages[token / PAGE_TOKENS], random.uniform(shape.row_len(), 1.0));
            page.write(shape, token % PAGE_TOKENS, [&row[..shape.head_dim], &row[shape.head_dim..]]);
            let mut stored = vec![0.0; row.len()];
            page.read(shape, token % PAGE_TOKENS, &mut stored);
            assert_close(&stored, &reference::widen(&row), if shape.half { 2.5e-4 } else { 0.0 });
            cache.push(reference::widen(&stored.repeat(1 + usize::from(keys_only))));
        }

        let visible: Vec<_> = (tokens - rows + 1..=tokens).map(|end| end.saturating_sub(window)..end).collect();
        let out = attend(kernels, shape, q.view(), &pages, &visible);
        for (row, out) in out.chunks(shape.head_dim).enumerate() {
            let expected = reference::softmax_attention(&q.wide_row(row), &cache[visible[row].clone()], 1.0);
            assert_close(out, &expected, 1e-6 + 1e-5 * f64::from(spread));
            assert_eq!(out, attend(kernels, shape, q.view().slice_rows(row..row + 1), &pages, &visible[row..=row]));
        }
    });
}

#[test]
fn scores_of_keys_match_the_reference() {
    on_every_backend(20, |kernels, random| {
        let shape = PageShape { head_dim: size(random, 140), half: false, keys_only: true };
        let (rows, tokens) = (size(random, 20), size(random, PAGE_TOKENS));
        let (q, keys) =
            (Matrix::random(random, rows, shape.head_dim, 1.0), random.uniform(tokens * shape.head_dim, 1.0));
        let (mut page, mut scores) = (vec![f32::NAN; shape.values()], vec![f32::NAN; rows * tokens]);
        keys.chunks(shape.head_dim).enumerate().for_each(|(slot, key)| shape.write(&mut page, slot, [key, &[]]));
        kernels.score_keys(q.view(), &page, MatMut::new(&mut scores, tokens));
        let expected = (0..rows).flat_map(|row| reference::project(&q.wide_row(row), &reference::widen(&keys), None));
        assert_close(&scores, &expected.collect::<Vec<_>>(), 2e-5);
    });
}

#[test]
fn rows_outside_the_range_of_f16_stay_as_they_are() {
    let (shape, usual, rounded) = (PageShape { head_dim: 2, half: true, keys_only: false }, [0.1, 0.0], 0.099_975_586);
    for odd in [[1e9, 0.1], [-65_520.0, 1.0], [1e-7, -3e-6]] {
        let (mut page, mut rows) = (Page::new(shape), [[0.0; 4]; 3]);
        page.write(shape, 0, [&usual, &[0.0; 2]]);
        assert!(matches!(page.view(), PageRef::F16(_)));
        page.write(shape, 1, [&usual, &odd]);
        page.write(shape, 2, [&odd, &usual]);
        rows.iter_mut().enumerate().for_each(|(slot, row)| page.read(shape, slot, row));
        assert_eq!(rows, [[rounded, 0.0, 0.0, 0.0], [rounded, 0.0, odd[0], odd[1]], [odd[0], odd[1], rounded, 0.0]]);
    }
}

#[test]
fn rotation_matches_the_reference() {
    on_every_backend(80, |kernels, random| {
        let (rows, heads, pairs) = (size(random, 3), size(random, 3), size(random, 70));
        let head_dim = 2 * pairs + random.pick(&[0, 0, 1, 48]);
        let (x, angles) = (Matrix::random(random, rows, heads * head_dim, 1.0), random.uniform(rows * pairs, 3.0));
        let row =
            |angles: &[f32]| [f32::cos, f32::sin].map(|f| angles.iter().copied().map(f).collect::<Vec<_>>()).concat();
        let (table, mut out): (Vec<_>, _) = (angles.chunks(pairs).flat_map(row).collect(), x.clone());
        kernels.rotate(MatRef::new(&table, 2 * pairs), head_dim, out.view_mut());
        out.assert_surroundings_intact();
        for (row, angles) in angles.chunks(pairs).map(reference::widen).enumerate() {
            let expected: Vec<_> =
                x.wide_row(row).chunks(head_dim).flat_map(|x| reference::rotate(x, &angles, 1.0)).collect();
            assert_close(out.view().row(row), &expected, 5e-7);
        }
    });
}
