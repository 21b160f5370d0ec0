//! An HTTP client that reads only when the test does.

use std::net::SocketAddr;

use axum::body::{Body, BodyDataStream};
use axum::http::{HeaderMap, Request};
use futures_util::StreamExt;
use hyper_util::rt::TokioIo;
use serde_json::Value;
use tokio::net::TcpStream;
use tokio::task::JoinSet;

use super::with_timeout;

/// A request on its way. Dropping it hangs up.
pub struct Pending(JoinSet<Reply>);

/// A reply whose head has arrived. Dropping it hangs up.
pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub last_event_id: String,
    body: BodyDataStream,
    unread: Vec<u8>,
}

impl Pending {
    pub fn send(
        address: SocketAddr,
        method: &str,
        path: &str,
        headers: &[(&str, &str)],
        body: impl Into<Body>,
    ) -> Self {
        let mut request = Request::builder().method(method).uri(path).header("host", "localhost");
        for (name, value) in headers {
            request = request.header(*name, *value);
        }
        let request = request.body(body.into()).unwrap();
        let mut task = JoinSet::new();
        task.spawn(async move {
            let socket = TokioIo::new(TcpStream::connect(address).await.unwrap());
            let (mut sender, connection) =
                hyper::client::conn::http1::handshake(socket).await.unwrap();
            tokio::spawn(connection);
            let (head, body) = sender.send_request(request).await.unwrap().into_parts();
            let body = Body::new(body).into_data_stream();
            let (status, last_event_id) = (head.status.as_u16(), String::new());
            Reply { status, headers: head.headers, last_event_id, body, unread: Vec::new() }
        });
        Self(task)
    }

    pub async fn reply(mut self) -> Reply {
        with_timeout(self.0.join_next()).await.unwrap().unwrap()
    }

    pub async fn json(self) -> Value {
        let reply = self.reply().await;
        assert_eq!(reply.status, 200);
        reply.json().await
    }

    /// Requires a refusal in OpenAI's shape, and gives its `error` object.
    pub async fn error(self, status: u16) -> Value {
        let reply = self.reply().await;
        let (actual, says_when) = (reply.status, reply.headers.contains_key("retry-after"));
        let error = reply.json().await["error"].take();
        assert_eq!((actual, says_when), (status, status == 503), "{error}");
        assert!(error.as_object().unwrap().keys().eq(["code", "message", "param", "type"]));
        error
    }
}

impl Reply {
    pub async fn json(mut self) -> Value {
        assert_eq!(self.headers["content-type"], "application/json");
        while self.read_more().await {}
        serde_json::from_slice(&self.unread).unwrap()
    }

    /// The next event, as it was sent.
    pub async fn raw_event(&mut self) -> Option<String> {
        loop {
            if let Some(end) = self.unread.windows(2).position(|pair| pair == b"\n\n") {
                let event = self.unread.drain(..end + 2).take(end).collect();
                return Some(String::from_utf8(event).unwrap());
            }
            if !self.read_more().await {
                return None;
            }
        }
    }

    /// The next event's data, with `[DONE]` as a string.
    pub async fn event(&mut self) -> Option<Value> {
        let event = self.raw_event().await?;
        let field = |name| event.lines().find_map(|line| line.strip_prefix(name));
        if let Some(id) = field("id: ") {
            self.last_event_id = id.into();
        }
        let data = field("data: ").unwrap();
        Some(if data == "[DONE]" { data.into() } else { serde_json::from_str(data).unwrap() })
    }

    pub async fn events(mut self) -> Vec<Value> {
        let mut events = Vec::new();
        while let Some(event) = self.event().await {
            events.push(event);
        }
        events
    }

    /// The next text of a chat.
    pub async fn text(&mut self) -> String {
        let past_keep_alives = async {
            loop {
                match content(&self.event().await.expect("more text")) {
                    "" => {}
                    text => return text.into(),
                }
            }
        };
        with_timeout(past_keep_alives).await
    }

    /// All remaining text of a chat, which must end well.
    pub async fn rest(self) -> String {
        let events = self.events().await;
        assert_eq!(events.last().unwrap(), "[DONE]");
        events.iter().map(content).collect()
    }

    async fn read_more(&mut self) -> bool {
        let bytes = with_timeout(self.body.next()).await;
        bytes.map(|bytes| self.unread.extend(bytes.unwrap())).is_some()
    }
}

fn content(chunk: &Value) -> &str {
    chunk["choices"][0]["delta"]["content"].as_str().unwrap_or_default()
}
