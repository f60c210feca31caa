//! Who may use the server.
//!
//! Without a key, a web page must not: a browser lets any page post to any address, and a page can read the answer if
//! its own name is made to resolve to this machine. The first shows in `Origin`, and the second in `Host`.

use std::net::{IpAddr, SocketAddr};

use hyper::{
    HeaderMap,
    header::{self, HeaderValue},
    http::uri::Authority,
};
use subtle::ConstantTimeEq;

use crate::{Error, Result, api::ApiError};

pub(crate) struct Access {
    key: Option<String>,
    /// Whether other machines may connect without a key.
    may_be_open: bool,
    origins: Vec<String>,
    hosts: Vec<String>,
    is_local: bool,
}

/// An origin as a browser sends it, or `*` for all.
pub(crate) fn parse_origin(text: &str) -> Result<String, String> {
    let origin = text.trim_end_matches('/').to_ascii_lowercase();
    let is_valid =
        origin.split_once("://").is_some_and(|(_, host)| host.parse::<Authority>().is_ok() && !host.contains('*'));
    if is_valid || origin == "*" {
        Ok(origin)
    } else {
        Err("an origin is a scheme and a host, as in http://localhost:3000".into())
    }
}

impl Access {
    /// Pages from `origins` may use the server. Without a key, it may be called by the names in `hosts`.
    pub fn new(key: Option<String>, may_be_open: bool, origins: Vec<String>, hosts: Vec<String>) -> Result<Self> {
        match &key {
            Some(key) if key.is_empty() => Err(Error::invalid("the API key is empty")),
            Some(key) if key.trim() != key || key.contains(char::is_control) => Err(Error::invalid(
                "the API key has a control character, or a space at one end, so no client could send it",
            )),
            Some(_) if may_be_open => Err(Error::invalid("there is an API key, and also --no-api-key")),
            None if !may_be_open && origins.iter().any(|origin| origin == "*") => {
                Err(Error::invalid("--allow-origin '*' lets every web page in, so it needs an API key or --no-api-key"))
            }
            _ => Ok(Self { key, may_be_open, origins, hosts, is_local: true }),
        }
    }

    pub(super) fn listen_on(&mut self, host: &str, addresses: &[SocketAddr]) -> Result<()> {
        self.is_local = addresses.iter().all(|address| address.ip().to_canonical().is_loopback());
        self.hosts.extend([host.into(), "localhost".into()]);
        self.hosts.extend(sysinfo::System::host_name().filter(|_| !self.is_local));
        if self.is_local || self.key.is_some() || self.may_be_open {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "--host {host} lets other machines in, so it needs a key: set LINATTN_API_KEY, or pass --no-api-key"
        )))
    }

    /// The request's origin, if pages from there may use the server.
    pub(super) fn allowed_origin<'a>(&self, headers: &'a HeaderMap) -> Option<&'a HeaderValue> {
        headers.get(header::ORIGIN).filter(|&origin| self.origins.iter().any(|own| own == "*" || origin == own))
    }

    pub(super) fn check(&self, headers: &HeaderMap, needs_key: bool) -> Result<(), ApiError> {
        let Some(key) = &self.key else { return self.check_page(headers) };
        let bearer = headers.get(header::AUTHORIZATION).and_then(|value| value.as_bytes().split_at_checked(7));
        let bearer = bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"bearer ")).map(|(_, key)| key);
        let mut given = bearer.into_iter().chain(headers.get("x-api-key").map(HeaderValue::as_bytes));
        if !needs_key || given.any(|given| key.as_bytes().ct_eq(given).into()) {
            return Ok(());
        }
        let message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY` or `x-api-key: KEY`";
        Err(ApiError::new(401, message).with_code("invalid_api_key"))
    }

    fn check_page(&self, headers: &HeaderMap) -> Result<(), ApiError> {
        if headers.contains_key(header::ORIGIN) && self.allowed_origin(headers).is_none() {
            return Err(ApiError::new(403, "a web page may use this server only if --allow-origin names its Origin"));
        }
        let is_own = |host: &HeaderValue| {
            let Ok(authority) = Authority::try_from(host.as_bytes()) else { return false };
            let name = authority.host().trim_matches(['[', ']']).trim_end_matches('.');
            // An address cannot be made to resolve elsewhere.
            let is_address = |ip: IpAddr| !self.is_local || ip.to_canonical().is_loopback() || ip.is_unspecified();
            name.parse().is_ok_and(is_address) || self.hosts.iter().any(|own| own.eq_ignore_ascii_case(name))
        };
        match headers.get_all(header::HOST).iter().all(is_own) {
            true => Ok(()),
            false => Err(ApiError::new(
                403,
                "the Host is not this server's; give the server a key, or name it in --allow-host",
            )),
        }
    }
}
