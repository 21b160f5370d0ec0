//! The templates' ways to load fast, on stand-ins for the engines, their loader and the hub.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use ringkeeper_integration::process::kill;
use ringkeeper_integration::{Lab, Up, wait_for};
use serde_json::json;

use super::templates::without_container;

/// Its model has weights only once they have been downloaded.
const HUB: &str = r#"
import os, types
constants = types.SimpleNamespace(HF_HUB_OFFLINE="HF_HUB_OFFLINE" in os.environ)
def list_repo_files(model, revision):
    return ["model.safetensors", "pytorch_model.bin"]
def snapshot_download(model, revision, ignore_patterns, local_files_only=False):
    folder = f"snapshot-{revision}"
    if not local_files_only:
        assert "pytorch_model*.bin" in ignore_patterns
        os.mkdir(folder)
        open(f"{folder}/model.safetensors", "w").close()
    os.stat(folder)
    return folder
"#;

/// Plays both engines and both weight daemons. A daemon fails unless the file `supported` exists.
const ENGINE: &str = r#"
import os, sys, time
if "--config" in sys.argv:
    print("the engine has:", *open("weights/engine.yaml").read().split(), flush=True)
elif os.path.exists("supported"):
    with open("daemon", "w") as file:
        file.write(str(os.getpid()))
    for name in ("gpu.sock", "gpu.ready"):
        open(f"weights/{name}", "w").close()
else:
    sys.exit(1)
time.sleep(600)
"#;

fn write_program(lab: &Lab, name: &str, text: &str) {
    let file = lab.write(name, format!("#!/usr/bin/env python3\n{text}"));
    fs::set_permissions(file, Permissions::from_mode(0o755)).unwrap();
}

/// The arguments that an engine is left with, when it is given these.
fn completed(lab: &Lab, arguments: &str, variables: &str) -> String {
    write_program(lab, "vllm", "import sys\nopen('arguments', 'w').write(' '.join(sys.argv[1:]))");
    let command: Vec<_> = ["./vllm"].into_iter().chain(arguments.split(' ')).collect();
    let (command, root) = (json!(command), json!(lab.path("")));
    let mut up = lab.up(&format!(
        "command = {command}\n[env]\n{variables}
        RINGKEEPER_FAST_LOAD = 1\nRINGKEEPER_SYSROOT = {root}\nPYTHONPATH = {root}"
    ));
    assert_eq!(up.await_exit(), Some(0), "{}", up.terminal());
    fs::read_to_string(lab.path("arguments")).unwrap()
}

#[test]
fn the_loader_is_chosen_only_where_it_can_work_and_the_model_has_one_name_online_and_off() {
    let lab = Lab::new();
    lab.write("huggingface_hub.py", HUB);
    lab.write("instanttensor.py", "");
    let by_folder = "serve snapshot-main --served-model-name a/b";
    assert_eq!(completed(&lab, "serve a/b", ""), by_folder, "there is no GPU");

    fs::create_dir(lab.path("dev")).unwrap();
    lab.write("dev/nvidiactl", "");
    let offline = "HF_HUB_OFFLINE = 1";
    let direct = format!("{by_folder} --load-format instanttensor");
    assert_eq!(completed(&lab, "serve a/b", offline), direct);
    let chosen = "serve snapshot-main --load-format=auto";
    assert_eq!(completed(&lab, chosen, offline), chosen);

    lab.write("own.yaml", "revision: pinned");
    let configured = "serve a/b --config own.yaml";
    assert_eq!(completed(&lab, configured, offline), configured);

    fs::remove_file(lab.path("instanttensor.py")).unwrap();
    assert_eq!(completed(&lab, "serve a/b", offline), by_folder);
    // A download that broke off has left a folder without one of its shards.
    let index = json!({"weight_map": {"a": "model.safetensors", "b": "absent.safetensors"}});
    lab.write("snapshot-main/model.safetensors.index.json", index.to_string());
    let missing = "serve a/b";
    assert_eq!(completed(&lab, missing, offline), missing);
}

/// Starts an engine's template with its weight daemon.
fn up_with_daemon(lab: &Lab, engine: &str) -> Up {
    write_program(lab, "vllm", ENGINE);
    fs::create_dir_all(lab.path("sglang/srt/weight_cache")).unwrap();
    lab.write("sglang/launch_server.py", ENGINE);
    lab.write("sglang/srt/weight_cache/daemon.py", ENGINE);
    lab.write("supervisor.toml", without_container(engine));
    let mut up = lab.command(["up", "--var=port=0", "--var=model=.", "--var=weight_cache=weights"]);
    up.env("PATH", format!("{}:{}", lab.path("").display(), std::env::var("PATH").unwrap()));
    lab.spawn(up)
}

#[test]
fn an_engine_attaches_to_its_weight_daemon_and_loads_from_disk_only_if_that_cannot_start() {
    let attached = [
        (
            "vllm",
            r#"ipc_cache model-loader-extra-config: {socket_dir: "weights", fallback: false}"#,
        ),
        ("sglang", "the engine has: weight-cache-mode: client"),
    ];
    for (engine, options) in attached {
        let lab = Lab::new();
        lab.write("supported", "");
        let up = up_with_daemon(&lab, engine);
        assert!(!up.await_text(options).contains("loads from disk"));

        // The daemon's death must end its role, or nothing would replace it.
        fs::remove_file(lab.path("supported")).unwrap();
        kill(fs::read_to_string(lab.path("daemon")).unwrap().parse().unwrap());
        up.await_text("the engine has: {}");
        up.await_text("warning: the weight daemon could not start");
        let fault = wait_for("the incident", || lab.faults().pop());
        assert_eq!((&*fault.kind, fault.culprits[0].rank), ("rank-exited", Some(1)));
    }
}
