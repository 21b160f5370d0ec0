//! The keys of a job file, their limits and their defaults.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::Path;
use std::time::Duration;

use toml::de::DeTable;

use super::error::{SpecError, suggest};
use super::template::uses_variable;
use super::toml_reader::{Source, Table, Value};
use super::{
    Intent, JobSpec, NCCL_NET, RDMA_ONLY, Template, Timeouts, Topology, container, file_name, idle,
    parking, patience, performance, role, serve,
};
use crate::{DEFAULT_RESTART_BUDGET, NodeName, UNLIMITED_RESTART_BUDGET};

/// The largest job file that is accepted.
pub const MAX_FILE_BYTES: usize = 256 << 10;
const MAX_NODES: u32 = 1024;
const MAX_RANKS_PER_NODE: u32 = 64;
const MAX_RESTARTS: u32 = 1_000_000;

pub(super) const KEYS: [&str; 21] = [
    "name",
    "command",
    "prepare",
    "nodes",
    "ranks_per_node",
    "gpus_per_rank",
    "topology",
    "intent",
    "vars",
    "env",
    "timeouts",
    "restart",
    "checkpoint",
    "serve",
    "role",
    "before_launch",
    "on",
    "container",
    "memory",
    "nccl",
    "performance",
];
const RESTART_KEYS: [&str; 7] =
    ["patience", "budget", "limit", "start_budget", "warm", "offline", "evict_stragglers"];

/// What parsing a job file needs besides its text.
#[derive(Clone, Debug, Default)]
pub struct FileContext {
    /// The file's absolute path.
    pub path: String,
    /// The variables given by `--var`.
    pub vars: BTreeMap<String, String>,
    /// The folder that holds a checkpoint store for each job that names none.
    pub checkpoints: String,
}

/// A valid job file, which still knows the positions of its keys.
#[derive(Debug)]
pub struct JobFile {
    /// What the file asks for.
    pub spec: JobSpec,
    text: String,
    spans: BTreeMap<&'static str, Range<usize>>,
}

/// Decodes a file that is UTF-8, or UTF-16 with a byte-order mark.
pub fn decode(bytes: &[u8]) -> Result<String, SpecError> {
    if bytes.len() > MAX_FILE_BYTES {
        let problem = format!("a job file may hold at most {} KiB", MAX_FILE_BYTES >> 10);
        return Err(SpecError::new(problem, "Check that this is the right file."));
    }
    let (text, _, has_errors) = encoding_rs::UTF_8.decode(bytes);
    let Some(at) = text.find(char::REPLACEMENT_CHARACTER).filter(|_| has_errors) else {
        return Ok(text.into());
    };
    Err(SpecError::new("this is not UTF-8 text", "Save the file as UTF-8.").at(&text, at..at))
}

impl JobFile {
    /// Parses and validates a job file, fills in its variables and applies the defaults.
    pub fn parse(text: &str, context: &FileContext) -> Result<Self, SpecError> {
        let document = DeTable::parse(text).map_err(|error| not_toml(text, &error))?;
        let root = |vars, roles| Table::root(Source { text, vars, roles }, document.get_ref());
        let vars = vars(&root(&context.vars, &[]).table("vars")?, text, context)?;
        let roles = role::names(&root(&vars, &[]))?;
        let root = root(&vars, &roles).only(&KEYS)?;

        let main_role = role::tables(&root)?.pop();
        let places = [
            ("command", main_role.and_then(|(_, it)| it.get("command")).or(root.get("command"))),
            ("prepare", root.get("prepare")),
            ("serve.listen", root.table("serve")?.get("listen")),
        ];
        let spans = places.into_iter().filter_map(|(key, value)| Some((key, value?.span())));
        let spec = spec(&root, context)?;
        root.table("restart")?.read("warm", |warm| parking::check(&spec, warm))?;
        Ok(Self { spec, text: text.into(), spans: spans.collect() })
    }

    /// The file's text.
    pub fn text(&self) -> &str {
        &self.text
    }

    /// Makes an error at `command`, `prepare` or `serve.listen`, for a problem that only the
    /// machine could reveal, such as a missing program.
    pub fn error_at(&self, key: &str, problem: String, fix: &str) -> SpecError {
        let error = SpecError::new(problem, fix);
        match self.spans.get(key) {
            Some(span) => error.at(&self.text, span.clone()),
            None => error,
        }
    }
}

