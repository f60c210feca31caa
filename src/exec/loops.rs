//! The parallel loops that layers and operators are written with.

use std::{iter, ops::Range};

use linattn_kernels::{Kernels, even_runs};
use smallvec::SmallVec;

use super::{Precision, interrupt::Interrupt, team::Team};

/// The least work that is worth offering to another thread: about 3 µs.
const MIN_TASK_FLOPS: usize = 300_000;

/// Spare tasks even out work of unequal size and cores of unequal speed, once each takes about 20 µs.
const TASKS_PER_THREAD: usize = 4;
const MIN_SPARE_TASK_FLOPS: usize = 2_000_000;

/// Work that waits for memory, such as a norm, takes as long for each value as this many FLOPs of a projection.
pub(crate) const FLOPS_PER_VALUE: usize = 64;

/// Who runs the tasks of a call.
#[derive(Clone, Copy, Debug)]
pub(super) enum Executor<'a> {
    Caller,
    Team {
        team: &'a Team,
        members: usize,
    },
    #[cfg(feature = "cli")]
    Simulated(super::estimate::Machine),
}

/// What all the parts of one call have in common.
#[derive(Debug)]
pub(super) struct Context<'a> {
    pub executor: Executor<'a>,
    pub interrupt: Option<&'a Interrupt<'a>>,
}

/// An engine's settings inside one call, with the threads that this part of the call should keep busy.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Exec<'a> {
    pub kernels: Kernels,
    pub chunk_size: usize,
    pub block_size: usize,
    /// The fewest tokens for which gated attention takes the chunked form.
    pub crossover: usize,
    /// That of the model which is running.
    pub precision: Precision,
    /// With 1, loops stay on this thread.
    pub threads: usize,
    /// The number of parallel loops around this part.
    pub(super) depth: usize,
    pub(super) context: &'a Context<'a>,
}

impl<'a> Exec<'a> {
    pub fn with_threads(self, threads: usize) -> Self {
        Self { threads, ..self }
    }

    pub fn with_precision(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }

    /// With as many of the threads as `flops` of work can keep busy.
    pub fn for_work(self, flops: usize) -> Self {
        self.with_threads((flops / MIN_TASK_FLOPS).clamp(1, self.threads))
    }

    /// With the threads for `flops` of a loop's `total`. It gets twice its share, since others may end sooner.
    pub fn for_share(self, flops: usize, total: usize) -> Self {
        let share = (2 * self.threads as u128 * flops as u128).div_ceil(total.max(1) as u128);
        self.with_threads(share.clamp(1, self.threads as u128) as usize).for_work(flops)
    }

    /// How many tasks `flops` of work should become.
    pub fn tasks_for(self, flops: usize) -> usize {
        match self.for_work(flops).threads {
            1 => 1,
            threads => threads * (flops / threads / MIN_SPARE_TASK_FLOPS).clamp(1, TASKS_PER_THREAD),
        }
    }

    /// Whether the tasks of a loop really run at the same time.
    pub fn is_concurrent(self) -> bool {
        matches!(self.context.executor, Executor::Team { .. })
    }

    /// Where an interrupted call may stop. Every task begins with one.
    #[inline]
    pub fn checkpoint(self) {
        if let Some(interrupt) = self.context.interrupt {
            interrupt.checkpoint();
        }
    }

    /// Runs each of `tasks` with its share of the threads, and returns when all have ended. They are begun in order.
    pub fn for_each<T: Send>(self, tasks: impl IntoIterator<Item = T>, run: impl Fn(Self, T) + Sync) {
        self.for_each_in(1, tasks, run);
    }

    /// The tasks are divided into `stripes` runs, which take turns to have one begun.
    fn for_each_in<T: Send>(self, stripes: usize, tasks: impl IntoIterator<Item = T>, run: impl Fn(Self, T) + Sync) {
        let run = |exec: Self, task| {
            exec.checkpoint();
            run(exec, task);
        };
        let tasks = tasks.into_iter();
        if self.threads == 1 || tasks.size_hint().1 == Some(1) {
            return tasks.for_each(|task| run(self, task));
        }
        self.offer(stripes, tasks, &run);
    }

