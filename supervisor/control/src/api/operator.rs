//! What the command line asks for.

use ringkeeper_core::spec::{JobFile, Setting, decode};
use ringkeeper_core::{Origin, Owner, Refusal, RunId, Submitted};
use ringkeeper_host::process::Identity;
use ringkeeper_proto::operator::operator_server::Operator;
use ringkeeper_proto::operator::{self as pb, Done, Receipt, Submission, Update};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Response, Status};

use super::{Api, Outgoing, outgoing};
use crate::driver::{Rejection, Request};
use crate::wire;

type Call<T> = tonic::Request<T>;
type Answer<T> = Result<Response<T>, Status>;

#[tonic::async_trait]
impl Operator for Api {
    type FollowStream = Outgoing<Update>;

    async fn submit(&self, call: Call<Submission>) -> Answer<Receipt> {
        let Submission { path, text, vars, env, owner_pid } = call.into_inner();
        let checkpoints = self.driver.home.checkpoints().display().to_string();
        let setting = Setting { path, vars, checkpoints };
        let file = decode(text.as_bytes())
            .and_then(|text| JobFile::parse(&text, &setting))
            .map_err(|error| Status::invalid_argument(error.in_file(&setting.path)))?;
        let mut origin = Origin { owner: owner_pid.map(owner).transpose()?, env, secret: [0; 32] };
        getrandom::fill(&mut origin.secret).map_err(|error| Status::internal(error.to_string()))?;

        let submitted =
            self.ask(|reply| Request::Submit(file.spec.into(), origin, reply)).await??;
        Ok(Response::new(match submitted {
            Submitted::New(run) => Receipt { run: run.0, existing: false },
            Submitted::Existing(run) => Receipt { run: run.0, existing: true },
        }))
    }

    async fn stop(&self, call: Call<pb::StopRequest>) -> Answer<Done> {
        let pb::StopRequest { run, reason } = call.into_inner();
        self.ask(|reply| Request::Stop(RunId(run), reason, reply)).await??;
        Ok(Response::new(Done {}))
    }

    async fn get_status(&self, call: Call<pb::StatusRequest>) -> Answer<pb::Status> {
        let all_runs = call.get_ref().all_runs;
        self.ask(|reply| Request::Status { all_runs, reply }).await.map(Response::new)
    }

    async fn list_incidents(&self, _: Call<pb::IncidentsRequest>) -> Answer<pb::Incidents> {
        let stored = self.driver.store.incidents(None).await;
        let stored = stored.map_err(|error| Rejection::StoreDown(error.to_string()))?;
        let incidents = stored.iter().map(wire::operator::incident).collect();
        Ok(Response::new(pb::Incidents { incidents }))
    }

    async fn follow(&self, call: Call<pb::FollowRequest>) -> Answer<Self::FollowStream> {
        let (sender, updates) = mpsc::channel(256);
        self.tell(Request::Follow(RunId(call.get_ref().run), sender)).await?;
        Ok(outgoing(ReceiverStream::new(updates)))
    }
}

fn owner(pid: u32) -> Result<Owner, Status> {
    let Identity { boot_id, pid, start_ticks } = Identity::of(pid).ok_or_else(|| {
        Status::failed_precondition(
            "the controller cannot see this command's process\nUse --detach.",
        )
    })?;
    Ok(Owner { boot_id, pid, start_ticks })
}

impl From<Rejection> for Status {
    fn from(rejection: Rejection) -> Self {
        match rejection {
            Rejection::Refused(soon @ Refusal::StillEnding) => Self::aborted(soon.to_string()),
            Rejection::Refused(refusal) => Self::failed_precondition(refusal.to_string()),
            Rejection::StoreDown(error) => Self::data_loss(error),
        }
    }
}
