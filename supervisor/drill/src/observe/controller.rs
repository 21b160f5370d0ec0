//! Watches the controller: a stream of the run's changes and incidents, and a poll of the status.

use std::time::Duration;

use ringkeeper_client::{Answer, Client, Follower, HasState};
use ringkeeper_core::{JobState, START_COLLECTIVES};
use ringkeeper_proto::operator::{Job, Rank, Status};
use tokio::time::sleep;

use super::{JobView, Observer, POLL};

/// Records changes of state and incidents, the moment they happen.
pub(crate) async fn follow(mut updates: Follower, observer: Observer) {
    loop {
        let Ok(Some(update)) = updates.next().await else {
            sleep(POLL).await;
            continue;
        };
        observer.change(|view, now| {
            view.is_followed = true;
            update.incidents.into_iter().for_each(|it| view.see_incident(it, now));
            update.job.into_iter().for_each(|job| view.see_job(job, now));
        });
    }
}

/// Records progress, checkpoints and the state of the daemons. Asking for the status starts no
/// controller. A server's steps are not counted, since its progress is the drill's own tokens.
pub(crate) async fn poll(client: Client, run: u64, counts_steps: bool, observer: Observer) {
    let find = |status: &Status| status.jobs.iter().find(|job| job.run == run).cloned();
    let mut before = Job::default();
    loop {
        let (asked_at, answer) = (observer.now(), client.status(false).await);
        observer.change(|view, now| {
            // A lone controller exits after its last job, perhaps before `follow` has reconnected.
            if let Ok(Answer::Recorded(status)) = &answer
                && let Some(job) = find(status).filter(Job::has_ended)
            {
                view.see_job(job, now);
            }
            view.status = answer.ok().and_then(Answer::live).map(|status| (status, asked_at));
            if let Some(job) = view.status.as_ref().and_then(|it| find(&it.0)) {
                see_checkpoint(view, &before, &job, now);
                if counts_steps {
                    see_steps(view, &before, &job, now);
                }
                before = job;
            }
        });
        sleep(POLL).await;
    }
}

fn see_steps(view: &mut JobView, before: &Job, job: &Job, now: Duration) {
    let step = |job: &Job| job.ranks.iter().filter_map(|rank| rank.step).min();
    view.step = step(job);
    view.best_step = view.best_step.max(step(job).unwrap_or(0));
    view.collectives = job.ranks.iter().filter_map(|rank| rank.collectives).max();
    // A step from before a fault, or the jump to a restored one, is no progress.
    let is_current = |it: &Job| it.epoch == view.job.epoch && it.is(JobState::Running);
    let (counts_collectives, amount) = match (step(before), step(job)) {
        (Some(old), Some(new)) => (false, new.saturating_sub(old)),
        _ if view.best_step == 0 => (true, new_collectives(before, job)),
        _ => return,
    };
    if amount > 0 && is_current(before) && is_current(job) {
        view.progress.counts_collectives = counts_collectives;
        view.progress.record(now, amount);
    }
}

/// The most collectives that a rank has finished between two looks. The first few are left out,
/// since a script makes those before it finds out whether it can resume.
fn new_collectives(before: &Job, job: &Job) -> u64 {
    let count = |rank: &Rank| rank.collectives.unwrap_or(0).max(START_COLLECTIVES);
    let ranks = before.ranks.iter().zip(&job.ranks);
    ranks.map(|(old, new)| count(new).saturating_sub(count(old))).max().unwrap_or(0)
}

fn see_checkpoint(view: &mut JobView, before: &Job, job: &Job, now: Duration) {
    let step = |job: &Job| job.checkpoint.as_ref().map(|it| it.step);
    if step(job) > step(before) && before.run == job.run {
        let interval = view.saved_at.map(|last| now - last);
        view.saves_every = view.saves_every.into_iter().chain(interval).min();
        view.saved_at = Some(now);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether the drill sees progress between two statuses of a rank, each a step and a count.
    fn shows_progress(statuses: [(Option<u64>, u64); 2]) -> bool {
        let [before, job] = statuses.map(|(step, collectives)| {
            let rank = Rank { step, collectives: Some(collectives), ..Rank::default() };
            Job { state: "running".into(), ranks: vec![rank], ..Job::default() }
        });
        let mut view = JobView::default();
        see_steps(&mut view, &before, &job, Duration::ZERO);
        view.progress.last.is_some()
    }

    #[test]
    fn collectives_past_the_start_are_the_progress_of_a_job_without_steps() {
        assert!(shows_progress([(None, 20), (None, 21)]));
        assert!(!shows_progress([(None, 20), (None, 20)]));
        assert!(!shows_progress([(None, 0), (None, START_COLLECTIVES)]));
        assert!(!shows_progress([(Some(7), 20), (Some(7), 21)]));
    }
}
