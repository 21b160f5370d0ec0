//! State that an earlier release wrote is still understood.

use ringkeeper_core::signal::Report;
use ringkeeper_core::{Cluster, Input, JobState, Kind, NodeName, Now};

use crate::rig::Rig;

#[tokio::test(flavor = "multi_thread")]
async fn a_job_stored_in_format_1_goes_on_with_the_ranks_that_it_has() {
    let rig = Rig::sqlite();
    let database = rusqlite::Connection::open(rig.home.database()).unwrap();
    database.execute_batch(include_str!("format-1.sql")).unwrap();
    drop(database);

    let leader = rig.lead("a").await;
    assert_eq!(leader.term().0, 3);
    let [incident] = &leader.store.incidents(None).await.unwrap()[..] else {
        panic!("one incident")
    };
    assert_eq!(incident.kind, Kind::RankExited);

    let mut cluster = Cluster::new(leader.store.load().await.unwrap());
    let states = Vec::from_iter(cluster.job_statuses().into_iter().map(|job| job.state));
    assert_eq!(states, [JobState::Succeeded, JobState::Running]);
    assert_eq!(cluster.node_statuses().len(), 2);

    let name = NodeName("n1".into());
    let report =
        Report { name: name.clone(), incarnation: 1475394540632921322, ..Report::default() };
    cluster.step(Now::default(), Input::Node(report));
    let [launch] = &cluster.orders(&name).launches[..] else { panic!("one rank") };
    assert_eq!((launch.slot.launch, &*launch.env["HEAD"]), (2, "127.0.0.1"));
}
