//! The store that needs no set-up: one SQLite file under the home folder.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use ringkeeper_core::{Commit, Incident, Job, Kind, Member, RunId, StoredState};
use rusqlite::types::Type;
use rusqlite::{Connection, Error, OptionalExtension, Row, TransactionBehavior, params};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::{Mutex, watch};
use tokio::time::{sleep, timeout};

use super::{
    Candidate, FORMAT, FencingToken, Leadership, MAX_FAULT_INCIDENTS, MAX_JITTER_INCIDENTS,
    StoreError, Term,
};

const QUERY_TIMEOUT: Duration = Duration::from_secs(10);
const RETRY_DELAY: Duration = Duration::from_millis(500);

const SCHEMA: &str = "
    CREATE TABLE IF NOT EXISTS fence (term INTEGER NOT NULL, serial INTEGER NOT NULL);
    INSERT INTO fence SELECT 0, 0 WHERE NOT EXISTS (SELECT * FROM fence);
    CREATE TABLE IF NOT EXISTS members (name TEXT PRIMARY KEY, json TEXT NOT NULL);
    CREATE TABLE IF NOT EXISTS jobs (run INTEGER PRIMARY KEY, json TEXT NOT NULL);
    CREATE TABLE IF NOT EXISTS incidents (
        id INTEGER PRIMARY KEY, run INTEGER NOT NULL, is_jitter INTEGER NOT NULL, json TEXT NOT NULL);
    CREATE INDEX IF NOT EXISTS incidents_by_weight ON incidents (is_jitter, id);";

type SharedConnection = Arc<Mutex<Connection>>;

#[derive(Clone)]
pub(super) struct Sqlite {
    path: PathBuf,
    /// The connection for commits, and for the reads that must come after every earlier commit.
    writer: SharedConnection,
    /// The connection for operators' queries. With a write-ahead log, no commit waits for it.
    reader: SharedConnection,
}

impl Sqlite {
    pub fn open(path: &Path) -> Result<Self, StoreError> {
        let failed = |source| StoreError::Sqlite { path: path.into(), source };
        let connection = Connection::open(path).map_err(failed)?;
        let found: u32 = connection
            .pragma_query_value(None, "user_version", |row| row.get(0))
            .map_err(failed)?;
        if found > FORMAT {
            return Err(StoreError::TooNew { place: path.display().to_string(), found });
        }
        // A submitted environment may hold secrets, which must not linger in freed pages.
        let mut setup = "PRAGMA synchronous = FULL; PRAGMA secure_delete = ON;".to_owned();
        if found == 0 {
            setup += &format!(
                "PRAGMA journal_mode = WAL;
                 BEGIN IMMEDIATE; {SCHEMA} PRAGMA user_version = {FORMAT}; COMMIT;"
            );
        }
        connection.execute_batch(&setup).map_err(failed)?;
        let reader = Connection::open(path).map_err(failed)?;
        let [writer, reader] = [connection, reader].map(|it| Arc::new(Mutex::new(it)));
        Ok(Self { path: path.into(), writer, reader })
    }

    pub async fn load(&self) -> Result<StoredState, StoreError> {
        self.with(&self.writer, |db| {
            let mut jobs = db.prepare("SELECT json FROM jobs")?;
            let jobs = jobs.query_map([], |row| decode(row).map(|job: Job| (job.run, job)))?;
            let last: i64 =
                db.query_row("SELECT ifnull(max(id), 0) FROM incidents", [], |row| row.get(0))?;
            let mut members = db.prepare("SELECT json FROM members")?;
            let members =
                members.query_map([], |row| decode(row).map(|it: Member| (it.name.clone(), it)))?;
            Ok(StoredState {
                jobs: jobs.collect::<Result<_, _>>()?,
                members: members.collect::<Result<_, _>>()?,
                last_incident: last as u64,
            })
        })
        .await
    }

    pub async fn commit(&self, token: FencingToken, commit: Commit) -> Result<(), StoreError> {
        self.with(&self.writer, move |db| {
            let db = db.transaction_with_behavior(TransactionBehavior::Immediate)?;
            let newest = read_fence(&db)?;
            if token < newest {
                return Ok(Err(token.refusal(newest)));
            }
            write_fence(&db, token)?;
            for job in &commit.jobs {
                db.execute("REPLACE INTO jobs VALUES (?, ?)", params![job.run.0 as i64, encode(job)?])?;
            }
            for run in &commit.forgotten {
                db.execute("DELETE FROM jobs WHERE run = ?", [run.0 as i64])?;
            }
            for member in &commit.members {
                db.execute("REPLACE INTO members VALUES (?, ?)", [&member.name.0, &encode(member)?])?;
            }
            for name in &commit.departed {
                db.execute("DELETE FROM members WHERE name = ?", [&name.0])?;
            }
            for incident in &commit.incidents {
                let is_jitter = incident.kind == Kind::Jitter;
                let row = params![incident.id as i64, incident.run.0 as i64, is_jitter, encode(incident)?];
                db.execute("REPLACE INTO incidents VALUES (?, ?, ?, ?)", row)?;
            }
            for (is_jitter, kept) in [(false, MAX_FAULT_INCIDENTS), (true, MAX_JITTER_INCIDENTS)] {
                db.execute(
                    "DELETE FROM incidents WHERE is_jitter = ?1 AND id <=
                     (SELECT id FROM incidents WHERE is_jitter = ?1 ORDER BY id DESC LIMIT 1 OFFSET ?2)",
                    params![is_jitter, kept],
                )?;
            }
            db.commit().map(Ok)
        })
        .await?
    }

