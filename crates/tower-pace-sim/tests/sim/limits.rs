use std::time::Duration;

use tower_pace_sim::{Charging, Job, Limit, Model, Provider, Refusal, Resource};

use crate::{MINUTE, SECOND};

const START: Duration = Duration::ZERO;
const JOB: Job =
    Job { prompt_tokens: 300, max_tokens: 500, output_tokens: 80, latency: Duration::from_secs(8) };

fn model(limit: Limit) -> Model {
    Provider::builder().limit(limit).model()
}

fn charging(charging: Charging, limit: Limit) -> Model {
    Provider::builder().limit(limit).charging(charging).model()
}

/// How many jobs get in at `second`, and the wait stated to the next.
fn drain(model: &mut Model, second: u32) -> (usize, Duration) {
    let refusal = (0..10_000)
        .find_map(|admitted| Some((admitted, model.admit(SECOND * second, &JOB).err()?)));
    match refusal {
        Some((admitted, Refusal::Throttled { wait, .. })) => (admitted, wait),
        other => panic!("not throttled: {other:?}"),
    }
}

fn remaining(model: &mut Model, second: u32) -> u64 {
    model.quotas(SECOND * second).next().unwrap().remaining
}

#[test]
fn a_bucket_refills_continuously_up_to_its_size() {
    let mut model = model(Limit::requests(6, MINUTE).starting_at(2));
    assert_eq!(drain(&mut model, 0), (2, SECOND * 10));
    assert_eq!(drain(&mut model, 25), (2, SECOND * 5));
    assert_eq!(drain(&mut model, 1000), (6, SECOND * 10));
}

#[test]
fn a_fixed_window_comes_back_whole_at_its_end() {
    let mut model = model(Limit::requests(6, MINUTE).fixed_window_aged(SECOND * 45).starting_at(2));
    assert_eq!(drain(&mut model, 0), (2, SECOND * 15));
    assert_eq!(drain(&mut model, 14), (0, SECOND));
    assert_eq!(drain(&mut model, 15), (6, MINUTE));
}

#[test]
fn a_sliding_window_returns_each_charge_a_period_later() {
    let mut model = model(Limit::requests(6, MINUTE).sliding_window());
    model.admit(START, &JOB).unwrap();
    assert_eq!(drain(&mut model, 20), (5, SECOND * 40));
    assert_eq!(drain(&mut model, 60), (1, SECOND * 20));
    assert_eq!(drain(&mut model, 80), (5, SECOND * 40));
}

#[test]
fn the_tightest_limit_decides_and_a_refusal_charges_no_other() {
    let tokens = Limit::tokens(1000, MINUTE).hidden();
    let mut model = Provider::builder().limit(Limit::requests(10, MINUTE)).limit(tokens).model();
    assert_eq!(drain(&mut model, 0), (2, SECOND * 30));
    let shown: Vec<_> =
        model.quotas(START).map(|quota| (quota.resource, quota.remaining)).collect();
    assert_eq!(shown, [(Resource::Requests, 8)]);
}

#[test]
fn refusals_can_use_quota_down_to_a_bounded_debt() {
    let mut model = model(Limit::requests(2, SECOND).charging_refusals());
    let waits = [0; 3].map(|second| drain(&mut model, second).1.as_millis());
    assert_eq!(waits, [1000, 1500, 1500]);
}

#[test]
fn a_neighbour_takes_a_share_that_the_stated_wait_ignores() {
    let shared = Limit::requests(60, MINUTE).neighbour(0.75);
    assert_eq!(drain(&mut model(shared.clone().starting_at(0)), 40), (10, SECOND));
    assert_eq!(drain(&mut model(shared.clone().fixed_window()), 0), (15, MINUTE));
    assert_eq!(drain(&mut model(shared.sliding_window()), 0), (15, MINUTE));
}

#[test]
fn a_limit_changes_at_its_times() {
    let moving =
        Limit::requests(60, MINUTE).changing_at(SECOND * 20, 240).changing_at(SECOND * 10, 30);
    assert_eq!(drain(&mut model(moving.clone().starting_at(0)), 30), (10 + 5 + 40, SECOND / 4));

    let mut window = model(moving.fixed_window());
    assert_eq!([0, 15, 30].map(|second| drain(&mut window, second).0), [60, 0, 180]);
}

#[test]
fn each_way_of_charging_tokens() {
    // Used at admission, halfway and at the end: of all tokens, then of output tokens.
    for (way, tokens, output) in [
        (Charging::Larger, [500; 3], [500; 3]),
        (Charging::Sum, [800; 3], [500; 3]),
        (Charging::Refunded, [800, 800, 380], [500, 500, 80]),
        (Charging::AsGenerated, [300, 340, 380], [0, 40, 80]),
        (Charging::Actual, [380; 3], [80; 3]),
    ] {
        let expected = [
            (Resource::Tokens, tokens),
            (Resource::OutputTokens, output),
            (Resource::InputTokens, [300; 3]),
        ];
        for (resource, used) in expected {
            for kind in [Limit::fixed_window, Limit::sliding_window] {
                let mut model = charging(way, kind(Limit::new(resource, 1000, MINUTE)));
                model.admit(START, &JOB).unwrap();
                assert_eq!(
                    [0, 4, 8].map(|second| 1000 - remaining(&mut model, second)),
                    used,
                    "{way:?} {resource:?}"
                );
            }
        }
    }
}

#[test]
fn a_refund_does_not_reach_a_later_window() {
    for kind in [Limit::fixed_window, Limit::sliding_window] {
        let mut model = charging(Charging::Refunded, kind(Limit::tokens(1000, SECOND * 5)));
        model.admit(START, &JOB).unwrap();
        model.admit(SECOND * 6, &JOB).unwrap();
        assert_eq!(remaining(&mut model, 9), 200);
    }
}

#[test]
fn generated_output_can_leave_a_debt_and_stops_when_the_caller_goes() {
    let limit = Limit::output_tokens(100, MINUTE);
    let mut model = charging(Charging::AsGenerated, limit.clone().fixed_window());
    let ticket = model.admit(START, &JOB).unwrap();
    model.abandon(SECOND * 2, ticket);
    assert_eq!(remaining(&mut model, 30), 80);

    let mut model = charging(Charging::AsGenerated, limit);
    (0..10).for_each(|_| assert!(model.admit(START, &JOB).is_ok()));
    assert!(drain(&mut model, 8).1 > MINUTE * 6);
}

#[test]
fn extreme_settings_refuse_without_a_panic() {
    let mut model = model(Limit::requests(0, Duration::ZERO).neighbour(f64::NAN));
    let refusal = Refusal::TooLarge { resource: Resource::Requests, limit: 0, requested: 1 };
    assert_eq!(model.admit(Duration::MAX, &JOB), Err(refusal));
    assert_eq!(remaining(&mut model, 0), 0);
}
