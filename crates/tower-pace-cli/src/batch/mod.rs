//! `pace batch`: checks the input, reads what earlier runs saved, and sends the rest.

mod args;
mod attempts;
mod client;
mod input;
mod job;
mod json;
mod judge;
mod output;
mod plan;
mod progress;
mod record;
mod routes;
mod run;
mod secrets;
mod send;
mod stop;
mod summary;
mod target;

use std::{fmt::Display, path::Path, sync::Arc};

use serde::Serialize;
use tower_pace::marks::FailedBefore;

pub(crate) use self::args::Args;
use self::{
    attempts::Attempts,
    input::Input,
    output::Output,
    plan::Plan,
    record::Blame,
    run::Run,
    send::Prepared,
    stop::Interrupts,
    summary::{Forecast, Tally},
    target::Target,
};
use crate::{Exit, terminal};

/// An error means that nothing was sent.
pub(crate) async fn run(args: &Args) -> anyhow::Result<Exit> {
    match args.output.as_deref().filter(|_| !args.dry_run) {
        Some(output) => send_batch(args, output).await,
        None => dry_run(args),
    }
}

async fn send_batch(args: &Args, output: &Path) -> anyhow::Result<Exit> {
    let target = Target::new(&args.provider)?;
    let attempts = Arc::new(Attempts::default());
    let client = client::build(&args.pacing, &target.routes, Arc::clone(&attempts)).await?;

    let input = Input::open(&args.input)?;
    let mut plan = Plan::check(&input)?;
    let mut output = Output::open(output, &input, &mut plan)?;
    let mut tally = Tally::new(&plan)?;
    let mut witnesses = 0..judge::WITNESSES;
    let jobs = plan.remaining(&input, |job, entry| {
        let mut request = target.request(&job)?;
        if entry.failed == Some(Blame::Suspect) {
            request.extensions_mut().insert(FailedBefore);
        }
        let is_witness = entry.failed.is_none() && witnesses.next().is_some();
        Ok(Prepared {
            request,
            id: job.id.into_owned(),
            fingerprint: entry.fingerprint,
            is_witness,
        })
    })?;

    let run = Run {
        client,
        attempts: Arc::clone(&attempts),
        target: &target,
        concurrency: make_room(tally.remaining().min(args.pacing.concurrency.get().into())),
        timeout: client::attempt_timeout(&args.pacing),
        interrupts: Interrupts::listen()?,
    };
    let stop = run.send_all(jobs, &mut output, &mut tally).await;

    let summary = tally.summary(&attempts, &args.prices, output.errors_file(), stop.as_ref());
    report(&summary, args.json)?;
    Ok(match stop {
        Some(stop) => stop.exit(),
        None if tally.failed > 0 => Exit::SomeFailed,
        None => Exit::Done,
    })
}

fn dry_run(args: &Args) -> anyhow::Result<Exit> {
    let input = Input::open(&args.input)?;
    let mut plan = Plan::check(&input)?;
    if let Some(output) = &args.output {
        Output::preview(output, &input, &mut plan)?;
    }
    let mut forecast = Forecast::new(&plan);
    let added = plan.remaining(&input, |job, _| {
        forecast.add(&job);
        Ok(())
    });
    added?.collect::<anyhow::Result<()>>()?;
    report(&forecast.priced(&args.prices), args.json)?;
    Ok(Exit::Done)
}

fn report(summary: &(impl Display + Serialize), as_json: bool) -> anyhow::Result<()> {
    if as_json {
        terminal::print(serde_json::to_string(summary)?);
    } else {
        terminal::print(summary);
    }
    Ok(())
}

/// Raises the limit on open files to fit `concurrency`, or else lowers that to fit the limit.
fn make_room(concurrency: u64) -> usize {
    const OTHER_FILES: u64 = 32;
    // hyper may finish opening a connection for a request that has found an idle one meanwhile.
    const FILES_EACH: u64 = 2;

    let wanted = OTHER_FILES + FILES_EACH * concurrency;
    let limit = rlimit::increase_nofile_limit(wanted).unwrap_or(wanted);
    let fits = (limit.saturating_sub(OTHER_FILES) / FILES_EACH).max(1);
    if fits < concurrency {
        terminal::say(format_args!("The limit of {limit} open files allows {fits} in flight."));
    }
    fits.min(concurrency) as usize
}
