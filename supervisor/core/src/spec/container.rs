//! The `[container]` table.

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::SpecError;
use super::toml_reader::{Table, Value};

const KEYS: [&str; 11] = [
    "image",
    "mounts",
    "devices",
    "gpus",
    "ulimits",
    "entrypoint",
    "inherit",
    "user",
    "privileged",
    "io_uring",
    "cache_limit",
];

/// The container in which each rank runs.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Container {
    /// The image's name.
    pub image: String,
    /// The folders to mount from the host.
    pub mounts: Vec<Mount>,
    /// The host's device files to pass in.
    pub devices: Vec<String>,
    /// Whether the container gets the job's GPUs, or all of the node's if the job reserves none.
    pub has_gpus: bool,
    /// Resource limits by name, each both soft and hard. -1 is no limit.
    pub ulimits: BTreeMap<String, i64>,
    /// The entry point that goes before the command. `None` keeps the image's own.
    pub entrypoint: Option<Vec<String>>,
    /// The names of the environment variables that are passed in from outside.
    pub inherit: Vec<String>,
    /// The user to run as. `None` keeps the image's own.
    pub user: Option<String>,
    /// Whether the container is privileged.
    pub is_privileged: bool,
}

/// The further settings of a [`Container`]. The default is how release 0.1.0 ran every container.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct ContainerOptions {
    /// Whether the container may use io_uring, which Docker forbids by default.
    pub allows_io_uring: bool,
    /// The size in bytes to which the job's cache folder is cut down when a run starts.
    pub cache_limit: Option<u64>,
}

/// A bind mount of a container.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mount {
    /// The path on the host. It is absolute, or starts with `~`, which each node expands for
    /// itself.
    pub outside: String,
    /// The absolute path in the container.
    pub inside: String,
    /// Whether the container may only read it.
    pub is_read_only: bool,
}

pub(super) fn read(root: &Table, folder: &Path) -> Result<Option<Container>, SpecError> {
    let Some(whole) = root.get("container") else { return Ok(None) };
    let table = root.table("container")?.only(&KEYS)?;
    let no_image = || {
        whole.error("has no `image`", r#"Add one, for example: image = "vllm/vllm-openai:v0.28.0""#)
    };

    let ulimits = table.table("ulimits")?;
    let ulimits = ulimits.values().map(|(name, value)| Ok((name.into(), limit(&value)?)));
    let mounts = |it: &Value| it.list(r#"["/data:/data:ro"]"#, |it| mount(it, folder));
    let inherit = table.read("inherit", |it| it.list(r#"["HF_TOKEN"]"#, Value::text))?;
    Ok(Some(Container {
        image: table.read("image", image)?.ok_or_else(no_image)?,
        mounts: table.read("mounts", mounts)?.unwrap_or_default(),
        devices: (table.read("devices", |it| it.list(r#"["/dev/kfd"]"#, device))?)
            .unwrap_or_default(),
        has_gpus: (table.read("gpus", |it| it.one_of(&[("all", true), ("none", false)]))?)
            .unwrap_or(true),
        ulimits: ulimits.collect::<Result<_, SpecError>>()?,
        entrypoint: table.read("entrypoint", entrypoint)?.unwrap_or(Some(Vec::new())),
        inherit: inherit.unwrap_or(vec!["HF_TOKEN".into()]),
        user: table.read("user", Value::text)?,
        is_privileged: table.read("privileged", Value::switch)?.unwrap_or(false),
    }))
}

pub(super) fn read_options(table: &Table) -> Result<ContainerOptions, SpecError> {
    Ok(ContainerOptions {
        allows_io_uring: table.read("io_uring", Value::switch)?.unwrap_or(false),
        cache_limit: table.read("cache_limit", Value::bytes)?,
    })
}

/// Reads an image's name. The name becomes part of a URL, so only a valid reference is accepted.
fn image(value: &Value) -> Result<String, SpecError> {
    let image = value.text()?;
    let is_reference = image.starts_with(|c: char| c.is_ascii_alphanumeric())
        && image.chars().all(|c| c.is_ascii_alphanumeric() || "._-/:@".contains(c))
        && !image.contains("..");
    if is_reference {
        return Ok(image);
    }
    Err(value.expected("an image's name", r#""vllm/vllm-openai:v0.28.0""#))
}

fn mount(value: &Value, folder: &Path) -> Result<Mount, SpecError> {
    let expected = || {
        value.expected(
            "OUTSIDE:INSIDE or OUTSIDE:INSIDE:ro, with INSIDE absolute",
            r#"["data:/data"]"#,
        )
    };
    let text = value.text()?;
    let is_read_only = text.ends_with(":ro");
    let paths = text.strip_suffix(":ro").or(text.strip_suffix(":rw")).unwrap_or(&text);
    let (outside, inside) = paths.rsplit_once(':').ok_or_else(expected)?;
    if outside.is_empty() || !inside.starts_with('/') {
        return Err(expected());
    }
    let base = if Path::new(outside).starts_with("~") { Path::new("") } else { folder };
    let outside = base.join(outside).display().to_string();
    Ok(Mount { outside, inside: inside.into(), is_read_only })
}

fn device(value: &Value) -> Result<String, SpecError> {
    let path = Some(value.text()?).filter(|path| path.starts_with('/'));
    path.ok_or_else(|| value.expected("a list of absolute paths", r#"["/dev/kfd"]"#))
}

fn limit(value: &Value) -> Result<i64, SpecError> {
    let limit = value.text()?.replace("unlimited", "-1").parse().ok().filter(|it| *it >= -1);
    limit.ok_or_else(|| value.expected("a number, or -1 for no limit", "-1"))
}

fn entrypoint(value: &Value) -> Result<Option<Vec<String>>, SpecError> {
    if value.items().is_none() && value.text()? == "image" {
        return Ok(None);
    }
    value.list(r#"["/usr/bin/env"], or "image" for the image's own"#, Value::text).map(Some)
}
