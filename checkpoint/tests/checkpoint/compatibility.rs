//! Stores written by earlier releases, and by later ones.

use std::fs;
use std::path::Path;

use ringkeeper_checkpoint::{Checkpointer, Dtype, Error, Options, Solo, Tensor};

use crate::support::*;

/// Steps 10 and 20 of two ranks. Never write it again: every later release must read it as it is.
fn format_1() -> Folder {
    Folder::copy_of(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/format-1"))
}

#[test]
fn a_store_in_format_1_restores_and_takes_new_checkpoints() {
    let folder = format_1();
    assert_eq!(whole_steps(&folder.store()), [10, 20]);
    let restored = on_ranks(2, |group| {
        let restored = open(&folder.store(), group).restore(group, |saved| {
            let (mut grid, mut step) = ([0; 12], [0; 8]);
            saved.read(&Tensor::new("grid", Dtype::U8, &[3, 4]), &mut grid)?;
            saved.read(&Tensor::new("step", Dtype::U64, &[]), &mut step)?;
            assert_eq!((&grid, u64::from_le_bytes(step)), (b"abcdefghijkl", 20));
            assert_eq!(saved.metadata()["model"], "fixture");
            Ok(saved.opaque("rng")?)
        });
        restored.unwrap().unwrap().value
    });
    assert_eq!(restored, [b"rank 0", b"rank 1"]);

    run_job(&folder.store(), 2, &Options::default(), &[30]);
    assert_eq!(whole_steps(&folder.store()), [20, 30]);
}

#[test]
fn a_store_in_a_newer_format_is_refused_untouched() {
    let (folder, outside) = (format_1(), Folder::new());
    let store = folder.store();
    store.export(&outside.join("model"), |_, _| {}).unwrap();
    let document = r#"{"format":2,"of":"an unknown shape"}"#;
    let checksum = twox_hash::XxHash3_128::oneshot(document.as_bytes());
    let entry = format!(r#"{{"xxh3":"{checksum:032x}","document":{document}}}"#);
    fs::write(folder.join("log/00000000000000000004.json"), entry).unwrap();
    let before = files(folder.path());

    let errors = [
        Checkpointer::open(&store, &mut Solo, Options::default()).unwrap_err(),
        store.list().unwrap_err(),
        store.verify(|_, _| {}).unwrap_err(),
        store.collect(2, |_, _| {}).unwrap_err(),
        store.import(&outside.join("model"), None, |_, _| {}).unwrap_err(),
        store.export(&outside.join("model"), |_, _| {}).unwrap_err(),
    ];
    assert!(
        errors.iter().all(|error| matches!(error, Error::NewerFormat { found: 2, .. })),
        "{errors:?}"
    );
    assert_eq!(files(folder.path()), before);
}
