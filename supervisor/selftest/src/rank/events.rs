//! Makes each kind of call once with the victim held back, while the plugin logs NCCL's raw events.

use std::fs::File;
use std::io::Write;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::Result;
use strum::{Display, VariantArray};

use super::cuda::Graph;
use super::{Rank, VICTIM, counters, term};
use crate::notes;

const DELAY: Duration = Duration::from_secs(1);
/// When each phase's delayed call began, in the event logs' unit.
const PHASES_NOTE: &str = "phases.txt";

#[derive(Clone, Copy, PartialEq, Display, VariantArray)]
#[strum(serialize_all = "kebab-case")]
enum Phase {
    Eager,
    Replay,
    EagerThenReplay,
    Broadcast,
    AllToAll,
    SendAndReceive,
}

pub fn record(rank: &mut Rank) -> Result<()> {
    let mut findings = Vec::new();
    for &phase in Phase::VARIANTS {
        let seen = play(rank, phase)?;
        findings.extend(seen.map(|it| format!("{phase} {}", if it { "yes" } else { "no" })));
    }
    if rank.number == 0 {
        let findings = findings.join(", ");
        notes::write(notes::RESULT, format_args!("the counters showed rank 0's wait: {findings}"))?;
    }
    Ok(())
}

/// On rank 0, returns whether its counters showed the wait for the victim.
fn play(rank: &mut Rank, phase: Phase) -> Result<Option<bool>> {
    // A drift in NCCL's counters lasts as long as the communicator, so each phase has its own.
    let world = rank.world()?;
    rank.all_reduce(&world)?;
    let is_graphed = matches!(phase, Phase::Replay | Phase::EagerThenReplay);
    let graph = is_graphed.then(|| Graph::capture(&rank.device, || world.all_reduce()));
    let graph = graph.transpose()?;
    if phase == Phase::EagerThenReplay {
        rank.all_reduce(&world)?;
    }

    let number = rank.number;
    let call = || match (phase, &graph) {
        (_, Some(graph)) => graph.replay(),
        (Phase::Broadcast, _) => world.broadcast(VICTIM),
        (Phase::AllToAll, _) => world.all_to_all(),
        (Phase::SendAndReceive, _) if number == VICTIM => world.send(0),
        (Phase::SendAndReceive, _) if number == 0 => world.receive(VICTIM, 0),
        (Phase::SendAndReceive, _) => Ok(()),
        _ => world.all_reduce(),
    };
    let expected = match phase {
        Phase::Eager | Phase::Replay | Phase::EagerThenReplay => vec![world.sum()],
        Phase::AllToAll => (0..rank.size).map(term).collect(),
        Phase::SendAndReceive if number != 0 => vec![],
        Phase::Broadcast | Phase::SendAndReceive => vec![term(VICTIM)],
    };
    let name = format!("the phase {phase}");
    // In the first call of its kind, NCCL connects the ranks and waits on the host.
    call()?;
    rank.expect(&name, &expected)?;

    if number == 0 {
        let now = SystemTime::now().duration_since(UNIX_EPOCH)?.as_micros();
        writeln!(File::options().create(true).append(true).open(PHASES_NOTE)?, "{now} {phase}")?;
    }
    let seen = rank.hold_back(DELAY, call, counters)?.transpose()?;
    rank.expect(&name, &expected)?;
    graph.map_or(Ok(()), Graph::destroy)?;
    rank.leave(world)?;
    Ok(seen.map(|counters| counters.iter().any(|it| it.entered > it.finished)))
}
