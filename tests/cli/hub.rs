//! Models by name, from a mock of the Hugging Face hub on 127.0.0.1.

use std::{
    fs,
    io::{BufRead, BufReader, Write},
    net::{TcpListener, TcpStream},
    process::Command,
    thread,
};

use crate::{BUILT_IN, Folder, assert_exit};

/// `owner/whole` is the built-in model, `owner/sharded` the same behind an index, and `owner/private`
/// the same for the token "secret".
fn answer(path: &str, headers: &str) -> Result<Vec<u8>, u16> {
    let (name, file) = path.trim_start_matches("/owner/").split_once("/resolve/main/").ok_or(404u16)?;
    let read = |file| fs::read(format!("{BUILT_IN}/{file}")).map_err(|_| 404u16);
    match (name, file) {
        ("private", _) if !headers.contains("Bearer secret") => Err(401),
        ("sharded", "model.safetensors") => Err(404),
        ("sharded", "part.safetensors") => read("model.safetensors"),
        ("sharded", "model.safetensors.index.json") => {
            let weights = read("model.safetensors")?;
            let tensors = safetensors::SafeTensors::deserialize(&weights).unwrap();
            let map: serde_json::Map<_, _> =
                tensors.names().into_iter().map(|name| (name.into(), "part.safetensors".into())).collect();
            Ok(serde_json::json!({"weight_map": map}).to_string().into())
        }
        ("softmax", "config.json") => Ok(br#"{"model_type": "llama"}"#.into()),
        ("whole" | "sharded" | "private", file) => read(file),
        _ => Err(404),
    }
}

fn serve(mut stream: TcpStream) {
    let lines = BufReader::new(&stream).lines().map_while(Result::ok);
    let request = lines.take_while(|line| !line.is_empty()).collect::<Vec<_>>().join("\n");
    let path = request.split(' ').nth(1).unwrap_or_default();
    let (status, body) = answer(path, &request).map_or_else(|status| (status, Vec::new()), |body| (206, body));
    let (size, tag) = (body.len(), path.replace('/', "-"));
    let sent = if request.contains("bytes=0-0") { size.min(1) } else { size };
    let head = format!(
        "HTTP/1.1 {status} X\r\nconnection: close\r\nx-repo-commit: 0123\r\netag: \"{tag}\"\r\n\
         content-range: bytes 0-{}/{size}\r\ncontent-length: {sent}\r\n\r\n",
        sent.saturating_sub(1)
    );
    stream.write_all(&[head.as_bytes(), &body[..sent]].concat()).ok();
}

struct Hub {
    folder: Folder,
    endpoint: String,
}

impl Hub {
    fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (folder, endpoint) = (Folder::new(), format!("http://{}", listener.local_addr().unwrap()));
        thread::spawn(move || listener.incoming().flatten().for_each(serve));
        fs::write(folder.path("a.txt"), "Amen.").unwrap();
        Self { folder, endpoint }
    }

    fn score(&self, name: &str) -> Command {
        let mut command = self.folder.command(&[], &format!("score {name} a.txt"));
        command.env_remove("HF_HUB_OFFLINE").env_remove("HF_HUB_CACHE").env_remove("HF_TOKEN");
        command.env("HF_HOME", "home").env("HF_ENDPOINT", &self.endpoint).env("NO_PROXY", "*");
        command
    }

    #[track_caller]
    fn assert_scores(&self, command: &mut Command) {
        let output = command.output().unwrap();
        assert_eq!(output.stdout, self.folder.succeeds("score a.txt").as_bytes(), "{output:?}");
    }
}

#[test]
fn a_name_is_downloaded_once_and_then_works_offline() {
    let hub = Hub::start();
    for name in ["owner/whole", "owner/sharded"] {
        let offline = || {
            let mut command = hub.score(name);
            command.env("HF_HUB_OFFLINE", "1");
            command
        };
        assert_exit(offline(), 1, &[name, "HF_HUB_OFFLINE"]);
        hub.assert_scores(&mut hub.score(name));
        hub.assert_scores(&mut offline());
    }
}

#[test]
fn a_name_that_cannot_be_used_says_why() {
    let hub = Hub::start();
    assert_exit(hub.score("owner/absent"), 1, &["owner/absent", "no such folder"]);
    assert_exit(hub.score("owner/softmax"), 1, &["llama"]);
    assert_exit(hub.score("owner/private"), 1, &["HF_TOKEN"]);
    hub.assert_scores(hub.score("owner/private").env("HF_TOKEN", "secret"));
}
