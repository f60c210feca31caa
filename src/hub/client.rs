//! Single HTTP requests to the hub: trust, time-outs, redirects, the token, and what a refusal means.

use std::{
    cell::Cell,
    io::ErrorKind::{self, InvalidData, PermissionDenied},
    time::Duration,
};

use ureq::{
    Agent, Body,
    http::{HeaderValue, Method, Request, Response, Uri, header},
    tls::{Certificate, RootCerts, TlsConfig},
};

use super::{
    error::{failure, not_found},
    name::is_file_name,
    retry::Failure,
    settings,
};
use crate::{Error, Result};

const MAX_REDIRECTS: usize = 20;
const TIMEOUT_SECONDS: f64 = 10.0;
const BRIEF_TIMEOUT_SECONDS: f64 = 3.0;

/// How long to wait for a file's description, unless `HF_HUB_ETAG_TIMEOUT` says.
#[derive(Clone, Copy)]
pub(super) enum Patience {
    Usual,
    /// When the cache can stand in for the hub.
    Brief,
}

pub(super) struct Client {
    /// They differ in their time-outs.
    metadata: Agent,
    downloads: Agent,
    endpoint: String,
    hub: Uri,
    authorization: Option<HeaderValue>,
    has_answered: Cell<bool>,
}

/// The last response to a request, with what the hub said on the way to it.
pub(super) struct Answer {
    pub response: Response<Body>,
    pub commit: Option<String>,
    /// Of a file that another address serves.
    pub linked_etag: Option<String>,
    pub linked_size: Option<u64>,
    is_from_hub: bool,
}

impl Answer {
    pub fn status(&self) -> u16 {
        self.response.status().as_u16()
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        header(&self.response, name)
    }

    pub fn error_code(&self) -> Option<&str> {
        self.header("x-error-code")
    }

    /// Whether the file does not exist. A mirror may give no code.
    pub fn is_absent(&self) -> bool {
        self.status() == 404 && self.is_from_hub && self.error_code().is_none_or(|code| code == "EntryNotFound")
    }

    /// The seconds in `RateLimit: "resolvers";r=0;t=55` once no requests remain, or else in `Retry-After`.
    fn asked_wait(&self) -> Option<u64> {
        let limit = |key| self.header("ratelimit")?.split([';', ',']).find_map(|field| field.trim().strip_prefix(key));
        let reset = limit("t=").filter(|_| limit("r=") == Some("0"));
        reset.or_else(|| self.header("retry-after"))?.parse().ok()
    }
}

impl Client {
    pub fn new(patience: Patience) -> Result<Self> {
        let endpoint = settings::endpoint();
        let hub = endpoint.parse().ok().filter(is_web_address);
        let hub =
            hub.ok_or_else(|| Error::invalid("HF_ENDPOINT must be an address that starts with https:// or http://"))?;
        let authorization = settings::token()?.map(|token| bearer(&token)).transpose()?;
        let tls = TlsConfig::builder().root_certs(trusted_roots()?).build();
        let seconds = match patience {
            Patience::Usual => TIMEOUT_SECONDS,
            Patience::Brief => BRIEF_TIMEOUT_SECONDS,
        };
        Ok(Self {
            metadata: agent(&tls, settings::timeout("HF_HUB_ETAG_TIMEOUT", seconds)?),
            downloads: agent(&tls, settings::timeout("HF_HUB_DOWNLOAD_TIMEOUT", TIMEOUT_SECONDS)?),
            endpoint,
            hub,
            authorization,
            has_answered: Cell::new(false),
        })
    }

