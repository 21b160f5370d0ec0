//! nccl-tests' table. Its columns have changed over the years, so each is found by the header.
//!
//! Launchers put words before each line, and NCCL puts lines between them.

use super::{Row, Run, program, version};

pub(super) fn read(output: &str) -> Vec<Run> {
    let (mut runs, mut run) = (Vec::new(), Run::default());
    let mut header = Vec::new();
    for line in output.split(['\n', '\r']) {
        let words: Vec<_> = line.split_whitespace().collect();
        let rank = rank(&words);
        let starts_test = line.contains("nThread") || line.contains("test starting");
        let named = words.iter().find_map(|word| program(word));
        let named = named.filter(|_| !line.contains("concluded") && !line.contains("NCCL "));
        if !run.rows.is_empty() && (starts_test || named.is_some() || rank.is_some()) {
            runs.push(std::mem::take(&mut run));
        }
        run.program = named.or(run.program.take());
        run.nccl = nccl(line).or(run.nccl.take());
        run.groups.extend(rank.as_ref().and_then(|_| group(&words)));
        run.ranks.extend(rank);
        run.has_wrong_results |= line.contains("Out of bounds values") && line.contains("FAILED");

        if let Some(size) = words.iter().position(|word| *word == "size")
            && words.contains(&"busbw")
        {
            header = words[size..].to_vec();
        } else {
            read_results(&header, &words, &mut run);
        }
    }
    runs.push(run);
    runs
}

/// From "Rank 3 Group 0 Pid 77 on HOST device 1 [0x82] GPU". Older lines have no group.
fn rank(words: &[&str]) -> Option<(u32, (String, String))> {
    let after = |label| words.get(words.iter().position(|word| *word == label)? + 1..);
    let (rank, host) = (after("Rank")?.first()?.parse().ok()?, after("on")?.first()?);
    let gpu = after("Pid").and(after("device"))?.get(2..)?;
    Some((rank, (host.to_string(), gpu.join(" "))))
}

fn group(words: &[&str]) -> Option<u64> {
    words.windows(2).find(|it| it[0] == "Group")?[1].parse().ok()
}

fn nccl(line: &str) -> Option<String> {
    let after = |label| line.split_once(label)?.1.split([' ', '+']).next();
    let from_code = || after("nccl-library=")?.parse().ok().map(version);
    after("NCCL version ").map(String::from).or_else(from_code)
}

fn read_results(header: &[&str], words: &[&str], run: &mut Run) -> Option<()> {
    let is_count = |word: &str| word.parse::<u64>().is_ok();
    let is_name = |word: &str| word.starts_with(|c: char| c.is_ascii_lowercase());
    let start =
        words.windows(3).position(|it| is_count(it[0]) && is_count(it[1]) && is_name(it[2]))?;
    let mut cells = words[start..].to_vec();
    let column = |name| header.iter().position(|it| *it == name);
    // Some versions leave the operation blank where there is none.
    if column("redop") == Some(3) && !is_name(cells.get(3)?) {
        cells.insert(3, "none");
    }
    let bytes: u64 = cells[0].parse().ok()?;
    let reduces = column("redop").and_then(|at| cells.get(at)).is_some_and(|it| *it != "none");
    let number = |at: usize| cells.get(at)?.parse::<f64>().ok().filter(|it| it.is_finite());

    for (at, name) in header.iter().enumerate() {
        run.has_wrong_results |= *name == "#wrong" && number(at).is_some_and(|wrong| wrong > 0.0);
        // A line that was cut short has no whole number for its last cell.
        if *name == "algbw" && cells.len() > at + 2 {
            let (algorithm_bandwidth, bus_bandwidth) = (number(at)?, number(at + 1)?);
            let micros = match header[at - 1] {
                "time" => number(at - 1)?,
                // `cputime` is only how long the launch took.
                _ if algorithm_bandwidth > 0.0 => bytes as f64 / algorithm_bandwidth / 1e3,
                _ => continue,
            };
            run.rows.push(Row { bytes, reduces, micros, algorithm_bandwidth, bus_bandwidth });
        }
    }
    Some(())
}
