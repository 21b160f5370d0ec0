//! The HTTP routes, and how an answer travels to its client.

use std::convert::Infallible;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::{HeaderMap, Method, StatusCode};
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use futures_util::{StreamExt, stream};
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::timeout;

use crate::Gateway;
use crate::admission::Ticket;
use crate::answers::{self, Answer};
use crate::openai::{self, ApiError, Ask, Chunks, Dialect};

type Shared = State<Arc<Gateway>>;

pub fn router(gateway: Arc<Gateway>) -> Router {
    let complete_in = |dialect| post(move |gateway, request| complete(gateway, request, dialect));
    Router::new()
        .route("/v1/chat/completions", complete_in(Dialect::Chat))
        .route("/v1/completions", complete_in(Dialect::Text))
        .route("/v1/models", get(models))
        .route("/v1/models/{*name}", get(model))
        .method_not_allowed_fallback(wrong_method)
        .fallback(unknown_route)
        .with_state(gateway)
}

async fn complete(
    State(gateway): Shared,
    request: Request,
    dialect: Dialect,
) -> Result<Response, ApiError> {
    let (head, body) = request.into_parts();
    let mut ticket = gateway.admission.ticket()?;
    let ask = Ask::parse(
        dialect,
        &gateway.unless_closing(gateway.admission.read(body, &mut ticket)).await?,
    )?;
    let chunks = ask.stream.then(|| Chunks::new(dialect, ask.include_usage));
    let mut answer = answers::watch(&gateway, ask, idempotency_key(&head.headers)?)?;

    let Some(chunks) = chunks else {
        wait_for(&mut answer, Answer::has_ended).await?;
        return Ok(Json(openai::completion(dialect, &answer.borrow().transcript)).into_response());
    };
    // The status is sent late, so that a refusal can still be one. But keep-alives need it sent.
    wait_for(&mut answer, Answer::is_taken).await?;
    let first_token = wait_for(&mut answer, |answer| !answer.transcript.tokens().is_empty());
    timeout(gateway.limits.keep_alive, first_token).await.unwrap_or(Ok(()))?;
    let keep_alive = KeepAlive::new().interval(gateway.limits.keep_alive).text("keep-alive");
    let events = stream::unfold(Listener { answer, chunks, _ticket: ticket }, Listener::next);
    Ok(Sse::new(events.map(Ok::<_, Infallible>)).keep_alive(keep_alive).into_response())
}

/// Fails if the answer fails first.
async fn wait_for(
    answer: &mut watch::Receiver<Answer>,
    condition: fn(&Answer) -> bool,
) -> Result<(), ApiError> {
    let seen = answer.wait_for(|answer| answer.failure.is_some() || condition(answer)).await;
    seen.map_err(|_| ApiError::abandoned())?.failure.clone().map_or(Ok(()), Err)
}

/// A client that reads a stream, at its own pace.
struct Listener {
    answer: watch::Receiver<Answer>,
    chunks: Chunks,
    _ticket: Ticket,
}

impl Listener {
    async fn next(mut self) -> Option<(Event, Self)> {
        while !self.chunks.is_done() {
            let data = self.chunks.next(&self.answer.borrow_and_update());
            match data {
                Some(data) => return Some((Event::default().data(data), self)),
                None => self.answer.changed().await.ok()?,
            }
        }
        None
    }
}

fn idempotency_key(headers: &HeaderMap) -> Result<Option<&[u8]>, ApiError> {
    match headers.get("idempotency-key") {
        Some(key) if key.is_empty() => Err(ApiError::invalid(
            "The Idempotency-Key is empty. Give one or leave the header out.",
        )),
        key => Ok(key.map(|key| key.as_bytes())),
    }
}

async fn models(gateway: Shared) -> Result<Json<Value>, ApiError> {
    let Json(only) = model(gateway).await?;
    Ok(Json(json!({"object": "list", "data": [only]})))
}

/// There is one model, and it answers to any name.
async fn model(State(gateway): Shared) -> Result<Json<Value>, ApiError> {
    let (_ticket, hold) = (gateway.admission.ticket()?, gateway.limits.hold);
    let name = async {
        timeout(hold, gateway.upstream.model()).await.map_err(|_| ApiError::no_engine(hold))
    };
    Ok(Json(openai::model(&gateway.unless_closing(name).await?, gateway.started)))
}

async fn wrong_method(method: Method) -> ApiError {
    let message =
        format!("This route does not take {method}. The Allow header lists what it takes.");
    ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed", message)
}

async fn unknown_route() -> ApiError {
    let message = "No such route. There are /v1/chat/completions, /v1/completions and /v1/models; \
                   a client's base URL must end in /v1.";
    ApiError::new(StatusCode::NOT_FOUND, "unknown_url", message)
}