fn not_toml(text: &str, error: &toml::de::Error) -> SpecError {
    let span = error.span().unwrap_or_default();
    // A character pasted from a web page or a word processor is easily taken for a space or a
    // quote.
    let fix = match text.get(span.start..).and_then(|rest| rest.chars().next()) {
        Some(c) if !c.is_ascii() => format!(
            "The character there is U+{:04X}. Type it again as a plain space or quote.",
            u32::from(c)
        ),
        _ => "Job files are TOML: text goes in quotes, lists in [brackets].".into(),
    };
    SpecError::new(error.message(), fix).at(text, span)
}

fn spec(root: &Table, context: &FileContext) -> Result<JobSpec, SpecError> {
    let path = Path::new(&context.path);
    let folder = path.parent().unwrap_or(path);
    let nodes = root.read("nodes", sizes)?.unwrap_or(vec![1]);
    let ranks_per_node =
        root.read("ranks_per_node", |it| it.count(1..=MAX_RANKS_PER_NODE))?.unwrap_or(1);
    let roles = role::read(root, nodes[nodes.len() - 1], ranks_per_node)?;
    let main_command = roles.last().map(|role| role.command.clone());
    let command = main_command.or(root.read("command", Value::command)?).ok_or_else(|| {
        let fix =
            r#"Add one above the first [table], for example: command = ["python3", "train.py"]"#;
        SpecError::new("the job has no `command`", fix)
    })?;
    let name = root.read("name", name)?.unwrap_or_else(|| default_name(path));
    let serve = serve::read(root.table("serve")?, folder)?;
    let intents = [("inference", Intent::Inference), ("training", Intent::Training)];
    let topologies = [("mesh", Topology::Mesh), ("ring", Topology::Ring)];
    let default_intent = if serve.is_some() { Intent::Inference } else { Intent::Training };
    let restart = root.table("restart")?.only(&RESTART_KEYS)?;
    let restarts = |key| restart.read(key, |it| it.count(0..=MAX_RESTARTS));
    let nccl = root.table("nccl")?.only(&["plugin", "ras", "require_rdma"])?;
    let mut env = env(&root.table("env")?)?;
    if nccl.read("require_rdma", Value::switch)? == Some(true) {
        // NCCL then fails where it would have fallen back to sockets.
        env.entry(NCCL_NET.into()).or_insert(Template::from_text(RDMA_ONLY));
    }
    let performance = performance::read(root.table("performance")?, folder)?;
    if let Some(tuning) = &performance.tuning {
        env.entry(ringkeeper_tuning::VARIABLE.into()).or_insert(Template::from_text(tuning));
    }
    let store = match root.table("checkpoint")?.only(&["store"])?.read("store", store)? {
        Some(url) if url.contains("://") => url,
        Some(relative) => folder.join(relative).display().to_string(),
        None => Path::new(&context.checkpoints).join(file_name(&name)).display().to_string(),
    };
    Ok(JobSpec {
        name,
        folder: folder.display().to_string(),
        command,
        prepare: root.read("prepare", Value::command)?.unwrap_or_default(),
        before_launch: root.read("before_launch", Value::command)?.unwrap_or_default(),
        roles,
        on: root.read("on", |it| pins(it, nodes[0]))?.unwrap_or_default(),
        nodes,
        ranks_per_node,
        gpus_per_rank: root.read("gpus_per_rank", |it| it.count(0..=64))?.unwrap_or(0),
        topology: root.read("topology", |it| it.one_of(&topologies))?.unwrap_or(Topology::Mesh),
        intent: root.read("intent", |it| it.one_of(&intents))?.unwrap_or(default_intent),
        env,
        timeouts: timeouts(root.table("timeouts")?)?,
        restart_budget: restart.read("budget", budget)?.unwrap_or(DEFAULT_RESTART_BUDGET),
        patience: Some(patience::read(&restart, &root.table("timeouts")?)?),
        checkpoint_store: store,
        serve,
        serve_options: serve::read_options(root.table("serve")?)?,
        performance,
        container: container::read(root, folder)?,
        container_options: container::read_options(&root.table("container")?)?,
        memory_floor: root
            .table("memory")?
            .only(&["floor"])?
            .read("floor", Value::bytes)?
            .unwrap_or(0),
        is_plugin_off: nccl.read("plugin", Value::switch)? == Some(false),
        is_ras_off: nccl.read("ras", Value::switch)? == Some(false),
        restarts_warm: restart.read("warm", Value::switch)? == Some(true),
        restart_limit: restarts("limit")?,
        start_budget: restarts("start_budget")?,
        restarts_offline: restart.read("offline", Value::switch)? == Some(true),
        evicts_stragglers: restart.read("evict_stragglers", Value::switch)? == Some(true),
    })
}

