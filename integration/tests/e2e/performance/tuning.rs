//! What `tune` chooses, and that ranks then do it.

use std::collections::BTreeSet;
use std::fs;

use ringkeeper_integration::{Lab, wait_for};
use serde_json::Value;

use super::{assert_says, expect};
use crate::nccl::stand_ins;

#[test]
fn a_profile_gives_the_whole_table_and_says_that_it_is_modelled() {
    let lab = Lab::new();
    let table = expect(0, &lab, "tune --profile h800 --json --heat-map map.svg").stdout;
    let rows: Vec<Value> = serde_json::from_str(&table).unwrap();
    let all = |key| BTreeSet::from_iter(rows.iter().map(|row| row[key].as_str().unwrap()));
    assert_eq!(all("algorithm"), ["nvls", "pat", "ring", "tree"].into());
    assert_eq!(all("protocol"), ["ll", "ll128", "simple"].into());
    assert_eq!(all("basis"), ["modelled"].into());

    let cells = fs::read_to_string(lab.path("map.svg")).unwrap().matches("<title>").count();
    assert_eq!(cells, rows.iter().filter(|row| row["deterministic"] == false).count());
    assert_says(
        &expect(0, &lab, "tune --profile dgx-spark"),
        "modelled for dgx-spark, not measured",
    );
    expect(2, &lab, "tune --profile dgx-spark --ranks-per-node 8");
    expect(2, &lab, "tune");
}

#[test]
fn nccl_runs_the_choice_on_every_rank() {
    let lab = Lab::new();
    let up = lab.up(&format!(
        "command = ['ringkeeper-stress', '--device', 'cuda']\nranks_per_node = 3\n\
         env.LD_LIBRARY_PATH = '{}'\n\
         performance.tuning = '1x3 all-reduce tree/simple'",
        stand_ins(&lab).display()
    ));
    up.await_text("AllReduce");
    let logged = |rank: &str| {
        let log = lab.run(["logs", "--rank", rank]).stdout;
        let choices = log.lines().filter_map(|it| it.split_once("AllReduce")?.1.split_once("-> "));
        Some(BTreeSet::from_iter(choices.map(|it| it.1.to_owned()))).filter(|it| !it.is_empty())
    };
    for rank in ["0", "1", "2"] {
        let choices = wait_for("an all-reduce", || logged(rank));
        assert_eq!(Vec::from_iter(choices), ["Algo TREE proto SIMPLE"]);
    }
}

#[test]
fn tcp_runs_the_choice_and_stops_a_rank_that_chose_otherwise() {
    let lab = Lab::new();
    let script = "[ $RANK = 2 ] && RINGKEEPER_TUNING='3x1 all-reduce one-shot'; exec test-rank";
    let tuning = "restart.budget = 0\nperformance.tuning = '1x3 all-reduce two-shot'";
    let mut up = lab.up(&(crate::shell_job(3, script) + tuning));
    assert_eq!(up.await_exit(), Some(1));
    up.await_text("all ranks must have the same RINGKEEPER_TUNING");
}
