//! `supervisor hook`: execs a rank's program, with the Python hook on its path.

use std::collections::BTreeMap;
use std::env;
use std::io::{self, BufRead};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use ringkeeper_client::Failure;
use ringkeeper_core::spec::loads_python_hook;
use ringkeeper_host::Home;
use ringkeeper_host::process::text_variables;
use ringkeeper_proto::env::{PAGE, PARKED};
use ringkeeper_terminal::print;
use rustix::process::{getpgid, getppid, setpgid, setsid};
use serde::Serialize;

use crate::command_file::CommandSpec;
use crate::output;

/// The variables that the job and the node set, and that the user's shell cannot override. A name
/// that ends in `_` is a prefix.
const LAUNCH_VARIABLES: [&str; 11] = [
    "RANK",
    "WORLD_SIZE",
    "LOCAL_RANK",
    "LOCAL_WORLD_SIZE",
    "GROUP_RANK",
    "GROUP_WORLD_SIZE",
    "ROLE_",
    "MASTER_",
    "TORCHELASTIC_",
    "RINGKEEPER_",
    "NCCL_RAS_ADDR",
];

#[derive(clap::Args)]
#[command(after_help = r#"Example: command = ["supervisor", "hook", "python3", "train.py"]"#)]
pub struct Args {
    /// The program, and then its arguments
    #[arg(trailing_var_arg = true, required_unless_present = "command_id")]
    command: Vec<String>,
    /// Take the command from the `supervisor run` with this id.
    #[arg(long = "line", hide = true)]
    command_id: Option<String>,
    /// Print the launch and start nothing. A parked copy asks this when it is woken.
    #[arg(long, hide = true)]
    describe: bool,
}

/// The program that this process becomes.
#[derive(Serialize)]
struct Launch {
    command: Vec<String>,
    environment: BTreeMap<String, String>,
    #[serde(skip)]
    folder: Option<PathBuf>,
}

/// Execs the rank's program. It returns only on a failure, for `--describe`, or if a parked copy is
/// dismissed.
pub fn run(home: &Home, args: Args) -> Result<(), Failure> {
    let mut launch = Launch::new(home, &args, text_variables())?;
    if args.describe {
        print::json(&launch);
        return Ok(());
    }
    let mut stdin = Stdio::inherit();
    if launch.environment.contains_key(PARKED) && loads_python_hook(&launch.command) {
        let own = [
            ringkeeper_host::program::path().display().to_string(),
            "hook".into(),
            "--describe".into(),
        ];
        let describe: Vec<_> = own.into_iter().chain(env::args().skip(2)).collect();
        launch.environment.insert(PARKED.into(), serde_json::to_string(&describe)?);
    } else if launch.environment.contains_key(PARKED) {
        // A program without the hook cannot wait to be woken, so this process waits in its place.
        let Some(order) = io::stdin().lock().lines().next() else { return Ok(()) };
        (launch, stdin) =
            (Launch::new(home, &args, serde_json::from_str(&order?)?)?, Stdio::null());
    }
    let Launch { command: words, environment, folder } = launch;
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]).env_remove(PARKED).envs(environment).stdin(stdin);
    if let Some(folder) = folder {
        command.current_dir(folder);
    }
    begin_session();
    Err(Failure::failed(format_args!("cannot run {:?}: {}", words[0], command.exec())))
}

/// Starts a session for the rank, as torchrun does. Linux shares the processor out by session, so
/// ranks that shared one would get less.
fn begin_session() {
    // The leader of a process group cannot start a session, so first join the parent's group.
    let left_group = getpgid(getppid()).and_then(|group| setpgid(None, Some(group)));
    if left_group.and_then(|()| setsid()).is_err() {
        let _ = setpgid(None, None);
    }
}

impl Launch {
    fn new(
        home: &Home,
        args: &Args,
        environment: BTreeMap<String, String>,
    ) -> Result<Self, Failure> {
        if !environment.contains_key(PAGE) {
            return Err(Failure::bad_input(
                "`supervisor hook` belongs in a job's `command`\n\
                 To start a script from here, use `supervisor run`.",
            ));
        }
        let mut launch = Self { command: args.command.clone(), environment, folder: None };
        if let Some(id) = &args.command_id {
            launch.apply(CommandSpec::find(home, id)?)?;
        }
        let hook = ringkeeper_hook::unpack(&home.root().join("run"));
        match hook.map_err(|error| format!("cannot write it to the home: {error}")) {
            Ok(hook) => {
                let rest = launch.environment.remove("PYTHONPATH").filter(|it| !it.is_empty());
                let path: Vec<_> = [hook].into_iter().chain(rest).collect();
                launch.environment.insert("PYTHONPATH".into(), path.join(":"));
            }
            Err(why) if launch.environment.contains_key(PARKED) => {
                return Err(Failure::failed(why));
            }
            Err(why) => print::to_stderr(format_args!("ringkeeper: no Python hook: {why}")),
        }
        Ok(launch)
    }

    /// Takes over the command of a `supervisor run`, and adds what torchrun works out for each
    /// local rank.
    fn apply(&mut self, spec: CommandSpec) -> Result<(), Failure> {
        let variables = &mut self.environment;
        for (name, mut value) in spec.environment {
            if let Some(ours) = ringkeeper_host::program::path().parent().filter(|_| name == "PATH")
            {
                value = format!("{value}:{}", ours.display());
            }
            let is_like = |it: &&str| *it == name || it.ends_with('_') && name.starts_with(it);
            if !(LAUNCH_VARIABLES.iter().any(is_like) && variables.contains_key(&name)) {
                variables.insert(name, value);
            }
        }
        let number = |name| variables.get(name).and_then(|it| it.parse().ok()).unwrap_or(0);
        let (local_rank, attempt) = (number("LOCAL_RANK"), number("TORCHELASTIC_RESTART_COUNT"));
        if !variables.contains_key(PARKED) {
            let folder = output::begin_attempt(&spec.logs, attempt, local_rank);
            let file = folder.join("error.json").display().to_string();
            variables.insert("TORCHELASTIC_ERROR_FILE".into(), file);
        }
        if spec.has_virtual_local_rank {
            keep_own_gpu(variables, local_rank)?;
        }
        let fill = |word: &String| word.replace("${local_rank}", &local_rank.to_string());
        (self.command, self.folder) = (spec.command.iter().map(fill).collect(), Some(spec.folder));
        Ok(())
    }
}

/// Implements `--virtual-local-rank`: the rank sees only its own GPU, as local rank 0.
fn keep_own_gpu(variables: &mut BTreeMap<String, String>, local_rank: u32) -> Result<(), Failure> {
    const LISTS: [&str; 2] = ["HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"];
    let gpu = match LISTS.iter().find_map(|name| Some((name, variables.get(*name)?))) {
        None => local_rank.to_string(),
        Some((name, list)) => {
            let lacking =
                || Failure::failed(format!("{name} has no GPU for local rank {local_rank}"));
            list.split(',').nth(local_rank as usize).ok_or_else(lacking)?.trim().into()
        }
    };
    variables.entry(LISTS[0].into()).and_modify(|list| list.clone_from(&gpu));
    variables.extend([(LISTS[1].into(), gpu), ("LOCAL_RANK".into(), "0".into())]);
    Ok(())
}
