//! Text with placeholders. Other braces, and whatever a variable holds, stay as they are.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::error::{SpecError, suggest};
use super::toml_reader::Source;

/// Text whose placeholders are filled in at each launch.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Template(Vec<Piece>);

/// A part of a [`Template`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Piece {
    Text(String),
    Placeholder(Placeholder),
}

/// A value that is known only at launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Placeholder {
    /// `{rank}`: the rank's number.
    Rank,
    /// `{node_rank}`: the node's place in the ring.
    NodeRank,
    /// `{nodes}`: how many nodes the ring has.
    Nodes,
    /// `{world_size}`: how many ranks the job has.
    WorldSize,
    /// `{head_address}`: the first node's IP address.
    HeadAddress,
    /// `{head_port}`: a free port on the first node, for the rendezvous.
    HeadPort,
    /// `{engine_port}`: the port on which the gateway expects the engine.
    EnginePort,
    /// `{node.address}`: this node's IP address.
    NodeAddress,
    /// `{restarts}`: how often the run has restarted.
    Restarts,
    /// A value that the node looks up.
    Local(Local),
    /// `{port}`: the rank's own port, in a job with roles.
    Port,
    /// `{endpoints.ROLE}`: the address and port of each rank of the role with this index.
    Endpoints(usize),
}

/// A placeholder whose value only the node can know, and looks up at each launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Local {
    /// `{node.interface}`: the network interface that has the ring's address.
    Interface,
    /// `{node.hca}`: the RDMA devices that go with that interface.
    Hca,
    /// `{node.gid_index}`: the RoCE v2 GID entry of the ring's address.
    GidIndex,
}

impl Local {
    /// The text that stands for this placeholder in an order. It starts with a NUL, which no user's
    /// text can hold.
    pub fn mark(self) -> &'static str {
        match self {
            Self::Interface => "\0{node.interface}",
            Self::Hca => "\0{node.hca}",
            Self::GidIndex => "\0{node.gid_index}",
        }
    }
}

const PLACEHOLDERS: [(&str, Placeholder); 12] = [
    ("rank", Placeholder::Rank),
    ("node_rank", Placeholder::NodeRank),
    ("nodes", Placeholder::Nodes),
    ("world_size", Placeholder::WorldSize),
    ("head_address", Placeholder::HeadAddress),
    ("head_port", Placeholder::HeadPort),
    ("engine_port", Placeholder::EnginePort),
    ("restarts", Placeholder::Restarts),
    ("node.address", Placeholder::NodeAddress),
    ("node.interface", Placeholder::Local(Local::Interface)),
    ("node.hca", Placeholder::Local(Local::Hca)),
    ("node.gid_index", Placeholder::Local(Local::GidIndex)),
];

impl Template {
    pub(super) fn parse(text: &str, source: Source) -> Result<Self, SpecError> {
        let Source { vars, roles, .. } = source;
        let mut template = Self(Vec::new());
        let mut parts = text.split('{');
        template.push_text(parts.next().unwrap_or_default());
        for part in parts {
            let (name, rest) = part.split_once('}').unwrap_or_default();
            if let Some(var) = name.strip_prefix("vars.") {
                template.push_text(vars.get(var).ok_or_else(|| undefined(var, vars))?);
                template.push_text(rest);
            } else if let Some(known) = placeholder(name, roles)? {
                template.0.push(Piece::Placeholder(known));
                template.push_text(rest);
            } else {
                template.push_text("{");
                template.push_text(part);
            }
        }
        Ok(template)
    }

    pub(super) fn from_text(text: &str) -> Self {
        Self(vec![Piece::Text(text.into())])
    }

    fn push_text(&mut self, text: &str) {
        match self.0.last_mut() {
            Some(Piece::Text(last)) => last.push_str(text),
            _ => self.0.push(Piece::Text(text.into())),
        }
    }

    /// The text, if it holds no placeholder.
    pub fn literal(&self) -> Option<&str> {
        if let [Piece::Text(text)] = self.0.as_slice() { Some(text) } else { None }
    }

    /// Whether the text between the placeholders contains `words`.
    pub fn contains(&self, words: &str) -> bool {
        self.0.iter().any(|piece| matches!(piece, Piece::Text(text) if text.contains(words)))
    }

    /// The text as it would be on the node at `address`, if it depends on nothing but the node.
    /// What only the node can look up stays marked, as in an order.
    pub fn on_node(&self, address: &str) -> Option<String> {
        let texts = self.0.iter().map(|piece| match piece {
            Piece::Text(text) => Some(text.as_str()),
            Piece::Placeholder(Placeholder::NodeAddress) => Some(address),
            Piece::Placeholder(Placeholder::Local(local)) => Some(local.mark()),
            Piece::Placeholder(_) => None,
        });
        texts.collect()
    }

    pub(super) fn placeholders(&self) -> impl Iterator<Item = Placeholder> {
        self.0.iter().filter_map(|piece| match piece {
            Piece::Placeholder(placeholder) => Some(*placeholder),
            Piece::Text(_) => None,
        })
    }

    pub(crate) fn render(&self, value: impl Fn(Placeholder) -> String) -> String {
        let render = |piece: &Piece| match piece {
            Piece::Text(text) => text.clone(),
            Piece::Placeholder(placeholder) => value(*placeholder),
        };
        self.0.iter().map(render).collect()
    }
}

pub(super) fn uses_variable(text: &str, name: &str) -> bool {
    text.contains(&format!("{{vars.{name}}}"))
}

fn placeholder(name: &str, roles: &[String]) -> Result<Option<Placeholder>, SpecError> {
    Ok(match name.strip_prefix("endpoints.") {
        Some(role) if !roles.is_empty() => {
            let index = roles.iter().position(|known| known == role).ok_or_else(|| {
                let fix = suggest(role, roles.iter().map(String::as_str));
                SpecError::new(format!("the job has no role `{role}`"), fix)
            })?;
            Some(Placeholder::Endpoints(index))
        }
        None if name == "port" && !roles.is_empty() => Some(Placeholder::Port),
        _ => PLACEHOLDERS.iter().find(|(known, _)| *known == name).map(|(_, it)| *it),
    })
}

fn undefined(var: &str, vars: &BTreeMap<String, String>) -> SpecError {
    let mut fix = format!("Set it under [vars], or pass --var {var}=VALUE.");
    if !vars.is_empty() {
        fix = format!("{} Or: {fix}", suggest(var, vars.keys().map(String::as_str)));
    }
    SpecError::new(format!("the variable `{var}` has no value"), fix)
}
