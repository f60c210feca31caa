//! What is worked out from a model's vocabulary and chat template, when it is first needed.

use std::{
    collections::HashMap,
    panic::{RefUnwindSafe, UnwindSafe},
    sync::{Arc, Mutex, OnceLock, PoisonError},
};

use llguidance::ParserFactory;

use super::chat::Template;

#[derive(Default)]
pub(crate) struct Derived {
    pub(super) template: OnceLock<Result<Template, String>>,
    pub(super) grammars: OnceLock<Result<Arc<ParserFactory>, String>>,
    facts: Mutex<HashMap<String, bool>>,
}

// Each part is set whole or not at all, and never changes.
impl UnwindSafe for Derived {}
impl RefUnwindSafe for Derived {}

impl Derived {
    /// Something about the template, which `find_out` is asked only the first time.
    pub fn fact(&self, name: &str, find_out: impl FnOnce() -> bool) -> bool {
        let mut facts = self.facts.lock().unwrap_or_else(PoisonError::into_inner);
        *facts.entry(name.into()).or_insert_with(find_out)
    }
}
