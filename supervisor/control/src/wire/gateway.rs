//! Converts the messages of a gateway's stream.

use std::time::Duration;

use ringkeeper_core::{Epoch, Route, signal};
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
    }
}

pub(crate) fn route(route: Route) -> pb::Route {
    pb::Route { epoch: route.epoch.0, engine: route.engine }
}