    /// Asks for `path` from the byte `start` on. The answer may be a refusal, but not a passing one.
    ///
    /// Redirects are followed here, because the hub describes a file in the headers of its redirect,
    /// and because ureq would give the token to any port of the hub's host.
    pub fn send(&self, method: &Method, path: &str, start: u64) -> Result<Answer, Failure> {
        let mut url = join(&self.hub, &format!("{}/{path}", self.endpoint))?;
        let (mut commit, mut linked_etag, mut linked_size) = (None, None, None);
        for _ in 0..=MAX_REDIRECTS {
            let response = self.send_to(method, &url, start)?;
            commit = commit.or_else(|| header(&response, "x-repo-commit").map(String::from));
            linked_etag = linked_etag.or_else(|| header(&response, "x-linked-etag").map(String::from));
            linked_size = linked_size.or_else(|| header(&response, "x-linked-size")?.parse().ok());
            let is_described =
                method == Method::HEAD && commit.is_some() && linked_etag.is_some() && linked_size.is_some();
            if let Some(location) = header(&response, "location")
                && response.status().is_redirection()
                && !is_described
            {
                url = join(&url, location)?;
                continue;
            }
            if !commit.as_deref().is_none_or(is_file_name) {
                return Err(failure(InvalidData, "the hub named a commit that cannot be one").into());
            }
            let is_from_hub = same_origin(&url, &self.hub) || header(&response, "x-error-code").is_some();
            let answer = Answer { response, commit, linked_etag, linked_size, is_from_hub };
            return match answer.status() {
                408 | 429 | 500.. => Err(Failure::Transient(self.refusal(&answer), answer.asked_wait())),
                _ => Ok(answer),
            };
        }
        Err(failure(InvalidData, format!("the hub redirected more than {MAX_REDIRECTS} times")).into())
    }

    fn send_to(&self, method: &Method, url: &Uri, start: u64) -> Result<Response<Body>, Failure> {
        let mut request = Request::builder().method(method).uri(url).header(header::ACCEPT_ENCODING, "identity");
        if let Some(authorization) = self.authorization.as_ref().filter(|_| same_origin(url, &self.hub)) {
            request = request.header(header::AUTHORIZATION, authorization);
        }
        if start > 0 {
            request = request.header(header::RANGE, format!("bytes={start}-"));
        }
        let agent = if method == Method::HEAD { &self.metadata } else { &self.downloads };
        let response = request.body(()).map_err(ureq::Error::from).and_then(|request| agent.run(request));
        response.inspect(|_| self.has_answered.set(true)).map_err(|error| self.no_answer(url, error))
    }

    fn no_answer(&self, url: &Uri, error: ureq::Error) -> Failure {
        // The rest of an address may hold a password or a signature.
        let host = url.host().unwrap_or_default();
        let kind = match &error {
            ureq::Error::Timeout(_) => ErrorKind::TimedOut,
            _ => ErrorKind::Other,
        };
        let cause = error.into_io().to_string();
        if cause.contains("invalid peer certificate") {
            let advice = "if a proxy has its own, add that to the system's store or name it in SSL_CERT_FILE";
            Failure::Permanent(failure(kind, format!("the certificate of {host} is not trusted ({cause}); {advice}")))
        } else if self.has_answered.get() {
            Failure::Transient(failure(kind, format!("{host} does not answer ({cause})")), None)
        } else {
            Failure::Unreachable(not_found(format!(
                "no such folder, and the hub at {host} cannot be reached ({cause})"
            )))
        }
    }

    /// Why an answer is not what was asked for.
    pub fn refusal(&self, answer: &Answer) -> Error {
        let (status, message) = (answer.response.status(), answer.header("x-error-message"));
        if !answer.is_from_hub {
            return failure(ErrorKind::Other, format!("the host that the hub redirected to answered {status}"));
        }
        let said = message.map(|message| format!(" (the hub says {message:?})")).unwrap_or_default();
        let access = match (&self.authorization, settings::withholds_token()) {
            (Some(_), _) => "your token has no access to it",
            (None, true) => "HF_HUB_DISABLE_IMPLICIT_TOKEN keeps your token from being sent",
            (None, false) => "it needs a token, from HF_TOKEN or `hf auth login`",
        };
        match (status.as_u16(), answer.error_code()) {
            (_, Some("GatedRepo")) => failure(
                PermissionDenied,
                format!("this model is gated: its terms must be accepted on its page on the hub, and {access}{said}"),
            ),
            (_, Some("RevisionNotFound")) => not_found("this model on the hub has no such branch, tag or commit"),
            (401, _) if message.is_some_and(|message| message.starts_with("Invalid credentials")) => {
                failure(PermissionDenied, "the hub does not accept your token; renew HF_TOKEN or run `hf auth login`")
            }
            (403, _) if message.is_some() => {
                failure(PermissionDenied, format!("access to this model is refused{said}"))
            }
            // The hub does not tell a private model from one that does not exist.
            (401 | 403 | 404, _) => {
                not_found(format!("no such folder, and no such model on the hub, unless it is private and {access}"))
            }
            _ => {
                let wait =
                    answer.asked_wait().map(|seconds| format!(" and asks to wait {seconds} s")).unwrap_or_default();
                failure(ErrorKind::Other, format!("the hub answered {status}{wait}{said}"))
            }
        }
    }
}

