//! What a job file means, and what is said of one that is wrong.

use std::time::Duration;

use ringkeeper_core::spec::{
    FileContext, JobFile, JobSpec, MAX_FILE_BYTES, Template, decode, message_size,
};

fn read(bytes: impl AsRef<[u8]>, vars: &[(&str, &str)]) -> Result<JobSpec, String> {
    let vars = vars.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect();
    let context = FileContext {
        path: "/jobs/chat/job.toml".into(),
        vars,
        checkpoints: "/home/checkpoints".into(),
    };
    let file = decode(bytes.as_ref()).and_then(|text| JobFile::parse(&text, &context));
    file.map(|file| file.spec).map_err(|error| error.to_string())
}

#[test]
fn a_command_is_all_that_a_job_needs() {
    let spec = read("command = ['sleep', 600]", &[]).unwrap();
    assert_eq!(
        (spec.name.as_str(), spec.checkpoint_store.as_str()),
        ("chat", "/home/checkpoints/chat")
    );
    assert_eq!((spec.nodes, spec.ranks_per_node, spec.restart_budget), (vec![1], 1, 5));
    assert_eq!(spec.command[1].literal(), Some("600"));
    let timeouts =
        [spec.timeouts.silent, spec.timeouts.collective, spec.timeouts.busy, spec.timeouts.startup];
    assert_eq!(timeouts, [3, 60, 600, 1800].map(Duration::from_secs));
}

#[test]
fn any_name_has_a_folder_of_its_own_inside_the_home() {
    let store =
        |name| read(format!("name = '{name}'\ncommand = ['x']"), &[]).unwrap().checkpoint_store;
    assert_eq!(store("../a"), "/home/checkpoints/___a.7132d6a6838c3be5");
    assert_ne!(store("é"), store("è"));
}

