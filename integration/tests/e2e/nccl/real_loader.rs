//! The plugin under the loader and the event functions of NVIDIA's real NCCL.

use std::path::Path;
use std::process::Command;

use ringkeeper_integration::{program, real_nccl, repository};
use ringkeeper_page::CounterKind::{Collectives, Receives};
use ringkeeper_page::Reader;

fn counts_the_events_of(library: &Path) {
    let folder = tempfile::tempdir().unwrap();
    let [page, events] = ["page", "events"].map(|name| folder.path().join(name));
    ringkeeper_page::create_at(&page).unwrap();
    let mut python = Command::new("python3");
    python.arg(repository("integration/tests/e2e/nccl/real_loader.py")).arg(library);
    python.env("NCCL_PROFILER_PLUGIN", program("libringkeeper_nccl_plugin.so"));
    python.env("RINGKEEPER_PAGE", page).env("RINGKEEPER_NCCL_EVENTS", &events);
    let ran = python.current_dir(&folder).output().unwrap();
    assert!(ran.status.success(), "{}", String::from_utf8_lossy(&ran.stderr));

    let counters = |step| Reader::open(&folder.path().join(step)).unwrap().snapshot().counters;
    let counts = |step| -> Vec<_> {
        counters(step).iter().map(|it| (it.kind, [it.enqueued, it.entered, it.finished])).collect()
    };
    assert_eq!(counts("enqueued"), [(Collectives, [1, 0, 0])]);
    assert_eq!(counts("transferring"), [(Collectives, [1, 1, 0])]);
    assert_eq!(counts("finished"), [(Collectives, [1, 1, 1])]);
    assert_eq!(counts("receiving"), [(Collectives, [1, 1, 1]), (Receives, [1, 1, 0])]);
    assert_eq!(counts("received"), [(Collectives, [1, 1, 1]), (Receives, [1, 1, 1])]);
    assert_eq!(counts("finalized"), []);
    let all_reduce = &counters("finished")[0];
    assert_eq!(all_reduce.communicator, 0xC0FFEE);
    assert_eq!(all_reduce.latest.unwrap().to_string(), "all-reduce of 256 f32");

    let events = std::fs::read_to_string(events).unwrap();
    for event in
        ["Coll func=AllReduce seq=0 count=256 channels=2 algo=RING", "func=Recv count=256 peer=0"]
    {
        assert!(events.contains(event), "{events}");
    }
    assert_eq!(events.matches(" start ").count(), events.matches(" stop ").count(), "{events}");
}

#[test]
fn nccl_2_28_9_loads_the_plugin_and_is_counted() {
    counts_the_events_of(&real_nccl::older());
}

#[test]
fn the_current_nccl_loads_the_plugin_and_is_counted() {
    counts_the_events_of(&real_nccl::current());
}
