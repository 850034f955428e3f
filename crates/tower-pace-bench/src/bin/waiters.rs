//! What a long queue costs: order, CPU time, memory, and the time to join it and to leave it.
//!
//! ```sh
//! cargo run --release -p tower-pace-bench --bin waiters
//! ```
//!
//! Every caller is a task of its own. They all arrive at once at a limit of 1,000 a second, the
//! queue drains for a few seconds, and then those that are left are cancelled.

use std::{
    convert::Infallible,
    future::ready,
    num::NonZeroU32,
    pin::Pin,
    sync::{Arc, mpsc},
    task::{Context, Waker},
    time::Duration,
};

use clap::Parser;
use cpu_time::ProcessTime;
use futures_util::FutureExt;
use governor::{Jitter, Quota, RateLimiter};
use http::{Request, Response};
use tokio::{
    runtime::{Builder, Runtime},
    time::{Instant, interval, sleep},
};
use tower::{Layer, Service, service_fn};
use tower_pace::{RateLimitLayer, rate_limit::Rate};

const PER_SECOND: NonZeroU32 = NonZeroU32::new(1_000).unwrap();

/// Enough that a timer which fires late loses no quota.
const BURST: NonZeroU32 = NonZeroU32::new(10).unwrap();

#[derive(Parser)]
struct Args {
    /// The lengths of our queue
    #[arg(long, value_delimiter = ',', default_value = "10000,100000,1000000")]
    callers: Vec<usize>,
    /// The length of governor's queue
    #[arg(long, default_value = "100000")]
    peer_callers: usize,
    /// How long each queue drains
    #[arg(long, default_value = "5")]
    seconds: u8,
}

/// Takes the number of each caller that gets through.
type Served = mpsc::Sender<usize>;

fn main() -> anyhow::Result<()> {
    let args = Args::parse();
    let time = Duration::from_secs(args.seconds.into());
    println!(
        "limiter              callers  served/s  out of order  % of a core  heap B  future B  \
         join ns  cancel ns"
    );
    let rate = Rate::per_second(PER_SECOND.get())?.burst(BURST.get())?;
    for &callers in &args.callers {
        measure("tower-pace", callers, time, |served| {
            let served = Arc::new(served);
            let inner = service_fn(move |request: Request<usize>| {
                let _ = served.send(request.into_body());
                ready(Ok::<_, Infallible>(Response::new(())))
            });
            // The rate limiter is always ready.
            let mut service = RateLimitLayer::new().requests(rate).layer(inner);
            move |caller| service.call(Request::new(caller)).map(drop)
        })?;
    }
    // governor's documentation advises jitter against a crowd of waiters.
    for (name, jitter) in [("governor", 0), ("governor, 1 s jitter", 1)] {
        let jitter = Jitter::up_to(Duration::from_secs(jitter));
        measure(name, args.peer_callers, time, |served| {
            let limiter = RateLimiter::direct(Quota::per_second(PER_SECOND).allow_burst(BURST));
            let shared = Arc::new((limiter, served));
            move |caller| {
                let (shared, request) = (Arc::clone(&shared), Request::new(caller));
                async move {
                    shared.0.until_ready_with_jitter(jitter).await;
                    let _ = shared.1.send(request.into_body());
                }
            }
        })?;
    }

    // Any limiter that spreads its calls evenly must wake as often as this.
    let runtime = Builder::new_current_thread().enable_time().build()?;
    runtime.spawn(async {
        let mut ticks = interval(Duration::from_secs(1) / PER_SECOND.get());
        loop {
            ticks.tick().await;
        }
    });
    println!("a bare timer at the same rate takes {:.1}% of a core", run_for(&runtime, time).0);
    Ok(())
}

/// Runs the runtime's tasks. Returns the percentage of a core that they took, and the true time.
fn run_for(runtime: &Runtime, time: Duration) -> (f64, Duration) {
    let (cpu, wall) = (ProcessTime::now(), Instant::now());
    runtime.block_on(async { sleep(time).await });
    (cpu.elapsed().div_duration_f64(wall.elapsed()) * 100.0, wall.elapsed())
}

/// `limiter` makes a new limiter, as a function from a caller's number to its call.
fn measure<C, F>(
    name: &str,
    callers: usize,
    time: Duration,
    limiter: impl Fn(Served) -> C,
) -> anyhow::Result<()>
where
    C: FnMut(usize) -> F + Clone + Send + 'static,
    F: Future<Output = ()> + Send + 'static,
{
    let runtime = Builder::new_current_thread().enable_time().build()?;
    let (served, order) = mpsc::channel();
    let heap = runtime.block_on(async { heap_each(callers, limiter(served.clone())) });
    order.try_iter().for_each(drop);

    let call = limiter(served);
    let start = ProcessTime::now();
    runtime.block_on(async {
        for caller in 0..callers {
            let mut call = call.clone();
            tokio::spawn(async move { call(caller).await });
        }
        // Tasks start in order, so this one ends when every caller has joined.
        tokio::spawn(async {}).await
    })?;
    let join = start.elapsed();
    let early: Vec<_> = order.try_iter().collect();

    let (load, wall) = run_for(&runtime, time);
    let drained: Vec<_> = order.try_iter().collect();

    let start = ProcessTime::now();
    drop(runtime);
    let cancel = start.elapsed();

    let rate = drained.len() as f64 / wall.as_secs_f64();
    let misplaced = early.iter().chain(&drained).enumerate().filter(|(at, caller)| at != *caller);
    let left = callers - early.len() - drained.len();
    println!(
        "{name:<20}{callers:>8}{rate:>10.0}{:>14}{load:>13.1}{heap:>8}{:>10}{:>9}{:>11}",
        misplaced.count(),
        size_of::<F>(),
        join.as_nanos() / callers as u128,
        cancel.as_nanos() / left.max(1) as u128,
    );
    Ok(())
}

/// The bytes that each waiting call holds on the heap, apart from its future.
fn heap_each<F: Future>(callers: usize, mut call: impl FnMut(usize) -> F) -> i64 {
    let mut waiting: Vec<Pin<Box<F>>> = Vec::with_capacity(callers);
    let counted = allocation_counter::measure(|| {
        for caller in 0..callers {
            let mut future = Box::pin(call(caller));
            if future.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending() {
                waiting.push(future);
            }
        }
    });
    counted.bytes_current / waiting.len().max(1) as i64 - size_of::<F>() as i64
}
