//! The controller: a thin shell of API, clock and store around [`ringkeeper_core::Cluster`].

mod api;
mod committer;
mod driver;
mod record;
mod store;
mod subscribers;
mod wire;

use std::io;
use std::time::Duration;

pub use record::Record;
use ringkeeper_host::Home;
use ringkeeper_proto::gateway::gateways_server::GatewaysServer;
use ringkeeper_proto::local;
use ringkeeper_proto::node::nodes_server::NodesServer;
use ringkeeper_proto::operator::operator_server::OperatorServer;
pub use store::{Candidate, EtcdSettings, Leadership, Store, StoreError, Term};
use tonic::transport::Server;

use crate::api::Api;
use crate::driver::Driver;

pub struct Config {
    pub home: Home,
    /// The nodes of this machine, which the controller keeps running.
    pub local_nodes: Vec<String>,
    /// Starts the daemon of one of them, unless it runs.
    pub revive_node: Box<dyn Fn(&str) + Send>,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error("cannot listen on the controller's socket: {0}")]
    Socket(#[from] io::Error),
    #[error("the API failed: {0}")]
    Api(#[from] tonic::transport::Error),
}

/// Runs until no job is left. The caller holds the home's controller lock.
pub async fn run(config: Config) -> Result<(), Error> {
    let store = Store::open(&config.home, None)?;
    let candidate = Candidate { machine: "local".into(), address: None, pid: std::process::id() };
    let mut leadership = store.campaign(candidate);
    let _ = leadership.wait_for(|known| known.is_ours).await;
    let incoming = local::incoming(&config.home.controller_socket())?;
    let (driver, handle) = Driver::new(config, store, leadership).await?;
    let api = Api::new(handle);
    let server = Server::builder()
        .add_service(OperatorServer::new(api.clone()))
        .add_service(NodesServer::new(api.clone()))
        .add_service(GatewaysServer::new(api))
        .serve_with_incoming(incoming);
    tokio::select! {
        failed = server => Ok(failed?),
        ended = driver.run() => {
            // Lets the last orders and updates leave.
            tokio::time::sleep(Duration::from_millis(20)).await;
            Ok(ended?)
        }
    }
}
