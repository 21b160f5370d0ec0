//! Naming a store, and finding out that it will not do.

use ringkeeper_checkpoint::{Checkpointer, Error, Options, Solo, Store};

use crate::support::*;

#[test]
fn a_folder_is_the_same_by_path_and_by_url_and_only_a_writer_creates_it() {
    let parent = Folder::new();
    let path = parent.join("not yet/there");
    let store = Store::open(path.to_str().unwrap()).unwrap();
    assert_says(&store.list().unwrap_err(), "there is no checkpoint folder");
    assert!(!path.exists());

    run_job(&store, 1, &Options::default(), &[1]);
    let roundabout = parent.join("not yet/./there/log/../");
    assert_eq!(whole_steps(&Store::open(roundabout.to_str().unwrap()).unwrap()), [1]);
    let url = url::Url::from_file_path(&path).unwrap();
    assert_eq!(whole_steps(&Store::open(url.as_str()).unwrap()), [1]);
}

#[test]
fn a_location_that_is_no_store_is_refused_without_echoing_secrets() {
    for location in
        ["", "ftp://host/x", "http://127.0.0.1/x", "s3://", "file://x/y", "s3://me:hunter2@b"]
    {
        let error = Store::open(location).unwrap_err();
        assert!(matches!(&error, Error::Invalid(why) if !why.contains("hunter2")), "{error}");
    }
}

#[test]
fn a_folder_that_cannot_be_entered_is_unreachable_and_not_empty() {
    let parent = Folder::new();
    std::fs::write(parent.join("file"), "").unwrap();
    std::os::unix::fs::symlink(parent.join("unmounted"), parent.join("link")).unwrap();
    for name in ["file", "file/store", "link"] {
        let store = Store::open(parent.join(name).to_str().unwrap()).unwrap();
        let error = Checkpointer::open(&store, &mut Solo, Options::default()).unwrap_err();
        assert!(matches!(error, Error::Unreachable { .. }), "{name}: {error}");
    }
}

#[test]
fn a_folder_that_one_node_does_not_share_is_found_out_at_the_start() {
    let (ours, theirs) = (Folder::with_steps(3, &[1]), Folder::with_steps(3, &[1]));
    let errors = on_ranks(3, |group| {
        let store = if group.rank() == 2 { theirs.store() } else { ours.store() };
        Checkpointer::open(&store, group, Options::default()).unwrap_err()
    });
    assert!(
        errors.iter().all(|error| matches!(error, Error::NotShared { rank: 2, .. })),
        "{errors:?}"
    );
}

#[test]
fn a_job_that_has_moved_away_from_its_folder_does_not_start_from_nothing() {
    let folder = Folder::new();
    let errors = on_ranks(2, |group| {
        let options = Options::default();
        let options = if group.rank() == 1 { options.expect_step(40) } else { options };
        let mut checkpoints = Checkpointer::open(&folder.store(), group, options).unwrap();
        checkpoints.restore(group, |_| Ok(())).unwrap_err()
    });
    errors.iter().for_each(|error| assert_says(error, "step 40 was committed"));
}

/// Opening a store makes no request, so this sends nothing even if the guard is broken.
#[cfg(feature = "cloud")]
#[test]
fn no_cloud_store_opens_that_would_ask_a_metadata_service_unless_that_is_asked_for() {
    use ringkeeper_checkpoint::StoreOptions;

    if !in_clean_environment() {
        return;
    }
    let azure = ("azure_storage_account_name", "account");
    let implicit: [(&str, &[(&str, &str)]); 8] = [
        ("s3://bucket", &[]),
        ("s3://bucket", &[("aws_role_arn", "role")]),
        ("s3://bucket", &[("aws_container_credentials_relative_uri", "/credentials")]),
        ("gs://bucket", &[]),
        ("az://container", &[azure]),
        ("az://container", &[azure, ("azure_client_id", "id")]),
        ("az://container", &[azure, ("azure_use_azure_cli", "false")]),
        (
            "az://container",
            &[azure, ("azure_storage_token", "t"), ("azure_credential_type", "managed_identity")],
        ),
    ];
    let with = |settings: &[(&str, &str)]| {
        settings
            .iter()
            .fold(StoreOptions::default(), |options, &(key, value)| options.setting(key, value))
    };
    for (url, settings) in implicit {
        let error = Store::open_with(url, &with(settings)).unwrap_err();
        assert_says(&error, "RINGKEEPER_CLOUD_METADATA=1");
        Store::open_with(url, &with(settings).cloud_metadata(true)).unwrap();
    }
    Store::open_with("gs://bucket", &with(&[("google_bearer_token", "t")])).unwrap();
    Store::open_with("az://container", &with(&[azure, ("azure_storage_account_key", "a2V5")]))
        .unwrap();
}

/// Runs the calling test again without the developer's own credentials. True in that run.
#[cfg(feature = "cloud")]
fn in_clean_environment() -> bool {
    const MARK: &str = "RINGKEEPER_TEST_CLEAN";
    if std::env::var_os(MARK).is_some() {
        return true;
    }
    let mut child = std::process::Command::new(std::env::current_exe().unwrap());
    child.args(["--exact", std::thread::current().name().unwrap()]).env_clear().env(MARK, "1");
    assert_says(&String::from_utf8_lossy(&child.output().unwrap().stdout), "ok. 1 passed");
    false
}