/// `timeout` bounds each silence, not a whole download.
fn agent(tls: &TlsConfig, timeout: Duration) -> Agent {
    let config = Agent::config_builder()
        .tls_config(tls.clone())
        .user_agent(concat!("linattn/", env!("CARGO_PKG_VERSION")))
        .http_status_as_error(false)
        .max_redirects(0)
        .timeout_resolve(Some(timeout))
        .timeout_connect(Some(timeout))
        .timeout_send_request(Some(timeout))
        .timeout_recv_response(Some(timeout))
        .timeout_per_read(Some(timeout));
    config.build().into()
}

/// Those in `SSL_CERT_FILE` and `SSL_CERT_DIR`, or else the system's. A bare container has none, and gets Mozilla's.
fn trusted_roots() -> Result<RootCerts> {
    let found = rustls_native_certs::load_native_certs();
    match (&found.certs[..], found.errors.first()) {
        ([], Some(error)) => {
            Err(Error::invalid(format!("cannot read the certificates to trust; see SSL_CERT_FILE: {error}")))
        }
        ([], None) => Ok(RootCerts::WebPki),
        (roots, _) => Ok(roots.iter().map(|root| Certificate::from_der(root).to_owned()).into()),
    }
}

fn bearer(token: &str) -> Result<HeaderValue> {
    let value = HeaderValue::from_str(&format!("Bearer {token}")).ok().filter(|_| token.is_ascii());
    let mut value = value.ok_or_else(|| Error::invalid("the Hugging Face token has characters that no token has"))?;
    value.set_sensitive(true);
    Ok(value)
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

fn is_web_address(url: &Uri) -> bool {
    matches!(url.scheme_str(), Some("http" | "https")) && url.host().is_some()
}

fn same_origin(a: &Uri, b: &Uri) -> bool {
    let origin = |url: &Uri| {
        let is_secure = url.scheme_str() == Some("https");
        (is_secure, url.host().map(str::to_ascii_lowercase), url.port_u16().unwrap_or(if is_secure { 443 } else { 80 }))
    };
    origin(a) == origin(b)
}

/// The address that a `Location` in an answer from `base` stands for.
fn join(base: &Uri, location: &str) -> Result<Uri> {
    let (scheme, path) = (base.scheme_str().unwrap_or_default(), base.path());
    let origin = format!("{scheme}://{}", base.authority().map_or("", |authority| authority.as_str()));
    let url = match location.as_bytes() {
        [b'/', b'/', ..] => format!("{scheme}:{location}"),
        [b'/', ..] => format!("{origin}{location}"),
        [b'?', ..] => format!("{origin}{path}{location}"),
        _ if location.split(['/', '?']).next().is_some_and(|first| first.contains(':')) => location.into(),
        _ => format!("{origin}{}/{location}", path.rsplit_once('/').unwrap_or_default().0),
    };
    url.parse()
        .ok()
        .filter(is_web_address)
        .ok_or_else(|| failure(InvalidData, "the hub redirected to no valid address"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_same_scheme_host_and_port_are_the_hub() {
        let hub: Uri = "https://hub.invalid/a/b?c".parse().unwrap();
        for (location, expected, is_hub) in [
            ("/d?e=https://f", "https://hub.invalid/d?e=https://f", true),
            ("d", "https://hub.invalid/a/d", true),
            ("?d", "https://hub.invalid/a/b?d", true),
            ("https://HUB.invalid:443/d", "https://HUB.invalid:443/d", true),
            ("//cdn.hub.invalid/d", "https://cdn.hub.invalid/d", false),
            ("https://hub.invalid:444/d", "https://hub.invalid:444/d", false),
            ("http://hub.invalid:443/d", "http://hub.invalid:443/d", false),
            ("https://hub.invalid@other.invalid/d", "https://hub.invalid@other.invalid/d", false),
        ] {
            let url = join(&hub, location).unwrap();
            assert_eq!((&*url.to_string(), same_origin(&url, &hub)), (expected, is_hub));
        }
        assert!(join(&hub, "ftp://hub.invalid/d").is_err());
    }
}
