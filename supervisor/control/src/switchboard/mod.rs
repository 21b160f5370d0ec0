//! Puts each connection through to the leader, byte for byte, and cuts it when the leader changes.
//!
//! Those who connect need know nothing of leaders: they connect again, as after any break.

mod refusals;

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use ringkeeper_trust::{Caller, Member};
use tokio::io::{AsyncRead, AsyncWrite, DuplexStream, copy_bidirectional, duplex};
use tokio::net::UnixStream;
use tokio::sync::{Semaphore, mpsc, watch};
use tokio::time::{sleep, timeout};
use tokio_stream::StreamExt;
use tokio_stream::wrappers::UnixListenerStream;
use tonic::Status;
use tonic::body::Body;
use tonic::codegen::http;
use tonic::transport::Server;

pub(crate) use self::refusals::Refusals;
use crate::Config;

const MOST_CONNECTIONS: usize = 1024;
const BUFFER: usize = 64 << 10;
/// A connection that finds no leader waits this long for one.
const LEADER_WITHIN: Duration = Duration::from_secs(1);
/// A connection that cannot be put through is told why for this long, which also paces retries.
const EXCUSE_FOR: Duration = Duration::from_millis(250);
/// Accepting fails while descriptors have run out.
pub(crate) const ACCEPT_AGAIN_AFTER: Duration = Duration::from_millis(100);

#[derive(Clone)]
pub(crate) enum Route {
    /// To our own API, which takes its connections from this channel.
    Here(mpsc::Sender<DuplexStream>),
    There(SocketAddr),
    /// With the reason.
    Nowhere(String),
}

#[derive(Clone)]
pub(crate) struct Switchboard {
    route: watch::Sender<Route>,
    /// Absent on a lone machine.
    caller: Option<Arc<Caller>>,
    lines: Arc<Semaphore>,
    pub refusals: Refusals,
}

trait Connection: AsyncRead + AsyncWrite + Unpin + Send {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send> Connection for T {}

impl Switchboard {
    pub fn new(config: &Config) -> Self {
        let credentials = config.membership.as_ref().map(|it| it.credentials.clone());
        Self {
            route: watch::Sender::new(Route::Nowhere("the controller is starting".into())),
            caller: credentials.map(|it| Caller::new(config.machine.clone(), it).into()),
            lines: Semaphore::new(MOST_CONNECTIONS).into(),
            refusals: Refusals::default(),
        }
    }

    pub fn route_to(&self, route: Route) {
        match (&*self.route.borrow(), &route) {
            (Route::There(old), Route::There(new)) if old == new => return,
            (Route::Nowhere(old), Route::Nowhere(new)) if old == new => return,
            (_, Route::There(leader)) => tracing::info!("the leader is at {leader}"),
            (_, Route::Nowhere(reason)) => tracing::info!("{reason}"),
            (_, Route::Here(_)) => {}
        }
        self.route.send_replace(route);
    }

    /// Serves the home's socket.
    pub async fn serve(self, mut incoming: UnixListenerStream) {
        while let Some(accepted) = incoming.next().await {
            match accepted {
                Ok(stream) => drop(tokio::spawn(self.clone().take_local(stream))),
                Err(_) => sleep(ACCEPT_AGAIN_AFTER).await,
            }
        }
    }

    async fn take_local(self, mut stream: UnixStream) {
        let Ok(_line) = self.lines.try_acquire() else { return self.note_overload() };
        let Ok(peer) = stream.peer_cred() else { return };
        let owner = rustix::process::geteuid().as_raw();
        if peer.uid() != owner {
            let reason = format!("this home belongs to user {owner}");
            self.refusals.note(format_args!("refused user {}: {reason}", peer.uid()));
            return excuse(&mut stream, Status::permission_denied(reason)).await;
        }

        let mut routes = self.route.subscribe();
        let has_leader = routes.wait_for(|route| !matches!(route, Route::Nowhere(_)));
        drop(timeout(LEADER_WITHIN, has_leader).await);
        let route = routes.borrow_and_update().clone();
        tokio::select! {
            _ = routes.changed() => {}
            () = self.put_through(&mut stream, route) => {}
        }
    }

    /// Takes another machine's connection, if we lead. Passing it on could make a circle.
    pub async fn take_remote(self, member: Member) {
        let Ok(_line) = self.lines.try_acquire() else { return self.note_overload() };
        let mut routes = self.route.subscribe();
        let route @ Route::Here(_) = routes.borrow_and_update().clone() else {
            return member.turn_away("it does not lead").await;
        };
        let Ok(mut stream) = member.admit().await else { return };
        tokio::select! {
            _ = routes.changed() => {}
            () = self.put_through(&mut stream, route) => {}
        }
    }

    async fn put_through(&self, stream: &mut impl Connection, route: Route) {
        match self.open(route).await {
            Ok(mut leader) => drop(copy_bidirectional(stream, &mut leader).await),
            Err(reason) => excuse(stream, Status::unavailable(reason)).await,
        }
    }

    async fn open(&self, route: Route) -> Result<Box<dyn Connection>, String> {
        match route {
            Route::Here(api) => {
                let (ours, theirs) = duplex(BUFFER);
                api.send(theirs).await.map_err(|_| "the controller is exiting")?;
                Ok(Box::new(ours))
            }
            Route::There(leader) => {
                let caller = self.caller.as_ref().ok_or("another cluster uses this store")?;
                let stream = caller.connect(leader).await.map_err(|error| {
                    let reason =
                        format!("cannot reach the leading controller at {leader}: {error}");
                    self.refusals.note(format_args!("{reason}"));
                    reason
                })?;
                Ok(Box::new(stream))
            }
            Route::Nowhere(reason) => Err(reason),
        }
    }

    fn note_overload(&self) {
        self.refusals.note(format_args!("refused a connection: {MOST_CONNECTIONS} are open"));
    }
}

/// Answers any call with `status` for a moment, so that a command can say what is wrong.
async fn excuse(stream: &mut impl Connection, status: Status) {
    let (mut ours, theirs) = duplex(BUFFER);
    let always = tower::service_fn(move |_: http::Request<Body>| {
        std::future::ready(Ok::<_, Infallible>(status.clone().into_http::<Body>()))
    });
    let only = tokio_stream::once(Ok::<_, Infallible>(theirs));
    tokio::spawn(Server::builder().serve_with_incoming(always, only));
    let _ = timeout(EXCUSE_FOR, copy_bidirectional(stream, &mut ours)).await;
}
