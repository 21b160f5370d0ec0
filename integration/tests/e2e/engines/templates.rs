//! What `init` writes for each engine, and what `[serve]` refuses.

use ringkeeper_integration::Lab;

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
