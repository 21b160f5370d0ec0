//! Answers survive the loss of ranks: nothing lost, nothing twice.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::thread;
use std::time::Duration;

use ringkeeper_integration::json::Job;
use ringkeeper_integration::llm::{MODEL, Server, Stream};
use ringkeeper_integration::process::{freeze, kill, thaw};
use ringkeeper_integration::wait_for;
use rustix::fs::{CWD, RenameFlags, renameat_with};
use serde_json::json;

use super::python;

const KILL: (fn(u32), &str) = (kill, "rank-exited");
const FREEZE: (fn(u32), &str) = (freeze, "rank-frozen");

/// A server with open streams, and what it should have recorded so far.
struct Trial {
    streams: Vec<Stream>,
    server: Server,
    job: Job,
    blamed: Vec<(&'static str, Vec<(u32, u32)>)>,
}

impl Trial {
    fn start(streams: usize) -> Self {
        let server = Server::start();
        let (job, streams) = (server.job(), server.endless_streams(streams));
        Stream::await_more_of_each(&streams, 20);
        Self { streams, server, job, blamed: Vec::new() }
    }

    fn strike(&mut self, (fault, kind): (fn(u32), &'static str), rank: usize, pid: u32) {
        fault(pid);
        self.blamed.push((kind, vec![(rank as u32, pid)]));
    }

    /// The pid of the process that replaces `rank`, as soon as there is one.
    fn await_replacement(&self, rank: usize) -> u32 {
        let new =
            |job: &Job| job.ranks[rank].pid.filter(|pid| Some(*pid) != self.job.ranks[rank].pid);
        new(&self.server.lab.await_job("a replacement", |job| new(job).is_some())).unwrap()
    }

    /// Every stream goes on, each fault was one incident, and only `replaced` have new processes.
    #[track_caller]
    fn await_recovery(&mut self, replaced: &[usize]) {
        let (lab, before) = (&self.server.lab, self.job.pids());
        wait_for("the incidents", || (lab.faults().len() >= self.blamed.len()).then_some(()));
        self.job = lab.await_running_after(lab.faults().last().unwrap().epoch);
        // Enough that a new checkpoint is made every few faults.
        Stream::await_more_of_each(&self.streams, 16);

        assert_eq!(lab.faults().iter().map(|fault| fault.blame()).collect::<Vec<_>>(), self.blamed);
        let after = self.job.pids();
        assert_eq!(
            (0..3).filter(|&rank| before[rank] != after[rank]).collect::<Vec<_>>(),
            replaced
        );
    }

    /// Against a new server, since this one has the answers in its cache.
    fn compare_with_an_undisturbed_run(self) {
        let texts: Vec<_> = self.streams.iter().map(Stream::text).collect();
        drop(self);
        let server = Server::start();
        for (stream, text) in server.endless_streams(texts.len()).into_iter().zip(texts) {
            assert_eq!(text, stream.await_text(text.len()));
        }
    }
}

fn survive_every_fault(streams: usize) {
    let mut trial = Trial::start(streams);
    for fault in [KILL, FREEZE] {
        for rank in 0..3 {
            trial.strike(fault, rank, trial.job.pids()[rank]);
            trial.await_recovery(&[rank]);
        }
    }

    // The replacement is struck while it loads.
    for (fault, rank) in [(KILL, 0), (KILL, 2), (FREEZE, 1)] {
        trial.strike(KILL, rank, trial.job.pids()[rank]);
        trial.strike(fault, rank, trial.await_replacement(rank));
        trial.await_recovery(&[rank]);
    }

    // A survivor is struck while the ring re-forms.
    for (fault, first, second) in [(KILL, 0, 1), (FREEZE, 1, 0)] {
        let pids = trial.job.pids();
        trial.strike(KILL, first, pids[first]);
        trial.await_replacement(first);
        // A death before this would belong to the first incident.
        let heard = format!("heard of epoch {} slot=1-0-{second}-", trial.job.epoch + 1);
        let log = trial.server.lab.home().join("logs/node-n0.log");
        wait_for("the survivor to hear of the recovery", || {
            fs::read_to_string(&log).ok()?.contains(&heard).then_some(())
        });
        trial.strike(fault, second, pids[second]);
        trial.await_recovery(&[0, 1]);
    }
    trial.compare_with_an_undisturbed_run();
}

#[test]
fn one_stream_survives_every_fault() {
    survive_every_fault(1);
}

#[test]
fn eight_streams_survive_every_fault() {
    survive_every_fault(8);
}

#[test]
fn a_one_second_freeze_is_jitter_and_restarts_nothing() {
    let trial = Trial::start(1);
    let (lab, pids) = (&trial.server.lab, trial.job.pids());
    freeze(pids[1]);
    // This is the fault, not a wait.
    thread::sleep(Duration::from_secs(1));
    thaw(pids[1]);

    let is_recorded =
        || lab.incidents().iter().any(|it| it.blame() == ("jitter", vec![(1, pids[1])]));
    wait_for("the jitter to be recorded", || is_recorded().then_some(()));
    trial.streams[0].await_more(5);
    let job = trial.server.job();
    assert_eq!((job.epoch, job.pids(), lab.faults().len()), (trial.job.epoch, pids, 0));
    trial.compare_with_an_undisturbed_run();
}

#[test]
fn a_failing_store_stops_no_answer_and_is_used_again_once_it_works() {
    let mut trial = Trial::start(1);
    let (lab, stream) = (&trial.server.lab, &trial.streams[0]);
    let saved_step = |job: &Job| job.checkpoint.as_ref().map(|newest| newest.step);
    lab.await_job("a checkpoint", |job| saved_step(job).is_some());

    // A file in the folder's place, swapped in at once so that no save makes the folder anew.
    let (store, aside) = (lab.home().join("checkpoints"), lab.write("aside", ""));
    let swap = || renameat_with(CWD, &store, CWD, &aside, RenameFlags::EXCHANGE).unwrap();
    swap();
    stream.await_more(2 * 64);
    wait_for("a warning", || lab.logs().contains("earlier ones are intact").then_some(()));
    let before = saved_step(&trial.server.job());
    swap();
    lab.await_job("a new checkpoint", |job| saved_step(job) > before);

    trial.strike(KILL, 1, trial.job.pids()[1]);
    trial.await_recovery(&[1]);
    trial.compare_with_an_undisturbed_run();
}

#[test]
fn a_long_context_outlives_every_rank_and_is_not_computed_again() {
    let prompt: String = (100..500).map(|number| format!(" {number},")).collect();
    let server = Server::start();
    let (pids, stream) = (server.job().pids(), server.stream(prompt.as_str(), 100));
    // The worst moment: the prompt was computed only just now.
    stream.await_text(1);
    // Stopped first, so that none outlives the others even if this thread is descheduled.
    pids.iter().copied().for_each(freeze);
    pids.iter().copied().for_each(kill);
    let text = stream.await_end();

    let again: u32 = wait_for("the gateway's account", || {
        let logs = server.lab.logs();
        logs.split_once(" tokens were computed again")?.0.rsplit(' ').next()?.parse().ok()
    });
    assert!(again <= 64, "{again} tokens were computed again");
    let [incident] = &server.lab.faults()[..] else { panic!("{:?}", server.lab.faults()) };
    assert_eq!(incident.blame(), ("rank-exited", (0..).zip(pids).collect()));

    drop(server);
    let request = json!({"model": MODEL, "prompt": prompt, "max_tokens": 100, "temperature": 0});
    let (_, undisturbed) = Server::start().post("/v1/completions", request.to_string());
    assert_eq!(undisturbed["usage"]["prompt_tokens"], 2000);
    assert_eq!(undisturbed["choices"][0]["text"], text);
}

#[test]
fn the_official_client_streams_a_sampled_answer_through_a_kill() {
    let chat = |server: &Server, after_the_first_piece: &dyn Fn()| {
        let mut client = python("chat.py").arg(&server.url).stdout(Stdio::piped()).spawn().unwrap();
        let mut pieces = BufReader::new(client.stdout.take().unwrap()).lines().map(Result::unwrap);
        let first = pieces.next();
        after_the_first_piece();
        let pieces: Vec<_> = first.into_iter().chain(pieces).collect();
        assert!(client.wait().unwrap().success());
        pieces
    };
    let undisturbed = chat(&Server::start(), &|| ());
    assert!(undisturbed.len() > 100, "{undisturbed:?}");

    let server = Server::start();
    let leader = server.job().pids()[0];
    assert_eq!(chat(&server, &|| kill(leader)), undisturbed);
    wait_for("the gateway's account", || server.lab.logs().contains("resumed").then_some(()));
}
