use std::collections::HashMap;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use ring::digest;
use tempfile::TempDir;

use super::*;
use crate::testing::tiny_config;

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
const SHARDS: [&str; 2] = ["a.safetensors", "b.safetensors"];

/// A hub that redirects large files to a second server, as the real one does.
struct StandIn {
    hub: Hub,
    state: Arc<Mutex<State>>,
    _cache: TempDir,
}

#[derive(Default)]
struct State {
    files: HashMap<String, Vec<u8>>,
    storage: String,
    requests: Vec<Request>,
    /// Hangs up after this many bytes of a large file.
    cut_after: Option<usize>,
    ignores_ranges: bool,
    damages: bool,
}

struct Request {
    method: String,
    path: String,
    offset: usize,
    has_token: bool,
}

impl StandIn {
    fn new() -> Self {
        let index = serde_json::json!({"weight_map": {"x": SHARDS[0], "y": SHARDS[1]}});
        let files = [
            ("config.json", tiny_config().to_string()),
            ("tokenizer.json", "{}".into()),
            (WEIGHTS_INDEX, index.to_string()),
            (SHARDS[0], (0..900).map(|n| n.to_string()).collect()),
            (SHARDS[1], "second".into()),
        ];
        let files = files.map(|(name, text)| (name.into(), text.into_bytes())).into();
        let state = Arc::new(Mutex::new(State { files, ..State::default() }));
        let [endpoint, storage] = [(); 2].map(|()| {
            let (listener, state) = (TcpListener::bind("127.0.0.1:0").unwrap(), state.clone());
            let url = format!("http://{}", listener.local_addr().unwrap());
            thread::spawn(move || listener.incoming().for_each(|c| answer(c.unwrap(), &state)));
            url
        });
        state.lock().unwrap().storage = storage;
        let cache = TempDir::new().unwrap();
        let token = Some("secret".into());
        let hub = Hub { endpoint, token, cache: cache.path().into(), offline: false };
        Self { hub, state, _cache: cache }
    }

    fn state(&self) -> std::sync::MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    fn fetch_and_compare(&self) {
        let folder = self.hub.fetch("org/model").unwrap();
        for (name, bytes) in &self.state().files {
            assert_eq!(&fs::read(folder.join(name)).unwrap(), bytes, "{name}");
        }
    }

    fn refusal(&self, id: &str) -> String {
        format!("{:#}", self.hub.fetch(id).unwrap_err())
    }

    /// The offset of each download of the first shard.
    fn downloads(&self) -> Vec<usize> {
        let (state, path) = (self.state(), format!("/storage/{}", SHARDS[0]));
        state.requests.iter().filter(|asked| asked.path == path).map(|asked| asked.offset).collect()
    }

    fn leave_partial(&self, bytes: &[u8]) {
        let name = format!("{}.incomplete", hex(&digest::SHA256, &self.state().files[SHARDS[0]]));
        let path = self.hub.cache.join("models--org--model/blobs").join(name);
        fs::write(in_existing_folder(&path).unwrap(), bytes).unwrap();
    }
}

