//! The same line under the real torchrun and under us.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::process::Command;

use ringkeeper_integration::Lab;
use serde_json::Value;

use super::{finish, run, sorted_lines};

const WITNESS: &str = r#"
import json, os, sys
rank, attempt = os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"]
if attempt == "0":
    sys.exit(int(rank == "0"))
seen = dict(os.environ, argv=sys.argv, path=sys.path, cwd=os.getcwd(), name=__name__)
seen.update(unbuffered=sys.stdout.write_through, stdin=sys.stdin.read())
json.dump(seen, open(f"seen-{rank}", "w"))
print("out", rank)
print("apple", rank)
print("err", rank, file=sys.stderr)
"#;

const FLAGS: &str = "--nproc_per_node=3 --max-restarts 1 --rdzv_id study --role coach \
    --rdzv-backend c10d --rdzv-endpoint localhost:0 --log-dir logs -r 1:3 -t 0:1 \
    --duplicate-stdout-filters apple -m witness --tee {rank} ${local_rank} -- -m";

/// Each launch has its own, or the store is rank 0's here.
const DIFFERENT: [&str; 4] =
    ["MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_ERROR_FILE", "TORCHELASTIC_USE_AGENT_STORE"];

fn files_in(folder: &Path) -> BTreeMap<String, String> {
    let mut files = BTreeMap::new();
    for entry in fs::read_dir(folder).unwrap().flatten() {
        let name = entry.file_name().into_string().unwrap();
        if entry.path().is_dir() {
            files.extend(
                files_in(&entry.path())
                    .into_iter()
                    .map(|(it, text)| (format!("{name}/{it}"), text)),
            );
        } else if name.ends_with(".log") {
            files.insert(name, fs::read_to_string(entry.path()).unwrap());
        }
    }
    files.retain(|_, text| !text.is_empty());
    files
}

#[test]
fn a_script_sees_and_writes_what_it_does_under_torchrun() {
    let lab = Lab::new();
    lab.write("witness.py", WITNESS);
    let mut ours = run(&lab, FLAGS);
    ours.env("PYTHONPATH", "/nowhere")
        .env("PET_MONITOR_INTERVAL", "0.05")
        .env_remove("VIRTUAL_ENV");
    let mut theirs = Command::new("torchrun");
    theirs.args(ours.get_args().skip(1)).current_dir(lab.path(""));
    for (name, value) in ours.get_envs() {
        match value {
            Some(value) => theirs.env(name, value),
            None => theirs.env_remove(name),
        };
    }

    let [theirs, ours] = [theirs, ours].map(|mut command| {
        let ran = finish(&mut command);
        assert_eq!(ran.code, Some(0), "{ran:?}");
        assert!(ran.stderr.contains("err 0\n") && !ran.stderr.contains("err 1"), "{ran:?}");
        let seen = [0, 1, 2].map(|rank| {
            let text = fs::read(lab.path(&format!("seen-{rank}"))).unwrap();
            let mut seen: BTreeMap<String, Value> = serde_json::from_slice(&text).unwrap();
            DIFFERENT.iter().for_each(|name| assert!(seen.remove(*name).is_some(), "{name}"));
            let is_ours = |name: &str| {
                ["RINGKEEPER_", "NCCL_", "PYTHONUNBUFFERED"].iter().any(|it| name.starts_with(it))
            };
            seen.retain(|name, _| !is_ours(name) && name != "PATH");
            seen
        });
        let folder = fs::read_dir(lab.path("logs")).unwrap().flatten().next().unwrap();
        assert!(folder.file_name().to_str().unwrap().starts_with("study_"));
        let files = files_in(&folder.path());
        fs::remove_dir_all(lab.path("logs")).unwrap();
        (seen, files, ran.stdout)
    });
    assert_eq!(ours.0, theirs.0);
    assert_eq!(ours.1, theirs.1);
    assert_eq!(ours.1["attempt_1/1/stderr.log"], "err 1\n");
    assert_eq!(sorted_lines(&ours.2), sorted_lines(&theirs.2));
}
