//! Many faults in a row on one parked engine. Every restart must be warm, and every answer exact.

use ringkeeper_integration::llm::engines::{Engine, model};
use ringkeeper_integration::llm::{Server, Stream, stream_from};

use crate::faults::{self, Blow, Target, strike_under};

/// Questions that the model knows by heart, each with how its answer begins.
const RECITALS: [(&str, &str); 2] = [
    ("Count to 20.", "<think>\nI will count up.\n</think>\n\n1, 2, 3, 4, 5, 6"),
    ("Add the numbers to 18.", "<think>\n1 + 2 + 3 + 4 + 5 + 6 + 7 + 8"),
];
const TOKENS: u32 = 32;

/// Kills and freezes each process in turn.
pub fn run(engine: Engine, faults: usize) {
    let server = engine.start(1);
    let unbroken = ask(&server).map(|stream| stream.await_end());
    for (answer, (_, known)) in unbroken.iter().zip(RECITALS) {
        assert!(answer.starts_with(known), "{answer:?}");
    }
    let targets = Target::all_of(engine, 1);
    let blows = [Blow::Kill, Blow::Freeze].map(|blow| targets.map(|target| (target, blow)));
    for (number, (target, blow)) in (1..=faults).zip(blows.into_iter().flatten().cycle()) {
        let report = strike_under(&server, target, blow, RECITALS.len(), |pid| {
            let (epoch, streams) = (server.job().epoch, ask(&server));
            Stream::await_more_of_each(&streams, 1 + number % 4);
            blow.deal(pid);
            server.lab.await_running_after(epoch);
            assert_eq!(streams.map(|stream| stream.await_end()), unbroken);
        });
        println!("{} {number}/{faults}: {report}", engine.name());
    }
    faults::end_cleanly(server);
}

fn ask(server: &Server) -> [Stream; 2] {
    RECITALS.map(|(question, _)| {
        let prompt = format!("<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n");
        stream_from(&server.url, model().to_str().unwrap(), prompt, TOKENS)
    })
}
