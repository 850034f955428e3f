//! Random providers. `SWEEP=500 cargo test --release --test pacing sweep -- --nocapture` gives
//! the table in docs/pacing.md.

use tower_pace_sim::Dialect;

use crate::{
    random::{Arrivals, Case},
    trial::Score,
};

/// Work on the algorithm with seeds below this one, so that these stay unseen.
const FIRST_SEED: u64 = 10_000;

/// The value that `share` of `values` do not exceed.
fn quantile(values: impl Iterator<Item = f64>, share: f64) -> f64 {
    let mut values: Vec<f64> = values.collect();
    values.sort_by(f64::total_cmp);
    let index = (values.len().saturating_sub(1) as f64 * share).round() as usize;
    values.get(index).copied().unwrap_or(f64::NAN)
}

fn fairness<'a>(results: impl Iterator<Item = &'a (Case, Score)>) -> impl Iterator<Item = f64> {
    let contested =
        results.filter(|(case, _)| case.clients > 1 && case.arrivals == Arrivals::Backlog);
    contested.map(|(_, score)| score.fairness)
}

fn print_row(name: &str, results: &[&(Case, Score)]) {
    if results.is_empty() {
        return;
    }
    let spread = |of: fn(&Score) -> f64, digits| {
        let at = |share| quantile(results.iter().map(|(_, score)| of(score)), share);
        format!("{:.digits$} / {:.digits$} / {:.digits$}", at(0.5), at(0.9), at(1.0))
    };
    let fair = |share| quantile(fairness(results.iter().copied()), share);
    let fair = if fair(0.5).is_nan() {
        String::new()
    } else {
        format!("{:.2} / {:.2}", fair(0.5), fair(0.0))
    };
    let (waste, time) = (spread(|score| score.waste, 1), spread(|score| score.time, 2));
    println!("| {name} | {} | {waste} | {time} | {fair} |", results.len());
}

#[test]
fn random_providers_lose_nothing_and_never_stall() {
    let count =
        std::env::var("SWEEP").map_or(12, |count| count.parse().expect("SWEEP is a number"));
    let play = |seed| {
        let case = Case::new(seed);
        let score = case.trial().run();
        assert!(score.lost == 0 && score.time < 20.0, "{score:?} for {case:?}");
        (case, score)
    };
    let results: Vec<_> = (FIRST_SEED..FIRST_SEED + count).map(play).collect();

    for (clients, range) in
        [("1 client", 1..=1), ("2 to 9 clients", 2..=9), ("10 to 100 clients", 10..=100)]
    {
        for (headers, has_headers) in [("quota headers", true), ("no headers", false)] {
            let group = results.iter().filter(|(case, _)| {
                range.contains(&case.clients) && (case.dialect != Dialect::None) == has_headers
            });
            print_row(&format!("{clients}, {headers}"), &group.collect::<Vec<_>>());
        }
    }
    print_row("All", &results.iter().collect::<Vec<_>>());

    assert!(quantile(results.iter().map(|(_, score)| score.waste), 0.5) < 4.0);
    assert!(quantile(results.iter().map(|(_, score)| score.time), 0.5) < 1.06);
    assert!(quantile(fairness(results.iter()), 0.5) > 0.75);
}
