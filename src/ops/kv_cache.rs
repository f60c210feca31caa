//! The keys and values that softmax attention keeps of a stream.

use std::{collections::VecDeque, fmt, ops::Range, sync::Arc};

use linattn_kernels::{Buffer, MatRef, PAGE_TOKENS, PageShape};

use crate::{Result, exec::memory};

const WHAT: &str = "a stream's keys and values";

/// Clones share their pages, and a page is copied before it is written, so a fork costs next to nothing.
#[derive(Clone)]
pub(crate) struct KvCache {
    pub shape: PageShape,
    /// The most tokens that a query sees, its own included.
    window: Option<usize>,
    /// One for each key/value head.
    pub(super) heads: Vec<Pages>,
}

/// Page `n` holds the tokens from `n × PAGE_TOKENS` on.
#[derive(Default)]
pub(super) struct Pages {
    /// The pages before this one have left the window.
    first: u64,
    used: VecDeque<Arc<Buffer>>,
    /// Set aside for the next tokens.
    spare: Vec<Buffer>,
}

impl Clone for Pages {
    fn clone(&self) -> Self {
        Self { first: self.first, used: self.used.clone(), spare: Vec::new() }
    }
}

/// The pages that hold `tokens`.
pub(super) fn pages_of(tokens: Range<u64>) -> Range<u64> {
    tokens.start / PAGE_TOKENS as u64..tokens.end.div_ceil(PAGE_TOKENS as u64)
}

/// The first token that the one at `position` sees.
pub(super) fn first_visible(window: Option<usize>, position: u64) -> u64 {
    window.map_or(0, |window| (position + 1).saturating_sub(window as u64))
}

impl Pages {
    pub fn page(&self, page: u64) -> &[f32] {
        &self.used[(page - self.first) as usize]
    }

    /// Stores the keys and values of the tokens from `position` on.
    pub fn append(&mut self, shape: PageShape, position: u64, [k, v]: [MatRef<'_>; 2]) {
        for (row, token) in (0..k.rows()).zip(position..) {
            let (page, slot) = (token / PAGE_TOKENS as u64, (token % PAGE_TOKENS as u64) as usize);
            if self.used.is_empty() {
                self.first = page;
            }
            if page == self.first + self.used.len() as u64 {
                self.used.push_back(self.spare.pop().unwrap_or_else(|| Buffer::zeros(shape.words())).into());
            }
            let page: &mut Buffer = Arc::make_mut(&mut self.used[(page - self.first) as usize]);
            shape.write(page, slot, k.row(row), v.row(row));
        }
    }

    /// Gives up the pages that end at or before `token`.
    pub fn forget_before(&mut self, token: u64) {
        while self.first < token / PAGE_TOKENS as u64
            && let Some(page) = self.used.pop_front()
        {
            self.first += 1;
            self.spare.extend(Arc::into_inner(page));
        }
    }
}

impl KvCache {
    pub(super) fn new(shape: PageShape, heads: usize, window: Option<usize>) -> Self {
        Self { shape, window, heads: vec![Pages::default(); heads] }
    }

    pub fn heads(&self) -> usize {
        self.heads.len()
    }

    /// The pages in use, which forks may share.
    #[cfg(feature = "text")]
    pub fn pages(&self) -> impl Iterator<Item = &[f32]> {
        self.heads.iter().flat_map(|head| &head.used).map(|page| &page[..])
    }

    /// Which of a stream's `tokens` the next one will see.
    pub fn kept(&self, tokens: u64) -> Range<u64> {
        first_visible(self.window, tokens)..tokens
    }

    /// The pages that each head needs for `added` tokens after `tokens`. Past a window's worth, old ones serve again.
    fn new_pages(&self, tokens: u64, added: usize) -> usize {
        let added = self.window.map_or(added, |window| added.min(window)) as u64;
        (pages_of(0..tokens + added).end - pages_of(0..tokens).end) as usize
    }

    /// The bytes that [`reserve`](Self::reserve) would allocate, without its copies.
    pub fn bytes_to_reserve(&self, tokens: u64, added: usize) -> u64 {
        let missing = self.heads.iter().map(|head| self.new_pages(tokens, added).saturating_sub(head.spare.len()));
        missing.sum::<usize>() as u64 * (self.shape.words() * size_of::<f32>()) as u64
    }

    /// Makes room for `added` tokens after `tokens`, so that appending them cannot fail. It changes no content.
    pub fn reserve(&mut self, tokens: u64, added: usize) -> Result<()> {
        let (pages, fills_last_page) = (self.new_pages(tokens, added), !tokens.is_multiple_of(PAGE_TOKENS as u64));
        for head in self.heads.iter_mut().filter(|_| added > 0) {
            if let Some(last) = head.used.back_mut().filter(|last| fills_last_page && Arc::strong_count(last) > 1) {
                *last = memory::copy(WHAT, last)?.into();
            }
            while head.spare.len() < pages {
                head.spare.push(memory::buffer(WHAT, self.shape.words())?);
            }
        }
        Ok(())
    }

    pub fn reset(&mut self) {
        self.heads.iter_mut().for_each(|head| head.forget_before(u64::MAX));
    }

    /// Fills `row` with a token's key and then its value.
    pub fn read(&self, head: usize, token: u64, row: &mut [f32]) {
        let page = self.heads[head].page(token / PAGE_TOKENS as u64);
        self.shape.read(page, (token % PAGE_TOKENS as u64) as usize, row);
    }

    /// Appends rows as [`read`](Self::read) gives them, from `position` on, to a cache that has never been reset.
    pub fn restore(&mut self, head: usize, position: u64, rows: &[f32]) -> Result<()> {
        let (pages, width) = (&mut self.heads[head], self.shape.head_dim);
        let rows = MatRef::new(rows, 2 * width);
        let needed = pages_of(position..position + rows.rows() as u64).end;
        let held =
            if pages.used.is_empty() { position / PAGE_TOKENS as u64 } else { pages.first + pages.used.len() as u64 };
        for _ in held..needed {
            pages.spare.push(memory::buffer(WHAT, self.shape.words())?);
        }
        let halves = [rows.slice_cols(0..width), rows.slice_cols(width..2 * width)];
        pages.append(self.shape, position, halves);
        Ok(())
    }
}

impl fmt::Debug for KvCache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KvCache").field("shape", &self.shape).finish_non_exhaustive()
    }
}
