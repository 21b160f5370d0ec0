//! The scenarios that a run can follow. The more that goes wrong at once, the less is demanded
//! meanwhile.

mod blip;
mod harmless;
mod single_fault;
mod storm;

use crate::model::Process;
use crate::rng::Rng;
use crate::{ClusterConfig, Violation, World};

/// The reason that the operator gives for stopping a job.
pub const STOP_REASON: &str = "the operator asked";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Scenario {
    Harmless,
    Blip,
    SingleFault,
    Storm,
}

impl Scenario {
    pub fn random(seed: u64) -> (Self, World) {
        let mut rng = Rng::new(seed);
        let scenario =
            rng.one_of([Self::Harmless, Self::Blip, Self::SingleFault, Self::Storm, Self::Storm]);
        let config =
            ClusterConfig::random(&mut rng, scenario != Self::Storm, scenario == Self::Blip);
        (scenario, World::new(rng.next_u64(), config))
    }

    pub fn run(self, world: &mut World) -> Result<(), Violation> {
        world.env.log(format_args!("SCENARIO {self:?}"));
        world.env.checker.count(format!("scenario {self:?}"));
        match self {
            Self::Harmless => harmless::run(world)?,
            Self::Blip => blip::run(world)?,
            Self::SingleFault => single_fault::run(world)?,
            Self::Storm => storm::run(world)?,
        }
        world.heal()
    }
}

impl World {
    fn any_machine(&mut self) -> usize {
        self.env.rng.below(self.machines.len())
    }

    fn leading_machine(&self) -> usize {
        self.leaders.last().map_or(0, |leader| leader.machine)
    }

    fn any_pid(&mut self, is_fit: impl Fn(&Process) -> bool) -> Option<u32> {
        let pids: Vec<_> =
            self.living().filter(|(_, it)| is_fit(it)).map(|(_, it)| it.pid).collect();
        self.env.rng.pick(pids)
    }
}
