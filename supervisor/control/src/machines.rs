//! What the leader does for the cluster's machines, apart from running jobs.

use std::time::Duration;

use ringkeeper_proto::machines::machines_server::Machines;
use ringkeeper_proto::machines::{Invitation, InviteRequest};
use ringkeeper_trust::Token;
use tonic::{Request, Response, Status};

use crate::{Config, Membership, Role};

type Answer<T> = Result<Response<T>, Status>;

pub(crate) struct Service {
    membership: Option<Membership>,
}

impl Service {
    pub fn new(config: &Config) -> Self {
        Self { membership: config.membership.clone() }
    }
}

#[tonic::async_trait]
impl Machines for Service {
    async fn invite(&self, request: Request<InviteRequest>) -> Answer<Invitation> {
        let Some(Membership { role: Role::Candidate { listen }, credentials }) = &self.membership
        else {
            return Err(Status::failed_precondition("this machine has founded no cluster"));
        };
        let token = Token::new(credentials, Duration::from_millis(request.get_ref().expires_in_ms));
        Ok(Response::new(Invitation { address: listen.to_string(), token: token.to_string() }))
    }
}