    /// Makes the candidate the leader as soon as the file can be read, since it has no rival.
    pub fn campaign(&self, candidate: Candidate, publisher: watch::Sender<Leadership>) {
        let this = self.clone();
        tokio::spawn(async move {
            while !publisher.is_closed() {
                match this.begin_term().await {
                    Ok(term) => {
                        let (leader, members) = (Some(candidate.clone()), vec![candidate]);
                        publisher.send_replace(Leadership {
                            leader,
                            term,
                            is_ours: true,
                            members,
                            trouble: None,
                        });
                        return publisher.closed().await;
                    }
                    Err(error) => {
                        publisher.send_modify(|known| known.trouble = Some(error.to_string()))
                    }
                }
                sleep(RETRY_DELAY).await;
            }
        });
    }

    pub async fn term(&self) -> Result<Term, StoreError> {
        self.with(&self.writer, |db| Ok(read_fence(db)?.term)).await
    }

    /// Moves the contents of the write-ahead log into the file itself.
    pub async fn flush(&self) -> Result<(), StoreError> {
        self.with(&self.writer, |db| db.execute_batch("PRAGMA wal_checkpoint(TRUNCATE)")).await
    }

    async fn begin_term(&self) -> Result<Term, StoreError> {
        let term = self.term().await?.next();
        // On a full disk this controller leads all the same, so that ranks can still be ended. The
        // home's lock keeps others out, and the first commit that succeeds records the term.
        if let Err(error) = self.commit(FencingToken::next(term), Commit::default()).await {
            tracing::warn!("term {term} is not recorded: {error}");
        }
        Ok(term)
    }

    pub async fn incidents(&self, run: Option<RunId>) -> Result<Vec<Incident>, StoreError> {
        self.with(&self.reader, move |db| {
            let mut query =
                db.prepare("SELECT json FROM incidents WHERE run = ifnull(?, run) ORDER BY id")?;
            query.query_map([run.map(|run| run.0 as i64)], decode)?.collect()
        })
        .await
    }

    pub async fn job(&self, run: RunId) -> Result<Option<Job>, StoreError> {
        self.with(&self.reader, move |db| {
            db.query_row("SELECT json FROM jobs WHERE run = ?", [run.0 as i64], decode).optional()
        })
        .await
    }

    /// Runs `work` on another thread, so that the runtime still hears nodes while the disk is slow.
    async fn with<T: Send + 'static>(
        &self,
        connection: &SharedConnection,
        work: impl FnOnce(&mut Connection) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, StoreError> {
        let in_turn = async {
            // The lock is taken before the thread, so that a hung disk blocks one thread and not
            // one for each call.
            let mut connection = connection.clone().lock_owned().await;
            let done = tokio::task::spawn_blocking(move || work(&mut connection));
            done.await.expect("queries do not panic")
        };
        match timeout(QUERY_TIMEOUT, in_turn).await {
            Ok(done) => {
                done.map_err(|source| StoreError::Sqlite { path: self.path.clone(), source })
            }
            Err(_) => Err(StoreError::SlowDisk { path: self.path.clone(), waited: QUERY_TIMEOUT }),
        }
    }
}

fn read_fence(db: &Connection) -> Result<FencingToken, Error> {
    db.query_row("SELECT term, serial FROM fence", [], |row| {
        let (term, serial): (i64, i64) = row.try_into()?;
        Ok(FencingToken { term: Term(term as u64), serial: serial as u64 })
    })
}

fn write_fence(
    db: &Connection,
    FencingToken { term, serial }: FencingToken,
) -> Result<usize, Error> {
    db.execute("UPDATE fence SET term = ?, serial = ?", [term.0 as i64, serial as i64])
}

fn encode(value: &impl Serialize) -> Result<String, Error> {
    serde_json::to_string(value).map_err(|error| Error::ToSqlConversionFailure(error.into()))
}

fn decode<T: DeserializeOwned>(row: &Row) -> Result<T, Error> {
    serde_json::from_str(row.get_ref(0)?.as_str()?)
        .map_err(|error| Error::FromSqlConversionFailure(0, Type::Text, error.into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn open() -> (tempfile::TempDir, Sqlite) {
        let folder = tempfile::tempdir().unwrap();
        let store = Sqlite::open(&folder.path().join("controller.db")).unwrap();
        (folder, store)
    }

    #[tokio::test]
    async fn a_commit_does_not_wait_for_a_read_in_progress() {
        let (_folder, store) = open();
        let reader = store.reader.lock().await;
        reader.execute_batch("BEGIN").unwrap();
        assert_eq!(read_fence(&reader).unwrap().term, Term(0));

        store.commit(FencingToken::next(Term(1)), Commit::default()).await.unwrap();

        // The read still sees its snapshot, which shows that it was open during the commit.
        assert_eq!(read_fence(&reader).unwrap().term, Term(0));
        assert_eq!(store.term().await.unwrap(), Term(1));
    }

    #[tokio::test]
    async fn operators_queries_never_take_the_connection_that_commits_need() {
        let (_folder, store) = open();
        let writer = store.writer.lock().await;
        writer.execute_batch("BEGIN IMMEDIATE").unwrap();

        assert_eq!(store.incidents(None).await.unwrap(), []);
        assert_eq!(store.job(RunId(1)).await.unwrap(), None);
    }

    #[tokio::test]
    async fn reading_one_job_decodes_no_other() {
        let (_folder, store) = open();
        store.writer.lock().await.execute_batch("INSERT INTO jobs VALUES (1, 'damaged')").unwrap();

        assert!(store.job(RunId(1)).await.is_err_and(|error| error.is_damaged_file()));
        assert_eq!(store.job(RunId(2)).await.unwrap(), None);
    }
}
