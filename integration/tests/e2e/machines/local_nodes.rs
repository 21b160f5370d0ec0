//! `up --local-nodes`

use std::fs;

use ringkeeper_integration::Lab;

use super::*;

/// On how many TCP ports the lab's processes listen.
fn open_ports(lab: &Lab) -> usize {
    const LISTEN: Option<&str> = Some("0A");
    let tables = ["tcp", "tcp6"].map(|it| fs::read_to_string(format!("/proc/net/{it}")));
    let rows = tables.iter().flatten().flat_map(|table| table.lines());
    let rows = rows.filter(|row| row.split_ascii_whitespace().nth(3) == LISTEN);
    let inodes = rows.filter_map(|row| row.split_ascii_whitespace().nth(9));
    let sockets: Vec<_> = inodes.map(|inode| format!("socket:[{inode}]")).collect();
    let folders =
        lab.processes().into_iter().flat_map(|pid| fs::read_dir(format!("/proc/{pid}/fd")));
    let open = folders.flatten().flatten().flat_map(|entry| fs::read_link(entry.path()));
    open.filter(|target| sockets.contains(&target.display().to_string())).count()
}

#[test]
fn local_nodes_share_the_gpus_open_only_the_dashboard_and_go_with_the_last_job() {
    let lab = Lab::new();
    lab.write(
        "three.toml",
        job_on(3, "echo has $CUDA_VISIBLE_DEVICES; exec sleep 600") + "gpus_per_rank = 1",
    );
    succeeded(lab.run(["up", "-d", "three.toml", "--local-nodes", "3", "--gpus", "4,5,6"]));
    let job = lab.await_running_after(0);
    assert_eq!(job.ranks.iter().map(|it| &it.node).collect::<Vec<_>>(), ["n0", "n1", "n2"]);
    for line in ["[rank 0] has 4\n", "[rank 1] has 5\n", "[rank 2] has 6\n"] {
        wait_for(line, || lab.logs().contains(line).then_some(()));
    }
    wait_for("one open port", || (open_ports(&lab) == 1).then_some(()));

    // While the job lives, its nodes stay as they are.
    succeeded(lab.run(["up", "-d", "three.toml"]));
    assert_fails(lab.run(["up", "three.toml", "--local-nodes", "4"]), 2, "supervisor down");
    assert_eq!(lab.await_running_after(0).pids(), job.pids());
    succeeded(lab.run(["down"]));
    wait_for("the daemons to go", || lab.processes().is_empty().then_some(()));

    let _up = lab.up(&job_on(1, "exec sleep 600"));
    wait_for("a new run", || (lab.status().jobs.len() == 2).then_some(()));
    lab.await_running_after(0);
    assert_eq!(node_names(&lab), ["n0"]);
    invite(&lab, &[]);
    wait_for("the cluster's port too", || (open_ports(&lab) == 2).then_some(()));
}
