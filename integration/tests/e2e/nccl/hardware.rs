//! What only real GPUs can show. `scripts/gpu-checks` runs these.

use ringkeeper_integration::Lab;

use super::{Gpus, llm, plugin, sdk};

#[test]
#[ignore = "needs a GPU"]
fn init_and_collectives() {
    for elements in [1, 1001, 1 << 20] {
        sdk::computes_every_collective(Gpus::Real, elements);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn abort_and_re_form() {
    sdk::re_forms_in_place(Gpus::Real);
}

#[test]
#[ignore = "needs a GPU"]
fn the_plugin() {
    plugin::names_the_stuck_rank_and_restarts(Gpus::Real);
}

#[test]
#[ignore = "needs a GPU"]
fn plugin_under_pytorch_and_its_overhead() {
    for (is_on, verdict) in [(false, "unseen by the plugin"), (true, "counted by the plugin")] {
        let lab = Lab::new();
        lab.write("rank.py", include_str!("torch_rank.py"));
        let job = Gpus::Real.job(&lab, "exec python3 rank.py");
        assert_eq!(lab.up(&format!("{job}[nccl]\nplugin = {is_on}")).await_exit(), Some(0));
        let logs = lab.logs();
        assert_eq!(logs.matches(verdict).count(), 3, "{logs}");
        for line in logs.lines().filter(|line| line.contains("us a call")) {
            println!("plugin = {is_on}: {line}");
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn the_example_server() {
    llm::answers_alike_before_and_after_a_kill(Gpus::Real);
}
