//! Causal softmax attention, a page of keys at a time.
//!
//! Each query gets a partial result from each page, and those are merged in the order of the pages. Pages count
//! from the start of the stream, so no division of the queries or of the pages changes a bit of the result.

use std::ops::Range;

use linattn_kernels::{HeadsMut, MatMut, MatRef, PAGE_TOKENS, PageRef, PageShape, StateShape, even_runs};

use super::{
    CacheLayout, HeadLayout, KvCache,
    kv_cache::{Pages, first_visible, pages_of},
};
use crate::exec::{Exec, Scratch, cut_into};

/// Queries that go through the pages together. With their sums and a page, they fit the second-level cache.
const TILE_QUERIES: usize = 72;

/// A pass over a key takes at least as long as this many queries' arithmetic: it waits for memory.
const KEY_TRAFFIC_IN_QUERIES: usize = 8;

/// Storing a key and a value takes as long as a pass over this many.
const APPEND_IN_KEYS: usize = 64;

/// `softmax(scale · q·kᵀ) · v` over each token's own key and those before it. Adjacent query heads share keys.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SoftmaxAttention {
    pub query_heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub scale: f32,
    /// The most tokens that a query sees, its own included.
    pub window: Option<usize>,
    /// Whether each key is its own value, and is cached once.
    pub keys_only: bool,
}

impl SoftmaxAttention {
    pub fn cache_layout(&self) -> CacheLayout {
        CacheLayout { heads: self.kv_heads, head_dim: self.head_dim, keys_only: self.keys_only, window: self.window }
    }

    pub fn layout(&self) -> HeadLayout {
        let shape = StateShape { key_dim: self.head_dim, value_dim: self.head_dim };
        HeadLayout::new([self.query_heads, self.kv_heads, self.kv_heads], shape)
    }

    pub fn query_width(&self) -> usize {
        self.query_heads * self.head_dim
    }

    pub fn kv_width(&self) -> usize {
        self.kv_heads * self.head_dim
    }

    fn group(&self) -> usize {
        self.query_heads / self.kv_heads
    }

    /// The FLOPs that would take as long as `tokens` tokens from `position` on.
    pub fn work(&self, position: u64, tokens: usize) -> usize {
        let keys = (position + tokens as u64 - first_visible(self.window, position)) as usize + APPEND_IN_KEYS;
        let queries = (tokens * self.group()).max(KEY_TRAFFIC_IN_QUERIES) * self.kv_heads;
        keys.saturating_mul(queries).saturating_mul(4 * self.head_dim)
    }

    /// Attends for the tokens of one sequence, which follow `position` others in `cache`, and adds them to it.
    /// `q` and `out` are `[tokens, query_heads × head_dim]`; `k` and `v` have `kv_heads`.
    pub fn run(&self, exec: Exec, qkv: [&[f32]; 3], position: u64, cache: Option<&mut KvCache>, out: MatMut<'_>) {
        self.run_with(exec, qkv, position, cache, out, &|exec, head, q, out| head.attend(exec, q, position, out));
    }

    /// Stores the keys and values, and has `attend` fill the output of each key head's queries.
    pub(super) fn run_with(
        &self,
        exec: Exec,
        [q, k, v]: [&[f32]; 3],
        position: u64,
        cache: Option<&mut KvCache>,
        out: MatMut<'_>,
        attend: &(dyn Fn(Exec, &Head<'_>, MatRef<'_>, HeadsMut<'_>) + Sync),
    ) {
        let (width, group) = (self.head_dim, self.group());
        let [k, v] = [k, v].map(|values| MatRef::new(values, self.kv_width()));
        let q = MatRef::new(q, self.query_width());
        let (shape, work) = (self.cache_layout().page_shape(exec.precision), self.work(position, q.rows()));

        let cut = |(pages, out): (Option<_>, _), heads: usize| {
            let pages = pages.map(|pages| <[Pages]>::split_at_mut(pages, heads)).unzip();
            let out = HeadsMut::split_heads(out, heads * group);
            ((pages.0, out.0), (pages.1, out.1))
        };
        let all = (cache.map(|cache| &mut cache.heads[..]), HeadsMut::new(out, self.query_heads));
        exec.for_each_run(even_runs(self.kv_heads, self.kv_heads, 1), all, cut, |_, heads, (pages, out)| {
            let exec = exec.for_share(work / self.kv_heads, work);
            let [k, v] = [k, v].map(|values| values.slice_cols(heads.start * width..heads.end * width));
            let q = q.slice_cols(heads.start * group * width..heads.end * group * width);
            if let Some([pages]) = pages {
                pages.append(exec, shape, position, [k, v]);
                attend(exec, &Head { operator: self, shape, page: &|page| pages.page(page).view() }, q, out);
                pages.forget_before(first_visible(self.window, position + q.rows() as u64));
            } else {
                let mut pages = Scratch::new(k.rows().div_ceil(PAGE_TOKENS) * shape.values());
                for token in 0..k.rows() {
                    let page = &mut pages[token / PAGE_TOKENS * shape.values()..][..shape.values()];
                    shape.write(page, token % PAGE_TOKENS, [k.row(token), v.row(token)]);
                }
                let page = &|page| PageRef::F32(&pages[page as usize * shape.values()..][..shape.values()]);
                attend(exec, &Head { operator: self, shape, page }, q, out);
            }
        });
    }
}

/// One key/value head, and the group of query heads that reads it.
pub(super) struct Head<'a> {
    pub operator: &'a SoftmaxAttention,
    pub shape: PageShape,
    pub page: &'a (dyn Fn(u64) -> PageRef<'a> + Sync),
}

