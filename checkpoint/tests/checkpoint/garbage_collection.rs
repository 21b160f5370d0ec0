//! Retention, and collection beside everything else.

use std::fs;
use std::sync::Mutex;
use std::time::{Duration, SystemTime};

use ringkeeper_checkpoint::{Checkpointer, Options, Solo};

use crate::support::*;

fn four_steps() -> Folder {
    let folder = Folder::new();
    run_job(&folder.quick(), 1, &Options::default().keep(4), &[1, 2, 3, 4]);
    folder
}

#[test]
fn the_newest_checkpoints_are_kept_and_never_fewer_than_two() {
    let folder = Folder::new();
    run_job(&folder.store(), 2, &Options::default().keep(3), &[1, 2, 3, 4, 5]);
    assert_eq!(whole_steps(&folder.store()), [3, 4, 5]);

    assert_says(&folder.store().collect(1, |_, _| {}).unwrap_err(), "at least 2");
    let too_few = Checkpointer::open(&folder.store(), &mut Solo, Options::default().keep(0));
    assert_says(&too_few.unwrap_err(), "at least 2");

    let before = folder.bytes();
    let collected = folder.store().collect(2, |_, _| {}).unwrap();
    assert_eq!((collected.kept, collected.removed), (2, 1));
    assert!((1..1000).contains(&(before - folder.bytes() - collected.freed_bytes)));
    assert_eq!(whole_steps(&folder.store()), [4, 5]);
}

#[test]
fn a_damaged_checkpoint_does_not_count_as_one_that_is_kept() {
    let folder = four_steps();
    folder.flip_bit(&folder.names("packs/1-4-")[0], |_| 0);
    assert_eq!(folder.store().collect(2, |_, _| {}).unwrap().removed, 1);
}

#[test]
fn files_that_are_not_ours_are_left_alone() {
    let folder = four_steps();
    let theirs =
        ["notes#1", "packs/holiday.pack", "log/today.json", "log/7.json", "shards/1-2.json"];
    theirs.iter().for_each(|name| fs::write(folder.join(name), "mine").unwrap());
    assert_eq!(folder.store().collect(2, |_, _| {}).unwrap().removed, 2);
    assert!(theirs.iter().all(|name| folder.join(name).exists()));
}

#[test]
fn a_collection_at_any_stage_of_two_saves_takes_nothing_from_them() {
    let cases = Gate::at_every_request(
        || Folder::with_steps(1, &[1, 2]),
        |store| run_job(store, 1, &Options::default(), &[3, 4]),
        |folder| folder.store().collect(2, |_, _| {}).unwrap(),
        |folder, (), _| assert_eq!(whole_steps(&folder.quick()), [3, 4]),
    );
    assert!(cases > 50);
}

#[test]
fn a_collection_frozen_at_any_stage_takes_nothing_from_later_saves() {
    let cases = Gate::at_every_request(
        four_steps,
        |store| store.collect(2, |_, _| {}).unwrap(),
        // Step 1 again, so that chunks which were garbage are wanted once more.
        |folder| run_job(&folder.quick(), 1, &Options::default(), &[5, 1, 6]),
        |folder, collected, ()| {
            assert_eq!(collected.blocked_by, None);
            assert_eq!(whole_steps(&folder.quick()), [1, 6]);
        },
    );
    assert!(cases > 20);
}

#[test]
fn a_reader_frozen_at_any_stage_finishes_though_its_checkpoint_has_expired() {
    let steps = Mutex::new(Vec::new());
    Gate::at_every_request(
        || Folder::with_steps(1, &[1, 2]),
        |store| store.read(|saved| check(saved, 0, 1)).unwrap().unwrap(),
        |folder| run_job(&folder.quick(), 1, &Options::default(), &[3, 4, 5]),
        |folder, restored, ()| {
            assert_eq!((restored.skipped, folder.names("pins")), (vec![], vec![]));
            steps.lock().unwrap().push(restored.value);
        },
    );
    let mut steps = steps.into_inner().unwrap();
    steps.dedup();
    assert_eq!(steps, [5, 2]);
}

#[test]
fn the_pin_of_a_dead_reader_lapses() {
    let folder = Folder::with_steps(1, &[1, 2]);
    let cannot_unpin = faulty(folder.path(), |request| match request.verb {
        "delete" => Err(std::io::Error::other("killed")),
        _ => Ok(()),
    });
    cannot_unpin.read(|_| Ok(())).unwrap();
    run_job(&folder.quick(), 1, &Options::default(), &[3, 4]);
    assert_eq!(folder.store().collect(2, |_, _| {}).unwrap().freed_bytes, 0);

    let pin = fs::File::open(folder.join(&folder.names("pins")[0])).unwrap();
    pin.set_modified(SystemTime::now() - Duration::from_secs(601)).unwrap();
    assert!(folder.store().collect(2, |_, _| {}).unwrap().freed_bytes > 0);
    assert!(folder.names("pins").is_empty());
}
