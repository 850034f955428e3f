//! The sending of a batch: results go to the output, and a few of them stop the run.

use std::{
    cell::{OnceCell, RefCell},
    convert::Infallible,
    future::poll_fn,
    pin::pin,
    sync::Arc,
    task::Poll,
    time::Duration,
};

use futures_util::{FutureExt, StreamExt, stream};
use tokio::time::{MissedTickBehavior, interval, sleep};
use tower::service_fn;
use tower_pace::{Client, batch::Batch};

use super::{
    attempts::{Attempts, NoAnswer},
    judge::Judge,
    output::Output,
    progress::{self, Progress},
    send::{Prepared, Sent, send},
    stop::{Interrupts, Stop},
    summary::Tally,
    target::Target,
};
use crate::{terminal::harmless, waiting};

/// A power cut costs the answers of about this long.
const SYNC_INTERVAL: Duration = Duration::from_secs(1);

const RESULTS_PER_WRITE: usize = 32;

/// Enough to show a mistake that every line shares.
const FAILURES_SHOWN: u64 = 5;

pub(super) struct Run<'a> {
    pub(super) client: Client,
    pub(super) attempts: Arc<Attempts>,
    pub(super) target: &'a Target,
    pub(super) concurrency: usize,
    pub(super) timeout: Duration,
    pub(super) interrupts: Interrupts,
}

impl Run<'_> {
    /// Returns why it ended early, if it did.
    pub(super) async fn send_all(
        mut self,
        jobs: impl Iterator<Item = anyhow::Result<Prepared>>,
        output: &mut Output,
        tally: &mut Tally,
    ) -> Option<Stop> {
        let (client, target) = (&self.client, self.target);
        let stopped = OnceCell::new();
        let stop = |reason| {
            client.stop_sending();
            stopped.get_or_init(|| reason);
        };
        let jobs = jobs
            .take_while(|_| stopped.get().is_none())
            .map_while(|job| job.map_err(|error| stop(Stop::BadInput(error))).ok());
        let sender = service_fn(|job| send(client, &target.secrets, job).map(Ok::<_, Infallible>));
        let results = Batch::new(sender).concurrency(self.concurrency).run(stream::iter(jobs));

        let mut progress = Progress::new(tally);
        let (counts, sync) = (RefCell::new(tally), output.syncer());
        let notes = progress.notes();
        let tell_news = || self.attempts.take_news().into_iter().for_each(|news| notes.say(news));

        let mut write = |finished: &mut Vec<Sent>| {
            output.append(finished.iter().map(|sent| &sent.record))?;
            let mut tally = counts.borrow_mut();
            for sent in finished.drain(..) {
                tally.add(&sent);
                if let Some(error) = sent.record.error.filter(|_| tally.failed <= FAILURES_SHOWN) {
                    let (id, message) = (harmless(&sent.record.id), harmless(&error.message));
                    notes.say(format_args!("\"{id}\" failed: {message}"));
                }
            }
            anyhow::Ok(())
        };
        // Results that are ready together share one write. It comes before this task yields, and so
        // before the runtime's one thread can send the requests that took their places. A kill
        // therefore repeats no more requests than the concurrency.
        let save = async {
            let (mut results, mut finished) = (pin!(results), Vec::new());
            let mut judge = Judge::default();
            let saving = poll_fn(|cx| {
                loop {
                    let polled = results.poll_next_unpin(cx);
                    let Poll::Ready(Some((_, Ok(sent)))) = polled else {
                        write(&mut finished)?;
                        return polled.map(|_| anyhow::Ok(()));
                    };
                    let is_stopping = stopped.get().is_some();
                    finished.extend(sent.filter(|sent| judge.is_final(sent, is_stopping, stop)));
                    if finished.len() == RESULTS_PER_WRITE {
                        write(&mut finished)?;
                    }
                }
            });
            saving.await
        };
        let show = async {
            let mut ticks = interval(progress::TICK);
            ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
            loop {
                ticks.tick().await;
                tell_news();
                let wait = match stopped.get() {
                    Some(_) => Some("answers in flight".into()),
                    None => waiting::reason(client),
                };
                progress.show(&counts.borrow(), self.attempts.retries(), wait);
            }
        };
        let interrupted_twice = async {
            self.interrupts.next().await;
            stop(Stop::Interrupted);
            notes.say("Stopping: saving the answers in flight. Interrupt again to quit at once.");
            self.interrupts.next().await;
        };
        let unreachable = async {
            let NoAnswer { cause, hangs } =
                self.attempts.never_answered(&target.bases, self.timeout).await;
            stop(Stop::Unreachable(cause));
            // What is in flight to a host that hangs would only use up another timeout.
            if !hangs {
                std::future::pending().await
            }
        };

        let saved = tokio::select! {
            saved = save => saved.and_then(|()| sync()),
            () = interrupted_twice => Ok(()),
            failed = keep_synced(sync.clone()) => failed,
            never = show => never,
            () = unreachable => sync(),
        };
        tell_news();
        saved.err().map(Stop::CannotSave).or(stopped.into_inner())
    }
}

async fn keep_synced(
    sync: impl Fn() -> anyhow::Result<()> + Clone + Send + 'static,
) -> anyhow::Result<()> {
    loop {
        sleep(SYNC_INTERVAL).await;
        tokio::task::spawn_blocking(sync.clone()).await??;
    }
}
