//! Tracks the current engine: follows the controller's routes, and reports back which engine
//! answers.
//!
//! An engine is published only once it has shown that it works, and is withdrawn the
//! moment a later epoch is heard of or it proves to be corrupt. Losing the controller changes nothing.

use std::convert::Infallible;
use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use backon::{ExponentialBuilder, Retryable};
use ringkeeper_proto::gateway::gateways_client::GatewaysClient;
use ringkeeper_proto::gateway::{Corruption, GatewayState, Route, Stall, Traffic};
use tokio::sync::watch;
use tokio::time::{Instant, sleep};
use tokio_stream::wrappers::WatchStream;
use tonic::Status;
use tonic::transport::Channel;

use crate::engine::{Engine, EngineError, Garbage, Models, Settings};

const LOG_EVERY: Duration = Duration::from_mins(1);
/// How often an engine that is corrupt, and has not been restarted, is given another chance.
const RECHECK_INTERVAL: Duration = Duration::from_secs(5);
/// The first pause before the controller or an engine is called again.
const MIN_PAUSE: Duration = Duration::from_millis(5);
/// The pauses between calls. Each is about a tenth of the outage so far, so waiting makes an outage
/// at most about a tenth longer.
const BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(MIN_PAUSE)
    .with_max_delay(Duration::from_secs(1))
    .with_factor(1.1)
    .without_max_times();

/// The gateway's view of its controller and of the current engine.
pub struct Upstream {
    settings: Settings,
    route: watch::Sender<Route>,
    engine: watch::Sender<Option<Arc<Engine>>>,
    /// The models of the last engine, which are still listed during a recovery.
    models: watch::Sender<Option<Models>>,
    /// What the controller is told. It is sent on every change.
    state: watch::Sender<GatewayState>,
}

impl Upstream {
    pub fn new(settings: Settings, url: String) -> Self {
        let run = settings.run;
        let state = watch::Sender::new(GatewayState { run, url, ..GatewayState::default() });
        let (route, engine, models) = Default::default();
        Self { settings, route, engine, models, state }
    }

    /// Waits until there is an engine.
    pub async fn engine(&self) -> Arc<Engine> {
        wait_for_some(&self.engine).await
    }

    pub fn has_engine(&self) -> bool {
        self.engine.borrow().is_some()
    }

    /// Waits until any engine has named its models.
    pub async fn models(&self) -> Models {
        wait_for_some(&self.models).await
    }

    /// Does `work`, unless `engine` is withdrawn first.
    pub async fn during<T>(
        &self,
        engine: &Arc<Engine>,
        work: impl Future<Output = T>,
    ) -> Option<T> {
        tokio::select! {
            // Look for withdrawal first, so that a piece that is ready along with a new route is
            // dropped.
            biased;
            () = self.withdrawn(engine) => None,
            outcome = work => Some(outcome),
        }
    }

    /// Waits until nothing more may be taken from `engine`.
    pub async fn withdrawn(&self, engine: &Arc<Engine>) {
        let is_current =
            |current: &Option<_>| current.as_ref().is_some_and(|it| Arc::ptr_eq(it, engine));
        let _ = self.engine.subscribe().wait_for(|current| !is_current(current)).await;
    }

    pub fn open_requests(&self) -> usize {
        self.engine.borrow().as_ref().map_or(0, |engine| engine.activity.open_requests())
    }

    pub fn report_traffic(&self, traffic: Traffic) {
        self.state.send_if_modified(|state| state.traffic.replace(traffic) != Some(traffic));
    }

    /// Tells the controller that the engine of `epoch` has generated a token.
    pub fn saw_token(&self, epoch: u64) {
        self.state.send_if_modified(|state| {
            let is_news = epoch > state.token_epoch;
            state.token_epoch = state.token_epoch.max(epoch);
            is_news
        });
    }

    /// Follows the controller's routes and connects to each new engine, for ever.
    pub async fn follow(&self, controller: Channel) -> Infallible {
        tokio::select! {
            never = self.stay_attached(GatewaysClient::new(controller)) => never,
            never = self.connect_to_engines() => never,
        }
    }

    async fn stay_attached(&self, controller: GatewaysClient<Channel>) -> Infallible {
        let attach =
            || async { controller.clone().attach(WatchStream::new(self.state.subscribe())).await };
        let log = |status: &Status, _| tracing::debug!("cannot reach the controller: {status}");
        loop {
            let attached = attach.retry(BACKOFF).notify(log).await;
            let mut routes = attached.expect("the backoff has no end").into_inner();
            while let Ok(Some(route)) = routes.message().await {
                self.apply_route(route);
            }
            tracing::debug!("lost the controller");
            sleep(MIN_PAUSE).await;
        }
    }

