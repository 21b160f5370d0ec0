use std::collections::BTreeSet;

use crate::Algorithm::{Nvls, OneShot, Pat, Ring, Tree, TwoShot};
use crate::Collective::{AllGather, AllReduce};
use crate::{Choice, Collective, Hardware, Policy, Protocol, Shape};

fn shape(text: &str) -> Shape {
    text.parse().unwrap()
}

fn policy(text: &str) -> Policy {
    text.parse().unwrap()
}

/// Whatever a profile chooses at any size.
fn choices(profile: &str, collective: Collective, shapes: &[&str]) -> BTreeSet<Choice> {
    let policy = policy(profile);
    let cases = shapes.iter().flat_map(|it| (0..36).map(|power| (shape(it), 1 << power)));
    cases.map(|(shape, bytes)| policy.for_nccl(collective, Some(shape), bytes).unwrap()).collect()
}

#[test]
fn a_prediction_is_latency_plus_bytes_over_bandwidth() {
    let h800 = Hardware::named("h800").unwrap();
    let micros = h800.predict(Choice::simple(Ring), AllReduce, shape("1x8"), 1 << 30).unwrap();
    let by_hand = 8.4 + 14.0 * 3.4 + 1_073_741_824.0 * 14.0 / 8.0 / 165e3;
    assert!((micros - by_hand).abs() < 1e-6, "{micros} is not {by_hand}");
}

#[test]
fn each_algorithm_wins_somewhere_and_only_where_it_can_run() {
    let algorithms = |profile, collective, shapes: &[&str]| {
        let chosen = choices(profile, collective, shapes).into_iter().map(|it| it.algorithm);
        Vec::from_iter(BTreeSet::from_iter(chosen))
    };
    assert_eq!(algorithms("h800", AllReduce, &["1x8"]), [Ring, Nvls]);
    assert_eq!(algorithms("h800", AllReduce, &["2x8", "16x8", "8x1"]), [Ring, Tree]);
    assert_eq!(algorithms("h800", AllGather, &["2x8", "16x8"]), [Ring]);
    assert_eq!(algorithms("h800", AllGather, &["16x1"]), [Ring, Pat]);
    assert_eq!(algorithms("dgx-spark", AllGather, &["8x1"]), [Ring, Pat]);

    for &collective in Collective::ALL {
        let on_sparks = choices("dgx-spark", collective, &["2x1", "3x1", "8x1"]);
        assert!(on_sparks.iter().all(|it| it.algorithm != Nvls && it.protocol != Protocol::Ll128));
    }
}

#[test]
fn a_shape_that_the_hardware_cannot_have_is_left_to_nccl() {
    for shape in [Shape::of(1, 1), Shape::of(2, 4), Shape::of(2, 3), Shape::of(0, 3)] {
        assert_eq!(policy("dgx-spark").for_nccl(AllReduce, shape, 1024), None, "{shape:?}");
    }
}

#[test]
fn a_rule_replaces_the_profile_in_its_shape_and_determinism_replaces_both() {
    let text = "h800\r\n 2x8 all-reduce ring/ll 4096 tree/simple";
    let choice = |text: &str, on, bytes| {
        policy(text).for_nccl(AllReduce, Some(shape(on)), bytes).unwrap().to_string()
    };
    assert_eq!(choice(text, "2x8", 4095), "ring/ll");
    assert_eq!(choice(text, "2x8", 4096), "tree/simple");
    assert_eq!(choice(text, "1x8", 1 << 30), "nvls/simple");
    assert_eq!(choice(&format!("{text};deterministic"), "2x8", 4096), "ring/simple");
    assert_eq!(policy(text).to_string(), "v1; h800; 2x8 all-reduce ring/ll 4096 tree/simple");
    assert_eq!(policy(&policy(text).to_string()), policy(text));
}

#[test]
fn tcp_and_nccl_each_follow_their_own_rules() {
    let policy = policy("2x2 all-reduce tree/ll; 2x2 all-reduce two-shot 100 one-shot");
    assert_eq!([99, 1 << 30].map(|bytes| policy.for_tcp(4, bytes)), [TwoShot, OneShot]);
    assert_eq!([99, 1 << 30].map(|bytes| policy.for_tcp(3, bytes)), [OneShot, TwoShot]);
    assert_eq!(policy.for_nccl(AllReduce, Shape::of(2, 4), 99).unwrap().algorithm, Tree);
}

#[test]
fn a_wrong_policy_says_what_is_wrong() {
    for (text, complaint) in [
        ("h900", "neither a rule nor a profile (h800, dgx-spark)"),
        ("v2; h800", "in format v2"),
        ("2x8 all-gather tree", "tree/simple cannot run all-gather on 2x8"),
        ("2x8 all-gather pat", "cannot run"),
        ("2x8 all-reduce nvls", "cannot run"),
        ("1x8 all-reduce nvls/ll", "cannot run"),
        ("0x8 all-reduce ring", "such as 2x8"),
        ("2x8 all-reduce", "are needed"),
        ("2x8 all-reduce ring 9", "has no choice"),
        ("2x8 all-reduce ring 9 tree 9 ring", "no byte count above 9"),
        ("2x8 all-reduce ring 9 one-shot", "a rule each"),
        (&";".repeat(40_000), "longer than 32 KiB"),
    ] {
        let error = text.parse::<Policy>().unwrap_err().to_string();
        assert!(error.contains(complaint), "{error}");
    }
}
