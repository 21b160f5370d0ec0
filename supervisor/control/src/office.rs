//! Leads while the store says that we do, and points the switchboard at whoever does otherwise.

use std::convert::Infallible;
use std::time::Duration;

use ringkeeper_host::Metronome;
use ringkeeper_proto::gateway::gateways_server::GatewaysServer;
use ringkeeper_proto::machines::machines_server::MachinesServer;
use ringkeeper_proto::node::nodes_server::NodesServer;
use ringkeeper_proto::operator::operator_server::OperatorServer;
use tokio::sync::{mpsc, watch};
use tokio::time::sleep;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::ReceiverStream;
use tonic::transport::Server;

use crate::api::{self, Api};
use crate::driver::{Driver, TICK};
use crate::monitor::Monitor;
use crate::switchboard::{Route, Switchboard};
use crate::{Candidate, Config, Error, Leadership, Store, StoreError, machines};

const LOAD_AGAIN_AFTER: Duration = Duration::from_millis(250);

/// Returns when a driver of ours has seen the last job end.
pub(crate) async fn stand(
    config: &Config,
    store: &Store,
    candidate: Candidate,
    switchboard: &Switchboard,
    monitor: &Monitor,
) -> Result<(), Error> {
    let mut leadership = store.campaign(candidate);
    loop {
        let known = leadership.borrow_and_update().clone();
        let Some(term) = known.our_term() else {
            switchboard.route_to(route_to_leader(known));
            leadership.changed().await.expect("a campaign lasts while anyone listens");
            continue;
        };
        tracing::info!("leading in term {term}");
        let is_over = |now: &Leadership| now.our_term() != Some(term);
        let leading = lead(config, store, leadership.clone(), switchboard, monitor);
        tokio::select! {
            biased;
            _ = leadership.wait_for(is_over) => {}
            outcome = leading => match outcome {
                Err(Error::Store(StoreError::Fenced { .. })) => {}
                outcome => return outcome,
            },
        }
        switchboard.route_to(Route::Nowhere(format!("term {term} is over")));
        // A commit can learn of it before the campaign does.
        drop(leadership.wait_for(is_over).await);
    }
}

fn route_to_leader(Leadership { leader, trouble, .. }: Leadership) -> Route {
    match leader.and_then(|leader| leader.address) {
        Some(address) => Route::There(address),
        None => Route::Nowhere(trouble.unwrap_or_else(|| "no controller leads yet".into())),
    }
}

async fn lead(
    config: &Config,
    store: &Store,
    leadership: watch::Receiver<Leadership>,
    switchboard: &Switchboard,
    monitor: &Monitor,
) -> Result<(), Error> {
    let (driver, handle) = loop {
        match Driver::new(config.clone(), store.clone(), leadership.clone(), monitor.clone()).await
        {
            Ok(loaded) => break loaded,
            // Another machine may have a release that can.
            Err(error @ StoreError::TooNew { .. }) => return Err(error.into()),
            Err(error) => switchboard.route_to(Route::Nowhere(error.to_string())),
        }
        sleep(LOAD_AGAIN_AFTER).await;
    };
    let api = Api::new(handle);
    let (connections, incoming) = mpsc::channel(64);
    switchboard.route_to(Route::Here(connections));
    let server = Server::builder()
        .add_routes(api::standard_services().await)
        .add_service(OperatorServer::new(api.clone()))
        .add_service(NodesServer::new(api.clone()))
        .add_service(GatewaysServer::new(api))
        .add_service(MachinesServer::new(machines::Service::new(config)))
        .serve_with_incoming(ReceiverStream::new(incoming).map(Ok::<_, Infallible>));
    tokio::select! {
        failed = server => Ok(failed?),
        ended = driver.run(Metronome::start(TICK).map_err(Error::Timer)?) => Ok(ended?),
    }
}
