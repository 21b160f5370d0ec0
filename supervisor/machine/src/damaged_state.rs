//! Recognises a damaged state file, and ends the machine's ranks although no controller can start.

use ringkeeper_client::Failure;
use ringkeeper_control::{Record, StoreError};
use ringkeeper_host::Home;

use crate::{Settings, SettingsError, daemons};

/// Fails if the embedded store has been emptied while ranks run. SQLite would take the file for a
/// new store, and the controller would end those ranks without a word.
pub fn check_not_truncated(home: &Home, settings: &Settings) -> Result<(), StoreError> {
    let is_embedded = settings.etcd.is_none() && !settings.is_relay();
    let is_empty = || home.database().metadata().is_ok_and(|file| file.len() == 0);
    let has_keepers = |node: &String| ringkeeper_node::has_keepers(home, node);
    if is_embedded && is_empty() && home.nodes().iter().any(has_keepers) {
        return Err(StoreError::truncated(home.database()));
    }
    Ok(())
}

/// What is wrong and how to repair it, if the machine's settings or embedded store are damaged.
pub async fn find(home: &Home) -> Option<Failure> {
    let settings = match Settings::load(home) {
        Ok(settings) if settings.etcd.is_none() && !settings.is_relay() => settings,
        Err(error @ SettingsError::Damaged { .. }) => return Some(error.into()),
        _ => return None,
    };
    let read = async {
        check_not_truncated(home, &settings)?;
        Record::open(home, None)?.status(false).await
    };
    read.await.err().filter(StoreError::is_damaged_file).map(Failure::from)
}

/// Ends all ranks and gateways on this machine, and returns how many there were.
///
/// The daemons of a cluster or a service stay, so that they go on once the file is repaired.
pub async fn end_ranks(home: &Home) -> Result<usize, Failure> {
    if !Settings::load(home).is_ok_and(|settings| settings.stays()) {
        daemons::stop_all(home).await?;
    }
    Ok(ringkeeper_node::end_all_launches(home).await)
}