impl Head<'_> {
    /// Divides the queries among the threads or, if they are few, the pages.
    pub fn attend(&self, exec: Exec, q: MatRef<'_>, position: u64, out: HeadsMut<'_>) {
        let tiles = (q.rows() * self.operator.group()).div_ceil(TILE_QUERIES);
        // From the back, since late queries take longest.
        let cut = |out, tokens| {
            let at = HeadsMut::shape(&out)[0] - tokens;
            let (front, back) = HeadsMut::split_tokens(out, at);
            (back, front)
        };
        exec.for_each(cut_into(even_runs(q.rows(), tiles, 1), out, cut), |exec, (from_back, out)| {
            let rows = q.rows() - from_back.end..q.rows() - from_back.start;
            let exec = if q.rows() <= KEY_TRAFFIC_IN_QUERIES { exec } else { exec.with_threads(1) };
            self.attend_tile(exec, q.slice_rows(rows.clone()), position + rows.start as u64, out);
        });
    }

    fn attend_tile(&self, exec: Exec, q: MatRef<'_>, position: u64, mut out: HeadsMut<'_>) {
        let SoftmaxAttention { head_dim, scale, window, .. } = *self.operator;
        let (group, partial_len) = (self.operator.group(), self.shape.partial_len());
        let queries = q.rows() * group;

        // A row for each head of each token, at a stride that is no power of two.
        let mut scaled = Scratch::new(queries * partial_len);
        let heads = (0..q.rows()).flat_map(|token| q.row(token).chunks(head_dim));
        for (to, from) in scaled.chunks_mut(partial_len).zip(heads) {
            to.iter_mut().zip(from).for_each(|(to, from)| *to = from * scale);
        }
        let scaled = MatRef::strided(&scaled, queries, head_dim, partial_len);

        let attend_page = |page: u64, partials: &mut [f32]| {
            let slot = |token: u64| token.saturating_sub(page * PAGE_TOKENS as u64).min(PAGE_TOKENS as u64) as usize;
            let visible = |query: usize| -> Range<usize> {
                let own = position + (query / group) as u64;
                slot(first_visible(window, own))..slot(own + 1)
            };
            let mut scratch = Scratch::new(self.shape.scratch_len(queries));
            exec.kernels.attend_page(self.shape, scaled, &visible, (self.page)(page), partials, &mut scratch);
        };

        let pages = pages_of(first_visible(window, position)..position + q.rows() as u64);
        let (count, each) = ((pages.end - pages.start) as usize, queries * partial_len);
        let mut totals = Scratch::new(each);
        if exec.threads > 1 && count > 1 {
            let mut partials = Scratch::new(count * each);
            let runs = even_runs(count, exec.tasks_for(usize::MAX), 1);
            exec.for_each_run(
                runs,
                &mut partials[..],
                |all, pages| all.split_at_mut(pages * each),
                |_, run, partials| {
                    let own = (pages.start + run.start as u64..).zip(partials.chunks_mut(each));
                    own.for_each(|(page, partials)| attend_page(page, partials));
                },
            );
            totals.copy_from_slice(&partials[..each]);
            partials.chunks(each).skip(1).for_each(|next| exec.kernels.merge_partials(self.shape, next, &mut totals));
        } else {
            attend_page(pages.start, &mut totals);
            let mut next = Scratch::new(each);
            for page in pages.skip(1) {
                attend_page(page, &mut next);
                exec.kernels.merge_partials(self.shape, &next, &mut totals);
            }
        }
        for (query, total) in totals.chunks(partial_len).enumerate() {
            self.shape.finish(total, out.head(query % group).row(query / group));
        }
    }
}
