//! `supervisor checkpoint`: its output and its exit codes.

use std::fs;

use ringkeeper_integration::{Lab, Ran};
use serde_json::{Value, json};

/// A safetensors file of one tensor, laid out as an export lays it out.
fn model(fill: u8) -> Vec<u8> {
    let header =
        r#"{"__metadata__":{"k":"v"},"t":{"dtype":"U8","shape":[1000],"data_offsets":[0,1000]}}"#;
    let header = format!("{header:<0$}", header.len().next_multiple_of(8));
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &[fill; 1000]].concat()
}

#[track_caller]
fn checkpoint(lab: &Lab, arguments: &str, code: i32) -> Ran {
    let ran = lab.run(["checkpoint"].into_iter().chain(arguments.split(' ')));
    assert_eq!(ran.code, Some(code), "{ran:?}");
    ran
}

fn document(ran: &Ran) -> Value {
    serde_json::from_str(&ran.stdout).unwrap()
}

fn import(lab: &Lab, fills: &[u8]) {
    for &fill in fills {
        lab.write("in.safetensors", model(fill));
        checkpoint(lab, "import store in.safetensors", 0);
    }
}

#[test]
fn what_is_imported_is_listed_verified_collected_and_exported() {
    let lab = Lab::new();
    import(&lab, &[1, 2, 3]);
    let imported = document(&checkpoint(&lab, "import store in.safetensors --step 70 --json", 0));
    assert_eq!([&imported["step"], &imported["tensors"], &imported["bytes"]], [70, 1, 1000]);
    let steps = || {
        let listed = document(&checkpoint(&lab, "list store --json", 0));
        listed.as_array().unwrap().iter().map(|it| it["step"].clone()).collect::<Value>()
    };
    assert_eq!(steps(), json!([0, 1, 2, 70]));

    assert!(checkpoint(&lab, "gc store", 0).stdout.contains("kept: 2, removed: 2"));
    assert_eq!(steps(), json!([2, 70]));
    assert_eq!(checkpoint(&lab, "verify store", 0).stdout.matches("whole").count(), 2);
    assert!(checkpoint(&lab, "export store out.safetensors", 0).stdout.contains("step 70"));
    assert_eq!(fs::read(lab.path("out.safetensors")).unwrap(), model(3));
    assert!(!lab.home().exists(), "a store is all that these commands touch");
}

#[test]
fn damage_fails_verify_and_makes_export_fall_back_loudly() {
    let lab = Lab::new();
    import(&lab, &[1, 2]);
    lab.write("store/packs/3-1-0-0.pack", [9; 1000]);

    let verified = checkpoint(&lab, "verify store --json", 1);
    assert_eq!(document(&verified)[0]["damage"], Value::Null);
    assert!(document(&verified)[1]["damage"].as_str().unwrap().contains("3-1-0-0.pack"));
    assert!(verified.stderr.contains("takes step 0"));

    let exported = checkpoint(&lab, "export store out.safetensors", 0);
    assert!(exported.stderr.contains("3-1-0-0.pack") && exported.stderr.contains("fell back"));
    assert_eq!(fs::read(lab.path("out.safetensors")).unwrap(), model(1));

    lab.write("store/shards/1-1-0.json", "");
    assert!(
        checkpoint(&lab, "export store out.safetensors", 1).stderr.contains("none can be restored")
    );
    assert!(checkpoint(&lab, "gc store", 1).stderr.contains("no data was removed"));
}

#[test]
fn bad_input_exits_with_2_and_an_empty_store_with_1() {
    let lab = Lab::new();
    lab.write("cut.safetensors", &model(1)[..500]);
    fs::create_dir(lab.path("empty")).unwrap();
    let cases = [
        ("import store cut.safetensors", 2, "cut short"),
        ("import store absent.safetensors", 2, "cannot read absent.safetensors"),
        ("import cut.safetensors store", 2, "name the store first"),
        ("list store", 2, "there is no checkpoint folder"),
        ("verify ftp://127.0.0.1/store", 2, "s3://"),
        ("gc empty --keep 1", 2, "at least 2"),
        ("export empty absent/out.safetensors", 2, "cannot write absent/out.safetensors"),
        ("export empty out.safetensors", 1, "holds no checkpoint"),
        ("verify empty", 1, "holds no checkpoint"),
    ];
    for (arguments, code, words) in cases {
        let ran = checkpoint(&lab, arguments, code);
        assert!(ran.stderr.contains(words), "{ran:?}");
    }
    assert_eq!(document(&checkpoint(&lab, "list empty --json", 0)), json!([]));
    assert!(!lab.path("store").exists() && !lab.path("out.safetensors").exists());
}
