use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use crate::{
    CounterKind, CounterSource, Counters, DataType, Function, Reader, Signature, SlotLabel,
    Snapshot, Writer, create, create_at,
};

const SUM: Signature = Signature::new(Function::AllReduce, DataType::F32, 1024);

fn page() -> (File, Writer, Reader) {
    let file = File::from(create().unwrap());
    let (writer, reader) = (Writer::open(&path(&file)), Reader::open(&path(&file)));
    (file, writer.unwrap(), reader.unwrap())
}

fn path(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

/// Writes words as a program in another language would, by the documented numbers.
fn poke(file: &File, words: &[(u64, u64)]) {
    for (word, value) in words {
        file.write_all_at(&value.to_ne_bytes(), word * 8).unwrap();
    }
}

#[test]
fn the_node_reads_what_the_rank_wrote() {
    let (_file, writer, reader) = page();
    assert_eq!(reader.snapshot(), Snapshot::default());

    let mut slot = writer.claim_slot(7).unwrap();
    slot.enter(Signature::BARRIER);
    slot.finish(Signature::BARRIER);
    slot.enter(SUM);
    writer.beat();
    writer.step(0);
    let (outer, inner) = (writer.busy(), writer.busy());
    drop(inner);

    let pid = std::process::id();
    let counters = vec![Counters { pid, source: CounterSource::Sdk, ..all_reduces(7, 2, 1) }];
    assert_eq!(
        reader.snapshot(),
        Snapshot { heartbeat: Some(1), step: Some(0), busy: true, counters }
    );
    drop(outer);
    assert!(!reader.snapshot().busy);
}

fn all_reduces(communicator: u64, entered: u64, finished: u64) -> Counters {
    Counters {
        pid: 0,
        communicator,
        source: CounterSource::Unknown,
        kind: CounterKind::Collectives,
        enqueued: entered,
        entered,
        synchronizing: entered,
        finished,
        latest: Some(SUM),
    }
}

fn sends(communicator: u64) -> SlotLabel {
    SlotLabel { pid: 1, communicator, source: CounterSource::Plugin, kind: CounterKind::Sends }
}

#[test]
fn a_writer_of_the_first_release_inherits_nothing_from_a_newer_one() {
    let (file, writer, reader) = page();
    let newer = writer.claim_labelled(sends(1)).unwrap();
    (0..5).for_each(|_| writer.enqueue(newer.index()));
    let [seen] = &reader.snapshot().counters[..] else { panic!("one slot is taken") };
    assert_eq!((seen.source, seen.kind), (CounterSource::Plugin, CounterKind::Sends));
    assert_eq!((seen.enqueued, seen.entered), (5, 0));
    let slot = 32 * (1 + newer.index() as u64);
    drop(newer);

    // It enters one all-reduce, and never touches words 6 and 7.
    poke(&file, &[(slot, 42), (slot + 2, 9), (slot + 1, 3)]);
    poke(&file, &[(slot + 4, 0x0401), (slot + 5, 1024), (slot + 3, 1), (slot + 9, 1)]);
    assert_eq!(reader.snapshot().counters, [Counters { pid: 42, ..all_reduces(9, 1, 0) }]);
}

#[test]
fn peers_leave_room_for_communicators() {
    let (_file, writer, _reader) = page();
    let peers: Vec<_> = (0..).map_while(|id| writer.claim_labelled(sends(id))).collect();
    let communicators: Vec<_> = (0..).map_while(|id| writer.claim_slot(id)).collect();
    assert_eq!((peers.len(), communicators.len()), (32, 64));
}

#[test]
fn a_broadcast_does_not_synchronize() {
    let (_file, writer, reader) = page();
    let mut slot = writer.claim_slot(1).unwrap();
    slot.enter(SUM);
    slot.enter(Signature::new(Function::Broadcast, DataType::U8, 1));
    let seen = &reader.snapshot().counters[0];
    assert_eq!((seen.entered, seen.synchronizing), (2, 1));
}

#[test]
fn any_number_of_epochs_fit_and_each_starts_at_zero() {
    let (_file, writer, reader) = page();
    for epoch in 1..1000 {
        let mut slot = writer.claim_slot(epoch).unwrap();
        let [only] = &reader.snapshot().counters[..] else { panic!("one communicator is open") };
        assert_eq!((only.communicator, only.entered, only.latest), (epoch, 0, None));
        slot.enter(SUM);
    }
    let open: Vec<_> = (0..).map_while(|id| writer.claim_slot(id)).collect();
    assert_eq!((open.len(), reader.snapshot().counters.len()), (96, 96));
}

#[test]
fn a_foreign_writer_that_freezes_in_mid_write_shows_no_signature() {
    let (file, _writer, reader) = page();
    let slot = 32 * 127;
    poke(&file, &[(slot, 42), (slot + 2, 9), (slot + 1, 1)]);
    poke(
        &file,
        &[(slot + 4, 0x0401), (slot + 5, 1024), (slot + 3, 1), (slot + 9, 1), (slot + 21, 1)],
    );
    let whole = Counters { pid: 42, source: CounterSource::Hook, ..all_reduces(9, 1, 1) };
    assert_eq!(reader.snapshot().counters, std::slice::from_ref(&whole));

    // The next collective is described but not yet counted.
    poke(&file, &[(slot + 5, 2048), (slot + 3, 2)]);
    assert_eq!(reader.snapshot().counters, [Counters { latest: None, ..whole }]);
}

#[test]
fn a_signature_always_belongs_to_its_count_while_the_writer_runs() {
    let (_file, writer, reader) = page();
    std::thread::scope(|scope| {
        let rank = scope.spawn(|| {
            for epoch in 0..20_000 {
                let mut slot = writer.claim_slot(epoch).unwrap();
                for n in 1..20 {
                    let call = Signature::new(Function::AllReduce, DataType::F32, epoch * 100 + n);
                    slot.enter(call);
                    slot.finish(call);
                }
            }
        });
        while !rank.is_finished() {
            for seen in reader.snapshot().counters {
                let expected = seen.communicator * 100 + seen.entered;
                assert!(seen.latest.is_none_or(|call| call.to_words()[1] == expected), "{seen:?}");
            }
        }
    });
}

#[test]
fn a_rank_that_scribbles_or_truncates_cannot_harm_the_reader() {
    let (file, _writer, reader) = page();
    assert!(file.set_len(0).is_err());
    file.write_all_at(&[0xff; 32 * 1024], 0).unwrap();
    assert_eq!(reader.snapshot().counters, []);
    assert_eq!(Signature::from_words([0xffff, 3]).to_string(), "collective of 3 elements");
}

#[test]
fn other_files_and_versions_are_refused() {
    let (file, ..) = page();
    poke(&file, &[(1, 2)]);
    assert!(Writer::open(&path(&file)).unwrap_err().to_string().contains("version 2"));
    let plain = tempfile::tempfile().unwrap();
    plain.set_len(32 * 1024).unwrap();
    assert!(Reader::open(&path(&plain)).unwrap_err().to_string().contains("not a counter page"));
}

#[test]
fn a_page_in_a_file_reads_the_same_and_may_be_truncated() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("page");
    std::fs::write(&path, "left by an earlier rank").unwrap();
    create_at(&path).unwrap();
    let (writer, reader) = (Writer::open(&path).unwrap(), Reader::open(&path).unwrap());
    let mut slot = writer.claim_slot(7).unwrap();
    slot.enter(SUM);
    let [seen] = &reader.snapshot().counters[..] else { panic!("one communicator is open") };
    assert_eq!((seen.entered, seen.finished, seen.latest), (1, 0, Some(SUM)));

    drop(slot);
    File::create(&path).unwrap();
    assert_eq!(reader.snapshot(), Snapshot::default());
}

#[test]
fn signatures_read_as_prose() {
    let broadcast = Signature::new(Function::Broadcast, DataType::U8, 16).with_root(2);
    assert_eq!(SUM.to_string(), "all-reduce of 1024 f32");
    assert_eq!(broadcast.to_string(), "broadcast of 16 u8 from rank 2");
    assert_eq!(Signature::BARRIER.to_string(), "barrier");
}
