//! What `init` writes for each engine, and what `[serve]` refuses.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::PermissionsExt;

use ringkeeper_core::spec::{FileContext, JobFile, JobSpec};
use ringkeeper_integration::{Lab, Up, repository, wait_for};

const IN_CONTAINERS: [&str; 3] = ["vllm", "sglang", "trtllm"];

fn template(engine: &str) -> String {
    fs::read_to_string(repository(&format!("supervisor/templates/{engine}.toml"))).unwrap()
}

/// A template that runs on the host, and is not ended by a lack of memory.
pub(super) fn without_container(engine: &str) -> String {
    let is_kept = |part: &&str| !part.contains("[container]") && !part.contains("[memory]");
    template(engine).split("\n\n").filter(is_kept).collect::<Vec<_>>().join("\n\n")
}

fn spec(engine: &str, vars: &[(&str, &str)]) -> JobSpec {
    let vars = vars.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect();
    JobFile::parse(&template(engine), &FileContext { vars, ..FileContext::default() }).unwrap().spec
}

/// The words of each role's command, without those that are known only at launch.
fn commands(spec: &JobSpec) -> Vec<Vec<&str>> {
    let commands = spec.roles.iter().map(|role| role.command.iter());
    commands.map(|words| words.filter_map(|word| word.literal()).collect()).collect()
}

/// Runs a template on two nodes without containers. Each of `programs` only records how it was run.
fn launch(engine: &str, programs: &[&str]) -> (Lab, Up) {
    let lab = Lab::new();
    let record = r#"#!/bin/sh
        echo "${0##*/} $* SGLANG_HOST_IP=$SGLANG_HOST_IP" > "rank-$RANK"
        exec sleep 600"#;
    for program in programs {
        let file = lab.write(program, record);
        fs::set_permissions(file, fs::Permissions::from_mode(0o755)).unwrap();
    }
    lab.write("supervisor.toml", without_container(engine));

    let mut up = lab.command(["up", "--local-nodes", "2", "--var", "nodes=2", "--var", "port=0"]);
    up.env("PATH", format!("{}:/usr/bin:/bin", lab.path("").display()));
    let up = lab.spawn(up);
    (lab, up)
}

fn launched(lab: &Lab, rank: u32) -> Vec<String> {
    let line = wait_for("the rank to start", || {
        fs::read_to_string(lab.path(&format!("rank-{rank}"))).ok().filter(|it| it.ends_with('\n'))
    });
    line.split_whitespace().map(Into::into).collect()
}

fn value_of<'a>(flag: &str, words: &'a [String]) -> &'a str {
    words.iter().skip_while(|word| *word != flag).nth(1).expect(flag)
}

#[test]
fn every_engines_template_is_valid_for_one_node_and_for_several() {
    for engine in ["vllm", "sglang", "trtllm", "llama-cpp"] {
        let lab = Lab::new();
        assert_eq!(lab.run(["init", engine]).code, Some(0));
        for nodes in ["nodes=1", "nodes=3"] {
            let check = lab.run(["check", "--var", nodes]);
            assert_eq!(check.code, Some(0), "{engine}: {check:?}");
        }
    }
}

#[test]
fn every_image_is_pinned_to_a_version() {
    for engine in IN_CONTAINERS {
        let image = spec(engine, &[]).container.unwrap().image;
        let tag = image.split_once(':').unwrap_or_default().1;
        let version = tag.trim_start_matches('v');
        assert!(version.starts_with(|c: char| c.is_ascii_digit()), "{image}");
    }
}

#[test]
fn no_rank_is_given_a_flag_twice() {
    for engine in ["vllm", "sglang", "trtllm", "llama-cpp"] {
        let caches = [("kv_cache", "kv"), ("weight_cache", "weights")];
        let caches = caches.into_iter().filter(|_| ["vllm", "sglang"].contains(&engine));
        let vars: Vec<_> = caches.chain([("context", "50000")]).collect();
        for command in commands(&spec(engine, &vars)) {
            let mut seen = BTreeSet::new();
            for flag in command.iter().filter(|word| word.starts_with("--")) {
                assert!(seen.insert(flag), "{engine} repeats {flag}");
            }
        }
    }
}

