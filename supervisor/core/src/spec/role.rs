//! `[[role]]`: the commands of a job that has several, and which rank runs which where.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::toml_reader::{Table, Value};
use super::{JobSpec, Placeholder, SpecError, Template, file};

/// The most ranks that a node may have in a job with roles. Each takes one of the few ports that a
/// node offers.
const MAX_RANKS_PER_NODE: usize = 8;
const KEYS: [&str; 10] =
    ["name", "command", "args", "env", "on", "ready", "ready_path", "persist", "group", "when"];

/// One of a job's commands, and the nodes that run it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Role {
    /// The role's name, which is unique in the job.
    pub name: String,
    /// What the role's ranks run.
    pub command: Vec<Template>,
    /// Environment variables that are set on top of the job's.
    pub env: BTreeMap<String, Template>,
    /// The nodes that run the role.
    pub on: RoleNodes,
    /// Whether the role's ranks are ready only once they listen on their `{port}`, and not as soon
    /// as they run.
    pub must_listen: bool,
    /// The path that must also answer a GET with 200, for a role with `ready = "http"`.
    #[serde(default)]
    pub ready_path: Option<String>,
    /// Whether the role's ranks outlive the restarts of the others.
    #[serde(default)]
    pub persists: bool,
    /// Whether the ranks of a persistent role are only ever replaced together. They then have a
    /// `{head_port}` of their own.
    #[serde(default)]
    pub is_group: bool,
}

/// The nodes that a role runs on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum RoleNodes {
    /// Every node of the ring.
    All,
    /// Only the first node.
    Head,
    /// Every node but the first.
    Workers,
}

/// A rank's position in its job: the indices of its role and of its node in the ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RankPosition {
    pub role: usize,
    pub node: usize,
}

impl JobSpec {
    /// The index of the role that starts last. A job with a plain `command` has only that one.
    pub(crate) fn main_role(&self) -> usize {
        self.roles.len().saturating_sub(1)
    }

    pub(crate) fn role_name(&self, role: usize) -> &str {
        self.roles.get(role).map_or("main", |role| &role.name)
    }

    pub(crate) fn persists(&self, role: usize) -> bool {
        self.roles.get(role).is_some_and(|role| role.persists)
    }

    pub(crate) fn is_group(&self, role: usize) -> bool {
        self.roles.get(role).is_some_and(|role| role.is_group)
    }

    /// The position of each rank in turn. The main role comes first, so that rank 0 is the engine
    /// and is on the first node.
    pub(crate) fn positions(&self, nodes: usize) -> impl Iterator<Item = RankPosition> {
        (0..=self.main_role()).rev().flat_map(move |role| {
            let nodes = match self.roles.get(role).map_or(RoleNodes::All, |role| role.on) {
                RoleNodes::All => 0..nodes,
                RoleNodes::Head => 0..1,
                RoleNodes::Workers => 1..nodes,
            };
            let count = self.ranks_per_node as usize;
            nodes.flat_map(move |node| std::iter::repeat_n(RankPosition { role, node }, count))
        })
    }
}

