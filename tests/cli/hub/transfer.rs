//! Downloads that are refused for a while, break off, stall or meet each other.

use std::{
    fs,
    process::Stdio,
    sync::{
        Arc, Barrier,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use super::{Commit, Hub, Reply, WEIGHTS, mock::sha256};
use crate::assert_exit;

#[test]
fn a_busy_hub_is_asked_again() {
    let hub = Hub::altered(|request, reply| match request.repeats {
        _ if !request.path.ends_with(WEIGHTS) => reply,
        0 => Reply::status(429).with("ratelimit", "\"resolvers\";r=0;t=0").with("retry-after", 9999),
        1 => Reply::status(503).with("retry-after", 0),
        2 if request.method == "GET" => Reply::status(500),
        _ => reply,
    });
    hub.assert_scores(hub.score("owner/name"));
    assert_eq!(hub.server.downloads(WEIGHTS), [0; 4]);
}

#[test]
fn retries_come_to_an_end() {
    for (wait, requests, words) in [(0, 6, "503"), (9999, 1, "wait 9999 s")] {
        let hub = Hub::altered(move |_, _| Reply::status(503).with("retry-after", wait));
        assert_exit(hub.score("owner/name"), 1, &[words]);
        assert_eq!(hub.server.requests().len(), requests);
    }
    let silent = Hub::altered(|_, _| Reply { stalls: true, ..Reply::default() });
    assert_exit(silent.score_with(&[("HF_HUB_ETAG_TIMEOUT", "0.2")]), 1, &["cannot be reached", "timeout"]);
}

#[test]
fn a_download_resumes_where_it_broke_off_or_stalled() {
    let hub = Hub::altered(|request, reply| match request.repeats {
        repeats @ 0..2 if request.is("GET", WEIGHTS) => Reply { cut_at: Some(1000), stalls: repeats == 1, ..reply },
        _ => reply,
    });
    hub.assert_scores(hub.score_with(&[("HF_HUB_DOWNLOAD_TIMEOUT", "3"), ("HF_HUB_ETAG_TIMEOUT", "1e30")]));
    assert_eq!(hub.server.downloads(WEIGHTS)[..3], [0, 1000, 2000]);
}

#[test]
fn a_range_that_is_ignored_or_mistaken_starts_the_file_again() {
    // No checksum covers a config.
    let config = Commit::of_built_in().files["config.json"].clone();
    for (status, starts) in [(200, &[0, 10][..]), (206, &[0, 10, 0]), (416, &[0, 10, 0])] {
        let whole = config.clone();
        let hub = Hub::altered(move |request, reply| match request.repeats {
            0 if request.is("GET", "/config.json") => Reply { cut_at: Some(10), ..reply },
            _ if request.range_start().is_none() => reply,
            _ => Reply { status, body: whole.clone(), ..reply }.with("content-range", "bytes 0-1/2"),
        });
        hub.assert_scores(hub.score("owner/name"));
        assert_eq!(fs::read(hub.snapshot("config.json")).unwrap(), config);
        assert_eq!(hub.server.downloads("/config.json"), starts);
    }
}

#[test]
fn what_an_earlier_run_left_is_used_only_if_it_is_right() {
    let weights = &Commit::of_built_in().files[WEIGHTS];
    let too_long = [weights, &b"x"[..]].concat();
    for (left, starts) in [(&weights[..500], &[500][..]), (&[7; 500], &[500, 0]), (weights, &[]), (&too_long, &[0])] {
        let hub = Hub::of(Commit::of_built_in());
        fs::create_dir_all(hub.cached("blobs")).unwrap();
        fs::write(hub.cached(&format!("blobs/{}.incomplete", sha256(weights))), left).unwrap();
        hub.assert_scores(hub.score("owner/name"));
        assert_eq!(hub.server.downloads(WEIGHTS), starts);
    }
}

#[test]
fn a_damaged_file_does_not_enter_the_cache() {
    let is_mended = AtomicBool::new(false);
    let hub = Hub::altered(move |request, mut reply| {
        if request.is("GET", WEIGHTS) && !is_mended.swap(true, Relaxed) {
            reply.body[100_000] ^= 1;
        }
        reply
    });
    assert_exit(hub.score("owner/name"), 1, &[WEIGHTS, "damaged"]);
    assert!(!hub.snapshot(WEIGHTS).exists());
    hub.assert_scores(hub.score("owner/name"));
}

#[test]
fn two_first_downloads_at_once_fetch_the_weights_once() {
    // Each program asks about the weights twice, and the second time just before it downloads them.
    let both = Arc::new(Barrier::new(2));
    let hub = Hub::altered(move |request, reply| {
        if request.is("HEAD", WEIGHTS) {
            both.wait();
        }
        reply
    });
    let start = |_| hub.score("owner/name").stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    for output in [0, 1].map(start).map(|child| child.wait_with_output().unwrap()) {
        assert_eq!(output.stdout, hub.folder.succeeds("score a.txt").as_bytes(), "{output:?}");
    }
    assert_eq!(hub.server.downloads(WEIGHTS), [0]);
}
