//! Checks the machines that a job would use, and the links between them.
//!
//! Each node checks itself in a task, with the job's variables and in its container. A lone machine
//! needs no daemon for that unless the job has a container.

mod checkpoint_store;
mod cluster_check;
mod link_matrix;
pub mod node_check;
mod single_points;
mod start_time;

use std::time::Duration;

use ringkeeper_client::job::LoadedJob;
use ringkeeper_client::{Answer, Failure, is_live};
use ringkeeper_fabric::checks::{self, Check};
use ringkeeper_host::Home;
use ringkeeper_machine::Settings;
use ringkeeper_proto::operator::{Node, Status};

use self::cluster_check::Checker;
pub use self::link_matrix::{Link, LinkMatrix};

/// Makes all checks, for a `job` or in general. With `only_here` it checks this machine alone,
/// outside any container. `limit` is how long a node may take, the pull of an image included.
pub async fn check(
    home: &Home,
    job: Option<&LoadedJob>,
    only_here: bool,
    limit: Duration,
) -> Result<(Vec<Check>, LinkMatrix), Failure> {
    let (settings, spec) = (Settings::load(home)?, job.map(LoadedJob::spec));
    let (mut general, mut status) = (Vec::new(), None);
    if settings.membership.is_some() && !only_here {
        status = ringkeeper_machine::client(home).status(false).await.ok().and_then(Answer::live);
        general.extend(status.is_none().then(|| Check::fault(
            "controller",
            "none answers, so only this machine was checked",
            "Start the daemons with `supervisor join`, first on the machine that founded the cluster.",
        )));
    }

    let (name, address) = (settings.machine(), settings.ring_address().to_string());
    let own = Node { name, address, ..Node::default() };
    let checker = Checker { home, settings: &settings, job, limit };
    let has_container = spec.is_some_and(|it| it.container.is_some());
    let (mut checks, matrix) = match &status {
        Some(status) => {
            let (nodes, absent) = usable_nodes(status, job);
            general.extend(absent);
            checker.check_nodes(&nodes).await?
        }
        None if !only_here && general.is_empty() && has_container => {
            checker.check_nodes(&[own]).await?
        }
        None => (checker.check_here(&own).await, LinkMatrix::default()),
    };
    general.extend(checks::differences(&checks));
    general.extend(matrix.checks());
    if !only_here {
        general.extend(single_points::list(&settings, status.as_ref(), spec));
        general.extend(start_time::check(&ringkeeper_machine::client(home), spec).await);
    }
    checks.extend(general);
    Ok((checks, matrix))
}

/// The live nodes that the job could use, and a fault for each of its nodes that is not live.
fn usable_nodes(status: &Status, job: Option<&LoadedJob>) -> (Vec<Node>, Vec<Check>) {
    let pins: Vec<_> = job.iter().flat_map(|it| &it.spec().on).map(ToString::to_string).collect();
    let allowed = status.nodes.iter().filter(|it| pins.is_empty() || pins.contains(&it.name));
    let (live, lost): (Vec<_>, Vec<_>) = allowed.cloned().partition(is_live);
    let lost = lost.iter().map(|node| {
        let fix = "Check its power and network, and run `supervisor join` on it.";
        Check::fault("node", format!("it is {}, and was not checked", node.state), fix)
            .on(&node.name)
    });
    let unknown = pins.iter().filter(|pin| status.nodes.iter().all(|it| it.name != **pin));
    let unknown = unknown
        .map(|pin| Check::fault("node", "it has not joined", "Correct `on`, or join it.").on(pin));
    (live, lost.chain(unknown).collect())
}
