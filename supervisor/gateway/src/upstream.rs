//! Knows which engine is current: follows the controller's routes, and tells it what answers.
//!
//! An engine is published only once it has described itself for its epoch, and is withdrawn the
//! moment a later epoch is heard of. Losing the controller changes nothing.

use std::convert::Infallible;
use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use ringkeeper_proto::engine::engine_client::EngineClient;
use ringkeeper_proto::engine::{DescribeRequest, Model};
use ringkeeper_proto::gateway::gateways_client::GatewaysClient;
use ringkeeper_proto::gateway::{GatewayState, Route};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};
use tokio_stream::wrappers::WatchStream;
use tonic::Status;
use tonic::transport::{Channel, Endpoint};

const DESCRIBE_TIMEOUT: Duration = Duration::from_secs(2);

/// The engine of one epoch.
pub struct Engine {
    pub epoch: u64,
    pub model: Model,
    pub client: EngineClient<Channel>,
}

pub struct Upstream {
    route: watch::Sender<Route>,
    engine: watch::Sender<Option<Arc<Engine>>>,
    /// The last engine's, which is as true during a recovery.
    model: watch::Sender<Option<String>>,
    state: watch::Sender<GatewayState>,
}

impl Upstream {
    pub fn new(run: u64, url: String) -> Self {
        let state = watch::Sender::new(GatewayState { run, url, ..GatewayState::default() });
        Self {
            route: Default::default(),
            engine: Default::default(),
            model: Default::default(),
            state,
        }
    }

    /// Waits until there is an engine.
    pub async fn engine(&self) -> Arc<Engine> {
        some(&self.engine).await
    }

    /// Waits until any engine has named its model.
    pub async fn model(&self) -> String {
        some(&self.model).await
    }

    /// Waits until nothing more may be taken from `engine`.
    pub async fn withdrawn(&self, engine: &Arc<Engine>) {
        let is_current =
            |current: &Option<_>| current.as_ref().is_some_and(|it| Arc::ptr_eq(it, engine));
        let _ = self.engine.subscribe().wait_for(|current| !is_current(current)).await;
    }

    pub fn saw_token(&self, epoch: u64) {
        self.state.send_if_modified(|state| {
            let is_news = epoch > state.token_epoch;
            state.token_epoch = state.token_epoch.max(epoch);
            is_news
        });
    }

    pub async fn follow(&self, controller: Channel) -> Infallible {
        tokio::select! {
            never = self.stay_attached(GatewaysClient::new(controller)) => never,
            never = self.greet_engines() => never,
        }
    }

    async fn stay_attached(&self, mut controller: GatewaysClient<Channel>) -> Infallible {
        let mut last_heard = Instant::now();
        loop {
            match controller.attach(WatchStream::new(self.state.subscribe())).await {
                Ok(routes) => {
                    let mut routes = routes.into_inner();
                    while let Ok(Some(route)) = routes.message().await {
                        self.adopt(route);
                    }
                    last_heard = Instant::now();
                    tracing::debug!("lost the controller");
                }
                Err(status) => tracing::debug!("cannot reach the controller: {status}"),
            }
            pause(last_heard).await;
        }
    }

    fn adopt(&self, route: Route) {
        let is_news = {
            let known = self.route.borrow();
            // A restarted controller may not know yet of an engine that is serving.
            route.epoch > known.epoch
                || (route.epoch == known.epoch && route.engine.is_some() && route != *known)
        };
        if is_news {
            self.engine.send_replace(None);
            self.route.send_replace(route);
        }
    }

    async fn greet_engines(&self) -> Infallible {
        let mut routes = self.route.subscribe();
        loop {
            let route = routes.borrow_and_update().clone();
            let greet = async {
                self.publish(greet(route).await);
                pending().await
            };
            tokio::select! {
                biased;
                _ = routes.changed() => {}
                () = greet => {}
            }
        }
    }

    fn publish(&self, engine: Engine) {
        self.state.send_modify(|state| state.answered_epoch = engine.epoch);
        self.model.send_replace(Some(engine.model.name.clone()));
        self.engine.send_replace(Some(Arc::new(engine)));
    }
}

/// Asks until the route's engine answers. If it never does, the controller sends another route.
async fn greet(Route { epoch, engine }: Route) -> Engine {
    let Some(address) = engine else { return pending().await };
    let Ok(endpoint) = Endpoint::from_shared(format!("http://{address}")) else {
        tracing::error!("the engine's address {address:?} is not a host and a port");
        return pending().await;
    };
    let started = Instant::now();
    loop {
        // A connection of its own each time, since one that hangs would hang the next try too.
        let mut client = EngineClient::new(endpoint.connect_lazy());
        let answer = timeout(DESCRIBE_TIMEOUT, client.describe(DescribeRequest { epoch })).await;
        match answer.unwrap_or_else(|_| Err(Status::deadline_exceeded("it is silent"))) {
            Ok(model) => return Engine { epoch, model: model.into_inner(), client },
            Err(status) => tracing::debug!("the engine at {address} does not answer yet: {status}"),
        }
        pause(started).await;
    }
}

/// Pauses between tries so that an outage grows by a tenth at most, and a long one costs little.
async fn pause(outage_began: Instant) {
    sleep((outage_began.elapsed() / 10).clamp(Duration::from_millis(10), Duration::from_secs(1)))
        .await;
}

async fn some<T: Clone>(value: &watch::Sender<Option<T>>) -> T {
    let mut value = value.subscribe();
    let present = value.wait_for(Option::is_some).await.ok().and_then(|value| value.clone());
    present.expect("its sender is borrowed, and so alive")
}
