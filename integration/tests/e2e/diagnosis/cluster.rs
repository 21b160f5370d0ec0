//! `doctor` across machines.

use std::process::Command;

use ringkeeper_integration::network::{Net, Network};
use ringkeeper_integration::site::Site;
use serde_json::json;

use super::nvml::Nvml;
use super::report::Report;

#[test]
fn every_node_and_every_pair_is_checked() {
    let Some(network) = Network::new(3) else { return };
    let site = Site::found(network, 3, None);
    for (machine, driver) in [(1, "580.95.05"), (2, "570.10")] {
        let nvml = Nvml::new(&site.machines[machine], json!({"driver": driver, "gpus": [{}]}));
        let env = nvml.env();
        site.join(machine, &env.each_ref().map(|(name, path)| (*name, path.as_path())));
    }
    site.machines[0].write(
        "job.toml",
        "name = 'job'\ncommand = ['true']\nnodes = 3\nenv.NCCL_SOCKET_IFNAME = '{node.interface}'",
    );
    let report = Report::of(&mut site.machines[0].command(["doctor", "job.toml"]));
    report.expect("link", "all ok: all 3 nodes reach each other");
    assert_eq!(report.links.len(), 6);
    report.expect("interface", "n2 ok: ring, 10.77.1.3");
    report.expect("same-driver", "all warning: 570.10 on n2; 580.95.05 on n1");
    report.expect("single-point-of-failure", "all warning: n0, which has the only controller");
    report.expect("single-point-of-failure", "all warning: each node of job");

    // The switch keeps its MTU, so that what fits these two nodes does not pass between them.
    for machine in [0, 1] {
        let mut ip = Command::new("ip");
        ip.args(["-n", &site.network.namespace(machine), "link", "set", "ring", "mtu", "9000"]);
        assert!(ip.status().unwrap().success());
    }
    site.network.cut_one_way(Net::Ring, 1, 2);
    let ran = site.machines[1].run(["doctor"]);
    let lines: Vec<_> =
        ran.stdout.lines().map(|it| it.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
    for expected in [
        "FAULT link from n0 to n1: only small packets pass",
        "FAULT link from n1 to n2: timed out",
        "warning same-mtu 1500 on n2; 9000 on n0",
        "warning interface NCCL_SOCKET_IFNAME, being unset, selects control, but the ring is on ring",
        "n0 n1 n2",
        "n1 MTU - DOWN",
    ] {
        assert!(lines.iter().any(|it| it == expected), "{expected}: {}", ran.stdout);
    }
    assert_eq!(ran.code, Some(1));
    assert!(site.machines[0].status().jobs.is_empty());
}
