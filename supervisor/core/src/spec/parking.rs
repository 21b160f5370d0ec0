//! `restart.warm`: which commands can wait as a warm spare, and how.

use super::toml_reader::Value;
use super::{Engine, JobSpec, SpecError, Template};

/// The engines' own programs, each of which is a Python script.
const PYTHON_ENGINES: [&str; 3] = ["vllm", "sglang", "trtllm-serve"];
const ENGINE_PACKAGES: [&str; 3] = ["vllm", "sglang", "tensorrt_llm"];
/// A command that holds one of these starts an engine, perhaps through a shell.
const ENGINE_COMMANDS: [&str; 6] =
    ["vllm serve", "-m vllm.", "sglang serve", "-m sglang.", "trtllm-serve", "llama-server"];

/// How a command waits as a warm spare.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Parking {
    /// The program sees `RINGKEEPER_PARKED` and waits by itself, as the SDK and `supervisor hook`
    /// do.
    Cooperative,
    /// The program is an unmodified Python server, which the node's hook holds back.
    PythonServer,
}

impl JobSpec {
    /// How one of the job's commands is parked. `None` if it would start a second engine.
    pub fn parking(&self, command: &[String]) -> Option<Parking> {
        let (program, line) = (file_name(command.first()?), command.join(" "));
        let serves = self.serve.as_ref().is_some_and(|serve| serve.engine != Engine::Ringkeeper);
        let is_engine_module = command.windows(2).take(3).any(|pair| {
            pair[0] == "-m"
                && pair[1].split('.').next().is_some_and(|it| ENGINE_PACKAGES.contains(&it))
        });
        if program == "supervisor" && command.get(1).is_some_and(|word| word == "hook") {
            Some(Parking::Cooperative)
        } else if PYTHON_ENGINES.contains(&program)
            || (serves || is_engine_module) && loads_python_hook(command)
        {
            Some(Parking::PythonServer)
        } else {
            let is_engine = serves || ENGINE_COMMANDS.iter().any(|it| line.contains(it));
            (!is_engine).then_some(Parking::Cooperative)
        }
    }

    /// Whether the job restarts warm, and has a Python server among the commands that are parked.
    pub(crate) fn parks_a_server(&self) -> bool {
        self.parked_commands().any(|(_, it)| self.parking(&it) == Some(Parking::PythonServer))
    }

    /// The commands that are to be parked, each with the name of its role if it has one.
    fn parked_commands(&self) -> impl Iterator<Item = (Option<&str>, Vec<String>)> {
        let roles = self.roles.iter().filter(|role| !role.persists);
        let roles = roles.map(|role| (Some(role.name.as_str()), &role.command));
        let only = self.roles.is_empty().then_some((None, &self.command));
        let render = |word: &Template| word.render(|_| "0".into());
        let commands = roles.chain(only).filter(|_| self.restarts_warm);
        commands.map(move |(role, command)| (role, command.iter().map(render).collect()))
    }
}

/// Whether a command is a Python that runs `sitecustomize` before a script or a module. Options
/// such as `-I` keep that out.
pub fn loads_python_hook(command: &[String]) -> bool {
    let Some((program, arguments)) = command.split_first() else { return false };
    let version = file_name(program).strip_prefix("python");
    let first = arguments.iter().find(|word| *word != "-u");
    version.is_some_and(|it| it.chars().all(|c| c.is_ascii_digit() || c == '.'))
        && first.is_some_and(|word| word == "-m" || !word.starts_with('-'))
}

fn file_name(program: &str) -> &str {
    program.rsplit('/').next().unwrap_or(program)
}

/// Refuses `restart.warm`, which is `warm` in the file, if a command cannot be parked.
pub(super) fn check(spec: &JobSpec, warm: &Value) -> Result<(), SpecError> {
    let refused = spec.parked_commands().find(|(_, command)| spec.parking(command).is_none());
    let Some((role, command)) = refused else { return Ok(()) };
    let of_role = role.map(|name| format!(" of the role `{name}`")).unwrap_or_default();
    Err(warm.error(
        format_args!(
            "cannot park the command {:?}{of_role}, which would start a second engine",
            command[0]
        ),
        "Remove `warm`, or start the engine without a wrapper: as vllm, sglang, \
         python3 -m MODULE or python3 SCRIPT.",
    ))
}