fn vars(
    table: &Table,
    text: &str,
    context: &FileContext,
) -> Result<BTreeMap<String, String>, SpecError> {
    let declared = table.values().map(|(name, value)| Ok((name.to_owned(), value.scalar()?)));
    let mut vars: BTreeMap<_, _> = declared.collect::<Result<_, SpecError>>()?;
    for (name, value) in &context.vars {
        if !vars.contains_key(name) && !uses_variable(text, name) {
            let problem = format!("--var {name}: the job has no such variable");
            return Err(SpecError::new(problem, suggest(name, vars.keys().map(String::as_str))));
        }
        vars.insert(name.clone(), value.clone());
    }
    Ok(vars)
}

fn name(value: &Value) -> Result<String, SpecError> {
    let name = value.text()?;
    let fits = !name.trim().is_empty() && name.len() <= 1024;
    if fits { Ok(name) } else { Err(value.expected("from 1 to 1,024 bytes of text", r#""chat""#)) }
}

/// The file's own name, or its folder's if the file has a generic one.
fn default_name(path: &Path) -> String {
    let telling = path.file_stem().filter(|stem| *stem != "job" && *stem != "supervisor");
    let name = telling.or_else(|| path.parent()?.file_name());
    name.map_or("job".into(), |name| name.to_string_lossy().into_owned())
}

fn store(value: &Value) -> Result<String, SpecError> {
    let store = value.text()?;
    if store.trim().is_empty() || store.starts_with('~') {
        return Err(value.expected("a folder, written without ~, or a URL", r#""checkpoints""#));
    }
    Ok(store)
}

fn budget(value: &Value) -> Result<u32, SpecError> {
    if value.is_word("unlimited")? {
        return Ok(UNLIMITED_RESTART_BUDGET);
    }
    let what = format!(r#"a whole number from 0 to {MAX_RESTARTS}, or "unlimited""#);
    value.count(0..=MAX_RESTARTS).map_err(|_| value.expected(&what, "2"))
}

fn sizes(value: &Value) -> Result<Vec<u32>, SpecError> {
    let size = |text: &str| text.trim().parse().ok().filter(|size| (1..=MAX_NODES).contains(size));
    let mut sizes: Vec<u32> = match value.items() {
        Some(items) => items.iter().map(|it| it.count(1..=MAX_NODES)).collect::<Result<_, _>>()?,
        None => {
            let text = value.text()?;
            let (least, most) = text.split_once(':').unwrap_or((&text, &text));
            size(least).zip(size(most)).into_iter().flat_map(|(least, most)| least..=most).collect()
        }
    };
    sizes.sort();
    sizes.dedup();
    if sizes.is_empty() {
        let what =
            format!(r#"a number from 1 to {MAX_NODES}, a range like "2:4" or a list like [1, 3]"#);
        return Err(value.expected(&what, "2"));
    }
    Ok(sizes)
}

fn pins(value: &Value, min_nodes: u32) -> Result<Vec<NodeName>, SpecError> {
    let mut names = value.list(r#"["spark-1", "spark-2"]"#, |it| it.text().map(NodeName))?;
    let mut met = BTreeSet::new();
    names.retain(|name| met.insert(name.clone()));
    if names.len() < min_nodes as usize {
        let problem = format!("names fewer nodes than the {min_nodes} that the job needs");
        return Err(value.error(problem, "Name more, or lower `nodes`."));
    }
    Ok(names)
}

pub(super) fn env(table: &Table) -> Result<BTreeMap<String, Template>, SpecError> {
    let variable = |(name, value): (&str, Value)| {
        if name.is_empty() || name.contains(['=', '\0']) {
            return Err(value.error("is no name for a variable", r#"Write NAME = "value"."#));
        }
        Ok((name.to_owned(), value.template()?))
    };
    table.values().map(variable).collect()
}

fn timeouts(table: Table) -> Result<Timeouts, SpecError> {
    let table =
        table.only(&["silent", "collective", "busy", "idle", "startup", "stop", "straggler"])?;
    let read = |key, shortest, default| {
        let given = table.read(key, |value| value.duration(Duration::from_secs(shortest)))?;
        Ok::<_, SpecError>(given.unwrap_or(Duration::from_secs(default)))
    };
    Ok(Timeouts {
        silent: read("silent", 1, 3)?,
        collective: read("collective", 1, 60)?,
        busy: read("busy", 1, 10 * 60)?,
        startup: read("startup", 1, 30 * 60)?,
        stop: read("stop", 0, 10)?,
        straggler: read("straggler", 1, Timeouts::default_straggler().as_secs())?,
        idle: table.read("idle", idle::read)?.unwrap_or_default(),
    })
}
