use ringkeeper_core::{Epoch, Route, signal};
use ringkeeper_proto::gateway as pb;

pub(crate) fn state(state: pb::GatewayState) -> signal::Gateway {
    signal::Gateway {
        url: Some(state.url),
        answered: Epoch(state.answered_epoch),
        gave_token: Epoch(state.token_epoch),
    }
}

pub(crate) fn route(route: Route) -> pb::Route {
    pb::Route { epoch: route.epoch.0, engine: route.engine }
}
