//! The `[serve]` table.

use std::net::SocketAddr;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::SpecError;
use super::table::Table;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Serve {
    pub listen: SocketAddr,
    pub engine: Engine,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Engine {
    /// Speaks our own engine protocol.
    Ringkeeper,
}

pub(super) fn read(table: Table, _folder: &Path) -> Result<Option<Serve>, SpecError> {
    let table = table.only(&["listen", "engine", "auth"])?;
    if !table.is_present() {
        return Ok(None);
    }
    let is_open = table.read("auth", |it| it.one_of(&[("none", ())]))?.is_some();
    let listen = table.read("listen", |value| {
        let address: SocketAddr =
            (value.text()?.trim().replace("localhost:", "127.0.0.1:").parse())
                .map_err(|_| value.expected("an IP address and a port", r#""127.0.0.1:8000""#))?;
        if !address.ip().is_loopback() && !is_open {
            let fix =
                r#"Listen on 127.0.0.1, or add auth = "none" under [serve] if you mean that."#;
            return Err(value.error("would let anyone on the network use the model", fix));
        }
        Ok(address)
    })?;
    let engine = table.read("engine", |it| it.one_of(&[("ringkeeper", Engine::Ringkeeper)]))?;
    Ok(Some(Serve {
        listen: listen.unwrap_or(SocketAddr::from(([127, 0, 0, 1], 8000))),
        engine: engine.unwrap_or(Engine::Ringkeeper),
    }))
}
