//! What the dashboard serves. Every route is a GET, and none changes anything.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::extract::{Path, State};
use axum::http::{StatusCode, Uri, header};
use axum::response::{Html, IntoResponse};
use axum::routing::get;
use axum::{Json, Router, middleware};
use prometheus_client::encoding::prometheus_text;
use ringkeeper_client::Client;
use ringkeeper_proto::is_system_job;
use ringkeeper_proto::operator::{Incident, Status};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::Mutex;

use super::{auth, logs};
use crate::event_loop::Shared;
use crate::{metrics, wall_time};

/// However many browsers are open, the controller is asked for its status at most this often.
const STATUS_CACHE_TTL: Duration = Duration::from_millis(200);

const SCRIPT: &str = "text/javascript; charset=utf-8";
const FILES: [(&str, &str, &str); 11] = [
    ("main.js", SCRIPT, include_str!("page/main.js")),
    ("dom.js", SCRIPT, include_str!("page/dom.js")),
    ("api.js", SCRIPT, include_str!("page/api.js")),
    ("job.js", SCRIPT, include_str!("page/job.js")),
    ("ring.js", SCRIPT, include_str!("page/ring.js")),
    ("throughput.js", SCRIPT, include_str!("page/throughput.js")),
    ("incidents.js", SCRIPT, include_str!("page/incidents.js")),
    ("phases.js", SCRIPT, include_str!("page/phases.js")),
    ("logs.js", SCRIPT, include_str!("page/logs.js")),
    ("style.css", "text/css; charset=utf-8", include_str!("page/style.css")),
    ("icon.svg", "image/svg+xml", include_str!("page/icon.svg")),
];

pub(super) type HttpResult<T> = Result<T, (StatusCode, String)>;

/// The extractor by which a handler gets the shared state.
pub(super) type App = State<Arc<AppState>>;

/// The state that all routes share.
pub(super) struct AppState {
    pub shared: Arc<Shared>,
    pub address: SocketAddr,
    pub client: Client,
    last_status: Mutex<Option<(Instant, Result<Status, String>)>>,
    /// Held while past incidents are fetched, so that many browsers cause only one read.
    backfill_lock: Mutex<()>,
}

/// The answer to `/api/overview`, which the page polls.
#[derive(Serialize)]
struct Overview {
    now_ms: u64,
    /// When the status was taken, so that a rate is not thrown off by its age.
    status_ms: u64,
    status: Status,
    /// The useful and the total time of each run, by the run's number.
    times: BTreeMap<u64, Times>,
    /// The recent incidents, newest first, each with only its first line of evidence.
    incidents: Vec<Incident>,
}

#[derive(Serialize)]
struct Times {
    useful_ms: u128,
    watched_ms: u128,
}

pub(super) fn router(shared: Arc<Shared>, address: SocketAddr) -> Router {
    let (client, (last_status, backfill_lock)) = (Client::new(&shared.home), Default::default());
    let app = Arc::new(AppState { shared, address, client, last_status, backfill_lock });
    Router::new()
        .route("/", get(async || Html(include_str!("page/index.html"))))
        .route("/page/{file}", get(file))
        .route("/metrics", get(metrics))
        .route("/api/overview", get(overview))
        .route("/api/incidents/{id}", get(incident))
        .route("/api/logs", get(logs::page))
        .layer(middleware::from_fn_with_state(app.clone(), auth::authorize))
        .with_state(app)
}

pub(super) fn query<T: DeserializeOwned>(uri: &Uri) -> HttpResult<T> {
    let parsed = serde_urlencoded::from_str(uri.query().unwrap_or_default());
    parsed.map_err(|error| (StatusCode::BAD_REQUEST, error.to_string()))
}

async fn file(Path(name): Path<String>) -> Result<impl IntoResponse, StatusCode> {
    let (_, kind, text) = FILES.into_iter().find(|it| it.0 == name).ok_or(StatusCode::NOT_FOUND)?;
    Ok(([(header::CONTENT_TYPE, kind)], text))
}

async fn metrics(app: App) -> impl IntoResponse {
    let status = app.status().await.1.ok();
    let text = metrics::render(status.as_ref(), &mut app.shared.history());
    ([(header::CONTENT_TYPE, prometheus_text::CONTENT_TYPE)], text)
}

async fn overview(app: App) -> HttpResult<Json<Overview>> {
    let (taken_at, status) = app.status().await;
    let status = status.map_err(|reason| (StatusCode::SERVICE_UNAVAILABLE, reason))?;
    app.backfill().await;
    let mut history = app.shared.history();
    let times = history.run_stats().iter().map(|(run, it)| {
        (*run, Times { useful_ms: it.useful.as_millis(), watched_ms: it.watched.as_millis() })
    });
    let times = times.collect();
    let abridge = |it: &Incident| {
        let mut brief = it.clone();
        brief.evidence.truncate(1);
        brief
    };
    let (incidents, now_ms) = (history.newest_incidents().map(abridge).collect(), wall_time().0);
    let status_ms = now_ms.saturating_sub(taken_at.elapsed().as_millis() as u64);
    Ok(Json(Overview { now_ms, status_ms, status, times, incidents }))
}

async fn incident(app: App, Path(id): Path<u64>) -> HttpResult<Json<Incident>> {
    app.backfill().await;
    let found = app.shared.history().incident(id).cloned().map(Json);
    found.ok_or((StatusCode::NOT_FOUND, format!("See `supervisor incidents {id}`.")))
}

impl AppState {
    /// A recent status and when it was taken. It is an error unless our own controller leads.
    async fn status(&self) -> (Instant, Result<Status, String>) {
        let mut last = self.last_status.lock().await;
        match last.as_ref().filter(|(at, _)| at.elapsed() < STATUS_CACHE_TTL) {
            Some(fresh) => fresh.clone(),
            None => {
                let status = self.fetch_status().await;
                last.insert((Instant::now(), status)).clone()
            }
        }
    }

    async fn fetch_status(&self) -> Result<Status, String> {
        let answer = self.client.status(false).await.map_err(|failure| failure.to_string())?;
        let mut status = answer.live_or_recorded();
        let leader = status.controller.clone().unwrap_or_default();
        if leader.machine != self.shared.machine {
            return Err(format!("This controller stands by. The one on {} leads.", leader.machine));
        }
        status.jobs.retain(|job| !is_system_job(&job.name));
        Ok(status)
    }

    /// Fetches the incidents of earlier terms, once a term.
    async fn backfill(&self) {
        let Ok(_guard) = self.backfill_lock.try_lock() else { return };
        if !self.shared.history().is_backfilled
            && let Ok(stored) = self.client.incidents().await
        {
            self.shared.history().backfill(stored.live_or_recorded());
        }
    }
}
