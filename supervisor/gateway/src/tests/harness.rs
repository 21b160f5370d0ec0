//! A gateway on a thread of its own, which a test can shut down or kill.

use std::fs::{self, File};
use std::future::pending;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::thread;
use std::time::Duration;

use ringkeeper_core::spec::{self, KeySource, ServeOptions};
use ringkeeper_proto::gateway::{GatewayState, Route};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::sync::oneshot;
use tonic::transport::Endpoint;

use super::client::Pending;
use super::grpc_stand_ins::{Controller, Engine};
use super::http_stand_in::HttpEngine;
use super::stand_in_model::Model;
use super::with_timeout;
use crate::limits::Limits;
use crate::{Config, Job, Timeouts, run_with_limits};

pub const MODEL: &str = "maker/model";

/// What a test may change of a job.
#[derive(Clone)]
pub struct Settings {
    pub limits: Limits,
    pub engine: spec::Engine,
    pub keys: Option<KeySource>,
    pub hang: Duration,
    pub options: ServeOptions,
    pub model: Model,
}

impl Settings {
    pub fn of(engine: spec::Engine) -> Self {
        let (hang, options) = (Duration::from_hours(1), ServeOptions::default());
        Self { limits: Limits::DEFAULT, engine, keys: None, hang, options, model: Model::USUAL }
    }

    pub fn job(&self) -> Job {
        let (listen, api_keys) = (([127, 0, 0, 1], 0).into(), self.keys.clone());
        let serve = spec::Serve { listen, engine: self.engine, api_keys, hold: self.limits.hold };
        Job { serve, timeouts: Timeouts { collective: self.hang, busy: Duration::from_hours(1) } }
    }
}

pub struct Harness {
    pub address: SocketAddr,
    pub controller: Controller,
    controller_address: SocketAddr,
    folder: TempDir,
    pub settings: Settings,
    run: u64,
    process: Option<Process>,
}

/// The thread that runs the gateway. Dropping this kills the gateway.
struct Process {
    _alive: oneshot::Sender<()>,
    shutdown: oneshot::Sender<()>,
    ended: oneshot::Receiver<()>,
}

impl Harness {
    pub async fn new() -> Self {
        Self::with_limits(Limits::DEFAULT).await
    }

    pub async fn with_limits(limits: Limits) -> Self {
        Self::with(Settings { limits, ..Settings::of(spec::Engine::Ringkeeper) }).await
    }

    pub async fn for_engine(engine: spec::Engine) -> Self {
        Self::with(Settings::of(engine)).await
    }

    pub async fn with(settings: Settings) -> Self {
        let controller = Controller::default();
        let controller_address = controller.serve();
        let (folder, address) = (tempfile::tempdir().unwrap(), controller_address);
        let mut harness = Self {
            address,
            controller,
            controller_address,
            folder,
            settings,
            run: 0,
            process: None,
        };
        harness.start().await;
        harness
    }

    pub async fn start(&mut self) {
        self.run += 1;
        let (run, limits, journal) = (self.run, self.settings.limits, self.journal());
        let (job, options) = (self.settings.job(), self.settings.options.clone());
        let controller =
            Endpoint::from_shared(format!("http://{}", self.controller_address)).unwrap();
        let log = File::create(self.folder.path().join("log")).unwrap();
        let ((_alive, killed), (shutdown, asked), (end, ended)) =
            (oneshot::channel(), oneshot::channel(), oneshot::channel());
        thread::spawn(move || {
            let _log = tracing::subscriber::set_default(
                tracing_subscriber::fmt().with_writer(log).finish(),
            );
            let runtime =
                tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
            runtime.block_on(async {
                let listen = ([127, 0, 0, 1], 0).into();
                let config =
                    Config { run, listen, controller: controller.connect_lazy(), journal, job };
                let shutdown = async {
                    if asked.await.is_err() {
                        pending().await
                    }
                };
                tokio::select! {
                    _ = killed => {}
                    outcome = run_with_limits(limits, config, options, shutdown) => outcome.unwrap(),
                }
            });
            drop(runtime);
            end.send(())
        });
        self.process = Some(Process { _alive, shutdown, ended });
        let GatewayState { url, .. } =
            self.controller.wait_for_state(|state| state.run == run).await;
        self.address = url.strip_prefix("http://").unwrap().parse().unwrap();
    }

    /// Ends all of the gateway's tasks wherever they are.
    pub async fn kill(&mut self) {
        let Process { ended, .. } = { self.process.take().unwrap() };
        with_timeout(ended).await.unwrap();
    }

    pub async fn shut_down(&mut self) {
        let process = self.process.take().unwrap();
        process.shutdown.send(()).unwrap();
        with_timeout(process.ended).await.unwrap();
    }

    pub fn route(&self, epoch: u64, engine: Option<&Engine>) {
        let engine = engine.map(|engine| engine.address.to_string());
        self.controller.route.send_replace(Route { epoch, engine, ..Route::default() });
    }

    /// Starts the engine of an epoch, and waits until the gateway has heard from it.
    pub async fn engine(&self, epoch: u64) -> Engine {
        let engine = Engine::serve(epoch, MODEL);
        self.route(epoch, Some(&engine));
        self.controller.wait_for_state(|state| state.answered_epoch == epoch).await;
        engine
    }

    /// Starts an engine of another maker, which the gateway has yet to hear from.
    pub fn launch(&self, epoch: u64) -> HttpEngine {
        let engine = HttpEngine::serve(self.settings.engine, self.settings.model);
        let address = Some(engine.address.to_string());
        self.controller.route.send_modify(|route| (route.epoch, route.engine) = (epoch, address));
        engine
    }

    pub async fn http_engine(&self, epoch: u64) -> HttpEngine {
        let engine = self.launch(epoch);
        self.controller.wait_for_state(|state| state.answered_epoch == epoch).await;
        engine
    }

    pub fn post(&self, path: &str, body: Value) -> Pending {
        Pending::send(self.address, "POST", path, &[], body.to_string())
    }

    /// A chat with one message, and `extra` fields.
    pub fn chat(&self, extra: Value) -> Pending {
        self.post("/v1/chat/completions", chat(extra))
    }

    pub fn chat_with_key(&self, key: &str, extra: Value) -> Pending {
        self.chat_with(&[("idempotency-key", key)], extra)
    }

    pub fn chat_with(&self, headers: &[(&str, &str)], extra: Value) -> Pending {
        Pending::send(
            self.address,
            "POST",
            "/v1/chat/completions",
            headers,
            chat(extra).to_string(),
        )
    }

    pub fn get(&self, path: &str) -> Pending {
        Pending::send(self.address, "GET", path, &[], "")
    }

    pub fn stream(&self) -> Pending {
        self.chat(json!({"stream": true}))
    }

    pub fn journal(&self) -> PathBuf {
        self.folder.path().join("a jöurnal")
    }

    pub fn entries(&self) -> Vec<PathBuf> {
        fs::read_dir(self.journal()).unwrap().map(|entry| entry.unwrap().path()).collect()
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.folder.path().join("log")).unwrap()
    }
}

fn chat(mut fields: Value) -> Value {
    let object = fields.as_object_mut().unwrap();
    object.entry("messages").or_insert(json!([{"role": "user", "content": "Count."}]));
    fields
}