fn hex(algorithm: &'static digest::Algorithm, bytes: &[u8]) -> String {
    digest::digest(algorithm, bytes).as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

fn answer(mut connection: TcpStream, state: &Mutex<State>) {
    let lines = BufReader::new(&connection).lines().map(Result::unwrap);
    let lines: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let header = |prefix| lines.iter().find_map(|line| line.strip_prefix(prefix));
    let words: Vec<_> = lines[0].split(' ').collect();
    let request = Request {
        method: words[0].into(),
        path: words[1].into(),
        offset: header("range: bytes=").map_or(0, |r| r.trim_end_matches('-').parse().unwrap()),
        has_token: header("authorization: ") == Some("Bearer secret"),
    };
    let mut state = state.lock().unwrap();
    let (status, headers, mut body) = respond(&request, &state);
    let length = body.len();
    if request.method == "HEAD" {
        body.clear();
    } else if request.path.starts_with("/storage") {
        body.truncate(state.cut_after.unwrap_or(length));
    }
    state.requests.push(request);
    let head = format!(
        "HTTP/1.1 {status} .\r\nconnection: close\r\ncontent-length: {length}\r\n{headers}"
    );
    connection.write_all(&[head.as_bytes(), b"\r\n", &body].concat()).unwrap();
}

fn respond(request: &Request, state: &State) -> (u16, String, Vec<u8>) {
    let name = request.path.rsplit('/').next().unwrap();
    let Some(file) = state.files.get(name) else { return (404, String::new(), vec![]) };
    let commit = format!("x-repo-commit: {COMMIT}\r\n");
    match request.path.split('/').collect::<Vec<_>>()[1..] {
        ["storage", _] if state.damages => (200, String::new(), vec![0; file.len()]),
        ["storage", _] if state.ignores_ranges => (200, String::new(), file.clone()),
        ["storage", _] => (206, String::new(), file[request.offset..].to_vec()),
        ["org", "model", ..] if SHARDS.contains(&name) => {
            let (size, checksum, storage) =
                (file.len(), hex(&digest::SHA256, file), &state.storage);
            let linked = format!("x-linked-size: {size}\r\nx-linked-etag: \"{checksum}\"\r\n");
            (302, format!("{commit}{linked}location: {storage}/storage/{name}\r\n"), vec![])
        }
        ["org", "model", ..] => (307, format!("location: /small/{name}\r\n"), vec![]),
        ["small", _] => {
            let blob = [format!("blob {}\0", file.len()).as_bytes(), file].concat();
            let checksum = hex(&digest::SHA1_FOR_LEGACY_USE_ONLY, &blob);
            (200, format!("{commit}etag: W/\"{checksum}\"\r\n"), file.clone())
        }
        ["org", "gated", ..] => (401, String::new(), vec![]),
        _ => (404, String::new(), vec![]),
    }
}

#[test]
fn a_sharded_model_is_fetched_once_and_the_token_stays_with_the_hub() {
    let hub = StandIn::new();
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| hub.fetch_and_compare());
        }
    });
    assert_eq!(hub.downloads(), [0]);
    for request in hub.state().requests.drain(..) {
        assert_eq!(request.has_token, !request.path.starts_with("/storage"), "{}", request.path);
    }
    hub.fetch_and_compare();
    assert!(hub.state().requests.is_empty());
}

#[test]
fn a_cut_download_goes_on_where_it_stopped() {
    let hub = StandIn::new();
    hub.state().cut_after = Some(1000);
    hub.fetch_and_compare();
    assert_eq!(hub.downloads(), [0, 1000, 2000]);
}

#[test]
fn a_server_without_ranges_is_read_from_the_start() {
    let hub = StandIn::new();
    hub.state().ignores_ranges = true;
    hub.leave_partial(b"0123");
    hub.fetch_and_compare();
    assert_eq!(hub.downloads(), [4]);
}

#[test]
fn a_damaged_leftover_is_fetched_again() {
    let hub = StandIn::new();
    hub.leave_partial(b"rubbish");
    hub.fetch_and_compare();
    assert_eq!(hub.downloads(), [7, 0]);
}

#[test]
fn a_damaged_download_never_enters_the_cache() {
    let hub = StandIn::new();
    hub.state().damages = true;
    assert!(hub.refusal("org/model").contains("does not match its checksum"));
    hub.state().damages = false;
    hub.fetch_and_compare();
}

#[test]
fn each_refusal_says_why_before_any_weights_are_fetched() {
    let mut hub = StandIn::new();
    assert!(hub.refusal("../a folder").contains("neither a folder nor a model id"));
    assert!(hub.refusal("org/missing").contains("nor such a model"));
    assert!(hub.refusal("org/gated").contains("set HF_TOKEN"));

    hub.state().files.insert("config.json".into(), br#"{"model_type": "gpt2"}"#.into());
    assert!(hub.refusal("org/model").contains("gpt2"));
    hub.hub.offline = true;
    assert!(hub.refusal("org/other").contains("unset HF_HUB_OFFLINE"));
    assert!(hub.downloads().is_empty());
}

#[test]
fn an_index_cannot_name_a_file_outside_the_model() {
    let hub = StandIn::new();
    hub.state().files.insert(WEIGHTS_INDEX.into(), br#"{"weight_map": {"x": "../x"}}"#.into());
    assert!(hub.refusal("org/model").contains("not a file name"));
}
