//! Records the events of one hook.

use std::{sync::Arc, time::Duration};

use metrics::{Key, Label, Level, Metadata, with_recorder};
use parking_lot::Mutex;

use super::{
    catalog::{
        ATTEMPTS, BENCHED, BREAKER_CHANGES, BREAKERS, FAILOVERS, IN_FLIGHT, LEARNED_RATE,
        LEARNED_SLOTS, PAUSES, QUEUE_WAIT, QUEUED, REJECTIONS, REQUESTS, RETRIES, RETRY_WAIT,
        SHARING_FAILURES, TOKENS,
    },
    labels::{self, Names, label},
};
use crate::{
    event::{BreakerState, Event},
    marks::{Model, RouteName, Usage},
    signal::Verdict,
};

static METADATA: Metadata<'static> = Metadata::new("tower_pace", Level::INFO, None);

/// Shares are multiples of its inverse, so that adding and subtracting them leaves no residue.
const STEPS_PER_UNIT: f64 = (1 << 20) as f64;

pub(super) struct Source {
    labels: Vec<Label>,
    model: Option<Box<str>>,
    models: Arc<Names>,
    // Made once, since every request moves them.
    in_flight: Key,
    queued: Key,
    /// What this source has added to the gauges that do not return to zero by themselves.
    shares: Mutex<Vec<(Key, f64)>>,
}

impl Source {
    pub(super) fn new(labels: Vec<Label>, model: Option<Box<str>>, models: Arc<Names>) -> Self {
        let [in_flight, queued] = [IN_FLIGHT, QUEUED].map(|n| Key::from_parts(n, labels.clone()));
        Self { labels, model, models, in_flight, queued, shares: Mutex::default() }
    }

    pub(super) fn record(&self, event: &Event) {
        match *event {
            Event::Attempt { attempt, cause } => {
                self.count(ATTEMPTS, labels::attempt(attempt, cause), 1);
            }
            Event::Retry { attempt, delay, cause } => {
                self.count(RETRIES, labels::attempt(attempt, cause), 1);
                self.time(RETRY_WAIT, delay);
            }
            Event::Finished { ref model, attempts, verdict } => {
                let name = model.as_ref().map(|Model(name)| &**name);
                let model = self.model_label(name, verdict == Verdict::Success);
                let outcome = if attempts == 0 { "rejected" } else { verdict.as_str() };
                self.count(REQUESTS, [model, label("outcome", outcome)], 1);
            }
            Event::Rejected(reason) => {
                self.count(REJECTIONS, [label("reason", reason.as_str())], 1)
            }
            Event::Paused { .. } => self.count(PAUSES, [], 1),
            Event::SharingFailed => self.count(SHARING_FAILURES, [], 1),
            Event::Queued => add(&self.queued, 1.0),
            Event::Dequeued { waited } => {
                add(&self.queued, -1.0);
                self.time(QUEUE_WAIT, waited);
            }
            Event::InFlight { change } => add(&self.in_flight, change as f64),
            Event::LearnedRate { resource, per_second } => {
                let labels = [self.own_model(), label("resource", resource.as_str())];
                self.share(self.key(LEARNED_RATE, labels), |_| per_second);
            }
            Event::LearnedSlots(slots) => {
                let slots = slots.unwrap_or_default() as f64;
                self.share(self.key(LEARNED_SLOTS, [self.own_model()]), |_| slots);
            }
            Event::Tokens(usage) => self.tokens(usage),
            Event::Breaker { from, to, .. } => self.breaker(from, to),
            Event::Failover { ref from, ref to, .. } => {
                self.count(FAILOVERS, [route_label("from", from), route_label("to", to)], 1);
            }
            Event::RouteBenched { ref route, .. } => self.bench(route, 1.0),
            Event::RouteRestored { ref route } => self.bench(route, -1.0),
        }
    }

    fn bench(&self, route: &RouteName, change: f64) {
        self.share(self.key(BENCHED, [route_label("route", route)]), |was| was + change);
    }

    fn tokens(&self, usage: Usage) {
        let model = self.own_model();
        // The kinds do not overlap, so that they can be summed.
        let fresh = usage.input.saturating_sub(usage.cached_input);
        let kinds =
            [("input", fresh), ("cached_input", usage.cached_input), ("output", usage.output)];
        for (kind, tokens) in kinds {
            self.count(TOKENS, [model.clone(), label("kind", kind)], tokens);
        }
    }

    fn breaker(&self, from: BreakerState, to: BreakerState) {
        let name = |state| match state {
            BreakerState::Closed => "closed",
            BreakerState::Open => "open",
            BreakerState::HalfOpen => "half_open",
        };
        self.count(BREAKER_CHANGES, [label("to", name(to))], 1);
        for (state, change) in [(from, -1.0), (to, 1.0)] {
            if state != BreakerState::Closed {
                self.share(self.key(BREAKERS, [label("state", name(state))]), |was| was + change);
            }
        }
    }

    /// For events that only a model that exists can cause.
    fn own_model(&self) -> Label {
        self.model_label(self.model.as_deref(), true)
    }

    /// Callers choose the names, so one gets a label only once an upstream has `accepted` it.
    fn model_label(&self, name: Option<&str>, accepted: bool) -> Label {
        match name {
            Some(name) if accepted => Label::new("model", self.models.admit(name)),
            Some(name) => Label::new("model", self.models.known(name)),
            None => label("model", "none"),
        }
    }

    fn key<const N: usize>(&self, name: &'static str, more: [Label; N]) -> Key {
        Key::from_parts(name, self.labels.iter().cloned().chain(more).collect::<Vec<_>>())
    }

    fn count<const N: usize>(&self, name: &'static str, labels: [Label; N], by: u64) {
        let key = self.key(name, labels);
        with_recorder(|recorder| recorder.register_counter(&key, &METADATA)).increment(by);
    }

    fn time(&self, name: &'static str, time: Duration) {
        let key = self.key(name, []);
        with_recorder(|recorder| recorder.register_histogram(&key, &METADATA)).record(time);
    }

    /// Changes this source's share of a gauge that others may feed too.
    fn share(&self, key: Key, change: impl FnOnce(f64) -> f64) {
        let mut shares = self.shares.lock();
        let known = shares.iter().position(|(known, _)| *known == key);
        let was = known.map_or(0.0, |index| shares.swap_remove(index).1);
        let share = (change(was) * STEPS_PER_UNIT).round() / STEPS_PER_UNIT;
        // An infinite share, which means no limit, could never be taken away again.
        let share = if share.is_finite() { share } else { 0.0 };
        add(&key, share - was);
        shares.push((key, share));
    }
}

impl Drop for Source {
    fn drop(&mut self) {
        self.shares.get_mut().iter().for_each(|(key, share)| add(key, -share));
    }
}

/// Routes are configured, so their number is bounded.
fn route_label(key: &'static str, RouteName(name): &RouteName) -> Label {
    Label::new(key, Arc::clone(name))
}

fn add(gauge: &Key, change: f64) {
    with_recorder(|recorder| recorder.register_gauge(gauge, &METADATA)).increment(change);
}
