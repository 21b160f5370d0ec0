//! Keeps the node's stream to the controller open, and reconnects for as long as it takes.

use std::sync::Arc;
use std::time::Duration;

use backon::{BackoffBuilder, ConstantBuilder};
use ringkeeper_proto::node::Report;
use ringkeeper_proto::node::nodes_client::NodesClient;
use tokio::sync::{mpsc, watch};
use tokio::task::spawn_blocking;
use tokio::time::sleep;
use tokio_stream::wrappers::WatchStream;
use tonic::Status;
use tonic::transport::Channel;

use crate::daemon::Event;

/// Pauses of 35 to 70 ms. The jitter keeps all nodes from calling a new leader at the same moment.
const BACKOFF: ConstantBuilder =
    ConstantBuilder::new().with_delay(Duration::from_millis(35)).with_jitter().without_max_times();
const REVIVE_EVERY_NTH_RETRY: u32 = 10;
/// A node that is on call gives the machine's first node about a second to revive the controller.
const ON_CALL_REVIVES_AFTER: u32 = 20;

pub(crate) async fn maintain(
    controller: Channel,
    revive_controller: Box<dyn Fn() + Send + Sync>,
    is_on_call: bool,
    reports: watch::Receiver<Report>,
    events: mpsc::Sender<Event>,
) {
    let mut client = NodesClient::new(controller).max_decoding_message_size(usize::MAX);
    let (revive_controller, mut failures) = (Arc::new(revive_controller), 0);
    // Only a controller can say that a run has ended, so no node with a run can do without one.
    let mut has_runs = !reports.borrow().processes.is_empty();
    for pause in BACKOFF.build() {
        let session = async {
            let mut orders = client.attach(WatchStream::new(reports.clone())).await?.into_inner();
            failures = 0;
            while let Some(orders) = orders.message().await? {
                let retire = orders.retire;
                has_runs = !orders.runs.is_empty();
                if events.send(Event::Orders(orders)).await.is_err() || retire {
                    return Ok(());
                }
            }
            Err(Status::unavailable("it hung up"))
        };
        let Err::<(), Status>(status) = session.await else { return };
        if failures == 0 {
            let _ = events.send(Event::Disconnected).await;
            tracing::warn!("no controller, and ranks go on as they are: {}", status.message());
        }
        sleep(pause).await;
        let may_revive = !is_on_call || has_runs && failures >= ON_CALL_REVIVES_AFTER;
        if may_revive && failures % REVIVE_EVERY_NTH_RETRY == 0 {
            // Starting a controller opens files, and probes must not wait for that.
            let revive = revive_controller.clone();
            let _ = spawn_blocking(move || revive()).await;
        }
        failures = failures.wrapping_add(1);
    }
}