    fn apply_route(&self, mut route: Route) {
        let stored = std::mem::take(&mut route.healthy_answers);
        if !stored.is_empty() {
            self.state.send_modify(|state| state.healthy_answers = stored);
        }
        let is_news = {
            let known = self.route.borrow();
            // A restarted controller may not know yet of an engine that is serving.
            route.epoch > known.epoch
                || (route.epoch == known.epoch && route.engine.is_some() && route != *known)
        };
        if is_news {
            self.engine.send_replace(None);
            self.report_stall(None);
            self.route.send_replace(route);
        }
    }

    async fn connect_to_engines(&self) -> Infallible {
        let mut routes = self.route.subscribe();
        loop {
            let route = routes.borrow_and_update().clone();
            tokio::select! {
                biased;
                _ = routes.changed() => {}
                never = self.use_route(route) => match never {},
            }
        }
    }

    /// Serves from a route's engine for as long as that is not corrupt.
    async fn use_route(&self, Route { epoch, engine: address, .. }: Route) -> Infallible {
        let Some(address) = address else { return pending().await };
        loop {
            let engine = Arc::new(self.connect(epoch, &address).await);
            let garbage = self.use_engine(&engine).await;
            self.withdraw_corrupt(&engine, garbage);
            sleep(RECHECK_INTERVAL).await;
        }
    }

    /// Publishes an engine and then monitors it. Returns only if it is corrupt.
    async fn use_engine(&self, engine: &Arc<Engine>) -> Garbage {
        let follows_corruption = self.state.borrow().corruption.is_some();
        match engine.http() {
            // The cause may have outlived the restart, and the saved contexts may hold it too.
            Some(adapter) if follows_corruption => {
                if let Some(garbage) = adapter.corruption.check(adapter, &engine.activity).await {
                    return garbage;
                }
            }
            Some(adapter) => adapter.restore_cache().await,
            None => {}
        }
        self.publish(engine);
        engine.monitor(&self.settings, |stall| self.report_stall(stall)).await
    }

    fn publish(&self, engine: &Arc<Engine>) {
        let warning = engine.http().and_then(|adapter| adapter.supports.warning());
        if let Some(warning) = warning {
            tracing::warn!("{warning}");
        }
        self.state.send_modify(|state| {
            state.answered_epoch = engine.epoch;
            state.corruption = None;
            if let Some(adapter) = engine.http() {
                state.healthy_answers.clone_from(&adapter.corruption.healthy_answers);
            }
            state.warnings = warning.into_iter().map(String::from).collect();
        });
        if engine.http().is_some() {
            // Connecting to an HTTP engine includes a probe, which generated a token.
            self.saw_token(engine.epoch);
        }
        self.models.send_replace(Some(engine.models.clone()));
        self.engine.send_replace(Some(engine.clone()));
    }

    /// Takes no more from a corrupt engine, and tells the controller.
    fn withdraw_corrupt(&self, engine: &Engine, garbage: Garbage) {
        let Garbage { noticed_at, evidence, has_served, .. } =
            engine.garbage.get_or_init(|| garbage).clone();
        self.engine.send_replace(None);
        let (epoch, age_ms) = (engine.epoch, noticed_at.elapsed().as_millis() as u64);
        self.state.send_modify(|state| {
            state.stall = None;
            if state.corruption.as_ref().is_none_or(|known| known.epoch != epoch) {
                tracing::warn!("the engine of epoch {epoch} is corrupt: {}", evidence.join("; "));
                state.corruption = Some(Corruption { epoch, age_ms, evidence, has_served });
            }
        });
    }

    /// Retries until the engine answers. If it never does, the controller sends another route.
    async fn connect(&self, epoch: u64, address: &str) -> Engine {
        let mut logged_at = Instant::now();
        let log = |error: &EngineError, _| {
            if logged_at.elapsed() >= LOG_EVERY {
                logged_at = Instant::now();
                tracing::info!("the engine at {address} is not ready yet: {error}");
            }
        };
        let healthy_answers = || self.state.borrow().healthy_answers.clone();
        let connect = || Engine::connect(&self.settings, epoch, address, healthy_answers());
        connect.retry(BACKOFF).notify(log).await.expect("the backoff has no end")
    }

    fn report_stall(&self, stall: Option<Stall>) {
        self.state.send_if_modified(|state| {
            let is_news = stall.is_some() || state.stall.is_some();
            state.stall = stall;
            is_news
        });
    }
}

async fn wait_for_some<T: Clone>(value: &watch::Sender<Option<T>>) -> T {
    let mut value = value.subscribe();
    let present = value.wait_for(Option::is_some).await.ok().and_then(|value| value.clone());
    present.expect("its sender is borrowed, and so alive")
}
