//! The environment variables of huggingface_hub, read as it reads them.

use std::{
    env, fs, io,
    path::{self, PathBuf},
    time::Duration,
};

use crate::{Error, Result, error::in_file};

/// People write a huge time-out for none at all, which must not overflow a clock.
const MAX_TIMEOUT_SECONDS: f64 = 1e6;

pub(super) fn endpoint() -> String {
    variable("HF_ENDPOINT").map_or("https://huggingface.co".into(), |url| url.trim().trim_end_matches('/').into())
}

pub(super) fn cache_folder() -> Result<PathBuf> {
    let folder = path("HF_HUB_CACHE").or_else(|| path("HUGGINGFACE_HUB_CACHE")).or_else(|| Some(home()?.join("hub")));
    Ok(path::absolute(folder.ok_or_else(|| Error::invalid("there is no home folder to download to; set HF_HOME"))?)?)
}

/// The variable that forbids requests, if one does.
pub(super) fn offline_switch() -> Option<&'static str> {
    ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"]
        .into_iter()
        .find(|name| variable(name).is_some())
        .filter(|name| is_on(name))
}

pub(super) fn withholds_token() -> bool {
    is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN")
}

pub(super) fn shows_progress() -> bool {
    !is_on("HF_HUB_DISABLE_PROGRESS_BARS")
}

/// The token from the environment, or else the one that `hf auth login` saved.
pub(super) fn token() -> Result<Option<String>> {
    if withholds_token() {
        return Ok(None);
    }
    let clean =
        |token: String| Some(token.trim_start_matches('\u{feff}').trim().to_owned()).filter(|it| !it.is_empty());
    if let Some(token) = variable("HF_TOKEN").or_else(|| variable("HUGGING_FACE_HUB_TOKEN")).and_then(clean) {
        return Ok(Some(token));
    }
    let Some(file) = path("HF_TOKEN_PATH").or_else(|| Some(home()?.join("token"))) else { return Ok(None) };
    match fs::read_to_string(&file) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        text => in_file(&file, || Ok(clean(text?))),
    }
}

/// The time-out in the variable `name`, for which 0 means the default.
pub(super) fn timeout(name: &str, default_seconds: f64) -> Result<Duration> {
    let seconds = match variable(name).map_or(Ok(0.0), |text| text.trim().parse::<f64>()) {
        Ok(0.0) => default_seconds,
        Ok(seconds) if seconds > 0.0 => seconds.min(MAX_TIMEOUT_SECONDS),
        _ => return Err(Error::invalid(format!("{name} must be a number of seconds"))),
    };
    Ok(Duration::from_secs_f64(seconds))
}

fn home() -> Option<PathBuf> {
    let caches = || path("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
    path("HF_HOME").or_else(|| Some(caches()?.join("huggingface")))
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn is_on(name: &str) -> bool {
    variable(name).is_some_and(|value| ["1", "on", "true", "yes"].contains(&&*value.to_lowercase()))
}

/// A path with `~` and variables expanded, which a Dockerfile or an `.env` file leaves undone.
fn path(name: &str) -> Option<PathBuf> {
    let value = env::var_os(name).filter(|value| !value.is_empty())?;
    let path = value.to_str().map_or_else(|| PathBuf::from(&value), |text| expand_variables(text).into());
    Some(match (path.strip_prefix("~"), env::home_dir()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => path,
    })
}

/// Replaces each `$NAME` and `${NAME}` that is set.
fn expand_variables(text: &str) -> String {
    let mut pieces = text.split('$');
    let start = pieces.next().unwrap_or_default().to_owned();
    pieces.fold(start, |expanded, piece| {
        let bare = piece.split_at(piece.find(|c: char| !c.is_ascii_alphanumeric() && c != '_').unwrap_or(piece.len()));
        let (name, rest) = piece.strip_prefix('{').and_then(|braced| braced.split_once('}')).unwrap_or(bare);
        env::var(name).map_or_else(|_| format!("{expanded}${piece}"), |value| format!("{expanded}{value}{rest}"))
    })
}
