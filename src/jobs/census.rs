//! Finds the mistakes that only all the records together show.

use super::{
    documents::Documents,
    job::Job,
    record::{Record, Value},
    report::{Event, Observe},
    template::Template,
};
use crate::{Error, Result};

/// What a pass has seen.
pub(super) struct Census<'a> {
    pub records: u64,
    pub good: u64,
    pub first_error: Option<String>,
    /// The fields that no record has had.
    pub of_template: Vec<&'a String>,
    pub to_keep: Vec<&'a str>,
}

impl<'a> Census<'a> {
    pub fn new(job: &'a Job, documents: &'a Documents<'_>) -> Self {
        let of_template = documents.template.iter().flat_map(|template| &template.fields).collect();
        Self {
            records: 0,
            good: 0,
            first_error: None,
            of_template,
            to_keep: job.kept().map(|(_, field)| field).collect(),
        }
    }

    pub fn count(&mut self, record: &Record<'_>) {
        self.records += 1;
        self.of_template.retain(|field| !Template::finds(record, field));
        self.to_keep.retain(|field| record.get(field).is_none_or(|value| *value == Value::Null));
    }

    pub fn judge(&self, observe: Observe<'_>) -> Result<()> {
        match (&self.first_error, self.of_template.first()) {
            _ if self.records == 0 => Ok(()),
            (Some(error), _) if self.good == 0 => Err(Error::invalid(format!("every record is bad, first {error}"))),
            (_, Some(field)) => Err(Error::invalid(format!("--user names the field {field:?}, which no record has"))),
            _ => self.to_keep.iter().try_for_each(|field| {
                observe(Event::Warning(&format!("--keep {field:?}: no row has a value in this field")))
            }),
        }
    }
}
