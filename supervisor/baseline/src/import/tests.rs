use ringkeeper_tuning::Collective::{self, AllGather, AllReduce, ReduceScatter};
use serde_json::json;

use super::{Error, Importer};
use crate::{Baseline, InvalidBaseline};

const HEADER: &str = "size count type redop root time algbw busbw #wrong time algbw busbw #wrong";
const ROW: &str = "8000000 2000000 float sum -1 1000.0 8.00 12.00 0 1000.0 8.00 12.00 0";

/// A run with a rank on each of these hosts.
fn output(hosts: &str, header: &str, rows: &str) -> String {
    let rank = |(rank, host)| {
        format!("#  Rank {rank} Group 0 Pid 10{rank} on {host} device 0 [0x01] NVIDIA GB10\n")
    };
    let ranks: String = hosts.split_whitespace().enumerate().map(rank).collect();
    format!("# nThread 1 nGpus 1\n{ranks}NCCL version 2.28.9+cuda13.0\n# {header}\n{rows}\n")
}

fn import(output: &str, collective: Option<Collective>) -> Result<Baseline, Error> {
    let mut importer = Importer::default();
    importer.add(output, collective)?;
    importer.finish()
}

fn found(output: &str) -> Vec<(Collective, u64, f64)> {
    let timings = import(output, None).unwrap().timings.into_iter();
    timings.map(|it| (it.collective, it.bytes, it.bus_bandwidth)).collect()
}

#[test]
fn every_layout_gives_the_same_figure() {
    let usual = output("a a b b", HEADER, ROW);
    let fabric = import(&usual, None).unwrap().fabric;
    assert_eq!(fabric.to_string(), "4 ranks (2x2) over nccl 2.28.9, GB10");

    let old = output(
        "a a b b",
        "size count type redop time algbw busbw error time algbw busbw error",
        "8000000 2000000 float sum 1e+03 8.00 12.00 2e-07 1000 8.00 12.00 2e-07",
    );
    let with_extras = output(
        "a a b b",
        "size count type redop root cputime algbw busbw #wrong a b c d cputime algbw busbw #wrong",
        "8000000 2000000 float sum -1 7.1 8.00 12.00 N/A 1 2 3 4 7.3 8.00 12.00 N/A",
    );
    let launched: String = usual.lines().map(|line| format!("[1,0]<stdout>: {line}\r\n")).collect();
    let device = |rank: usize| json!({"rank": rank, "hostname": (["a", "b"][rank / 2])});
    let half = json!({"time": 1000.0, "alg_bw": 8.0, "bus_bw": 12.0, "nwrong": 0});
    let document = json!({
        "args": ["./all_reduce_perf"],
        "config": {"devices": ([0, 1, 2, 3].map(device))},
        "results": [{"size": 8_000_000, "out_of_place": half, "in_place": half}],
    });
    for layout in [usual, old.replace("Group 0 ", ""), with_extras, launched, document.to_string()]
    {
        assert_eq!(found(&layout), [(AllReduce, 8_000_000, 12.0)], "{layout}");
    }
}

#[test]
fn a_collective_is_known_by_its_name_or_its_ratio_and_never_guessed() {
    let scatter = output("a b c d", HEADER, &ROW.replace("12.00", "6.00"));
    let gather = scatter.replace(" sum ", " ");
    let named = |program| format!("# Collective test starting: {program}_perf\n{gather}");
    assert_eq!(
        found(&(scatter + &named("all_gather"))),
        [(AllGather, 8_000_000, 6.0), (ReduceScatter, 8_000_000, 6.0)]
    );
    assert_eq!(import(&gather, None), Err(Error::UnknownCollective));
    let other = Error::OtherCollective("alltoall".into());
    assert_eq!(import(&named("alltoall"), Some(AllGather)), Err(other));
    assert!(import(&gather, Some(AllGather)).is_ok());
}

#[test]
fn repeated_runs_give_the_spread() {
    let run = |micros| output("a b c d", HEADER, &ROW.replace("1000.0", micros));
    let timings = import(&["900", "1000", "1100"].map(run).concat(), None).unwrap().timings;
    assert_eq!((timings[0].micros, (timings[0].spread * 100.0).round()), (1000.0, 15.0));
}

#[test]
fn a_run_that_proves_nothing_is_refused() {
    let idle = ROW.replace("12.00", "0.00");
    let pair = |hosts| output(hosts, HEADER, &ROW.replace("12.00", "8.00"));
    let without = |ranks: &[u32]| {
        let is_kept = |line: &&str| ranks.iter().all(|it| !line.contains(&format!("Rank {it} ")));
        output("a a b b", HEADER, ROW).lines().filter(is_kept).collect::<Vec<_>>().join("\n")
    };
    let failed = format!("{ROW}\n# Out of bounds values : 3 FAILED");
    for (output, error) in [
        (output("a", HEADER, &idle), InvalidBaseline::OneRank.into()),
        (output("a b", HEADER, &idle), InvalidBaseline::NoBandwidth.into()),
        (output("", HEADER, ROW), Error::NoRanks),
        (without(&[1, 2]), Error::MissingRanks { first_missing: 1, highest: 3 }),
        (without(&[0, 1, 2]), Error::MissingRanks { first_missing: 0, highest: 3 }),
        (output("a b", HEADER, ROW).replace("1 Group 0", "1 Group 1"), Error::Split),
        (without(&[3]), Error::Inconsistent(AllReduce, 3)),
        (without(&[1, 2, 3]), Error::Inconsistent(AllReduce, 1)),
        (output("a b", HEADER, ""), Error::NoResults),
        (output("a a a b", HEADER, ROW), Error::Uneven),
        (output("a b c", HEADER, ROW), Error::Inconsistent(AllReduce, 3)),
        (output("a b c d", HEADER, &ROW.replace("12.00 0", "12.00 9")), Error::WrongResults),
        (output("a b c d", HEADER, &failed), Error::WrongResults),
    ] {
        assert_eq!(import(&output, None), Err(error), "{output}");
    }
    let crashed = output("a b", HEADER, "NCCL WARN Bootstrap : no socket interface found");
    assert!(matches!(import(&crashed, None), Err(Error::Failed(why)) if why.contains("interface")));
    let mixed = pair("a b") + &output("a b c d", HEADER, ROW);
    assert!(matches!(import(&mixed, None), Err(Error::Mixed(..))));

    let alone = |host| pair(host).replace("Pid 101", "Pid 100");
    let apart = format!("$ mpirun -np 2 all_reduce_perf -g 2\n{}{}", alone("a a"), alone("b b"));
    assert!(matches!(import(&apart, None), Err(Error::SeparateWorlds(_))));
}

#[test]
fn corrupt_output_is_refused_or_read_and_never_panics() {
    let sample = format!("$ ./all_reduce_perf\n{}", output("a a b b", HEADER, ROW));
    ringkeeper_mangle::survives(&[sample], 1000, 32 << 20, |bytes| {
        let _ = import(&String::from_utf8_lossy(bytes), None);
    });
}
