use std::time::Duration;

use fastrand::Rng;
use tower_pace_sim::{Builder, Charging, Job, Limit, Outage, Provider, Resource};

use crate::{MINUTE, SECOND};

fn best_seconds(builder: Builder, count: usize, concurrency: usize) -> u64 {
    let job = Job { prompt_tokens: 100, latency: SECOND * 2, ..Job::default() };
    builder.build().best_time(vec![(Duration::ZERO, job); count], concurrency).as_secs()
}

#[test]
fn best_times_that_can_be_worked_out_by_hand() {
    let open = Provider::builder;
    assert_eq!(best_seconds(open(), 0, 10), 0);
    assert_eq!(best_seconds(open(), 100, 10), 20);
    assert_eq!(best_seconds(open().slots(5), 100, 10), 40);
    assert_eq!(best_seconds(open().network_delay(SECOND, 0.0), 100, 10), 40);
    assert_eq!(best_seconds(open().outage(SECOND..MINUTE, Outage::Unavailable), 20, 10), 62);
    assert_eq!(
        best_seconds(open().limit(Limit::requests(60, MINUTE).neighbour(0.5)), 100, 100),
        82
    );
    assert_eq!(
        best_seconds(open().limit(Limit::requests(3, MINUTE * 1440).fixed_window()), 300, 9),
        99 * 86_400 + 2
    );
    assert_eq!(best_seconds(open().limit(Limit::tokens(99, MINUTE)), 5, 10), 0);
}

/// The oracle's client, found by trying every 10 ms.
fn by_trial(builder: &Builder, jobs: &[(Duration, Job)], concurrency: usize) -> Duration {
    let (mut model, mut now, mut end) = (builder.model(), Duration::ZERO, Duration::ZERO);
    for (arrival, job) in jobs {
        while now < *arrival
            || model.in_flight(now) >= concurrency
            || model.admit(now, job).is_err()
        {
            now += SECOND / 100;
            assert!(now < MINUTE * 60);
        }
        end = end.max(now + job.latency);
    }
    end
}

#[test]
fn the_oracle_agrees_with_trial_and_error() {
    for seed in 0..150 {
        let mut rng = Rng::with_seed(seed);
        let ways = [
            Charging::Larger,
            Charging::Sum,
            Charging::Refunded,
            Charging::AsGenerated,
            Charging::Actual,
        ];
        let mut builder =
            Provider::builder().charging(rng.choice(ways).unwrap()).slots(rng.usize(2..20));
        for (resource, unit) in [(Resource::Requests, 1), (Resource::Tokens, 200)] {
            let limit = Limit::new(resource, unit * rng.u64(4..12), SECOND * rng.u32(1..5))
                .neighbour(rng.f64() / 2.0);
            let limit = limit.changing_at(SECOND * rng.u32(..9), unit * rng.u64(4..12));
            let kind =
                rng.choice([|bucket| bucket, Limit::fixed_window, Limit::sliding_window]).unwrap();
            builder = builder.limit(kind(limit));
        }
        let jobs: Vec<_> = (0..30)
            .map(|turn| {
                let (prompt_tokens, output_tokens) = (rng.u64(..200), rng.u64(1..200));
                let latency = Duration::from_millis(80) * rng.u32(..20);
                (
                    SECOND * (turn / 10),
                    Job { prompt_tokens, max_tokens: 200, output_tokens, latency },
                )
            })
            .collect();
        let concurrency = rng.usize(1..20);

        let tried = by_trial(&builder, &jobs, concurrency);
        let best = builder.build().best_time(jobs, concurrency);
        assert!(best.abs_diff(tried) <= SECOND * 3 / 10, "seed {seed}: {best:?} against {tried:?}");
    }
}
