//! Names on the hub: `owner/name`, then `@revision` and `:quantization` in either order.

use std::{fmt, fs, path::Path};

use crate::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Name<'a> {
    /// `owner/name`.
    pub repository: &'a str,
    pub revision: &'a str,
    pub quantization: Option<&'a str>,
}

impl<'a> Name<'a> {
    pub const MAIN: &'static str = "main";

    /// `None` for a path.
    pub fn parse(model: &'a Path) -> Result<Option<Self>> {
        let Some(text) = model.to_str() else { return Ok(None) };
        let (repository, suffixes) = text.split_at(text.find(['@', ':']).unwrap_or(text.len()));
        let Some((owner, name)) = repository.split_once('/') else { return Ok(None) };
        let is_file_type = |end: &str| ["json", "safetensors", "gguf"].iter().any(|it| end.eq_ignore_ascii_case(it));
        let names_a_file = suffixes.is_empty() && name.rsplit_once('.').is_some_and(|(_, end)| is_file_type(end));
        if !is_plain(owner) || !is_plain(name) || names_a_file || fs::symlink_metadata(owner).is_ok() {
            return Ok(None);
        }

        let suffix = |mark, other| suffixes.split(other).find_map(|part| Some(part.split_once(mark)?.1));
        let (revision, quantization) = (suffix('@', ':').unwrap_or(Self::MAIN), suffix(':', '@'));
        let repeats = ['@', ':'].iter().any(|&mark| suffixes.matches(mark).count() > 1);
        if repeats || !is_relative_path(revision) || !quantization.is_none_or(is_plain) {
            return Err(Error::invalid(
                "no such folder, and a name on the hub is like owner/name, owner/name@revision or owner/name:Q4_K_M",
            ));
        }
        Ok(Some(Self { repository, revision, quantization }))
    }
}

impl fmt::Display for Name<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}@{}", self.repository, self.revision)?;
        self.quantization.iter().try_for_each(|quantization| write!(f, ":{quantization}"))
    }
}

pub(super) fn is_commit(revision: &str) -> bool {
    revision.len() == 40 && revision.bytes().all(|c| matches!(c, b'0'..=b'9' | b'a'..=b'f'))
}

/// Whether `name` means the same in a URL and in a path, and stays in its folder.
fn is_plain(name: &str) -> bool {
    name.starts_with(|first| first != '.') && name.bytes().all(|c| c.is_ascii_alphanumeric() || b"._-".contains(&c))
}

/// Whether `name` is one entry of a folder, on every system.
pub(super) fn is_file_name(name: &str) -> bool {
    !["", ".", ".."].contains(&name) && !name.contains(|c: char| c.is_control() || "/\\:".contains(c))
}

/// Whether `path` stays below the folder that it is joined to.
pub(super) fn is_relative_path(path: &str) -> bool {
    path.split('/').all(is_file_name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_told_from_paths() {
        let parse = |text: &'static str| Name::parse(Path::new(text));
        for (text, revision, quantization) in [
            ("owner/name", "main", None),
            ("owner/name@refs/pr/1", "refs/pr/1", None),
            ("owner/name:Q4_K_M", "main", Some("Q4_K_M")),
            ("owner/name@v1.json:q8_0", "v1.json", Some("q8_0")),
            ("owner/name:Q8_0@v1", "v1", Some("Q8_0")),
        ] {
            assert_eq!(parse(text).unwrap(), Some(Name { repository: "owner/name", revision, quantization }));
        }
        for path in ["name", "a/b/c", "./name", "../name", "/name", "a/b.gguf", "a/config.json", "src/name@v1", "C:/a"]
        {
            assert_eq!(parse(path).unwrap(), None, "{path}");
        }
        for bad in ["a/b@", "a/b:", "a/b@../c", "a/b@/c", "a/b@c@d", "a/b:c@d:e", "a/b:c/d"] {
            assert!(parse(bad).is_err(), "{bad}");
        }
    }
}
