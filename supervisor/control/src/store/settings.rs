//! How to reach etcd.

use std::fmt;

use serde::{Deserialize, Serialize};

/// Holds certificates and keys as PEM text, not as paths, so that it can go to other machines.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct EtcdSettings {
    /// `http://HOST:PORT` or `https://HOST:PORT`, one for each etcd member.
    pub urls: Vec<String>,
    /// Names this cluster's keys, which all lie under `/ringkeeper/CLUSTER/`.
    pub cluster: String,
    /// The authority that signed etcd's certificates.
    pub ca: Option<String>,
    /// Ours, for an etcd that asks its clients for one.
    pub certificate: Option<String>,
    pub key: Option<String>,
    pub user: Option<String>,
    pub password: Option<String>,
}

/// Leaves out the secrets.
impl fmt::Debug for EtcdSettings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("EtcdSettings")
            .field("urls", &self.urls)
            .field("cluster", &self.cluster)
            .field("user", &self.user)
            .finish_non_exhaustive()
    }
}
