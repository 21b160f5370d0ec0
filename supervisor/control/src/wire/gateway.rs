//! Converts the messages of a gateway's stream.

use std::time::Duration;

use ringkeeper_core::{Cluster, Epoch, RunId, signal};
use ringkeeper_proto::gateway as pb;

pub(crate) fn state(state: pb::GatewayState) -> signal::Gateway {
    signal::Gateway {
        url: Some(state.url),
        answered: Epoch(state.answered_epoch),
        gave_token: Epoch(state.token_epoch),
        tokens: state.traffic.map_or(0, |traffic| traffic.tokens),
        has_requests: state.traffic.is_some_and(|traffic| traffic.active + traffic.queued > 0),
        stall: state.stall.map(|pb::Stall { epoch, age_ms, evidence }| signal::Stall {
            epoch: Epoch(epoch),
            age: Duration::from_millis(age_ms),
            evidence,
        }),
        corruption: state.corruption.map(|it| signal::Corruption {
            epoch: Epoch(it.epoch),
            age: Duration::from_millis(it.age_ms),
            evidence: it.evidence,
            has_served: it.has_served,
        }),
        healthy_answers: state.healthy_answers,
    }
}

pub(crate) fn route(cluster: &Cluster, run: RunId) -> Option<pb::Route> {
    let (route, healthy_answers) = (cluster.route(run)?, cluster.healthy_answers(run)?.clone());
    Some(pb::Route { epoch: route.epoch.0, engine: route.engine, healthy_answers })
}
