//! What is made of NVML's answers.

use ringkeeper_integration::{Lab, wait_for};
use serde_json::json;

use super::nvml::Nvml;

#[test]
fn ranks_get_the_gpus_that_nvml_lists() {
    let lab = Lab::new();
    let nvml = Nvml::new(&lab, json!({"gpus": [{}, {}]}));
    lab.write(
        "supervisor.toml",
        r#"command = ["sh", "-c", "echo has $CUDA_VISIBLE_DEVICES."]
           ranks_per_node = 2"#,
    );
    let mut command = lab.command(["up"]);
    command.envs(nvml.env()).env_remove("CUDA_VISIBLE_DEVICES");
    assert_eq!(lab.spawn(command).await_exit(), Some(0));
    wait_for("the ranks' output", || lab.logs().contains("has 0,1.").then_some(()));
}
