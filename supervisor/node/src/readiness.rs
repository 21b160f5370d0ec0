//! Tells when a rank of a role with `ready = "port"` or `ready = "http"` has become ready.

use std::net::SocketAddr;
use std::time::Duration;

use hyper::client::conn::http1;
use hyper::header::HOST;
use hyper::{Request, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::ports;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
/// The pause after a refusal. A server may log each request, and take minutes to load.
const RETRY_AFTER: Duration = Duration::from_millis(250);

/// Whether one rank has become ready. It stays so for as long as it lives.
#[derive(Default)]
pub(crate) struct Readiness {
    is_ready: bool,
    /// The request that is under way, if any is.
    request: JoinSet<bool>,
}

impl Readiness {
    pub fn is_ready(&self) -> bool {
        self.is_ready
    }

    /// Checks, without waiting, whether something listens on `port` and answers a GET of `path`, if
    /// there is one, with 200.
    pub fn poll(&mut self, port: Option<u32>, path: Option<&str>) {
        self.is_ready |= matches!(self.request.try_join_next(), Some(Ok(true)));
        if self.is_ready || !self.request.is_empty() {
            return;
        }
        match (port.and_then(ports::listener_on), path) {
            (None, _) => {}
            (Some(_), None) => self.is_ready = true,
            (Some(address), Some(path)) => _ = self.request.spawn(is_healthy(address, path.into())),
        }
    }
}

async fn is_healthy(address: SocketAddr, path: String) -> bool {
    let is_healthy =
        timeout(REQUEST_TIMEOUT, get(address, &path)).await == Ok(Some(StatusCode::OK));
    if !is_healthy {
        sleep(RETRY_AFTER).await;
    }
    is_healthy
}

async fn get(address: SocketAddr, path: &str) -> Option<StatusCode> {
    let stream = TcpStream::connect(address).await.ok()?;
    let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await.ok()?;
    tokio::spawn(connection);
    let request = Request::get(path).header(HOST, address.to_string()).body(String::new()).ok()?;
    Some(sender.send_request(request).await.ok()?.status())
}
