//! How much quota goes for each unit that we expect to spend.
//!
//! The factor is above 1 when others draw on the same quota or our estimates are low, and below 1
//! when the provider charges less than we think. One number serves for all three.

use std::ops::RangeInclusive;

use crate::rate_limit::charge::Charging;

/// What we expect to have spent, under each way of [charging](Charging::ALL).
pub(super) type Spent = [f64; Charging::ALL.len()];

/// Evidence fades over at least this many of our requests.
const MEMORY_REQUESTS: f64 = 12.0;

/// The requests that a client with one in flight takes beyond its share, with each report.
const EVENING: f64 = 0.3;

/// The long run is this many times that memory.
const LONG_RUN: f64 = 12.0;

/// The fit of each way of charging fades by this much with each report.
const FIT_MEMORY: f64 = 0.98;

/// What happened between two reports.
#[derive(Clone, Copy, Debug)]
pub(super) struct Span {
    pub(super) drained: f64,
    pub(super) ours: Spent,
    pub(super) requests: f64,
    pub(super) seconds: f64,
}

#[derive(Debug)]
pub(super) struct Drain {
    recent: Span,
    /// For each way of charging, the sums of `drained * ours` and of `ours * ours`.
    fit: [(f64, f64); Charging::ALL.len()],
    /// The drain and our spending over many times as long.
    long_run: (f64, Spent),
    best: usize,
    requests: f64,
    factor: f64,
    even_factor: f64,
}

impl Drain {
    pub(super) fn new(charging: Charging) -> Self {
        Self {
            recent: Span { drained: 0.0, ours: Spent::default(), requests: 0.0, seconds: 0.0 },
            fit: Default::default(),
            long_run: Default::default(),
            best: Charging::ALL.iter().position(|each| *each == charging).unwrap_or(0),
            requests: 0.0,
            factor: 1.0,
            even_factor: 1.0,
        }
    }

    /// Takes in that we are one of `sharers`, which counts until the reports can show it.
    pub(super) fn expect(&mut self, sharers: f64) {
        let expected =
            1.0 + (sharers - 1.0) * (1.0 - self.requests / (3.0 * MEMORY_REQUESTS)).max(0.0);
        if expected > self.factor.max(1.0) {
            (self.factor, self.even_factor) = (expected, expected);
        }
    }

    /// The way of charging that explains the reports best.
    pub(super) fn charging(&self) -> Charging {
        Charging::ALL[self.best]
    }

    #[inline]
    pub(super) fn pick(&self, spent: Spent) -> f64 {
        spent[self.best]
    }

    #[inline]
    pub(super) fn factor(&self) -> f64 {
        self.factor
    }

    /// The factor to go by. Discounting others a little helps a client with a small share more
    /// than one with a large share, so that shares even out.
    #[inline]
    pub(super) fn even_factor(&self) -> f64 {
        self.even_factor
    }

    /// From 0 when the quota is ours alone, towards 1 as others take more of it.
    #[inline]
    pub(super) fn sharing(&self) -> f64 {
        (1.0 - 1.0 / self.factor).max(0.0)
    }

    /// What one of our requests has lately been expected to take.
    pub(super) fn per_request(&self) -> Option<f64> {
        (self.recent.requests > 3.0).then(|| self.pick(self.recent.ours) / self.recent.requests)
    }

    /// The quota per second that goes on something other than what we expected.
    pub(super) fn others_per_second(&self) -> f64 {
        let others = self.pick(self.recent.ours) * (self.factor - 1.0);
        if others > 0.0 { others / self.recent.seconds.max(1e-3) } else { 0.0 }
    }

    /// Takes in a span. `in_flight` is how far reports lag behind, `noise` is how wrong a
    /// report may be, and `range` is what the factor can be.
    pub(super) fn observe(
        &mut self,
        span: Span,
        in_flight: f64,
        noise: f64,
        range: RangeInclusive<f64>,
    ) {
        // Where most traffic is others', each of our reports covers many requests.
        let memory = (MEMORY_REQUESTS / self.factor.max(1.0).sqrt()).max(2.0).max(in_flight * 1.5);
        let keep = (-span.requests.max(0.5) / memory).exp();
        self.requests += span.requests;
        let recent = &mut self.recent;
        recent.drained = recent.drained * keep + span.drained;
        recent.requests = recent.requests * keep + span.requests;
        recent.seconds = recent.seconds * keep + span.seconds;
        for ((sum, fit), ours) in recent.ours.iter_mut().zip(&mut self.fit).zip(span.ours) {
            *sum = *sum * keep + ours;
            *fit = (fit.0 * FIT_MEMORY + span.drained * ours, fit.1 * FIT_MEMORY + ours * ours);
        }
        let keep = keep.powf(1.0 / LONG_RUN);
        self.long_run.0 = self.long_run.0 * keep + span.drained;
        self.long_run.1.iter_mut().zip(span.ours).for_each(|(sum, ours)| *sum = *sum * keep + ours);
        self.choose_charging();

        let (ours, drained) = (self.pick(self.recent.ours), self.recent.drained);
        if ours > 0.0 {
            let nearest_to_ours = ours.clamp(drained - noise, drained + noise);
            // To spend more than our estimates allow is a risk, so that takes more evidence.
            let least =
                (in_flight + MEMORY_REQUESTS) / (in_flight + MEMORY_REQUESTS + self.requests);
            // A refund comes long after its request, so a short look can mistake it for a discount.
            let least = least.max((self.long_run.0 / self.pick(self.long_run.1)).min(1.0));
            self.factor = (nearest_to_ours / ours).max(least).clamp(*range.start(), *range.end());
            let discount = EVENING / (EVENING + (in_flight + 1.0).sqrt());
            self.even_factor = self.factor - (self.factor - 1.0).max(0.0) * discount;
        }
    }

    /// Prefers the way whose amounts follow the drain most closely, at any scale. Where that is a
    /// tie, as it is when all requests are alike, it takes the one that needs the least scaling.
    fn choose_charging(&mut self) {
        let explained =
            |(both, ours): (f64, f64)| if ours > 0.0 { both * both / ours } else { 0.0 };
        let scaling = |(both, ours): (f64, f64)| (both / ours).max(ours / both);
        let most = self.fit.iter().copied().map(explained).fold(0.0, f64::max);
        let tied = (0..self.fit.len()).filter(|&i| explained(self.fit[i]) > most * 0.998);
        let best = tied.min_by(|&a, &b| scaling(self.fit[a]).total_cmp(&scaling(self.fit[b])));
        self.best = best.unwrap_or(self.best);
    }
}
