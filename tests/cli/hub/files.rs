//! Which files are fetched, from which commit, and how the cache holds them.

use std::{
    fs,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use super::{Commit, Hub, Reply, Server, WEIGHTS};
use crate::{
    assert_exit,
    common::files::{listing, named, write_model},
};

pub(super) const OFFLINE: &[(&str, &str)] = &[("HF_HUB_OFFLINE", "1")];

fn sharded() -> Commit {
    let (mut commit, shard) = (Commit::of_built_in(), "model.safetensors-00001-of-00001.safetensors");
    let weights = commit.files.remove(WEIGHTS).unwrap();
    let tensors = safetensors::SafeTensors::deserialize(&weights).unwrap();
    let map: serde_json::Map<_, _> = tensors.names().into_iter().map(|name| (name.into(), shard.into())).collect();
    commit.with("model.safetensors.index.json", serde_json::json!({"weight_map": map}).to_string()).with(shard, weights)
}

#[test]
fn a_name_is_downloaded_once_and_then_takes_one_request() {
    for hub in [Commit::of_built_in(), sharded()].map(Hub::of) {
        assert_exit(hub.score_with(OFFLINE), 1, &["owner/name", "HF_HUB_OFFLINE"]);
        assert!(hub.server.requests().is_empty());
        hub.assert_scores(hub.score("owner/name"));
        let requests = hub.server.requests().len();
        hub.assert_scores(hub.score_with(OFFLINE));
        assert_eq!(hub.server.requests().len(), requests);
        hub.assert_scores(hub.score("owner/name"));
        assert_eq!(hub.server.requests().len(), requests + 1);
    }
}

#[test]
fn a_name_follows_its_branch_and_a_commit_stays() {
    let old = Commit::of_built_in();
    let config = String::from_utf8(old.files["config.json"].clone()).unwrap().replace("1e-06", "0.5");
    let new = Commit { id: "2".repeat(40), ..old.clone() }.with("config.json", config);
    let (pinned, has_moved) = (format!("owner/name@{}", old.id), Arc::new(AtomicBool::new(false)));
    let is_new = has_moved.clone();
    let hub = Hub::new(Server::start(move |request| {
        if is_new.load(Relaxed) && !request.path.contains(&old.id) { &new } else { &old }.answer(request)
    }));
    hub.assert_scores(hub.score("owner/name"));
    // A pipe is not checked first, so the job stops at its bad line with one result.
    let job = "score owner/name --format jsonl --output out --resume";
    fs::write(hub.folder.path("a.jsonl"), "\"Amen.\"\n{broken").unwrap();
    let mut stopped = hub.command(&job.replace(" --format", " - --format"));
    stopped.stdin(fs::File::open(hub.folder.path("a.jsonl")).unwrap());
    assert_exit(stopped, 1, &["line 2"]);
    has_moved.store(true, Relaxed);
    fs::write(hub.folder.path("a.jsonl"), "\"Amen.\"\n\"Selah.\"").unwrap();
    assert_exit(hub.command(&job.replace(" --format", " a.jsonl --format")), 0, &["documents 2"]);
    assert_eq!(fs::read_to_string(hub.folder.path("out")).unwrap(), hub.folder.succeeds("score a.jsonl"));

    let updated = hub.score("owner/name").output().unwrap();
    assert!(updated.status.success(), "{updated:?}");
    assert_ne!(updated.stdout, hub.folder.succeeds("score a.txt").as_bytes());
    assert_eq!(hub.score_with(OFFLINE).output().unwrap().stdout, updated.stdout);
    hub.assert_scores(hub.score(&pinned));
    assert_eq!(hub.server.downloads(WEIGHTS), [0]);
}

#[test]
fn a_tokenizer_is_not_used_without_the_files_that_go_with_it() {
    let commit = Commit::of_built_in().with("tokenizer_config.json", "{}");
    let hub = Hub::new(Server::start(move |request| match request.is("GET", "tokenizer_config.json") {
        true => Reply::status(503).with("retry-after", 0),
        false => commit.answer(request),
    }));
    hub.assert_runs_on_ids();
    assert_exit(hub.score("owner/name"), 1, &["503"]);
    assert_exit(hub.score_with(OFFLINE), 1, &["HF_HUB_OFFLINE"]);
}

#[cfg(unix)]
#[test]
fn the_cache_has_the_layout_of_huggingface_hub() {
    let commit = Commit::of_built_in();
    let hub = Hub::of(commit.clone());
    hub.assert_scores(hub.score("owner/name"));
    let blob = format!("blobs/{}", super::mock::sha256(&commit.files[WEIGHTS]));
    assert_eq!(fs::read_to_string(hub.cached("refs/main")).unwrap(), commit.id);
    assert_eq!(fs::read_link(hub.snapshot(WEIGHTS)).unwrap().to_str().unwrap(), format!("../../{blob}"));
    assert!(hub.cached(&format!(".no_exist/{}/generation_config.json", commit.id)).is_file());
    assert_eq!(listing(&hub.cached("blobs")).len(), 3);

    fs::remove_file(hub.cached(&blob)).unwrap();
    hub.assert_scores(hub.score("owner/name"));
}

#[test]
fn the_small_files_come_with_the_weights_or_the_tokenizer() {
    let extras = ["generation_config.json", "tokenizer_config.json", "special_tokens_map.json", "README.md"];
    let commit = extras.iter().fold(Commit::of_built_in(), |commit, file| commit.with(file, "{}"));
    let hub = Hub::of(commit.with("chat_template.jinja", "{{ messages }}"));
    hub.assert_runs_on_ids();
    assert_eq!(listing(&hub.snapshot("")).join(" "), "config.json generation_config.json model.safetensors");
    // An empty tokenizer config changes the start token, and so the score.
    assert!(hub.score("owner/name").output().unwrap().status.success());
    assert_eq!(
        listing(&hub.snapshot("")).join(" "),
        "chat_template.jinja config.json generation_config.json model.safetensors special_tokens_map.json \
         tokenizer.json tokenizer_config.json"
    );
}

#[test]
fn a_cached_model_works_while_the_hub_is_down() {
    for status in [503, 401, 0] {
        let hub = Hub::altered(move |_, _| Reply::status(status));
        fs::create_dir_all(hub.snapshot("")).unwrap();
        fs::create_dir_all(hub.cached("refs")).unwrap();
        let commit = Commit::of_built_in();
        commit.files.iter().for_each(|(file, bytes)| fs::write(hub.snapshot(file), bytes).unwrap());
        fs::write(hub.cached("refs/main"), commit.id).unwrap();
        hub.assert_scores(hub.score("owner/name"));
        assert_eq!(hub.server.requests().len(), 1);
    }
}

#[test]
fn a_model_that_cannot_run_is_refused_before_its_weights() {
    for (file, text, cause) in [
        ("config.json", r#"{"model_type": "gpt2"}"#, "gpt2"),
        ("config.json", r#"{"model_type": "llama", "made_up": 1}"#, "made_up"),
        ("config.json", r#"{"model_type": "llama", "quantization_config": {"quant_method": "awq"}}"#, "awq"),
        ("adapter_config.json", r#"{"peft_type": "IA3"}"#, "IA3"),
    ] {
        let hub = Hub::of(Commit::of_built_in().with(file, text));
        assert_exit(hub.score("owner/name"), 1, &[cause]);
        assert!(hub.server.downloads(WEIGHTS).is_empty());
    }
    for missing in [WEIGHTS, "tokenizer.json", "config.json"] {
        let mut commit = Commit::of_built_in();
        commit.files.remove(missing);
        assert_exit(Hub::of(commit).score("owner/name"), 1, &[&format!("has no {missing}")]);
    }
}

#[test]
fn a_revision_picks_its_own_commit() {
    let (good, bad) = (Commit::of_built_in(), Commit { id: "2".repeat(40), ..Commit::empty() });
    let id = good.id.clone();
    let hub = Hub::new(Server::start(move |request| {
        let is_good = request.path.contains("/refs%2Fpr%2F1/") || request.path.contains(&good.id);
        if is_good { &good } else { &bad }.answer(request)
    }));
    assert_exit(hub.score("owner/name"), 1, &[WEIGHTS]);
    hub.assert_scores(hub.score("owner/name@refs/pr/1"));
    assert_eq!(fs::read_to_string(hub.cached("refs/refs/pr/1")).unwrap(), id);
    let requests = hub.server.requests().len();
    hub.assert_scores(hub.score(&format!("owner/name@{id}")));
    assert_eq!(hub.server.requests().len(), requests);
}

#[test]
fn all_files_are_of_one_commit_when_the_branch_moves() {
    let old = Commit::of_built_in();
    let new = Commit { id: "2".repeat(40), ..old.clone() }.with("tokenizer.json", "new").with(WEIGHTS, "new");
    let has_moved = AtomicBool::new(false);
    let hub = Hub::new(Server::start(move |request| {
        let is_new = has_moved.swap(true, Relaxed) && !request.path.contains(&old.id);
        if is_new { &new } else { &old }.answer(request)
    }));
    hub.assert_runs_on_ids();
    hub.assert_scores(hub.score(&format!("owner/name@{}", Commit::empty().id)));
}

#[test]
fn an_adapter_brings_its_base_and_its_tokenizer() {
    let (local, module) = (tempfile::tempdir().unwrap(), "base_model.model.model.layers.0.mlp.up_proj");
    let parts =
        [("A", [2, 96]), ("B", [256, 2])].map(|(part, shape)| named(&format!("{module}.lora_{part}.weight"), &shape));
    let config = r#"{"peft_type": "LORA", "base_model_name_or_path": "owner/base", "revision": "v2"}"#;
    write_model(local.path(), config, &parts, safetensors::Dtype::F32);
    let mut adapter = Commit::empty();
    for file in ["config.json", WEIGHTS] {
        let (old, new) = (local.path().join(file), format!("adapter_{file}"));
        adapter = adapter.with(&new, fs::read(&old).unwrap());
        fs::rename(old, local.path().join(new)).unwrap();
    }
    let base = Commit::of_built_in();
    let hub = Hub::new(Server::start(move |request| {
        let mut request = request.clone();
        let path = request.path.replace("owner/base/resolve/v2", "owner/name/resolve/main");
        if std::mem::replace(&mut request.path, path.clone()) == path { &adapter } else { &base }.answer(&request)
    }));
    let commands = [hub.score(local.path().to_str().unwrap()), hub.score("owner/name"), hub.score_with(OFFLINE)];
    let outputs = commands.map(|mut command| command.output().unwrap());
    assert!(outputs.iter().all(|output| output.status.success() && output.stdout == outputs[0].stdout), "{outputs:?}");
    assert_ne!(outputs[0].stdout, hub.folder.succeeds("score a.txt").as_bytes());
}
