//! Shows and tells people what the controller does: the dashboard, metrics and alerts.
//!
//! It has a thread of its own, which sleeps until there is news or a visitor. The driver never
//! waits for it, so a slow browser, webhook or disk can hold up no recovery.

mod alerts;
mod board;
mod dashboard;
mod metrics;
mod settings;
mod tally;

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;
use std::{io, thread};

use ringkeeper_proto::operator::{Controller, Incident, Job};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use self::alerts::{Alert, Couriers};
pub use self::alerts::{Event, Target};
use self::board::Board;
use self::dashboard::Dashboard;
pub use self::settings::{LogFormat, Monitoring};
use crate::Config;

/// The blame for a death may change for half a second, and an alert should name the final one.
const SETTLE: Duration = Duration::from_millis(600);
const LISTEN_AGAIN_AFTER: Duration = Duration::from_secs(2);
const LOOK_WITHIN: Duration = Duration::from_secs(1);

pub(crate) enum News {
    /// We lead, and these jobs are under way.
    Term {
        jobs: Vec<Job>,
        last_incident: u64,
    },
    Committed {
        jobs: Vec<Job>,
        incidents: Vec<Incident>,
    },
    StoreDown(String),
}

enum Message {
    News(News),
    /// Answered once the settings have been read again.
    Look(oneshot::Sender<()>),
    Close,
}

/// What `status` says of the monitor.
#[derive(Clone, Default)]
struct Notice {
    dashboard: Option<String>,
    error: Option<String>,
}

#[derive(Clone)]
pub(crate) struct Monitor {
    messages: mpsc::Sender<Message>,
    /// Closed when the thread has ended.
    notice: watch::Receiver<Notice>,
}

impl Monitor {
    pub fn start(config: Config) -> io::Result<Self> {
        let (messages, inbox) = mpsc::channel(4096);
        let (notices, notice) = watch::channel(Notice::default());
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        thread::Builder::new().name("monitor".into()).spawn(move || {
            runtime.block_on(Desk::new(config, notices).run(inbox));
            runtime.shutdown_background();
        })?;
        Ok(Self { messages, notice })
    }

    pub fn tell(&self, news: News) {
        if self.messages.try_send(Message::News(news)).is_err() {
            tracing::warn!("the monitor has fallen behind, so an alert may be missed");
        }
    }

    /// Has the settings read again.
    pub async fn refresh(&self) {
        let (reply, has_looked) = oneshot::channel();
        let _ = self.messages.try_send(Message::Look(reply));
        let _ = timeout(LOOK_WITHIN, has_looked).await;
    }

    pub fn describe(&self, controller: &mut Controller) {
        let Notice { dashboard, error } = self.notice.borrow().clone();
        controller.metrics = dashboard.as_ref().map(|url| format!("{url}/metrics"));
        (controller.dashboard, controller.monitoring_error) = (dashboard, error);
    }

    /// Closes the dashboard, and waits this long at most for the last alerts to leave.
    pub async fn close(&mut self, patience: Duration) -> bool {
        let _ = self.messages.try_send(Message::Close);
        timeout(patience, async { while self.notice.changed().await.is_ok() {} }).await.is_ok()
    }
}

/// What the monitor's tasks share.
struct Shared {
    config: Config,
    settings: watch::Sender<Option<Monitoring>>,
    board: Mutex<Board>,
}

impl Shared {
    fn board(&self) -> MutexGuard<'_, Board> {
        self.board.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
    }
}

struct Desk {
    shared: Arc<Shared>,
    notices: watch::Sender<Notice>,
    dashboard: Dashboard,
    couriers: Couriers,
    /// Alerts, in order, each with when it is to leave.
    settling: VecDeque<(Instant, Alert)>,
}

impl Desk {
    fn new(config: Config, notices: watch::Sender<Notice>) -> Self {
        let (settings, board) = Default::default();
        let shared = Arc::new(Shared { config, settings, board });
        let (dashboard, couriers) = (Dashboard::new(shared.clone()), Couriers::new(shared.clone()));
        Self { shared, notices, dashboard, couriers, settling: VecDeque::new() }
    }

    async fn run(mut self, mut inbox: mpsc::Receiver<Message>) {
        self.look().await;
        loop {
            let due = self.settling.front().map(|(due, _)| *due);
            tokio::select! {
                message = inbox.recv() => match message {
                    Some(Message::News(news)) => {
                        let due = Instant::now() + SETTLE;
                        let alerts = self.shared.board().hear(news);
                        self.settling.extend(alerts.into_iter().map(|alert| (due, alert)));
                    }
                    Some(Message::Look(reply)) => {
                        self.look().await;
                        let _ = reply.send(());
                    }
                    Some(Message::Close) | None => break,
                },
                () = sleep_until(due.unwrap_or_else(Instant::now)), if due.is_some() => {
                    self.look().await;
                    self.release(1);
                }
                () = sleep(LISTEN_AGAIN_AFTER), if self.dashboard.is_shut_out() => self.look().await,
            }
        }
        self.look().await;
        self.dashboard.close().await;
        self.release(self.settling.len());
        self.couriers.finish().await;
    }

    /// Reads the settings again. While they are wrong, the last good ones hold.
    async fn look(&mut self) {
        let loaded = Monitoring::load(&self.shared.config.home);
        let wrong = loaded.map(|settings| self.shared.settings.send_replace(Some(settings))).err();
        let (dashboard, shut_out) = match self.dashboard.keep_open().await {
            Ok(url) => (url, None),
            Err(error) => (None, Some(error)),
        };
        let notice = Notice { dashboard, error: wrong.or(shut_out) };
        let before = self.notices.send_replace(notice.clone());
        if let Some(error) = notice.error.filter(|error| Some(error) != before.error.as_ref()) {
            tracing::warn!("{error}");
        }
    }

    fn release(&mut self, count: usize) {
        for (_, mut alert) in self.settling.drain(..count) {
            if let Some(incident) = &mut alert.incident
                && let Some(latest) = self.shared.board().incident(incident.id)
            {
                incident.clone_from(latest);
            }
            self.couriers.send(&alert);
        }
    }
}
