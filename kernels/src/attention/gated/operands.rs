//! The operands of a chunk's products with the state: its floats as they are, or copies that are rounded to bf16.
//! Sums, and the state that is kept, are `f32` either way.

use crate::{
    MatRef, PANEL,
    attention::{Stage, StateShape},
    bf16, padded,
    tile::{Panels, Product, Word},
};

/// Each method may use `room`, which has [`room_len`] words.
pub(super) trait Operand: Word {
    /// The state, which is `[V / PANEL][K][PANEL]`.
    fn state<'a>(state: &'a [f32], key_dim: usize, room: &'a mut [u32]) -> Panels<'a, Self>;

    /// The staged queries, from rows of `padded(K)`.
    fn queries<'a>(queries: &'a [f32], tokens: usize, key_dim: usize, room: &'a mut [u32]) -> MatRef<'a, Self>;

    /// `Kᵀ · V`.
    fn update<'a>(stage: &'a Stage<'_>, room: &'a mut [u32]) -> Product<'a, true, Self, Self>;
}

/// The room for a state, and the room for the rest of a chunk.
#[inline(always)]
pub(super) fn room_len(StateShape { key_dim, value_dim }: StateShape, tokens: usize) -> [usize; 2] {
    [key_dim.div_ceil(2) * padded(value_dim), tokens.div_ceil(2) * (padded(key_dim) + padded(value_dim))]
}

impl Operand for f32 {
    #[inline(always)]
    fn state<'a>(state: &'a [f32], key_dim: usize, _: &'a mut [u32]) -> Panels<'a> {
        Panels { data: state, stride: key_dim * PANEL }
    }

    #[inline(always)]
    fn queries<'a>(queries: &'a [f32], tokens: usize, key_dim: usize, _: &'a mut [u32]) -> MatRef<'a> {
        MatRef::strided(queries, tokens, key_dim, padded(key_dim))
    }

    #[inline(always)]
    fn update<'a>(stage: &'a Stage<'_>, _: &'a mut [u32]) -> Product<'a, true> {
        Product {
            left: Self::queries(stage.keys, stage.tokens, stage.shape.key_dim, &mut []),
            right: stage.value_panels(),
        }
    }
}

impl Operand for u32 {
    /// Any panels of `key_dim` rows.
    #[inline(always)]
    fn state<'a>(state: &'a [f32], key_dim: usize, room: &'a mut [u32]) -> Panels<'a, u32> {
        let stride = key_dim.div_ceil(2) * PANEL;
        for (panel, words) in state.chunks_exact(key_dim * PANEL).zip(room.chunks_exact_mut(stride)) {
            bf16::pair_rows(panel, PANEL, words);
        }
        Panels { data: room, stride }
    }

    #[inline(always)]
    fn queries<'a>(queries: &'a [f32], tokens: usize, key_dim: usize, room: &'a mut [u32]) -> MatRef<'a, u32> {
        let stride = padded(key_dim) / 2;
        bf16::pair_neighbours(&queries[..tokens * 2 * stride], &mut room[..tokens * stride]);
        MatRef::strided(room, tokens, key_dim.div_ceil(2), stride)
    }

    #[inline(always)]
    fn update<'a>(stage: &'a Stage<'_>, room: &'a mut [u32]) -> Product<'a, true, u32, u32> {
        let (key_dim, pairs) = (stage.shape.key_dim, stage.tokens.div_ceil(2));
        let (keys, values) = room.split_at_mut(pairs * padded(key_dim));
        bf16::pair_rows(stage.key_rows(), padded(key_dim), keys);
        let left = MatRef::strided(keys, pairs, key_dim, padded(key_dim));
        Product { left, right: Self::state(stage.values, stage.tokens, values) }
    }
}
