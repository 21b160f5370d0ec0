use ringkeeper_core::spec::{FileContext, JobFile};
use ringkeeper_core::{Input, Now, Origin, StoredState};

use super::*;

const SERVER: &str = "command = ['engine']\nserve = { listen = '127.0.0.1:8000', engine = 'vllm' }";
const CONTAINER: &str = "command = ['engine']
    container = { image = 'vllm', mounts = ['/a:/b:ro'], entrypoint = ['env'], ulimits.stack = -1 }";

fn released(name: &str) -> pb::Report {
    pb::Report { name: name.into(), free_ports: vec![20_000, 20_001], ..pb::Report::default() }
}

fn upgraded(name: &str) -> pb::Report {
    use pb::Ability::{NumberedProbes, ServeOrigins, TypedLaunch};
    let abilities = [TypedLaunch, ServeOrigins, NumberedProbes].map(i32::from).into();
    pb::Report { version: "0.2.0".into(), abilities, incarnation: 1, ..released(name) }
}

/// Attaches a node's daemon, and commits what follows within a second.
fn attach(cluster: &mut Cluster, first: pb::Report) {
    cluster.set_software(NodeName(first.name.clone()), software(&first));
    let first = report(first);
    cluster.attach(&first);
    for tick in 0..10 {
        let now = Now { steady: Duration::from_millis(100 * tick), ..Now::default() };
        for input in [Input::Node(first.clone()), Input::Tick] {
            let commit = cluster.step(now, input);
            commit.into_iter().for_each(|commit| cluster.committed(commit));
        }
    }
}

fn cluster_with(job_file: &str, node: pb::Report) -> Cluster {
    let setting = FileContext { path: "/job.toml".into(), ..FileContext::default() };
    let mut cluster = Cluster::new(StoredState::default());
    cluster.submit(JobFile::parse(job_file, &setting).unwrap().spec, Origin::default()).unwrap();
    attach(&mut cluster, node);
    cluster
}

fn orders_of_a(cluster: &Cluster) -> pb::Orders {
    orders(cluster, &NodeName("a".into()), Term(1))
}

fn launch_of(part: slot::Part, cluster: &Cluster) -> Option<pb::Launch> {
    orders_of_a(cluster).launches.into_iter().find(|launch| launch.slot.unwrap().part() == part)
}

#[test]
fn each_node_gets_a_container_in_the_form_that_it_reads() {
    let [old, new] = [released("a"), upgraded("a")]
        .map(|node| launch_of(slot::Part::Rank, &cluster_with(CONTAINER, node)).unwrap());
    assert!(old.container_spec.is_none() && new.container.is_none());
    assert_eq!(Some(serde_json::from_str(&old.container.unwrap()).unwrap()), new.container_spec);
}

#[test]
fn each_node_gets_a_gateway_in_the_form_that_it_reads() {
    let [old, new] = [released("a"), upgraded("a")]
        .map(|node| launch_of(slot::Part::Gateway, &cluster_with(SERVER, node)).unwrap());
    let settings: serde_json::Value = serde_json::from_str(&old.env[env::SERVE]).unwrap();
    assert_eq!((old.command, old.gateway), (vec!["127.0.0.1:8000".into()], None));
    assert_eq!(settings["serve"]["engine"], "vllm");

    let gateway = new.gateway.unwrap();
    assert!(new.command.is_empty() && new.env.is_empty());
    assert_eq!((&*gateway.listen, gateway.engine()), ("127.0.0.1:8000", gateway::Engine::Vllm));
    assert_eq!(settings["timeouts"]["busy"]["secs"], gateway.busy_ms / 1000);
}

#[test]
fn a_node_that_would_ignore_a_key_is_refused_by_name_until_it_is_upgraded() {
    let job = "command = ['engine']\nserve.origins = ['http://localhost:3000']";
    let mut cluster = cluster_with(job, released("a"));
    assert_eq!(orders_of_a(&cluster).launches, []);
    let reason = cluster.job_status(RunId(1)).unwrap().reason.unwrap();
    for part in ["a runs Ringkeeper 0.1.0", "`serve.origins`", "upgrade it"] {
        assert!(reason.contains(part), "{reason}");
    }

    attach(&mut cluster, upgraded("a"));
    let gateway = launch_of(slot::Part::Gateway, &cluster).unwrap().gateway.unwrap();
    assert_eq!(gateway.origins, ["http://localhost:3000"]);
    let status = crate::wire::operator::status(&cluster, false);
    assert_eq!(status.nodes[0].version.as_deref(), Some("0.2.0"));
}

#[test]
fn a_node_that_polls_ras_is_refused_a_job_that_turns_it_off() {
    let mut cluster = cluster_with("command = ['train']\nnccl.ras = false", released("a"));
    let reason = cluster.job_status(RunId(1)).unwrap().reason.unwrap();
    assert!(reason.contains("would ignore `nccl.ras = false`"), "{reason}");

    let abilities = vec![pb::Ability::RasOnRequest.into()];
    attach(&mut cluster, pb::Report { abilities, ..upgraded("a") });
    assert!(launch_of(slot::Part::Rank, &cluster).is_some());
}

#[test]
fn the_containers_options_reach_only_a_node_that_reads_them() {
    let job = "command = ['x']\ncontainer = { image = 'a', io_uring = true, cache_limit = '1KiB' }";
    let mut cluster = cluster_with(job, upgraded("a"));
    let reason = cluster.job_status(RunId(1)).unwrap().reason.unwrap();
    assert!(reason.contains("would ignore `container.io_uring`"), "{reason}");

    let abilities = vec![pb::Ability::TypedLaunch.into(), pb::Ability::ContainerOptions.into()];
    attach(&mut cluster, pb::Report { abilities, ..upgraded("a") });
    let container = launch_of(slot::Part::Rank, &cluster).unwrap().container_spec.unwrap();
    assert_eq!((container.allows_io_uring, container.cache_limit), (true, Some(1024)));
}

#[test]
fn probes_must_have_a_number_only_from_a_peer_that_has_been_upgraded() {
    let mut cluster = cluster_with(CONTAINER, upgraded("a"));
    attach(&mut cluster, released("b"));
    attach(&mut cluster, upgraded("c"));
    let peers = orders_of_a(&cluster).watch.unwrap().peers;
    assert_eq!(Vec::from_iter(peers.iter().map(|peer| peer.numbers_probes)), [false, true]);
}

#[test]
fn only_our_own_measurement_skips_the_preflight_checks() {
    for (command, skips) in [("['train']", false), ("['supervisor', 'measure', 'plan']", true)] {
        let cluster =
            cluster_with(&format!("name = 'errand: x'\ncommand = {command}"), released("a"));
        assert_eq!(launch_of(slot::Part::Rank, &cluster).unwrap().is_errand, skips);
    }
}