#[test]
fn an_empty_parser_or_context_takes_its_flags_with_it() {
    let cases = [
        ("vllm", "context", "--max-model-len X"),
        ("vllm", "reasoning_parser", "--reasoning-parser X"),
        ("vllm", "tool_parser", "--enable-auto-tool-choice --tool-call-parser X"),
        ("sglang", "context", "--context-length X"),
        ("sglang", "reasoning_parser", "--reasoning-parser X"),
        ("sglang", "tool_parser", "--tool-call-parser X"),
        ("trtllm", "context", "--max_seq_len X"),
        ("trtllm", "reasoning_parser", "--reasoning_parser X"),
        ("trtllm", "tool_parser", "--tool_parser X"),
        ("llama-cpp", "context", "--ctx-size X"),
    ];
    for (engine, var, flags) in cases {
        let server = |value| commands(&spec(engine, &[(var, value)])).pop().unwrap().join(" ");
        let set = server("X");
        let (before, after) = set.split_once(&format!(" {flags}")).expect(flags);
        assert_eq!(server(""), format!("{before}{after}"), "{engine}: {var}");
    }
}

#[test]
fn the_kv_cache_goes_to_the_folder_that_is_named_and_nowhere_by_default() {
    let places = [
        ("vllm", "/kv_connector_extra_config/secondary_tiers/0/root_dir"),
        ("sglang", "/file_storage_path"),
    ];
    for (engine, place) in places {
        let folder = |given| {
            let spec = spec(engine, &[("kv_cache", given)]);
            let options = commands(&spec).pop()?.into_iter().find(|it| it.starts_with('{'))?;
            serde_json::from_str::<serde_json::Value>(options).unwrap().pointer(place).cloned()
        };
        assert_eq!([folder("/kv"), folder("")], [Some("/kv".into()), None], "{engine}");
    }
}

#[test]
fn training_takes_one_gpu_a_node_unless_it_is_told_of_more() {
    assert_eq!([&[][..], &[("ranks", "4")]].map(|it| spec("torch", it).ranks_per_node), [1, 4]);
}

#[test]
fn usage_reports_are_off() {
    let own = [("vllm", "VLLM_NO_USAGE_STATS"), ("trtllm", "TRTLLM_NO_USAGE_STATS")];
    let hub = IN_CONTAINERS.map(|engine| (engine, "HF_HUB_DISABLE_TELEMETRY"));
    for (engine, name) in own.into_iter().chain(hub) {
        assert_eq!(spec(engine, &[]).env[name].literal(), Some("1"), "{engine}: {name}");
    }
}

#[test]
fn sglangs_ranks_on_one_machine_meet_at_one_address_and_listen_on_different_ports() {
    let (lab, _up) = launch("sglang", &["python3"]);
    let [head, worker] = [0, 1].map(|rank| launched(&lab, rank));
    assert_eq!([value_of("--node-rank", &head), value_of("--node-rank", &worker)], ["0", "1"]);
    assert_eq!(value_of("--dist-init-addr", &head), value_of("--dist-init-addr", &worker));
    assert_ne!(value_of("--port", &head), value_of("--port", &worker));
    assert_eq!(value_of("--tool-call-parser", &head), "qwen", "SGLang 1.0 refuses qwen25");
    assert!(worker.last().unwrap().starts_with("SGLANG_HOST_IP=127."), "{worker:?}");
}

#[test]
fn llama_cpps_worker_starts_under_its_new_name_or_else_its_old_one() {
    for programs in [&["ggml-rpc-server", "rpc-server"][..], &["rpc-server"]] {
        let (lab, _up) = launch("llama-cpp", programs);
        let worker = launched(&lab, 1);
        assert_eq!(worker[..2], [programs[0], "--host"]);
        assert!(worker.contains(&"--cache".into()), "{worker:?}");
    }
}

#[test]
fn serving_the_network_needs_keys_or_a_word_that_none_are_wanted() {
    let cases = [
        ("", Some("api_key_file")),
        ("auth = 'none'", None),
        ("api_key_env = 'KEYS'", None),
        ("api_key_file = 'keys.txt'", None),
        ("api_key_env = 'sk-1234'", Some("not the key itself")),
        ("api_key_env = 'KEYS'\nauth = 'none'", Some("contradicts")),
        ("api_key_env = 'KEYS'\napi_key_file = 'keys.txt'", Some("Keep one")),
    ];
    let lab = Lab::new();
    for (keys, complaint) in cases {
        let job = format!("command = ['true']\n[serve]\nlisten = '0.0.0.0:0'\n{keys}");
        lab.write("supervisor.toml", job);
        let ran = lab.run(["check"]);
        assert_eq!(ran.code, Some(if complaint.is_some() { 2 } else { 0 }), "{keys}: {ran:?}");
        assert!(ran.stderr.contains(complaint.unwrap_or_default()), "{ran:?}");
    }
}