#[test]
fn variables_fill_any_value_and_other_braces_stay() {
    let job = r#"command = ['x', '{"a": {"b": {vars.n}}} {vars.text} {other} {']
                 nodes = '{vars.n}:4'
                 timeouts.silent = '{vars.n}.5s'
                 checkpoint.store = 'saved/{vars.n}'
                 vars = { n = 1, text = '' }"#;
    let spec = read(job, &[("n", "2"), ("text", "{rank}")]).unwrap();
    assert_eq!(spec.command[1].literal(), Some(r#"{"a": {"b": 2}} {rank} {other} {"#));
    assert_eq!((spec.nodes, spec.timeouts.silent), (vec![2, 3, 4], Duration::from_millis(2500)));
    assert_eq!(spec.checkpoint_store, "/jobs/chat/saved/2");
    assert!(read(job, &[("txet", "")]).unwrap_err().ends_with("Did you mean `text`?"));
}

fn words(command: &[Template]) -> Vec<&str> {
    command.iter().map(|word| word.literal().unwrap_or("PLACEHOLDER")).collect()
}

#[test]
fn an_optional_group_is_left_out_when_any_variable_in_it_is_empty() {
    let job = "command = ['x', ['-a', '{vars.a}'], ['-b={vars.a}:{vars.b}', '{rank}'], '{vars.a}']";
    let command = |a, b| read(job, &[("a", a), ("b", b)]).unwrap().command;
    assert_eq!(words(&command("1 2", "3")), ["x", "-a", "1 2", "-b=1 2:3", "PLACEHOLDER", "1 2"]);
    assert_eq!(words(&command("{vars.b}", "")), ["x", "-a", "{vars.b}", "{vars.b}"]);
    assert_eq!(words(&command("", "3")), ["x", ""]);
}

#[test]
fn a_role_adds_its_args_to_the_jobs_command_or_has_a_command_of_its_own() {
    let roles = "role = [
        { name = 'a', command = ['own'] },
        { name = 'b', args = [] },
        { name = 'c', args = [['-x', '{vars.x}'], '--head'] },
    ]";
    let spec = read(format!("command = ['serve', 'model']\n{roles}"), &[("x", "")]).unwrap();
    let commands: Vec<_> = spec.roles.iter().map(|role| words(&role.command).join(" ")).collect();
    assert_eq!(commands, ["own", "serve model", "serve model --head"]);
    assert_eq!(spec.command, spec.roles[2].command);

    let error = read(roles, &[("x", "")]).unwrap_err();
    assert!(error.starts_with("3:30: `role.args` is added to the job's `command`"), "{error}");
}

#[test]
fn the_encodings_of_windows_editors_mean_the_same() {
    let text = "\u{feff}name = 'é'\r\ncommand = ['x']\r\n";
    let plain = read("name = 'é'\ncommand = ['x']", &[]);
    assert_eq!(read(text, &[]), plain);
    for unit in [u16::to_le_bytes, u16::to_be_bytes] {
        assert_eq!(read(text.encode_utf16().flat_map(unit).collect::<Vec<_>>(), &[]), plain);
    }
    assert!(read(b"\nname = '\xe9'", &[]).unwrap_err().starts_with("2:9: this is not UTF-8"));
    assert!(read(vec![b' '; MAX_FILE_BYTES + 1], &[]).unwrap_err().contains("at most 256 KiB"));
}

#[test]
fn a_size_has_a_unit_and_every_spelling_of_the_release_keeps_its_value() {
    let floor = |size| read(format!("command = ['x']\nmemory.floor = '{size}'"), &[]);
    for (size, bytes) in [
        ("2GiB", 2 << 30),
        (" 1.5 GiB ", 3 << 29),
        (".5TiB", 1 << 39),
        ("+512MiB", 512 << 20),
        ("1e3MB", 1_000_000_000),
        ("2GB", 2_000_000_000),
        ("1TB", 1_000_000_000_000),
        ("0MB", 0),
    ] {
        assert_eq!(floor(size).unwrap().memory_floor, bytes, "{size}");
    }
    for size in ["2", "GiB", "2iB", "-1GiB", "inf GB", "1,5GiB", "2 cups"] {
        assert!(floor(size).unwrap_err().contains("must be a size"), "{size}");
    }

    let sizes = ["64K", "64KiB", "256M", " 256 MiB", "16G", "63K", "17GiB", "1.0001M", "65536"];
    let valid = [64 << 10, 64 << 10, 256 << 20, 256 << 20, 16 << 30].map(Some);
    assert_eq!(sizes.map(message_size)[..], [&valid[..], &[None; 4]].concat());
}

#[test]
fn rdma_is_required_by_its_key_or_by_nccls_variable() {
    let requires = |line| read(format!("command = ['x']\n{line}"), &[]).unwrap().requires_rdma();
    assert!(requires("nccl.require_rdma = true") && requires("env.NCCL_NET = 'ib'"));
    assert!(!requires("") && !requires("env.NCCL_NET = 'Socket'"));
}

#[test]
fn each_mistake_has_its_place_and_its_fix() {
    let cases = [
        (
            "[timeouts]\nsilent = 3",
            "3:10: `timeouts.silent` must be a duration",
            r#"silent = "30s""#,
        ),
        ("[timeouts]\nsilent = '10ms'", "3:10: `timeouts.silent` must be from 1s", r#""30s""#),
        ("[timeouts]\nslient = '3s'", "3:1: unknown key `timeouts.slient`", "`silent`?"),
        ("[restart]\nnodes = 2", "3:1: unknown key `restart.nodes`", "above the first [table]."),
        ("restart = 5", "2:11: `restart` must be a table", "[restart], with its keys below."),
        ("ranks_per_node = 0", "2:18: `ranks_per_node` must be a whole number from 1", "= 2"),
        ("nodes = '4:2'", "2:9: `nodes` must be a number", "nodes = 2"),
        ("intent = 'trainig'", "2:10: `intent` cannot be", "`training`?"),
        ("name = '{rank}'", "2:8: `name` is the same for every rank", "{vars.NAME}."),
        ("env.A = '{vars.a}'", "2:9: the variable `a` has no value", "--var a=VALUE."),
        (
            "serve.listen = '0.0.0.0:80'",
            "2:16: `serve.listen` would let anyone",
            "if you mean that.",
        ),
        ("serve.origins = '*'", "2:17: `serve.origins` must be a list", r#":3000"]"#),
        ("serve.origins = ['a:3']", "2:18: `serve.origins` must be a scheme", r#":3000"]"#),
        ("serve.origins = ['http://a/b']", "2:18: `serve.origins` must be a scheme", r#":3000"]"#),
        ("memory.floor = 2", "2:16: `memory.floor` must be a size", r#"floor = "2GiB""#),
        ("restart.offline = 'yes'", "2:19: `restart.offline` must be true", "offline = true"),
        (
            "container = { image = 'a', cache_limit = 20 }",
            "2:42: `container.cache_limit` must be a size",
            r#""2GiB""#,
        ),
        ("on = []", "2:6: `on` names fewer nodes", "or lower `nodes`."),
        ("[container]", "2:1: `container` has no `image`", r#""vllm/vllm-openai:v0.28.0""#),
        ("container.image = 'a/../b'", "2:19: `container.image` must be", r#":v0.28.0""#),
        (
            "[container]\nimage = 'a'\nmounts = ['b']",
            "4:11: `container.mounts` must be",
            r#":/data"]"#,
        ),
        ("[role]", "2:1: `role` must be a list of tables", "with its keys below."),
        ("[[role]]\ncommand = ['y']", "2:1: `role` has no `name`", r#"name = "worker""#),
        ("[[role]]\nname = 'a'\ncommand = ['y']", "1:11: `command` is used by no", "of its own."),
        ("[[role]]\nname = 'a'", "2:1: `role` has neither", "args = []"),
        ("[[role]]\nname = 'a'\nargs = '-v'", "4:8: `role.args` must be a list", r#""{port}"]"#),
        (
            "[[role]]\nname = 'a'\nargs = []\ncommand = ['y']",
            "4:8: `role.args` cannot stand beside",
            "to use the job's.",
        ),
        ("prepare = [['x']]", "2:11: `prepare` must be a list: the program", r#""train.py"]"#),
        ("prepare = ['x', ['{rank}']]", "2:17: `prepare` has an optional group", "its brackets."),
        ("prepare = ['x', ['{vars.a}']]", "2:18: the variable `a` has no value", "a=VALUE."),
        ("prepare = ['x', [['y']]]", "2:18: `prepare` must hold text", "in quotes."),
        (
            "[[role]]\nname = 'rpc'\ncommand = ['{endpoints.rcp}']",
            "4:12: the job has no role",
            "rpc.",
        ),
        ("name = x", "2:8: ", "lists in [brackets]."),
        ("name =\u{a0}'x'", "2:7: ", "U+00A0. Type it again as a plain space or quote."),
    ];
    for (line, place, fix) in cases {
        let error = read(format!("command = ['x']\n{line}"), &[]).unwrap_err();
        assert!(error.starts_with(place) && error.ends_with(fix), "{error}");
    }
}

#[test]
fn origins_are_kept_as_a_browser_writes_them() {
    let given = "['HTTP://Localhost:3000/', 'https://a.example:443', 'http://[::1]:443', '*']";
    let spec = read(format!("command = ['x']\nserve.origins = {given}"), &[]).unwrap();
    let kept = ["http://localhost:3000", "https://a.example", "http://[::1]:443", "*"];
    assert_eq!(spec.serve_options.origins, kept);
}

#[test]
fn no_corruption_of_a_file_panics_or_takes_much_memory() {
    let job = r#"
        nodes = "2:4"
        on = ["a", "b"]
        vars = { "é" = 1, port = 8000 }
        timeouts = { silent = "3s", busy = "10m" }
        memory.floor = "1.5GiB"
        serve.listen = "127.0.0.1:{vars.port}"
        container = { image = "a:1", mounts = ["b:/c:ro"], ulimits.stack = 5 }
        command = ["{vars.é}", ["-p", "{vars.port}"]]
        [[role]]
        name = "worker"
        args = ["{port}", "{endpoints.worker}", '{"json": 1}']
    "#;
    assert_eq!(read(job, &[]).err(), None);
    ringkeeper_mangle::survives(&[job], 5_000, 4 << 20, |bytes| drop(read(bytes, &[])));
}
