//! Reads the prompts that are likely to come next, while there is nothing else to do.
//!
//! A reply is read again for that, as a prompt. The state that wrote it has other bits, and a template may lay it out
//! in another way.

use super::{
    Batcher, Completion,
    job::{Job, Purpose, Request},
};
use crate::text::Sampling;

/// The most that wait for an idle moment.
const MAX_BACKGROUND_JOBS: usize = 32;

impl Batcher {
    /// The next prompt is likely to have this text in it, as the template writes it then.
    pub(super) fn expect_sequel(&mut self, job: Job, completion: &Completion) {
        match job.purpose {
            Purpose::Text => self.expect(&job.ids),
            Purpose::Reply(Some(conversation)) => {
                let conversation = conversation.with_message("assistant", &completion.text);
                let going_on = |text: &str| conversation.clone().with_message("user", text);
                self.expect(&self.model.start_of_next_turn(going_on).unwrap_or_default());
            }
            Purpose::Reply(None) => {}
        }
    }

    /// A prompt is likely to begin with `ids`.
    pub(crate) fn expect(&mut self, ids: &[u32]) {
        let ids = &ids[..ids.len() - ids.len() % self.engine.chunk_size()];
        if !ids.is_empty() && self.model.check_ids(ids).is_ok() {
            self.background.drain(..self.background.len().saturating_sub(MAX_BACKGROUND_JOBS - 1));
            self.background.push_back(ids.into());
        }
    }

    pub(super) fn start_background(&mut self) {
        if self.running.is_empty()
            && let Some(ids) = self.background.pop_back()
        {
            let request = Request { ids, sampling: Sampling::new(), purpose: Purpose::Text };
            // Nobody waits for it, so a failure only means a miss.
            if let Ok(mut job) = Job::new(&self.model, 0, request, false) {
                job.is_background = true;
                self.start(job).ok();
                self.share_beginnings();
            }
        }
    }

    /// What has been read so far is kept, since the prompt that interrupts is often the one foreseen.
    pub(super) fn interrupt_background(&mut self) {
        for (job, state) in self.running.extract_if(.., |(job, _)| job.is_background) {
            self.cache.iter_mut().for_each(|cache| cache.insert(&job.ids[..job.read], &state));
        }
    }
}