/// The tables of the roles that their `when` does not leave out.
pub(super) fn tables<'a>(root: &Table<'a>) -> Result<Vec<(Value<'a>, Table<'a>)>, SpecError> {
    let is_on = |when: &Value| match when.scalar()?.contains("{vars.") {
        true => Ok(!when.text()?.is_empty()),
        false => Err(when.expected("a variable, which is empty for off", r#""{vars.cache}""#)),
    };
    let mut tables = Vec::new();
    for (whole, table) in root.tables("role")? {
        let table = table.only(&KEYS)?;
        if table.read("when", is_on)?.unwrap_or(true) {
            tables.push((whole, table));
        }
    }
    Ok(tables)
}

/// Reads the roles' names. This comes before all else, since placeholders may name any of them.
pub(super) fn names(root: &Table) -> Result<Vec<String>, SpecError> {
    let mut names = Vec::new();
    for (whole, role) in tables(root)? {
        let value = role.get("name").ok_or_else(|| lacks(&whole, r#"name = "worker""#))?;
        let name = value.text()?;
        if name.is_empty() || !name.chars().all(|c| c.is_alphanumeric() || "-_".contains(c)) {
            return Err(value.expected("letters, digits, - and _", r#""worker""#));
        } else if names.contains(&name) {
            return Err(value.error("is that of an earlier role", "Give each role its own."));
        }
        names.push(name);
    }
    Ok(names)
}

pub(super) fn read(
    root: &Table,
    max_nodes: u32,
    ranks_per_node: u32,
) -> Result<Vec<Role>, SpecError> {
    let tables = tables(root)?;
    let wholes: Vec<_> = tables.iter().map(|(whole, _)| whole.clone()).collect();
    let has_args = tables.iter().any(|(_, table)| table.get("args").is_some());
    let roles = tables.into_iter().enumerate().map(|(index, it)| role(index, it, root));
    let roles: Vec<_> = roles.collect::<Result<_, _>>()?;
    let Some((main, whole)) = roles.last().zip(wholes.last()) else { return Ok(roles) };

    if let Some(command) = root.get("command").filter(|_| !has_args) {
        let fix =
            "Give a role `args` in place of its `command`, or move this to a role of its own.";
        Err(command.error("is used by no role", fix))
    } else if main.on == RoleNodes::Workers {
        let fix = r#"Put a role with on = "head" or on = "all" last."#;
        Err(whole.error("is the last to start, so it must run on the first node", fix))
    } else if main.persists {
        let fix = "Put the role that uses it last, or remove `persist`.";
        Err(whole.error("is the last to start, so it cannot persist", fix))
    } else if max_nodes > 1 && roles.iter().all(|role| role.on == RoleNodes::Head) {
        let fix = r#"Give a role on = "workers" or on = "all", or set nodes = 1."#;
        Err(whole.error("leaves all nodes but the first with nothing to run", fix))
    } else if roles.len() * ranks_per_node as usize > MAX_RANKS_PER_NODE {
        let problem = format!("makes over {MAX_RANKS_PER_NODE} ranks on a node");
        Err(whole.error(problem, "Use fewer roles, or lower `ranks_per_node`."))
    } else {
        Ok(roles)
    }
}

fn role(index: usize, (whole, table): (Value, Table), root: &Table) -> Result<Role, SpecError> {
    let choices =
        [("all", RoleNodes::All), ("head", RoleNodes::Head), ("workers", RoleNodes::Workers)];
    let readiness = [("started", (false, false)), ("port", (true, false)), ("http", (true, true))];
    let (must_listen, is_http) =
        table.read("ready", |it| it.one_of(&readiness))?.unwrap_or_default();
    let path = table.read("ready_path", |it| ready_path(it, is_http))?;
    let mut role = Role {
        name: table.read("name", Value::text)?.unwrap_or_default(),
        command: command(&whole, &table, root)?,
        env: file::env(&table.table("env")?)?,
        on: table.read("on", |it| it.one_of(&choices))?.unwrap_or(RoleNodes::All),
        must_listen,
        ready_path: is_http.then(|| path.unwrap_or("/health".into())),
        persists: table.read("persist", Value::switch)?.unwrap_or(false),
        is_group: table.read("group", Value::switch)?.unwrap_or(false),
    };
    if let Some(persist) = table.get("persist").filter(|_| role.persists) {
        role.is_group |= names_own_peers(&role, index, &persist)?;
    } else if let Some(group) = table.get("group").filter(|_| role.is_group) {
        return Err(group.error("is only for a persistent role", "Add: persist = true"));
    }
    Ok(role)
}

fn ready_path(value: &Value, is_http: bool) -> Result<String, SpecError> {
    let path = value.text()?;
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "/-._~%!$&'()*+,;=:@?".contains(c);
    if !is_http {
        Err(value.error("is only for a role that is asked over HTTP", r#"Set ready = "http"."#))
    } else if !path.starts_with('/') || !path.chars().all(is_allowed) {
        Err(value.expected("the path of a URL, starting with /", r#""/health""#))
    } else {
        Ok(path)
    }
}

/// Whether a persistent role's ranks are told where to find each other, which makes them a group.
/// Fails if they are told of any other port, since they would outlive it.
fn names_own_peers(role: &Role, index: usize, persist: &Value) -> Result<bool, SpecError> {
    let used = || role.command.iter().chain(role.env.values()).flat_map(Template::placeholders);
    let is_own = |it| [Placeholder::HeadPort, Placeholder::Endpoints(index)].contains(&it);
    let is_port = |it| matches!(it, Placeholder::EnginePort | Placeholder::Endpoints(_));
    if used().any(|it| is_port(it) && !is_own(it)) {
        return Err(persist.error(
            "cannot go with {engine_port} or another role's {endpoints}, which a restart changes",
            "Let this role listen on its {port}, and give its {endpoints} to the roles that use it.",
        ));
    }
    Ok(used().any(is_own))
}

/// The role's own `command`, or the job's followed by the role's `args`.
fn command(whole: &Value, role: &Table, root: &Table) -> Result<Vec<Template>, SpecError> {
    match (role.get("command"), role.get("args"), root.get("command")) {
        (Some(own), None, _) => own.command(),
        (None, Some(args), Some(shared)) => Ok([shared.command()?, args.arguments()?].concat()),
        (Some(_), Some(args), _) => Err(args.error(
            "cannot stand beside the role's own `command`",
            "Move these arguments into that command, or remove it to use the job's.",
        )),
        (None, Some(args), None) => Err(args.error(
            "is added to the job's `command`, but the job has none",
            "Add a `command` above the first [table], or give this role one in place of `args`.",
        )),
        (None, None, Some(_)) => Err(whole.error(
            "has neither `args` nor `command`",
            "To run the job's command as it is, add: args = []",
        )),
        (None, None, None) => Err(lacks(whole, r#"command = ["python3", "serve.py"]"#)),
    }
}

fn lacks(role: &Value, example: &str) -> SpecError {
    let key = example.split(' ').next().unwrap_or_default();
    role.error(format_args!("has no `{key}`"), format!("Add one, for example: {example}"))
}
