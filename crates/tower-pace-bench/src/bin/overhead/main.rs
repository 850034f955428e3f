//! The time and the allocations that layers add to a service that does nothing.
//!
//! ```sh
//! cargo run --release -p tower-pace-bench --bin overhead
//! ```
//!
//! Each call clones the service and a small POST with three headers. No limit binds. The stacks
//! take turns in short rounds, and each round subtracts the same calls made without the layers.

mod stacks;

use std::{future::poll_fn, task::Poll, time::Instant};

use anyhow::Context;
use clap::Parser;
use cpu_time::ThreadTime;
use futures_util::FutureExt;
use tokio::{
    runtime::{Builder, Runtime},
    task::JoinSet,
};
use tower_pace_bench::median;

use self::stacks::{Calls, OURS, RESILIENCE};

const CALLS: u32 = 12_800;
const TASKS: u32 = 64;
const THREADS: usize = 2;

#[derive(Parser)]
struct Args {
    /// How often each stack is timed; the median round is shown
    #[arg(long, default_value = "51", value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    /// Only the stacks whose name has this in it
    #[arg(long, default_value = "")]
    only: String,
}

/// The cost of one call.
struct Cost {
    /// Nanoseconds of CPU time, with one task.
    alone: f64,
    /// Nanoseconds of wall time, with many tasks on several threads.
    crowded: f64,
}

struct Runtimes {
    single: Runtime,
    threaded: Runtime,
}

impl Runtimes {
    fn time(&self, calls: &Calls) -> anyhow::Result<Cost> {
        let start = ThreadTime::now();
        self.single.block_on(uncounted(calls(CALLS)))?;
        let alone = start.elapsed();

        let start = Instant::now();
        self.threaded.block_on(async {
            let tasks: JoinSet<_> = (0..TASKS).map(|_| uncounted(calls(CALLS / TASKS))).collect();
            tasks.join_all().await.into_iter().collect::<anyhow::Result<()>>()
        })?;
        let [alone, crowded] =
            [alone, start.elapsed()].map(|time| time.as_nanos() as f64 / f64::from(CALLS));
        Ok(Cost { alone, crowded })
    }

    fn allocations(&self, calls: &Calls) -> anyhow::Result<f64> {
        let mut result = Ok(());
        let counted = allocation_counter::measure(|| result = self.single.block_on(calls(CALLS)));
        result.map(|()| counted.count_total as f64 / f64::from(CALLS))
    }
}

/// Counting would slow those stacks most that allocate most, so it is off while they are timed.
fn uncounted<F: Future + Unpin>(mut task: F) -> impl Future<Output = F::Output> {
    poll_fn(move |cx| {
        let mut polled = Poll::Pending;
        allocation_counter::opt_out(|| polled = task.poll_unpin(cx));
        polled
    })
}

fn main() -> anyhow::Result<()> {
    let args = Args::parse();
    let runtimes = Runtimes {
        single: Builder::new_current_thread().enable_all().build()?,
        threaded: Builder::new_multi_thread().worker_threads(THREADS).enable_all().build()?,
    };
    let mut stacks = stacks::all()?;
    stacks.retain(|stack| stack.name.contains(&args.only));

    let mut rounds: Vec<Vec<Cost>> = stacks.iter().map(|_| Vec::new()).collect();
    for _ in 0..args.rounds {
        for (stack, added) in stacks.iter().zip(&mut rounds) {
            let (with, bare) = (runtimes.time(&stack.with)?, runtimes.time(&stack.bare)?);
            let (alone, crowded) = (with.alone - bare.alone, with.crowded - bare.crowded);
            added.push(Cost { alone, crowded });
        }
    }

    println!(
        "{:<48}{:>12}{:>14}{:>13}",
        "added to each call", "ns, 1 task", "ns, 64 tasks", "allocations"
    );
    let mut results = Vec::new();
    for (stack, added) in stacks.iter().zip(&rounds) {
        let alone = median(added.iter().map(|cost| cost.alone));
        let crowded = median(added.iter().map(|cost| cost.crowded));
        let allocations = runtimes.allocations(&stack.with)? - runtimes.allocations(&stack.bare)?;
        println!("{:<48}{alone:>12.0}{crowded:>14.0}{allocations:>13.1}", stack.name);
        results.push((stack.name, Cost { alone, crowded }));
    }

    if args.only.is_empty() {
        let find = |wanted| results.iter().find(|(name, _)| *name == wanted).context(wanted);
        let ((_, ours), (_, theirs)) = (find(OURS)?, find(RESILIENCE)?);
        let (alone, crowded) = (ours.alone / theirs.alone, ours.crowded / theirs.crowded);
        println!("\nour five over their four: {alone:.2} with 1 task, {crowded:.2} with {TASKS}");
        println!("worst ratio: {:.2}", alone.max(crowded));
    }
    Ok(())
}
