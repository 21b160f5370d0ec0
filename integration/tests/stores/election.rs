//! Who leads, while controllers and etcd's own members come and go.

use std::time::{Duration, Instant};

use ringkeeper_control::{Leadership, StoreError};
use ringkeeper_integration::process;

use crate::rig::{Controller, Rig, epochs, eventually, job, jobs};

async fn leader_and_standby(rig: &Rig) -> (Controller, Controller) {
    let leader = rig.lead("a").await;
    let mut standby = rig.stand("b");
    let known = standby.learns("of both", |known| machines(known) == ["a", "b"]).await;
    assert_eq!((known.is_ours, known.term), (false, leader.term()));
    assert_eq!(known.leader.unwrap().machine, "a");
    (leader, standby)
}

fn machines(known: &Leadership) -> Vec<&str> {
    known.members.iter().map(|member| &*member.machine).collect()
}

async fn leases(rig: &Rig) -> Vec<i64> {
    rig.client().await.leases().await.unwrap().leases().iter().map(|lease| lease.id()).collect()
}

/// Keeps the leader's lease from running out, so that whoever waits for that waits in vain.
async fn prolong_the_lease(rig: &Rig) {
    let mut client = rig.client().await;
    let lease = client.get("/ringkeeper/test/leader", None).await.unwrap().kvs()[0].lease();
    tokio::spawn(async move {
        while client.lease_keep_alive(lease).await.is_ok() {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    });
}

#[tokio::test(flavor = "multi_thread")]
async fn a_standby_takes_over_from_a_dead_leader() {
    let rig = Rig::with_etcd(1);
    let (leader, mut standby) = leader_and_standby(&rig).await;
    leader.commit(jobs([job(1, 3)])).await;
    let old_term = leader.term();

    drop(leader);
    let known = standby.learns("that it leads", |known| known.is_ours).await;
    assert!(known.term > old_term);
    assert_eq!(machines(&known), ["b"]);
    assert_eq!(epochs(&standby.store).await, [(1, 3)]);
}

#[tokio::test(flavor = "multi_thread")]
async fn nobody_waits_for_the_lease_of_a_predecessor_or_of_one_who_resigned() {
    let rig = Rig::with_etcd(1);
    let predecessor = rig.lead("a").await;
    prolong_the_lease(&rig).await;
    drop(predecessor);

    let (successor, mut standby) = leader_and_standby(&rig).await;
    prolong_the_lease(&rig).await;
    successor.store.resign().await;
    standby.learns("that it leads", |known| known.is_ours).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_leader_whose_lease_lapsed_unnoticed_goes_on_in_its_term() {
    let rig = Rig::with_etcd(1);
    let leader = rig.lead("a").await;
    let (term, mut client) = (leader.term(), rig.client().await);

    client.lease_revoke(leases(&rig).await[0]).await.unwrap();
    eventually("it to sign again", async || {
        let key = client.get("/ringkeeper/test/leader", None).await.unwrap();
        key.kvs().first().map(drop).ok_or(String::new())
    })
    .await;
    leader.store.commit(term, jobs([job(1, 1)])).await.unwrap();
    assert_eq!(leader.knows().our_term(), Some(term));
}

#[tokio::test(flavor = "multi_thread")]
async fn commits_go_on_whichever_member_dies_or_freezes() {
    let mut rig = Rig::with_etcd(3);
    let leader = rig.lead("a").await;
    let term = leader.term();

    let etcd_leader = rig.etcd().leader();
    rig.etcd().kill(etcd_leader);
    leader.commit(jobs([job(1, 1)])).await;
    rig.etcd().revive(etcd_leader);

    for member in 0..3 {
        process::freeze(rig.etcd().pid(member));
        leader.commit(jobs([job(1, 2 + member as u64)])).await;
        assert_eq!(epochs(&leader.store).await, [(1, 2 + member as u64)]);
        process::thaw(rig.etcd().pid(member));
    }
    assert_eq!(leader.knows().our_term(), Some(term));
}

#[tokio::test(flavor = "multi_thread")]
async fn without_a_quorum_nothing_changes_and_afterwards_somebody_leads() {
    let mut rig = Rig::with_etcd(3);
    let (mut leader, mut standby) = leader_and_standby(&rig).await;
    let term = leader.term();

    rig.etcd().kill(0);
    rig.etcd().kill(1);
    let refusal = leader.store.commit(term, jobs([job(1, 1)])).await.unwrap_err();
    assert!(matches!(refusal, StoreError::Etcd { .. }));
    assert!(refusal.to_string().contains("half of"), "{refusal}");
    let known = leader.learns("of the trouble", |known| known.trouble.is_some()).await;
    assert_eq!(known.our_term(), Some(term));
    let known = standby.learns("of the trouble", |known| known.trouble.is_some()).await;
    assert_eq!((known.is_ours, known.term), (false, term));

    // The leader dies meanwhile, and so does the rest of etcd.
    drop(leader);
    (0..3).for_each(|member| rig.etcd().revive(member));
    standby.learns("that it leads", |known| known.is_ours && known.trouble.is_none()).await;
    standby.commit(jobs([job(1, 2)])).await;
    assert_eq!(epochs(&standby.store).await, [(1, 2)]);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "a benchmark"]
async fn time_to_take_over() {
    for with_etcds_leader in [false, true] {
        let mut times = Vec::new();
        for _ in 0..10 {
            let mut rig = Rig::with_etcd(3);
            let (leader, mut standby) = leader_and_standby(&rig).await;
            let (etcd_leader, died) = (rig.etcd().leader(), Instant::now());
            drop(leader);
            if with_etcds_leader {
                // Frozen, it answers as a machine without power does: not at all.
                process::freeze(rig.etcd().pid(etcd_leader));
            }
            standby.learns("that it leads", |known| known.is_ours).await;
            times.push(died.elapsed());
        }
        times.sort();
        println!("etcd's leader dies too: {with_etcds_leader}; a standby leads after {times:.1?}");
    }
}
