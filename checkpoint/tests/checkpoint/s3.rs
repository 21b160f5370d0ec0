//! The same promises on a real S3 server.

use std::sync::atomic::Ordering::SeqCst;

use object_store::aws::AmazonS3Builder;
use object_store::{ObjectStoreExt, path::Path};
use ringkeeper_checkpoint::{Checkpointer, Error, Options, Solo};

use crate::support::minio::{Minio, PASSWORD, USER};
use crate::support::*;

#[test]
fn a_job_saves_reshards_collects_and_fences_on_s3() {
    let minio = Minio::start();
    let store = minio.store("jobs/é 1");
    run_job(&minio.store("jobs/é 10"), 1, &Options::default(), &[77]);
    let mut stale = open(&store, &mut Solo);
    run_job(&store, 3, &Options::default(), &[1, 2, 3]);

    assert!(matches!(commit(&mut stale, &Solo, 99), Err(Error::Fenced { .. })));
    assert_eq!(whole_steps(&store), [2, 3]);
    for restored in restart(&store, 4, &Options::default()) {
        assert_eq!(restored.unwrap().unwrap().value, 3);
    }
    assert_eq!(resumed_step(&minio.store("jobs/é 10")), Some(77));

    let (files, folder) = (Folder::new(), Folder::new());
    store.export(&files.join("model"), |_, _| {}).unwrap();
    for target in [minio.store("copy"), folder.store()] {
        target.import(&files.join("model"), Some(3), |_, _| {}).unwrap();
        assert_eq!(resumed_step(&target), Some(3));
    }
}

#[test]
fn s3_that_is_down_refuses_us_or_loses_replies_costs_no_checkpoint() {
    let minio = Minio::start();
    let store = minio.store("job");
    minio.faults.lose_replies.store(true, SeqCst);
    let mut checkpoints = open(&store, &mut Solo);
    commit(&mut checkpoints, &Solo, 1).unwrap();
    minio.faults.lose_replies.store(false, SeqCst);
    assert_eq!(
        minio.faults.lost.lock().unwrap().iter().filter(|path| path.contains("/log/")).count(),
        2
    );

    minio.faults.down.store(true, SeqCst);
    assert!(matches!(commit(&mut checkpoints, &Solo, 2), Err(Error::Unreachable { .. })));
    minio.faults.down.store(false, SeqCst);
    commit(&mut checkpoints, &Solo, 3).unwrap();
    assert_eq!(whole_steps(&store), [1, 3]);

    for (url, password) in [("s3://bucket/job", "wrong"), ("s3://no-such-bucket/job", PASSWORD)] {
        let opened =
            Checkpointer::open(&minio.store_as(url, password), &mut Solo, Options::default());
        assert!(matches!(opened, Err(Error::Unreachable { .. })), "{opened:?}");
    }
}

#[test]
fn a_pack_that_is_garbled_cut_or_missing_on_s3_is_damage_and_not_an_outage() {
    let minio = Minio::start();
    let store = minio.store("job");
    run_job(&store, 1, &Options::default(), &[1, 2]);

    let bucket = AmazonS3Builder::new().with_bucket_name("bucket").with_allow_http(true);
    let bucket = bucket.with_access_key_id(USER).with_secret_access_key(PASSWORD);
    let bucket = bucket.with_endpoint(minio.endpoint()).build().unwrap();
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let pack = Path::from("job/packs/1-2-0-0.pack");
    let cases = [
        (Some(1 << 20), "checksum"),
        (Some(9), "cut short"),
        (Some(0), "cut short"),
        (None, "missing"),
    ];
    for (len, problem) in cases {
        match len {
            Some(len) => drop(runtime.block_on(bucket.put(&pack, vec![0; len].into())).unwrap()),
            None => runtime.block_on(bucket.delete(&pack)).unwrap(),
        }
        // From inside another runtime, which must make no difference.
        let restored = runtime.block_on(async { store.read(|saved| check(saved, 0, 1)) });
        let restored = restored.unwrap().unwrap();
        assert_eq!(restored.value, 1);
        assert_says(&restored.skipped[0], problem);
    }
}
