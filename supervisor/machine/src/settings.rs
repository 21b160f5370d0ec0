//! The machine's settings file, `state/machine.json`. It holds secrets, so only its owner may read it.

use std::env;
use std::fs::{self, File};
use std::io::{self, Write};
use std::net::{IpAddr, Ipv4Addr};

use std::path::{Path, PathBuf};

use ringkeeper_control::{EtcdSettings, Membership, Role};
use ringkeeper_host::Home;
use ringkeeper_host::program::inheritable_variables;
use ringkeeper_proto::node::{Environment, Launch};
use ringkeeper_trust::Secret;
use serde::{Deserialize, Serialize};

use crate::run_homes::is_run_home;

const VERSION: u32 = 1;

/// A machine's name, addresses, GPUs, store and membership.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    version: u32,
    /// The machine's name. It is absent unless the machine has joined a cluster, or was named as
    /// the founder.
    pub name: Option<String>,
    /// The address at which ranks listen. It is loopback if absent.
    pub ring_address: Option<IpAddr>,
    /// The GPUs that ranks may use. If absent, they may use all that the daemons see.
    pub gpus: Option<Vec<String>>,
    /// Whether the machine takes ranks only in place of a node that has failed.
    pub is_spare: bool,
    /// How many node daemons the machine runs.
    pub local_nodes: usize,
    /// Whether systemd starts the daemons.
    pub has_service: bool,
    /// How to reach etcd. It is absent if the store is embedded.
    pub etcd: Option<EtcdSettings>,
    /// The machine's role and credentials in its cluster. It is absent on a lone machine.
    pub membership: Option<Membership>,
    /// The real settings, while a `supervisor run` of release 0.1.0 has replaced them.
    #[serde(rename = "before_visit", default, skip_serializing_if = "Option::is_none")]
    pub(crate) legacy_backup: Option<Box<Settings>>,
    /// The secret that a lone machine uses in place of a cluster's.
    own_secret: Secret,
}

/// Why the settings cannot be loaded or saved.
#[derive(Debug, thiserror::Error)]
pub enum SettingsError {
    /// A newer release wrote the file.
    #[error(
        "{path} has version {found}, and this release reads up to {VERSION}\n\
         Nothing was changed. Upgrade Ringkeeper, or set RINGKEEPER_HOME to another folder."
    )]
    TooNew {
        /// The settings file.
        path: PathBuf,
        /// The version of its format.
        found: u32,
    },
    /// The file cannot be parsed.
    #[error(
        "{path} is damaged: {source}\n\
         Restore it, or move it away and join the cluster again."
    )]
    Damaged {
        /// The settings file.
        path: PathBuf,
        /// What the parser found.
        source: serde_json::Error,
    },
    /// The home belongs to another user.
    #[error(
        "refused: {0} belongs to another user\n\
         Run this as that user, or set RINGKEEPER_HOME to a folder of your own."
    )]
    NotOurs(PathBuf),
    /// The file cannot be read or written.
    #[error("cannot use {path}: {source}")]
    Io {
        /// The settings file.
        path: PathBuf,
        /// The error of the system.
        source: io::Error,
    },
}

impl Settings {
    /// The surroundings of a task on `node`. As for a job's ranks, this process's variables apply
    /// on this machine, and `folder` wherever it exists.
    pub fn task_launch(&self, node: &str, folder: String) -> Launch {
        let is_here = self.nodes().iter().any(|own| own == node);
        let inherited = is_here.then(|| Environment { variables: inheritable_variables() });
        Launch { folder, inherited, job: "task".into(), ..Launch::default() }
    }

    /// This machine's nodes if it is in a cluster, and `None` on a lone machine.
    pub fn cluster_nodes(&self) -> Option<Vec<String>> {
        self.membership.as_ref().map(|_| self.nodes())
    }

    /// The default settings: one node, in no cluster.
    pub fn lone() -> Self {
        Self {
            version: VERSION,
            name: None,
            ring_address: None,
            gpus: None,
            is_spare: false,
            local_nodes: 1,
            has_service: false,
            etcd: None,
            membership: None,
            legacy_backup: None,
            own_secret: Secret::random(),
        }
    }

