use ringkeeper_mangle::survives;

use super::*;

const SHARD: &str = include_str!("../../tests/fixtures/format-1/shards/1-2-0.json");
const MANIFEST: &str = include_str!("../../tests/fixtures/format-1/log/00000000000000000003.json");

/// Each corruption gets a true checksum, or it would never reach the parser.
fn survives_resealed(sample: &str, parse: impl Fn(&[u8]) -> bool) {
    let document = sample.split_once(r#""document":"#).unwrap().1.strip_suffix('}').unwrap();
    let seal = |document: &[u8]| {
        let head = format!(r#"{{"xxh3":"{}","document":"#, Digest::of(document));
        [head.as_bytes(), document, b"}"].concat()
    };
    assert!(parse(&seal(document.as_bytes())));
    survives(&[document], 5_000, 1 << 20, |document| _ = parse(&seal(document)));
}

#[test]
fn no_shard_panics_or_takes_much_memory() {
    let id = ShardId { generation: 1, save: 2, rank: 0 };
    survives_resealed(SHARD, |bytes| {
        Shard::decode(id, bytes)
            .map(|it| (it.bytes(), it.chunks().map(|it| it.end()).max()))
            .is_ok()
    });
}

#[test]
fn no_manifest_panics_or_takes_much_memory() {
    survives_resealed(MANIFEST, |bytes| match decode("entry", bytes) {
        Ok(Entry::Checkpoint(manifest)) => manifest.summary().ranks == 2,
        _ => false,
    });
}
