//! Divides a model's text, as it comes, into thinking, text and calls.
//!
//! It holds back whatever more text could still change, and reads an unfinished call again from its start. That is why
//! the result does not depend on where the text is cut.

mod call;
mod literal;
#[cfg(test)]
mod tests;

use std::{mem, sync::Arc};

use self::{
    call::CallReader,
    literal::{Halt, Reader, Step},
};
use super::{
    reply::{Block, BlockKind, Finish, Reply, new_id},
    tool::Tool,
};
use crate::text::{CALL_FORMATS, CallFormat, THINKING};

/// Of those in thinking that was never closed. Each means parsing the rest of the text.
const MAX_OPENERS_TRIED: usize = 128;

/// What a reply may have in it.
pub(super) struct Expectations {
    pub format: &'static CallFormat,
    /// Without any, a call is only text.
    pub tools: Vec<Tool>,
    /// Whether a grammar binds the calls.
    pub is_bound: bool,
    /// The answer is either calls or JSON, in whose strings a marker is only text.
    pub has_schema: bool,
    pub is_single: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Place {
    /// Thinking may yet begin.
    Start,
    Thinking,
    Answer,
    /// All that follows is text.
    Text,
    /// At the start of a call, or of what may be one.
    Call {
        is_in_group: bool,
    },
    AfterCall {
        is_in_group: bool,
    },
    /// The rest of a call that makes no sense is passed over.
    BrokenCall,
    /// Nothing more is wanted.
    Done,
}

#[derive(Clone)]
pub(super) struct Parser {
    expected: Arc<Expectations>,
    pub reply: Reply,
    place: Place,
    /// What cannot be placed until more has come.
    held: String,
    /// White space beside a marker belongs to neither side.
    pub follows_marker: bool,
    /// Whether the last block is the call at the start of `held`.
    is_call_open: bool,
    has_broken_call: bool,
}

impl Expectations {
    /// What begins a call: the marker of a group, and perhaps what a call that lacks it begins with.
    pub fn openers(&self) -> Vec<&'static str> {
        let bare = match self.format.named() {
            _ if self.has_schema => "",
            Some(call) => call.before_name,
            // A grammar could not tell that from other JSON.
            None if self.is_bound => "",
            None => r#"{"name""#,
        };
        [self.format.group[0], bare].into_iter().filter(|opener| !opener.is_empty() && !self.tools.is_empty()).collect()
    }
}

impl Parser {
    pub fn new(expected: Arc<Expectations>, is_thinking: bool) -> Self {
        let place = if is_thinking { Place::Thinking } else { Place::Start };
        let (reply, held) = Default::default();
        Self { expected, reply, place, held, follows_marker: is_thinking, is_call_open: false, has_broken_call: false }
    }

    /// Whether the rest of the model's text would be thrown away.
    pub fn is_done(&self) -> bool {
        self.place == Place::Done
    }

    pub fn push(&mut self, text: &str) {
        self.held += text;
        while self.advance(false).is_ok() {}
    }

    /// A text that was cut short may not be taken for whole.
    pub fn finish(&mut self, finish: Finish) {
        while self.advance(finish == Finish::End).is_ok() {}
        if self.place == Place::Thinking && finish == Finish::End {
            self.take_calls_from_thinking();
        }
        let rest = mem::take(&mut self.held);
        match self.place {
            Place::Thinking => self.reply.append(BlockKind::Thinking, &rest),
            Place::Start | Place::Answer | Place::Text => self.reply.append(BlockKind::Text, &rest),
            Place::Call { .. } if !self.is_call_open => self.reply.append(BlockKind::Text, &rest),
            _ => {}
        }
        self.reply.finish = Some(match finish {
            Finish::StopString(_) if self.is_call_open => Finish::Length,
            Finish::End | Finish::StopString(_) if self.reply.calls().next().is_some() => Finish::Calls,
            finish => finish,
        });
    }

    /// A model that never closed its thinking, and ended with calls, meant to make them.
    fn take_calls_from_thinking(&mut self) {
        let openers = self.expected.openers();
        let mut starts: Vec<_> = openers.iter().flat_map(|opener| self.held.match_indices(opener)).collect();
        starts.sort_unstable();
        for &(at, _) in &starts[starts.len().saturating_sub(MAX_OPENERS_TRIED)..] {
            let mut rest = Self { place: Place::Answer, ..Self::new(self.expected.clone(), false) };
            rest.held = self.held[at..].into();
            rest.finish(Finish::End);
            if !rest.has_broken_call && rest.reply.calls().count() == rest.reply.blocks.len() {
                self.reply.append(BlockKind::Thinking, self.held[..at].trim_end());
                self.reply.blocks.append(&mut rest.reply.blocks);
                self.place = Place::Done;
                return;
            }
        }
    }

