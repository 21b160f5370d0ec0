//! A store to test, and things to put in it.

use std::time::Duration;

use ringkeeper_control::{Candidate, EtcdSettings, Leadership, Store, StoreError, Term};
use ringkeeper_core::spec::{FileContext, JobFile};
use ringkeeper_core::{
    Cluster, Commit, Epoch, Incident, Input, Job, Kind, Member, NodeName, Now, Origin, RunId,
    StoredState, WallTime,
};
use ringkeeper_host::Home;
use ringkeeper_integration::PATIENCE;
use ringkeeper_integration::etcd::Etcd;
use tempfile::TempDir;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

pub struct Rig {
    pub home: Home,
    pub settings: Option<EtcdSettings>,
    etcd: Option<Etcd>,
    _folder: TempDir,
}

impl Rig {
    pub fn sqlite() -> Self {
        let folder = TempDir::new().unwrap();
        let home = Home::at(folder.path()).unwrap();
        home.create().unwrap();
        Self { home, settings: None, etcd: None, _folder: folder }
    }

    pub fn with_etcd(members: usize) -> Self {
        Self::sqlite().turned_to(Etcd::on_loopback(members))
    }

    pub fn turned_to(self, etcd: Etcd) -> Self {
        let settings =
            EtcdSettings { urls: etcd.urls(), cluster: "test".into(), ..Default::default() };
        Self { settings: Some(settings), etcd: Some(etcd), ..self }
    }

    pub fn etcd(&mut self) -> &mut Etcd {
        self.etcd.as_mut().unwrap()
    }

    pub fn settings(&mut self) -> &mut EtcdSettings {
        self.settings.as_mut().unwrap()
    }

    /// For looking behind the store's back.
    pub async fn client(&self) -> etcd_client::Client {
        etcd_client::Client::connect(self.etcd.as_ref().unwrap().urls(), None).await.unwrap()
    }

    pub fn open(&self) -> Store {
        Store::open(&self.home, self.settings.as_ref()).unwrap()
    }

    pub fn stand(&self, machine: &str) -> Controller {
        let store = self.open();
        let candidate = Candidate { machine: machine.into(), address: None, pid: 1 };
        Controller { leadership: store.campaign(candidate), store }
    }

    pub async fn lead(&self, machine: &str) -> Controller {
        let mut controller = self.stand(machine);
        controller.learns("that it leads", |known| known.is_ours).await;
        controller
    }
}

/// Dropping it is its death: it does not resign.
pub struct Controller {
    pub store: Store,
    leadership: watch::Receiver<Leadership>,
}

impl Controller {
    pub fn knows(&self) -> Leadership {
        self.leadership.borrow().clone()
    }

    pub fn term(&self) -> Term {
        self.knows().term
    }

    pub async fn learns(&mut self, what: &str, is_it: impl Fn(&Leadership) -> bool) -> Leadership {
        let watcher = self.leadership.clone();
        match timeout(PATIENCE, self.leadership.wait_for(is_it)).await {
            Ok(known) => known.unwrap().clone(),
            Err(_) => panic!("it never learnt {what}: {:?}", *watcher.borrow()),
        }
    }

    /// Offers it again while etcd is away, as the driver does.
    pub async fn commit(&self, commit: Commit) {
        eventually("a commit", async || {
            match self.store.commit(self.term(), commit.clone()).await {
                Err(away @ StoreError::Etcd { .. }) => Err(away.to_string()),
                answer => Ok(answer),
            }
        })
        .await
        .unwrap()
    }
}

pub async fn eventually<T>(what: &str, mut probe: impl AsyncFnMut() -> Result<T, String>) -> T {
    let started = std::time::Instant::now();
    loop {
        match probe().await {
            Ok(answer) => return answer,
            Err(why) => assert!(started.elapsed() < PATIENCE, "waited for {what}: {why}"),
        }
        sleep(Duration::from_millis(20)).await;
    }
}

pub fn job(run: u64, epoch: u64) -> Job {
    heavy_job(run, epoch, 0)
}

/// Made heavy by its environment.
pub fn heavy_job(run: u64, epoch: u64, bytes: usize) -> Job {
    let setting =
        FileContext { path: "/jobs/é.toml".into(), vars: [].into(), checkpoints: "/saved".into() };
    let spec = JobFile::parse("command = ['true']", &setting).unwrap().spec;
    let env = [("BALLAST".into(), "x".repeat(bytes))].into();
    let mut cluster = Cluster::new(StoredState::default());
    cluster.submit(spec, Origin { env, ..Origin::default() }).unwrap();
    let mut job = cluster.step(Now::default(), Input::Tick).unwrap().jobs.remove(0);
    (job.run, job.epoch) = (RunId(run), Epoch(epoch));
    job
}

pub fn jobs(jobs: impl IntoIterator<Item = Job>) -> Commit {
    Commit { jobs: jobs.into_iter().collect(), ..Commit::default() }
}

pub fn incident(id: u64, run: u64, kind: Kind) -> Incident {
    Incident {
        id,
        run: RunId(run),
        job: "é".into(),
        epoch: Epoch(1),
        kind,
        culprits: Vec::new(),
        ras_suspects: Vec::new(),
        phases: Vec::new(),
        evidence: vec![format!("evidence {id}")],
        action: "restarted".into(),
        outcome: Default::default(),
        detected_at: WallTime::default(),
        detected_after: Duration::from_millis(id),
        outage_began: None,
        recovered_at: None,
        recovered_after: None,
    }
}

pub fn member(name: &str) -> Member {
    Member { name: NodeName(name.into()), host: format!("{name}.example"), ..Member::default() }
}

/// Each stored run with its epoch.
pub async fn epochs(store: &Store) -> Vec<(u64, u64)> {
    store.load().await.unwrap().jobs.values().map(|job| (job.run.0, job.epoch.0)).collect()
}
