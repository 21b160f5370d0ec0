//! Text with placeholders. Other braces, and whatever a variable holds, stay as they are.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::error::{SpecError, suggest};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Template(Vec<Piece>);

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
    Rank,
    NodeRank,
    Nodes,
    WorldSize,
    HeadAddress,
    HeadPort,
    EnginePort,
    NodeAddress,
}

const PLACEHOLDERS: [(&str, Placeholder); 8] = [
    ("rank", Placeholder::Rank),
    ("node_rank", Placeholder::NodeRank),
    ("nodes", Placeholder::Nodes),
    ("world_size", Placeholder::WorldSize),
    ("head_address", Placeholder::HeadAddress),
    ("head_port", Placeholder::HeadPort),
    ("engine_port", Placeholder::EnginePort),
    ("node.address", Placeholder::NodeAddress),
];

/// Reserved, so that no job comes to rely on their staying as they are.
const RESERVED: [&str; 3] = ["node.interface", "node.hca", "node.gid_index"];

impl Template {
    pub(super) fn parse(text: &str, vars: &BTreeMap<String, String>) -> Result<Self, SpecError> {
        let mut template = Self(Vec::new());
        let mut parts = text.split('{');
        template.push_text(parts.next().unwrap_or_default());
        for part in parts {
            let (name, rest) = part.split_once('}').unwrap_or_default();
            if let Some(var) = name.strip_prefix("vars.") {
                template.push_text(vars.get(var).ok_or_else(|| undefined(var, vars))?);
                template.push_text(rest);
            } else if let Some((_, known)) = PLACEHOLDERS.iter().find(|(known, _)| *known == name) {
                template.0.push(Piece::Placeholder(*known));
                template.push_text(rest);
            } else if RESERVED.contains(&name) {
                let problem = format!("this release cannot fill in `{{{name}}}`");
                return Err(SpecError::new(problem, "Write the value itself."));
            } else {
                template.push_text("{");
                template.push_text(part);
            }
        }
        Ok(template)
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

    pub(crate) fn render(&self, value: impl Fn(Placeholder) -> String) -> String {
        let render = |piece: &Piece| match piece {
            Piece::Text(text) => text.clone(),
            Piece::Placeholder(placeholder) => value(*placeholder),
        };
        self.0.iter().map(render).collect()
    }
}

fn undefined(var: &str, vars: &BTreeMap<String, String>) -> SpecError {
    let mut fix = format!("Set it under [vars], or pass --var {var}=VALUE.");
    if !vars.is_empty() {
        fix = format!("{} Or: {fix}", suggest(var, vars.keys().map(String::as_str)));
    }
    SpecError::new(format!("the variable `{var}` has no value"), fix)
}