    /// Places the start of what is held, or says that it must wait.
    fn advance(&mut self, is_whole: bool) -> Step {
        if self.follows_marker {
            self.skip_to(self.held.trim_start().len());
            self.follows_marker = self.held.is_empty();
        }
        let mut reader = Reader { rest: &self.held, is_whole };
        match self.place {
            Place::Start if reader.eat(THINKING[0])? => self.pass_marker(reader.rest.len(), Place::Thinking),
            Place::Start => self.place = Place::Answer,
            Place::Thinking => match self.held.find(THINKING[1]) {
                Some(at) => {
                    self.reply.append(BlockKind::Thinking, self.held[..at].trim_end());
                    self.pass_marker(self.held.len() - at - THINKING[1].len(), Place::Answer);
                }
                // Only the end of the reply can tell whether a call in here is meant.
                None => {
                    _ = self.give_out(BlockKind::Thinking, &[self.expected.openers(), vec![THINKING[1]]].concat());
                    return Err(Halt::Wait);
                }
            },
            Place::Answer if self.expected.tools.is_empty() => self.place = Place::Text,
            Place::Answer if self.expected.has_schema && !reader.sees(self.expected.format.group[0])? => {
                self.place = Place::Text;
            }
            Place::Answer => {
                self.give_out(BlockKind::Text, &self.expected.openers())?;
                self.place = Place::Call { is_in_group: false };
            }
            Place::Text => {
                self.reply.append(BlockKind::Text, &mem::take(&mut self.held));
                return Err(Halt::Wait);
            }
            Place::Call { is_in_group } => self.read_call(is_in_group, is_whole)?,
            Place::AfterCall { is_in_group } => self.pass_closers(is_in_group, is_whole)?,
            Place::BrokenCall => {
                let close = self.expected.format.group[1];
                self.skip_to(self.held.len() - self.held.find(close).ok_or(Halt::Wait)?);
                self.place = Place::AfterCall { is_in_group: true };
            }
            Place::Done => return Err(Halt::Wait),
        }
        Ok(())
    }

    /// Keeps only the last `len` bytes.
    fn skip_to(&mut self, len: usize) {
        self.held.drain(..self.held.len() - len);
    }

    fn pass_marker(&mut self, rest_len: usize, next: Place) {
        self.skip_to(rest_len);
        (self.place, self.follows_marker) = (next, true);
    }

    /// Gives out what surely comes before any of the markers, but for white space. It waits unless one has come.
    fn give_out(&mut self, kind: BlockKind, markers: &[&str]) -> Step {
        let begins = |&at: &usize| {
            markers.iter().any(|marker| self.held[at..].starts_with(marker) || marker.starts_with(&self.held[at..]))
        };
        let at = self.held.char_indices().map(|(at, _)| at).find(begins).unwrap_or(self.held.len());
        let has_come = markers.iter().any(|marker| self.held[at..].starts_with(marker));
        let sure = self.held[..at].trim_end().len();
        self.reply.append(kind, self.held.drain(..sure).as_str());
        if has_come { Ok(()) } else { Err(Halt::Wait) }
    }

    fn read_call(&mut self, is_in_group: bool, is_whole: bool) -> Step {
        let (expected, mut start) = (self.expected.clone(), Reader { rest: &self.held, is_whole });
        let is_bare = !start.eat(expected.format.group[0])? && !is_in_group;
        start.eat("[")?;
        // Where formats share their markers, a model may fall back into an older one.
        let others = CALL_FORMATS.iter().filter(|other| !is_bare && other.group == expected.format.group);
        let is_example = is_bare && !expected.is_bound && self.reply.text().matches("```").count() % 2 == 1;
        for format in [expected.format].into_iter().chain(others).filter(|_| !is_example) {
            let (mut call, mut reader) = (CallReader::new(format, &expected.tools, expected.is_bound, is_bare), start);
            let (step, rest_len) = (call.read(&mut reader), reader.rest.len());
            let Some(name) = call.name else { if step == Err(Halt::Wait) { return step } else { continue } };
            if !mem::replace(&mut self.is_call_open, step == Err(Halt::Wait)) {
                let id = call.id.unwrap_or_else(|| new_id("call_"));
                self.reply.blocks.push(Block { kind: BlockKind::Call { id, name }, text: String::new() });
            }
            self.reply.blocks.last_mut().expect("the call is there").text = call.arguments;
            self.has_broken_call |= step == Err(Halt::Broken);
            self.place = match step {
                Err(Halt::Wait) => return step,
                _ if expected.is_single => Place::Done,
                Err(Halt::Broken) => Place::BrokenCall,
                Ok(()) => Place::AfterCall { is_in_group: !is_bare },
            };
            self.skip_to(rest_len);
            return Ok(());
        }
        // It is no call, so its first character is text.
        let first = self.held.trim_start().chars().next().ok_or(Halt::Wait)?;
        let len = self.held.len() - self.held.trim_start().len() + first.len_utf8();
        self.reply.append(BlockKind::Text, self.held.drain(..len).as_str());
        self.place = Place::Answer;
        Ok(())
    }

    /// What closes a call or a group may be missing, or come twice.
    fn pass_closers(&mut self, is_in_group: bool, is_whole: bool) -> Step {
        let (format, mut reader) = (self.expected.format, Reader { rest: &self.held, is_whole });
        let mut closers = vec![format.group[1], "}", "]", ","];
        for call in CALL_FORMATS.iter().filter(|other| other.group == format.group).filter_map(CallFormat::named) {
            closers.push(call.end);
            closers.extend(call.tags().map(|tags| tags.after_value));
        }
        reader.peek()?;
        for closer in closers.into_iter().filter(|closer| !closer.is_empty()) {
            if reader.eat(closer)? {
                self.skip_to(reader.rest.len());
                self.place = Place::AfterCall { is_in_group: is_in_group && closer != format.group[1] };
                return Ok(());
            }
        }
        // White space still parts this text from an earlier one.
        self.follows_marker = self.reply.blocks.iter().all(|block| block.kind != BlockKind::Text);
        self.place = if is_in_group { Place::Call { is_in_group } } else { Place::Answer };
        Ok(())
    }
}
