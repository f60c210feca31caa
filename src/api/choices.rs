//! What stands around the choices of OpenAI's completions, of a text or of a chat.

use serde_json::{Value, json};

use super::{
    exchange::{Usage, now, raw_list, with_raw, write_event},
    options::Options,
    service::Service,
};
use crate::conversation::new_id;

pub(super) struct Envelope {
    head: Value,
    includes_usage: bool,
}

impl Envelope {
    pub fn new(service: &Service, options: &Options, id_prefix: &str, object: &str) -> Self {
        let mut head = json!({"id": new_id(id_prefix), "object": object, "created": now(), "model": service.name});
        if options.includes_usage() {
            head["usage"] = Value::Null;
        }
        Self { head, includes_usage: options.includes_usage() }
    }

    pub fn write_chunk(&self, choice: String, out: &mut String) {
        write_event(None, with_raw(&self.head, "choices", &raw_list([choice])), out);
    }

    pub fn end(&mut self, usage: Usage, out: &mut String) {
        if self.includes_usage {
            write_event(None, self.whole([], usage), out);
        }
        write_event(None, "[DONE]", out);
    }

    pub fn whole(&self, choices: impl IntoIterator<Item = String>, usage: Usage) -> String {
        let usage = json!({
            "prompt_tokens": usage.prompt,
            "completion_tokens": usage.generated,
            "total_tokens": usage.prompt + usage.generated,
            "prompt_tokens_details": {"cached_tokens": usage.cached},
            "completion_tokens_details": {
                "accepted_prediction_tokens": usage.accepted_drafts,
                "rejected_prediction_tokens": usage.rejected_drafts,
            },
        });
        let mut head = self.head.clone();
        head.as_object_mut().map(|fields| fields.shift_remove("usage"));
        let mut body = with_raw(&head, "choices", &raw_list(choices));
        body.pop();
        body + &format!(",\"usage\":{usage}}}")
    }
}
