//! What lies in etcd: whose it is, where it came from, and how much of it there is.

use etcd_client::GetOptions;
use ringkeeper_control::StoreError;
use ringkeeper_core::{Commit, Kind, RunId};
use ringkeeper_integration::etcd::{Etcd, Site};

use crate::rig::{Rig, epochs, heavy_job, incident, job, jobs, member};

async fn keys_under(rig: &Rig, folder: &str) -> Vec<String> {
    let options = GetOptions::new().with_prefix().with_keys_only();
    let read = rig.client().await.get(format!("/ringkeeper/test/{folder}"), Some(options)).await;
    read.unwrap().kvs().iter().map(|pair| pair.key_str().unwrap().into()).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn two_clusters_share_an_etcd_and_nothing_else() {
    let mut rig = Rig::with_etcd(1);
    let one = rig.lead("a").await;
    rig.settings().cluster = "test2".into();
    let other = rig.lead("a").await;

    one.commit(jobs([job(1, 1)])).await;
    other.commit(jobs([job(1, 5)])).await;
    assert_eq!(epochs(&one.store).await, [(1, 1)]);
    assert_eq!(epochs(&other.store).await, [(1, 5)]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_home_that_turns_to_etcd_keeps_its_record() {
    let rig = Rig::sqlite();
    drop(rig.lead("a").await);
    let embedded = rig.lead("a").await;
    let incidents = vec![incident(9, 1, Kind::RankExited)];
    let record = jobs((1..=564).map(|run| job(run, 4)));
    embedded
        .commit(Commit { incidents: incidents.clone(), members: vec![member("n")], ..record })
        .await;
    let last_term = embedded.term();
    drop(embedded);

    let rig = rig.turned_to(Etcd::on_loopback(1));
    assert_eq!(epochs(&rig.open()).await.len(), 564, "commands see it before any controller runs");
    let leader = rig.lead("a").await;
    assert!(leader.term() > last_term);

    assert!(!rig.home.database().exists(), "a stale copy could bring stopped jobs back");
    let ledger = leader.store.load().await.unwrap();
    assert_eq!((ledger.jobs.len(), ledger.members.len(), ledger.last_incident), (564, 1, 9));
    assert_eq!(leader.store.incidents(None).await.unwrap(), incidents);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_prefix_that_has_a_record_inherits_none() {
    let rig = Rig::with_etcd(1);
    rig.lead("a").await.commit(jobs([job(1, 1)])).await;
    let mut newcomer = Rig::sqlite();
    newcomer.lead("b").await.commit(jobs([job(7, 7)])).await;

    newcomer.settings = rig.settings.clone();
    assert_eq!(epochs(&newcomer.lead("b").await.store).await, [(1, 1)]);
    assert!(newcomer.home.database().exists());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_large_commit_that_is_cut_short_changes_no_job() {
    let quota = ["--quota-backend-bytes=4000000", "--backend-batch-limit=1"];
    let rig = Rig::sqlite().turned_to(Etcd::start(vec![Site::on_loopback()], &quota));
    let leader = rig.lead("a").await;
    leader.commit(jobs([job(1, 1), job(2, 1)])).await;

    let too_much = jobs((1..=8).map(|run| heavy_job(run, 2, 1 << 20)));
    let refusal = leader.store.commit(leader.term(), too_much).await.unwrap_err();
    assert!(refusal.to_string().contains("etcdctl defrag"), "{refusal}");
    assert!(keys_under(&rig, "record/jobs/").await.len() > 4, "some of it has landed");
    assert_eq!(epochs(&leader.store).await, [(1, 1), (2, 1)]);
}

#[tokio::test(flavor = "multi_thread")]
async fn old_versions_never_fill_etcd() {
    let quota = ["--quota-backend-bytes=48000000"];
    let rig = Rig::sqlite().turned_to(Etcd::start(vec![Site::on_loopback()], &quota));
    let mut job = heavy_job(1, 0, 500_000);
    // No one leader writes enough to think of compacting.
    for _ in 0..15 {
        let leader = rig.lead("a").await;
        for _ in 0..10 {
            job.epoch.0 += 1;
            leader.commit(jobs([job.clone()])).await;
        }
    }
    assert_eq!(keys_under(&rig, "record/jobs/").await.len(), 3, "the job's key, and two pieces");

    rig.lead("a").await.commit(Commit { forgotten: vec![RunId(1)], ..Commit::default() }).await;
    assert_eq!(keys_under(&rig, "record/jobs/").await, [""; 0]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_damaged_key_is_named() {
    let rig = Rig::with_etcd(1);
    let leader = rig.lead("a").await;
    leader.commit(jobs([job(1, 1)])).await;
    let [key, piece] = &keys_under(&rig, "record/jobs/").await[..] else { panic!("two keys") };

    rig.client().await.put(&**piece, "{", None).await.unwrap();
    let refusal = leader.store.load().await.unwrap_err();
    assert!(
        matches!(&refusal, StoreError::Damaged { key: named, .. } if named == key),
        "{refusal}"
    );

    // The error's advice works.
    rig.client().await.delete(&**key, None).await.unwrap();
    assert_eq!(epochs(&leader.store).await, []);
}
