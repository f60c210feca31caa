//! Models by name, from mocks of the Hugging Face hub on 127.0.0.1.

mod access;
mod files;
mod gguf;
mod info;
mod mock;
mod transfer;

use std::{env, fs, path::PathBuf, process::Command};

use self::mock::{Commit, Reply, Request, Server};
use crate::Folder;

const WEIGHTS: &str = "model.safetensors";

/// A server, and a user with an empty cache.
struct Hub {
    server: Server,
    folder: Folder,
}

impl Hub {
    fn new(server: Server) -> Self {
        let folder = Folder::new();
        fs::write(folder.path("a.txt"), "Amen.").unwrap();
        Self { server, folder }
    }

    fn of(commit: Commit) -> Self {
        Self::new(Server::start(move |request| commit.answer(request)))
    }

    /// Serves the built-in model. `alter` gets each request with its usual reply.
    fn altered(alter: impl Fn(&Request, Reply) -> Reply + Send + Sync + 'static) -> Self {
        let commit = Commit::of_built_in();
        Self::new(Server::start(move |request| alter(request, commit.answer(request))))
    }

    fn command(&self, arguments: &str) -> Command {
        let mut command = self.folder.command(&[], arguments);
        let is_setting = |name: &str| ["HF_", "HUGGING", "TRANSFORMERS_", "SSL_"].iter().any(|it| name.starts_with(it));
        for (name, _) in env::vars_os().filter(|(name, _)| is_setting(&name.to_string_lossy())) {
            command.env_remove(name);
        }
        command.env_remove("HF_HUB_OFFLINE").env("HF_HOME", "home").env("HF_ENDPOINT", &self.server.url);
        command.env("NO_PROXY", "*").env("no_proxy", "*");
        command
    }

    fn score(&self, name: &str) -> Command {
        self.command(&format!("score {name} a.txt"))
    }

    /// `owner/name`, with `settings` in the environment.
    fn score_with(&self, settings: &[(&str, &str)]) -> Command {
        let mut command = self.score("owner/name");
        command.envs(settings.iter().copied());
        command
    }

    #[track_caller]
    fn assert_scores(&self, mut command: Command) {
        let output = command.output().unwrap();
        assert_eq!(output.stdout, self.folder.succeeds("score a.txt").as_bytes(), "{output:?}");
    }

    /// This needs no tokenizer.
    #[track_caller]
    fn assert_runs_on_ids(&self) {
        self.folder.write_npy("ids.npy", "'|u1'", false, &[2], b"In");
        let output = self.command("run owner/name --input ids.npy").output().unwrap();
        assert!(output.status.success(), "{output:?}");
    }

    fn cached(&self, path: &str) -> PathBuf {
        self.folder.path("home/hub/models--owner--name").join(path)
    }

    /// In the commit that mocks have by default.
    fn snapshot(&self, file: &str) -> PathBuf {
        self.cached("snapshots").join(Commit::empty().id).join(file)
    }
}