    /// Reads the home's settings. A home without the file has the defaults.
    pub fn load(home: &Home) -> Result<Self, SettingsError> {
        #[derive(Deserialize)]
        struct Header {
            version: u32,
        }
        let path = home.settings();
        let json = match fs::read(&path).map_err(|error| (error.kind(), error)) {
            Ok(json) => json,
            Err((io::ErrorKind::NotFound, _)) => return Ok(Self::lone()),
            Err((io::ErrorKind::PermissionDenied, _)) => {
                return Err(SettingsError::NotOurs(home.root().into()));
            }
            Err((_, source)) => return Err(SettingsError::Io { path, source }),
        };
        let damaged = |source| SettingsError::Damaged { path: path.clone(), source };
        match serde_json::from_slice::<Header>(&json).map_err(damaged)?.version {
            found if found > VERSION => Err(SettingsError::TooNew { path, found }),
            _ => serde_json::from_slice(&json).map_err(damaged),
        }
    }

    pub(crate) fn save(&self, home: &Home) -> Result<(), SettingsError> {
        let json = serde_json::to_vec_pretty(self).expect("settings have only text keys");
        let path = home.settings();
        replace(&path, &json).map_err(|source| SettingsError::Io { path, source })
    }

    /// The machine's name, which is unique in its cluster and is also the name of its first node.
    pub fn machine(&self) -> String {
        self.node(0)
    }

    /// The names of the machine's nodes.
    pub fn nodes(&self) -> Vec<String> {
        (0..self.local_nodes).map(|index| self.node(index)).collect()
    }

    fn node(&self, index: usize) -> String {
        match (&self.name, index) {
            (None, _) => format!("n{index}"),
            (Some(name), 0) => name.clone(),
            (Some(name), _) => format!("{name}-{index}"),
        }
    }

    /// The address at which ranks listen.
    pub fn ring_address(&self) -> IpAddr {
        self.ring_address.unwrap_or(Ipv4Addr::LOCALHOST.into())
    }

    /// The machine's role in its cluster, or `None` on a lone machine.
    pub fn role(&self) -> Option<Role> {
        self.membership.as_ref().map(|membership| membership.role)
    }

    /// Whether the store is embedded on another machine, so that only that one's controller can
    /// read it.
    pub fn is_relay(&self) -> bool {
        matches!(self.role(), Some(Role::Relay { .. }))
    }

    /// Whether the daemons keep running after the last job.
    pub fn stays(&self) -> bool {
        self.membership.is_some() || self.has_service
    }

    /// Whether the home is in a standing cluster, and not just in one for a `supervisor run`.
    pub fn is_standing_member(&self, home: &Home) -> bool {
        self.membership.is_some() && self.legacy_backup.is_none() && !is_run_home(home)
    }

    /// The cluster's secret, or a lone machine's own.
    pub fn secret(&self) -> &Secret {
        self.membership.as_ref().map_or(&self.own_secret, |it| &it.credentials.secret)
    }

    /// Goes back to the embedded store. The secret changes too, so that a later move to etcd gets
    /// an empty prefix there.
    pub fn drop_etcd(&mut self) {
        (self.etcd, self.own_secret) = (None, Secret::random());
    }

    /// A unique name for the cluster, which reveals nothing about its secret.
    pub fn cluster_id(&self) -> String {
        hex::encode(&self.secret().key_for("cluster id")[..8])
    }

    /// A name for the store that numbers this machine's runs.
    pub fn store_name(&self) -> String {
        match &self.etcd {
            Some(etcd) => etcd.cluster.clone(),
            None if self.is_relay() => self.cluster_id(),
            None => "embedded".into(),
        }
    }
}

/// The user's folder for configuration, which is `~/.config` unless `XDG_CONFIG_HOME` is set.
pub fn config_folder() -> Option<PathBuf> {
    let set = env::var_os("XDG_CONFIG_HOME").filter(|it| !it.is_empty()).map(PathBuf::from);
    set.or_else(|| Some(env::home_dir()?.join(".config")))
}

/// Replaces a file with a private one. After a power cut, it is either the old one or the new.
fn replace(path: &Path, contents: &[u8]) -> io::Result<()> {
    let folder = path.parent().unwrap_or(path);
    let mut draft = tempfile::NamedTempFile::new_in(folder)?;
    draft.write_all(contents)?;
    draft.as_file().sync_all()?;
    draft.persist(path)?;
    File::open(folder)?.sync_all()
}

/// The fixture's keys are placeholders.
#[test]
fn the_first_format_is_still_read_whole() {
    let stored = include_str!("format-1.json");
    let settings: Settings = serde_json::from_str(stored).unwrap();
    assert!(settings.membership.is_some() && settings.nodes() == ["spark-1", "spark-1-1"]);
    assert_eq!(serde_json::to_string_pretty(&settings).unwrap(), stored.trim_end());
}