    /// Apart from its caller, which so has no list on its stack when it works alone.
    #[inline(never)]
    fn offer<T: Send>(self, stripes: usize, tasks: impl Iterator<Item = T>, run: &(dyn Fn(Self, T) + Sync)) {
        // A decoding step has no more tasks than this, and so does not allocate.
        let mut list = SmallVec::<[Option<T>; 128]>::new();
        tasks.for_each(|task| list.push(Some(task)));
        interleave(&mut list, stripes);
        let threads = (self.threads / list.len().max(1)).max(1);
        let inner = Self { threads, depth: self.depth + usize::from(list.len() > 1), ..self };
        let run = |task: &mut Option<T>| task.take().into_iter().for_each(|task| run(inner, task));
        match self.context.executor {
            Executor::Team { team, members } if list.len() > 1 => {
                let waiting = || self.context.interrupt.into_iter().for_each(Interrupt::ask);
                team.for_each(members, self.depth, &mut list, &run, &waiting);
            }
            #[cfg(feature = "cli")]
            Executor::Simulated(machine) if list.len() > 1 => machine.for_each(self.threads, &mut list, &run),
            _ => list.iter_mut().for_each(run),
        }
    }

    /// A task for each of `runs`, with its part of `data`. See [`cut_into`].
    ///
    /// Threads of equal speed each get neighbouring runs, and the same ones in the next call. So they share few cache
    /// lines and pages, and find their part of a small state where they left it.
    pub fn for_each_run<T: Send>(
        self,
        runs: impl Iterator<Item = Range<usize>>,
        data: T,
        cut: impl Fn(T, usize) -> (T, T),
        run: impl Fn(Self, Range<usize>, T) + Sync,
    ) {
        self.for_each_in(self.threads, cut_into(runs, data, cut), |exec, (range, part)| run(exec, range, part));
    }

    /// Runs light work on each row of `data`, in runs so short that a second pass finds them in cache.
    pub fn map_rows(self, data: &mut [f32], width: usize, run: impl Fn(Range<usize>, &mut [f32]) + Sync) {
        self.map_rows_of(data.len() / width, width, data, |data, rows| data.split_at_mut(rows * width), run);
    }

    /// [`map_rows`](Self::map_rows) for any `data` whose rows are as much work as `width` values.
    pub fn map_rows_of<T: Send>(
        self,
        rows: usize,
        width: usize,
        data: T,
        cut: impl Fn(T, usize) -> (T, T) + Sync,
        run: impl Fn(Range<usize>, T) + Sync,
    ) {
        const RUN_VALUES: usize = 8192;
        let (step, exec) = (RUN_VALUES.div_ceil(width), self.for_work(rows.saturating_mul(width * FLOPS_PER_VALUE)));
        exec.for_each_run(even_runs(rows, exec.threads, 1), data, &cut, |_, rows, data| {
            let runs = rows.clone().step_by(step).map(|start| start..rows.end.min(start + step));
            cut_into(runs, data, &cut).for_each(|(rows, data)| run(rows, data));
        });
    }
}

/// Reorders `stripes` runs of `items`, so that they take turns. Any items that are left over stay at the end.
fn interleave<T>(items: &mut [T], stripes: usize) {
    let len = items.len() / stripes;
    let source = |place: usize| place % stripes * len + place / stripes;
    for place in 0..if stripes > 1 && len > 1 { stripes * len } else { 0 } {
        // An item that an earlier place had has been swapped to where that place's item came from.
        let from = iter::successors(Some(source(place)), |&from| Some(source(from))).find(|&from| from >= place);
        items.swap(place, from.unwrap_or(place));
    }
}

/// Each of `runs`, which follow one another, with its part of `data`. `cut(data, n)` splits after `n` items.
pub(crate) fn cut_into<T>(
    runs: impl Iterator<Item = Range<usize>>,
    data: T,
    cut: impl Fn(T, usize) -> (T, T),
) -> impl Iterator<Item = (Range<usize>, T)> {
    let mut rest = Some(data);
    runs.map_while(move |run| {
        let (front, back) = cut(rest.take()?, run.len());
        rest = Some(back);
        Some((run, front))
    })
}

/// Covers `0..len` with about `parts` runs that have an equal share of the `total` of `work`.
pub(crate) fn runs_of_work(
    len: usize,
    parts: usize,
    total: usize,
    work: impl Fn(Range<usize>) -> usize,
) -> impl Iterator<Item = Range<usize>> {
    // Very many items are weighed a few at a time.
    let (step, mut end) = (if parts == 1 { len } else { len.div_ceil(16 * parts) }, 0);
    iter::from_fn(move || {
        let (start, mut sum) = (end, 0usize);
        while end < len && (end == start || sum < total / parts) {
            sum = sum.saturating_add(work(end..len.min(end + step)));
            end = len.min(end + step);
        }
        (start < end).then_some(start..end)
    })
    .take(len)
}

#[cfg(test)]
mod tests {
    #[test]
    fn stripes_take_turns() {
        let mut items = Vec::from_iter(0..14);
        super::interleave(&mut items, 3);
        assert_eq!(items, [0, 4, 8, 1, 5, 9, 2, 6, 10, 3, 7, 11, 12, 13]);
    }
}
