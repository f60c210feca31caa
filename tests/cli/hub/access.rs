//! Tokens, certificates, settings and refusals.

use std::fs;

use rustls::{ServerConfig, pki_types::PrivateKeyDer};

use super::{Commit, Hub, Reply, Server, WEIGHTS};
use crate::assert_exit;

#[test]
fn the_token_goes_to_the_hub_alone() {
    let commit = Commit::of_built_in();
    let storage = Server::start(move |request| commit.answer(request));
    let elsewhere = storage.url.clone();
    let hub = Hub::altered(move |request, reply| match request.path.strip_prefix("/old/name") {
        _ if request.header("authorization") != Some("Bearer secret") => Reply::status(401),
        Some(rest) => Reply::status(307).with("location", format!("/owner/name{rest}")),
        None if reply.status != 200 => reply,
        None => {
            Reply { status: 302, body: Vec::new(), ..reply }.with("location", format!("{elsewhere}{}", request.path))
        }
    });
    let mut command = hub.score("old/name");
    command.env("HF_TOKEN", "secret");
    hub.assert_scores(command);
    assert_eq!(storage.downloads(WEIGHTS), [0]);
    assert!(storage.requests().iter().all(|request| request.header("authorization").is_none()));
}

#[test]
fn the_token_is_found_as_huggingface_hub_finds_it() {
    let hub = Hub::altered(|_, _| Reply::status(401));
    fs::create_dir(hub.folder.path("home")).unwrap();
    fs::write(hub.folder.path("home/token"), "saved\n").unwrap();
    fs::write(hub.folder.path("other"), "\u{feff}other\r\n").unwrap();
    let user = hub.folder.0.path().to_str().unwrap();
    for (settings, expected) in [
        (&[][..], Some("Bearer saved")),
        (&[("HF_TOKEN", "")], Some("Bearer saved")),
        (&[("HF_TOKEN", " given\n"), ("HF_TOKEN_PATH", "other")], Some("Bearer given")),
        (&[("HF_TOKEN_PATH", "~/other"), ("HOME", user)], Some("Bearer other")),
        (&[("HF_TOKEN_PATH", "absent")], None),
        (&[("HF_TOKEN", "given"), ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "True")], None),
    ] {
        assert_exit(hub.score_with(settings), 1, &["no such model"]);
        assert_eq!(hub.server.requests().last().unwrap().header("authorization"), expected, "{settings:?}");
    }
    assert_exit(hub.score_with(&[("HF_TOKEN", "a\nb")]), 1, &["token has characters"]);
}

#[cfg(unix)]
#[test]
fn the_cache_is_where_the_variables_say() {
    let hub = Hub::of(Commit::of_built_in());
    let user = hub.folder.path("user");
    for (name, value, expected) in [
        ("HF_HOME", "~/a", "user/a/hub"),
        ("HF_HOME", "$HOME/b", "user/b/hub"),
        ("HF_HUB_CACHE", "${HOME}s/$UNSET_c", "users/$UNSET_c"),
        ("XDG_CACHE_HOME", "d", "d/huggingface/hub"),
        ("XDG_CACHE_HOME", "", "user/.cache/huggingface/hub"),
    ] {
        let mut command = hub.command("info owner/name --download");
        assert!(command.env_remove("HF_HOME").env("HOME", &user).env(name, value).output().unwrap().status.success());
        assert!(hub.folder.path(expected).join("models--owner--name/refs/main").is_file(), "{value}");
    }
}

#[test]
fn a_refusal_gives_its_true_cause() {
    let hub = Hub::altered(|request, reply| match request.path.split('/').nth(2).unwrap() {
        "gated" if request.header("authorization").is_some() => Reply::status(403).with("x-error-code", "GatedRepo"),
        "gated" => Reply::status(401).with("x-error-code", "GatedRepo"),
        "expired" => Reply::status(401).with("x-error-message", "Invalid credentials in Authorization header"),
        "disabled" => Reply::status(403).with("x-error-message", "Access to this resource is disabled."),
        "portal" => Reply::status(200),
        "loop" => Reply::status(302).with("location", &request.path),
        _ if request.path.contains("/v9/") => Reply::status(404).with("x-error-code", "RevisionNotFound"),
        _ => reply,
    });
    for (name, words) in [
        ("owner/absent", &["owner/absent", "no such folder", "HF_TOKEN"][..]),
        ("owner/gated", &["is gated", "HF_TOKEN"]),
        ("owner/expired", &["does not accept your token"]),
        ("owner/disabled", &["resource is disabled"]),
        ("owner/portal", &["not from a hub"]),
        ("owner/loop", &["redirected more than"]),
        ("owner/name@v9", &["owner/name@v9", "no such branch"]),
    ] {
        assert_exit(hub.score(name), 1, words);
    }
    let mut command = hub.score("owner/gated");
    command.env("HF_TOKEN", "secret");
    assert_exit(command, 1, &["is gated", "your token has no access"]);
    assert_exit(hub.score_with(&[("HF_ENDPOINT", "127.0.0.1")]), 1, &["HF_ENDPOINT"]);
    assert_exit(hub.score_with(&[("HF_HUB_ETAG_TIMEOUT", "soon")]), 1, &["HF_HUB_ETAG_TIMEOUT"]);
}

#[test]
fn names_from_the_hub_stay_inside_the_cache() {
    for (header, words) in [("x-repo-commit", "commit"), ("x-linked-etag", "ETag")] {
        let hub = Hub::altered(move |_, reply| reply.with(header, "../outside"));
        assert_exit(hub.score("owner/name"), 1, &[words]);
        assert!(!hub.cached("outside").exists());
    }
}

#[test]
#[allow(deprecated, reason = "rustls steers towards AWS-LC, which this project does not build")]
fn a_certificate_of_ones_own_is_trusted_once_it_is_named() {
    let own = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
    let key = PrivateKeyDer::Pkcs8(own.signing_key.serialize_der().into());
    let tls = ServerConfig::builder().with_no_client_auth().with_single_cert(vec![own.cert.der().clone()], key);
    let commit = Commit::of_built_in();
    let hub = Hub::new(Server::with_tls(Some(tls.unwrap()), move |request| commit.answer(request)));
    fs::write(hub.folder.path("own.pem"), own.cert.pem()).unwrap();

    assert_exit(hub.score("owner/name"), 1, &["not trusted", "SSL_CERT_FILE"]);
    assert_exit(hub.score_with(&[("SSL_CERT_FILE", "absent.pem")]), 1, &["absent.pem"]);
    assert!(hub.server.requests().is_empty());
    hub.assert_scores(hub.score_with(&[("SSL_CERT_FILE", "own.pem")]));
}
