//! An engine of another maker. It answers greetings by itself, and streams what the test tells it.

use std::convert::Infallible;
use std::net::SocketAddr;

use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::{Method, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::{Json, Router};
use futures_util::StreamExt;
use ringkeeper_core::spec::Engine as Kind;
use serde_json::{Value, json};
use tokio::sync::{mpsc, oneshot, watch};
use tokio_stream::wrappers::ReceiverStream;

use super::harness::MODEL;
use super::stand_in_model::{Model, PROMPT_TOKENS, chunk, given_ids, id_of, tokens_of};
use super::with_timeout;

pub struct HttpEngine {
    pub address: SocketAddr,
    pub controls: Controls,
    calls: mpsc::Receiver<Call>,
}

type PromptFilter = fn(&str) -> bool;

#[derive(Clone, Default)]
pub struct Controls {
    pub fails_probes: watch::Sender<bool>,
    pub probes: watch::Sender<usize>,
    /// How many test questions it has been asked, and which it answers with garbage.
    pub questions: watch::Sender<usize>,
    pub repeats_on: watch::Sender<Option<PromptFilter>>,
    /// While it is set, test questions wait for a place.
    pub is_full: watch::Sender<bool>,
    /// While it is set, the metrics move as in a prefill.
    pub is_prefilling: watch::Sender<bool>,
    /// While it is set, the metrics do not come.
    pub withholds_metrics: watch::Sender<bool>,
    pub readings: watch::Sender<usize>,
    /// How many bodies are on their way to it, and the most that ever were.
    pub uploads: watch::Sender<(usize, usize)>,
}

/// One request. Dropping it ends the stream with no word.
pub struct Call {
    pub request: Value,
    /// The request's text, its path and its headers.
    pub raw: String,
    kind: Kind,
    tokens: u32,
    reply: Option<(oneshot::Sender<Response>, mpsc::Receiver<String>)>,
    events: mpsc::Sender<String>,
}

impl HttpEngine {
    pub fn serve(kind: Kind, model: Model) -> Self {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        let address = listener.local_addr().unwrap();
        let ((sender, calls), controls) = (mpsc::channel(1), Controls::default());
        let router =
            Router::new().fallback(handle).with_state((kind, model, sender, controls.clone()));
        let listener = tokio::net::TcpListener::from_std(listener).unwrap();
        tokio::spawn(axum::serve(listener, router).into_future());
        Self { address, controls, calls }
    }

    pub async fn call(&mut self) -> Call {
        with_timeout(self.calls.recv()).await.unwrap()
    }

    pub fn has_no_call(&self) -> bool {
        self.calls.is_empty()
    }
}

async fn handle(
    State((kind, model, calls, controls)): State<(Kind, Model, mpsc::Sender<Call>, Controls)>,
    request: Request,
) -> Response {
    let (head, body) = request.into_parts();
    let is_upload = head.method == Method::POST;
    controls.uploads.send_modify(|(now, most)| {
        *now += usize::from(is_upload);
        *most = (*most).max(*now);
    });
    let body = axum::body::to_bytes(body, usize::MAX).await.unwrap();
    controls.uploads.send_modify(|(now, _)| *now -= usize::from(is_upload));
    let request: Value = serde_json::from_slice(&body).unwrap_or_default();
    if let Some(prompt) = request["prompt"].as_str()
        && (request["temperature"] == 0 && request["max_tokens"] == 16)
    {
        let _ = controls.is_full.subscribe().wait_for(|is_full| !is_full).await;
        controls.questions.send_modify(|count| *count += 1);
        if controls.repeats_on.borrow().is_some_and(|repeats| repeats(prompt)) {
            let token = |count| chunk(kind, &request, json!({"text": "!"}), "!", 5, count);
            return (1..=16).map(token).collect::<String>().into_response();
        }
    }
    if let Some(stream) = model.answer_trial(kind, &request) {
        return stream.into_response();
    }
    match head.uri.path() {
        "/tokenize" if request["add_special_tokens"] == false => {
            Json(json!({"tokens": [id_of(request["prompt"].as_str().unwrap())]})).into_response()
        }
        "/detokenize" => {
            let field = if kind == Kind::Vllm { "prompt" } else { "text" };
            Json(json!({field: tokens_of(&request["tokens"]).concat()})).into_response()
        }
        "/metrics" if *controls.withholds_metrics.borrow() => {
            controls.readings.send_modify(|count| *count += 1);
            StatusCode::SERVICE_UNAVAILABLE.into_response()
        }
        "/v1/models" => Json(json!({"data": [{"id": MODEL}, {"id": "lora"}]})).into_response(),
        "/slots" => StatusCode::NOT_IMPLEMENTED.into_response(),
        "/metrics" => metrics(kind, &controls).into_response(),
        "/v1/completions" if request["prompt"] == "1 2" => {
            controls.probes.send_modify(|count| *count += 1);
            match *controls.fails_probes.borrow() {
                true => StatusCode::INTERNAL_SERVER_ERROR.into_response(),
                false => Json(json!({"choices": [{"finish_reason": "length"}]})).into_response(),
            }
        }
        _ => {
            let raw = format!("{} {:?} {}", head.uri, head.headers, String::from_utf8_lossy(&body));
            let ((reply, response), (events, unsent)) = (oneshot::channel(), mpsc::channel(1));
            let call = Call { request, raw, kind, tokens: 0, reply: Some((reply, unsent)), events };
            let _ = calls.send(call).await;
            response.await.unwrap_or_else(|_| StatusCode::SERVICE_UNAVAILABLE.into_response())
        }
    }
}

fn metrics(kind: Kind, controls: &Controls) -> String {
    controls.readings.send_modify(|count| *count += 1);
    let work = if *controls.is_prefilling.borrow() { *controls.readings.borrow() } else { 0 };
    let noise = format!("process_cpu_seconds_total {}\n", *controls.readings.borrow());
    match kind {
        Kind::Vllm => {
            format!("vllm:generation_tokens_total 7\nvllm:kv_cache_usage_perc 0.{work}\n{noise}")
        }
        Kind::Sglang => format!("sglang:realtime_tokens_total{{mode=\"prefill\"}} {work}\n{noise}"),
        _ if work == 0 && *controls.readings.borrow() > 1 => "[]".into(),
        _ => format!(r#"[{{"iter": {work}}}]"#),
    }
}

impl Call {
    /// The last message, which in a continuation is the answer so far.
    pub fn last_message(&self) -> &Value {
        self.request["messages"].as_array().unwrap().last().unwrap()
    }

    /// The tokens of the answer so far, in a continuation by ids.
    pub fn given_tokens(&self) -> Vec<String> {
        let chat = self.request.pointer("/kv_transfer_params/prompt_token_ids");
        tokens_of(chat.unwrap_or(&self.request["prompt"])).split_off(PROMPT_TOKENS)
    }

    /// Sends a token for each text.
    pub async fn say(&mut self, texts: &[&str]) {
        for text in texts {
            match self.request.get("prompt") {
                Some(_) => self.token(json!({"text": text})).await,
                None => self.delta(json!({"content": text})).await,
            }
        }
    }

    pub async fn delta(&mut self, delta: Value) {
        self.token(json!({"delta": delta})).await;
    }

    pub async fn token(&mut self, choice: Value) {
        let places = ["/text", "/delta/content", "/delta/reasoning", "/delta/reasoning_content"];
        let token = places.iter().find_map(|place| choice.pointer(place)?.as_str());
        self.token_shown_as(token.unwrap_or_default(), choice.clone()).await;
    }

    /// Sends a token of which the engine's parsers have made `choice`. A prompt of text is ten
    /// tokens, and one more for each that the request lacks of a hundred.
    pub async fn token_shown_as(&mut self, token: &str, choice: Value) {
        self.tokens += 1;
        let given = 100_u64.saturating_sub(self.request["max_tokens"].as_u64().unwrap_or(100));
        let by_text = if self.request["return_token_ids"] == true { 0 } else { given as usize };
        let prompt = given_ids(&self.request).unwrap_or(PROMPT_TOKENS + by_text);
        self.send(&chunk(self.kind, &self.request, choice, token, prompt, self.tokens)).await;
    }

    pub async fn finish(mut self, reason: &str) {
        let chunk = json!({"choices": [{"delta": {}, "finish_reason": reason}]});
        self.send(&format!("data: {chunk}\n\ndata: [DONE]\n\n")).await;
    }

    /// Ends as this kind of engine does when a worker is killed.
    pub async fn die(mut self) {
        match self.kind {
            Kind::Vllm => {
                let error = r#"{"error": {"message": "EngineCore died", "code": 500}}"#;
                self.send(&format!("data: {error}\n\ndata: [DONE]\n\n")).await;
            }
            Kind::Sglang => self.finish("abort").await,
            _ => self.send(r#"data: {"choices": [{"delta": {"content": "to"#).await,
        }
    }

    pub fn answer(mut self, status: u16, body: Value) {
        let response = (StatusCode::from_u16(status).unwrap(), Json(body)).into_response();
        let _ = self.reply.take().unwrap().0.send(response);
    }

    pub fn is_cancelled(&self) -> bool {
        self.events.is_closed()
    }

    pub async fn cancelled(&mut self) {
        self.send(": ping\n\n").await;
        with_timeout(self.events.closed()).await;
    }

    pub async fn send(&mut self, text: &str) {
        if let Some((reply, unsent)) = self.reply.take() {
            let body = Body::from_stream(ReceiverStream::new(unsent).map(Ok::<_, Infallible>));
            let _ = reply.send(body.into_response());
        }
        let _ = with_timeout(self.events.send(text.into())).await;
    }
}
