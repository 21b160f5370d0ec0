//! Links that the kernel really throttles, to a hundredth and less of what the others carry.

use std::process::Command;

use ringkeeper_integration::network::Net;
use ringkeeper_integration::site::Site;

use super::{assert_says, expect, gated_job};

/// Runs `tc` on a machine's ring interface, which stands for DEV.
fn tc(site: &Site, machine: usize, arguments: &str) {
    let arguments = arguments.replace("DEV", Net::Ring.interface());
    let mut tc = Command::new("tc");
    let output =
        tc.args(["-n", &site.network.namespace(machine)]).args(arguments.split(' ')).output();
    assert!(output.as_ref().is_ok_and(|it| it.status.success()), "tc {arguments}: {output:?}");
}

#[test]
fn a_throttled_link_is_named_and_holds_the_job_back_until_it_is_mended() {
    let Some(site) = Site::embedded(3) else { return };
    let to_n2 = format!("protocol ip u32 match ip dst {} flowid 1:1", Net::Ring.address(2));
    tc(&site, 0, "qdisc add dev DEV root handle 1: htb");
    tc(&site, 0, "class add dev DEV parent 1: classid 1:1 htb rate 2mbit");
    tc(&site, 0, &format!("filter add dev DEV parent 1: {to_n2}"));

    // With that link, three ranks cannot reach more than 0.0005 GB/s.
    let lab = &site.machines[1];
    let threshold = "size = '1MiB'\nconstraints.nccl-all-reduce-bw = '>= 0.001'";
    lab.write("supervisor.toml", gated_job(3, threshold));
    let refused = expect(1, lab, "up");
    assert_says(&refused, "the link between n0 and n2 is slow");
    assert_eq!(refused.stderr.matches(" is slow").count(), 1, "{refused:?}");
    assert!(!lab.path("started").exists());

    tc(&site, 0, "qdisc delete dev DEV root");
    expect(0, lab, "up");
    assert!(lab.path("started").exists());
}

#[test]
fn a_throttled_node_is_named_and_makes_no_baseline() {
    let Some(site) = Site::embedded(3) else { return };
    tc(&site, 2, "qdisc add dev DEV root tbf rate 8mbit burst 4kb limit 1mb");
    let lab = &site.machines[0];
    assert_says(&expect(1, lab, "baseline --max-size 64KiB"), "node n2 is slow with every peer");
    assert!(!lab.path("baseline.json").exists());
}
