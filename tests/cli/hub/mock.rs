//! An HTTP server on 127.0.0.1 that answers as a test tells it to, and a repository as the hub serves it.

use std::{
    collections::BTreeMap,
    fs,
    io::{BufRead, BufReader, Read, Write},
    net::TcpListener,
    sync::{Arc, Mutex},
    thread,
};

use ring::digest::{SHA256, digest};
use rustls::{ServerConfig, ServerConnection, StreamOwned};
use serde_json::json;

use crate::BUILT_IN;

#[derive(Clone, Debug)]
pub struct Request {
    pub method: String,
    pub path: String,
    headers: BTreeMap<String, String>,
    /// How many requests with this method and path came before.
    pub repeats: usize,
}

impl Request {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(String::as_str)
    }

    pub fn is(&self, method: &str, file: &str) -> bool {
        self.method == method && self.path.ends_with(file)
    }

    pub fn range_start(&self) -> Option<usize> {
        self.header("range")?.strip_prefix("bytes=")?.strip_suffix('-')?.parse().ok()
    }
}

#[derive(Default)]
pub struct Reply {
    /// With 0, nothing at all is sent.
    pub status: u16,
    pub headers: Vec<(&'static str, String)>,
    pub body: Vec<u8>,
    /// Sends no more of the body than this.
    pub cut_at: Option<usize>,
    /// Keeps the connection open afterwards, until the client leaves.
    pub stalls: bool,
}

impl Reply {
    pub fn status(status: u16) -> Self {
        Self { status, ..Self::default() }
    }

    pub fn with(mut self, name: &'static str, value: impl ToString) -> Self {
        self.headers.retain(|header| header.0 != name);
        self.headers.push((name, value.to_string()));
        self
    }

    pub fn bytes(request: &Request, bytes: &[u8]) -> Self {
        let Some(start) = request.range_start() else { return Self { body: bytes.into(), ..Self::status(200) } };
        let range = format!("bytes {start}-{}/{}", bytes.len() - 1, bytes.len());
        Self { body: bytes[start..].into(), ..Self::status(206) }.with("content-range", range)
    }
}

pub struct Server {
    pub url: String,
    log: Arc<Mutex<Vec<Request>>>,
}

impl Server {
    pub fn start(answer: impl Fn(&Request) -> Reply + Send + Sync + 'static) -> Self {
        Self::with_tls(None, answer)
    }

    pub fn with_tls(tls: Option<ServerConfig>, answer: impl Fn(&Request) -> Reply + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("{}://{}", if tls.is_some() { "https" } else { "http" }, listener.local_addr().unwrap());
        let server = Self { url, log: Arc::default() };
        let (log, answer, tls) = (server.log.clone(), Arc::new(answer), tls.map(Arc::new));
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let (log, answer, tls) = (log.clone(), answer.clone(), tls.clone());
                thread::spawn(move || match tls {
                    Some(tls) => serve(StreamOwned::new(ServerConnection::new(tls).unwrap(), stream), &log, &*answer),
                    None => serve(stream, &log, &*answer),
                });
            }
        });
        server
    }

    pub fn requests(&self) -> Vec<Request> {
        self.log.lock().unwrap().clone()
    }

    /// The byte that each download of `file` started at.
    pub fn downloads(&self, file: &str) -> Vec<usize> {
        self.requests().iter().filter(|it| it.is("GET", file)).map(|it| it.range_start().unwrap_or(0)).collect()
    }
}

fn serve(mut stream: impl Read + Write, log: &Mutex<Vec<Request>>, answer: &impl Fn(&Request) -> Reply) -> Option<()> {
    let mut lines = BufReader::new(&mut stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
    let [method, path, _] = lines.next()?.split(' ').map(String::from).collect::<Vec<_>>().try_into().ok()?;
    let headers =
        lines.filter_map(|line| line.split_once(": ").map(|(name, value)| (name.to_lowercase(), value.into())));
    let mut request = Request { method, path, headers: headers.collect(), repeats: 0 };
    {
        let mut log = log.lock().unwrap();
        request.repeats = log.iter().filter(|it| it.method == request.method && it.path == request.path).count();
        log.push(request.clone());
    }

    let Reply { status, headers, body, cut_at, stalls } = answer(&request);
    if status != 0 {
        let headers: String = headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
        let head =
            format!("HTTP/1.1 {status} X\r\nconnection: close\r\ncontent-length: {}\r\n{headers}\r\n", body.len());
        let sent = if request.method == "HEAD" { 0 } else { cut_at.unwrap_or(usize::MAX).min(body.len()) };
        stream.write_all(&[head.as_bytes(), &body[..sent]].concat()).and_then(|()| stream.flush()).ok()?;
    }
    stalls.then(|| stream.read(&mut [0]).ok()).map(drop)
}

pub fn sha256(bytes: &[u8]) -> String {
    digest(&SHA256, bytes).as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

/// The files of `owner/name` at one commit.
#[derive(Clone)]
pub struct Commit {
    pub id: String,
    pub files: BTreeMap<String, Vec<u8>>,
}

impl Commit {
    pub fn empty() -> Self {
        Self { id: "1".repeat(40), files: BTreeMap::new() }
    }

    pub fn of_built_in() -> Self {
        let files = ["config.json", "tokenizer.json", "model.safetensors"].into_iter();
        files.fold(Self::empty(), |commit, file| commit.with(file, fs::read(format!("{BUILT_IN}/{file}")).unwrap()))
    }

    pub fn with(mut self, file: &str, bytes: impl Into<Vec<u8>>) -> Self {
        self.files.insert(file.into(), bytes.into());
        self
    }

    /// Whatever the revision is.
    pub fn answer(&self, request: &Request) -> Reply {
        if request.path.starts_with("/api/models/owner/name/revision/") {
            let siblings: Vec<_> = self.files.keys().map(|file| json!({"rfilename": file})).collect();
            return Reply::bytes(request, json!({"sha": self.id, "siblings": siblings}).to_string().as_bytes());
        }
        let Some((_, file)) = request.path.strip_prefix("/owner/name/resolve/").and_then(|it| it.split_once('/'))
        else {
            return Reply::status(401).with("x-error-code", "RepoNotFound");
        };
        let reply = match self.files.get(&file.replace("%20", " ")) {
            None => Reply::status(404).with("x-error-code", "EntryNotFound"),
            Some(bytes) if file.ends_with(".json") => {
                Reply::bytes(request, bytes).with("etag", format!("W/\"{}\"", &sha256(bytes)[..40]))
            }
            Some(bytes) => Reply::bytes(request, bytes)
                .with("x-linked-etag", format!("\"{}\"", sha256(bytes)))
                .with("x-linked-size", bytes.len()),
        };
        reply.with("x-repo-commit", &self.id)
    }
}
