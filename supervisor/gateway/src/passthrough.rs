//! Hands the routes that we do not know to the engine, and its replies back, unread.

use std::io;
use std::sync::Arc;

use axum::body::{Body, Bytes};
use axum::extract::{Request, State};
use axum::http::request::Parts;
use axum::http::{HeaderMap, StatusCode};
use axum::response::Response;
use futures_util::{StreamExt, stream};
use ringkeeper_core::spec;
use tokio::time::{Instant, timeout, timeout_at};

use crate::Gateway;
use crate::admission::Ticket;
use crate::api::ApiError;
use crate::engine::{Engine, Work};

/// They concern one hop, or the gateway's keys.
const NOT_FORWARDED: [&str; 12] = [
    "authorization",
    "connection",
    "content-length",
    "expect",
    "host",
    "keep-alive",
    "proxy-authorization",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
    "x-api-key",
];

pub async fn forward(
    State(gateway): State<Arc<Gateway>>,
    request: Request,
) -> Result<Response, ApiError> {
    if gateway.engine == spec::Engine::Ringkeeper {
        return Err(unknown_route());
    }
    let (mut head, body) = request.into_parts();
    strip(&mut head.headers);
    let mut ticket = gateway.admission.ticket()?;
    let exchange = async {
        let body = gateway.admission.read(body, &mut ticket).await?.into();
        deliver(&gateway, &head, body).await
    };
    let (engine, work, mut reply) = gateway.unless_closing(exchange).await?;
    strip(reply.headers_mut());
    Ok(reply.map(|body| relay(body, Relay { gateway, engine, _held: (work, ticket) })))
}

/// A request that has had no reply is sent to the next engine, but only once: it may be the cause.
async fn deliver(
    gateway: &Gateway,
    head: &Parts,
    body: Bytes,
) -> Result<(Arc<Engine>, Work, Response), ApiError> {
    let (hold, silence) = (gateway.limits.mute_hold(), gateway.limits.silence);
    let mut cause = String::new();
    for _ in 0..2 {
        let no_engine = |_| ApiError::no_engine(hold);
        timeout(hold, gateway.quarantine.emptied()).await.map_err(no_engine)?;
        let engine = gateway.engine_within(hold).await?;
        let (http, work) = (engine.http().ok_or_else(unknown_route)?, engine.activity.passing());
        let sent = timeout(silence, http.forward(head, body.clone()));
        cause = match gateway.upstream.during(&engine, sent).await {
            Some(Ok(Ok(reply))) => return Ok((engine, work, reply)),
            Some(Ok(Err(setback))) => setback.to_string(),
            Some(Err(_)) => return Err(ApiError::silent(silence)),
            None => "it was restarted".into(),
        };
        // If it has died, the controller is about to say so.
        let noticed_by = Instant::now() + gateway.limits.status;
        let _ = timeout_at(noticed_by, gateway.upstream.withdrawn(&engine)).await;
    }
    let message = format!("The engine gave no reply, twice: {cause}");
    Err(ApiError::new(StatusCode::BAD_GATEWAY, "engine_failed", message))
}

struct Relay {
    gateway: Arc<Gateway>,
    engine: Arc<Engine>,
    _held: (Work, Ticket),
}

/// If the engine ends first, so does the connection, and the client can tell that it was cut.
fn relay(body: Body, relay: Relay) -> Body {
    let chunks = stream::try_unfold((body.into_data_stream(), relay), async |(mut body, relay)| {
        let next = timeout(relay.gateway.limits.silence, body.next());
        let next = relay.gateway.upstream.during(&relay.engine, next).await;
        let chunk = next.ok_or(io::ErrorKind::ConnectionAborted)??.transpose();
        relay.engine.activity.note_sign();
        io::Result::Ok(chunk.map_err(io::Error::other)?.map(|chunk| (chunk, (body, relay))))
    });
    Body::from_stream(chunks)
}

fn strip(headers: &mut HeaderMap) {
    NOT_FORWARDED.into_iter().for_each(|name| _ = headers.remove(name));
}

fn unknown_route() -> ApiError {
    let message = "No such route. There are /v1/chat/completions, /v1/completions, /v1/responses, \
                   /v1/messages and /v1/models; an OpenAI client's base URL must end in /v1.";
    ApiError::new(StatusCode::NOT_FOUND, "unknown_url", message)
}
