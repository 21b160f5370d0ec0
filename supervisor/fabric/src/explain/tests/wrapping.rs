//! A log says the same after it has been pasted through a terminal, a mail or a web page.

use std::time::Instant;

use super::*;

const LOG: &str = "\
ash:5:5 [0] NCCL INFO ncclCommInitRank comm 0x55aa rank 0 nranks 2 cudaDev 0 nvmlDev 0 busId 3b000 commId 0x7 - Init START
elm:8:8 [0] NCCL INFO ncclCommInitRank comm 0x55bb rank 1 nranks 2 cudaDev 0 nvmlDev 0 busId 3b000 commId 0x7 - Init START
elm:8:9 [0] misc/ibvwrap.cc:202 (wrap_ibv_reg_mr_iova2) NCCL WARN Call to ibv_reg_mr_iova2 failed with error Cannot allocate memory
[rank0]: RuntimeError: the first collective of this job has failed because its peer is gone: Connection closed by peer [10.0.0.2]:7";

fn cut_at(width: usize) -> String {
    let pieces = LOG.lines().flat_map(|line| line.as_bytes().chunks(width));
    pieces.map(|it| format!("{}\n", str::from_utf8(it).unwrap())).collect()
}

fn wrap_words_at(width: usize) -> String {
    let mut lines = Vec::<String>::new();
    for line in LOG.lines() {
        for (place, word) in line.split(' ').enumerate() {
            match lines.last_mut().filter(|it| place > 0 && it.len() + 1 + word.len() <= width) {
                Some(last) => *last = format!("{last} {word}"),
                None => lines.push(word.into()),
            }
        }
    }
    lines.join("\n")
}

fn read(log: &[u8]) -> (Vec<Finding>, u64) {
    let mut explainer = Explainer::default();
    let lines = explainer.read("job.log", log).unwrap();
    (explainer.finish(), lines)
}

#[test]
fn a_log_that_is_wrapped_at_any_width_keeps_its_cause_its_rank_and_its_line_numbers() {
    for width in 70..=120 {
        for log in [cut_at(width), wrap_words_at(width), cut_at(width).replace('\n', "\r\n")] {
            let (findings, lines) = read(log.as_bytes());
            assert_eq!(brief(&findings), "fault memory-registration-failed [1]", "{log}");
            let start = log.lines().position(|it| it.starts_with("elm:8:9")).unwrap();
            assert_eq!(findings[0].lines, [start as u64 + 1], "{log}");
            assert_eq!(lines, log.lines().count() as u64, "{log}");
        }
    }
}

#[test]
fn one_phrase_may_be_cut_anywhere() {
    let (start, phrase) = ("[rank1]: RuntimeError: ", "CUDA out of memory");
    for at in 1..phrase.len() {
        let (first, second) = phrase.split_at(at);
        let log = format!("{start}{first}\n{second}.");
        assert_eq!(brief(&read(log.as_bytes()).0), "fault gpu-out-of-memory [1]", "{log}");
    }
    let indented = format!("{start}CUDA out \r\n    of memory.");
    assert_eq!(brief(&read(indented.as_bytes()).0), "fault gpu-out-of-memory [1]");
}

#[test]
fn a_timeout_whose_line_is_cut_short_is_no_mismatch() {
    let timeout = |rank, rest| {
        format!(
            "[rank{rank}]: collective operation timeout: WorkNCCL(SeqNum=4, OpType=BROAD{rest}\n"
        )
    };
    let whole = "CAST, NumelIn=8, NumelOut=8)";
    let log = [timeout(1, whole), timeout(2, whole), timeout(3, "")].concat();
    assert_eq!(verdict(&log), "fault rank-stuck [0]");
}

#[test]
fn lines_of_equal_length_are_not_joined() {
    let line =
        |rank| format!("worker {rank} of this job has nothing to say, but says it at length\n");
    let log = format!("[rank3]: starting\n{}CUDA out of memory.", [0, 1, 2].map(line).concat());
    assert_eq!(read(log.as_bytes()).0[0].lines, [5]);
}

#[test]
fn lines_that_a_terminal_has_padded_are_not_joined() {
    let lines = ["loading", "warming up", "CUDA out of memory.", "exiting"];
    let log = lines.map(|it| format!("{it:80}\n")).concat();
    assert_eq!(read(log.as_bytes()).0[0].evidence[0].text, lines[2]);
}

#[test]
fn no_break_spaces_are_spaces_in_a_file_and_in_live_output() {
    let line = "[rank1]: RuntimeError: CUDA out of memory. Voilà";
    for space in ["\u{a0}", "\u{202f}"] {
        let pasted = line.replace(' ', space);
        assert_eq!(read(pasted.as_bytes()).0[0].evidence[0].text, line);
        let mut follower = Follower::default();
        follower.read(Instant::now(), &pasted);
        assert_eq!(brief(&follower.findings()), "fault gpu-out-of-memory [1]");
    }
}
