//! What a request will be charged, from its estimated cost and from the usage of earlier ones.

use crate::marks::{Cost, Usage};

/// Old usage fades by this much with each new report.
const MEMORY: f64 = 0.97;

/// Estimates count as right for this many tokens, so that one short prompt, which is mostly
/// overhead, cannot set the scale for long ones.
const PRIOR_TOKENS: f64 = 100.0;

/// How a provider counts a request against a limit on tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Charging {
    /// The prompt plus the cap on the output, with nothing given back, as at Azure.
    Sum,
    /// The larger of the prompt and the cap, with nothing given back, as at OpenAI.
    Larger,
    /// The prompt plus the real output, as at Anthropic and Bedrock.
    Used,
}

impl Charging {
    pub(super) const ALL: [Self; 3] = [Self::Sum, Self::Larger, Self::Used];
}

/// A request's tokens, expected or real.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Tokens {
    pub(super) input: f64,
    pub(super) output: f64,
    pub(super) cap: f64,
}

impl Tokens {
    pub(super) fn used(cost: Cost, usage: Usage) -> Self {
        Self { input: usage.input as f64, output: usage.output as f64, cap: cost.max_output as f64 }
    }

    #[inline]
    pub(super) fn charge(self, charging: Charging) -> f64 {
        match charging {
            Charging::Sum => self.input + self.cap.max(self.output),
            Charging::Larger if self.cap > 0.0 => self.input.max(self.cap),
            Charging::Larger | Charging::Used => self.input + self.output,
        }
    }
}

/// A ratio of two sums in which old terms fade.
#[derive(Clone, Copy, Debug, Default)]
struct Ratio {
    real: f64,
    expected: f64,
}

impl Ratio {
    fn observe(&mut self, real: u64, expected: u64) {
        self.real = self.real * MEMORY + real as f64;
        self.expected = self.expected * MEMORY + expected as f64;
    }

    #[inline]
    fn or(self, default: f64) -> f64 {
        if self.expected > 0.0 { self.real / self.expected } else { default }
    }
}

/// Corrects estimates by the usage that the provider has reported.
#[derive(Debug, Default)]
pub(super) struct Estimator {
    input: Ratio,
    output_per_cap: Ratio,
    output_without_cap: Ratio,
}

impl Estimator {
    pub(super) fn observe(&mut self, cost: Cost, usage: Usage) {
        if cost.input > 0 && usage.input > 0 {
            self.input.observe(usage.input, cost.input);
        }
        match cost.max_output {
            0 => self.output_without_cap.observe(usage.output, 1),
            cap => self.output_per_cap.observe(usage.output, cap),
        }
    }

    /// Real prompt tokens for each estimated one.
    pub(super) fn input_scale(&self) -> f64 {
        (self.input.real + PRIOR_TOKENS) / (self.input.expected + PRIOR_TOKENS)
    }

    #[inline]
    pub(super) fn expect(&self, cost: Cost) -> Tokens {
        let cap = cost.max_output as f64;
        let output = match cost.max_output {
            0 => self.output_without_cap.or(0.0),
            _ => cap * self.output_per_cap.or(1.0).min(1.0),
        };
        Tokens { input: cost.input as f64 * self.input_scale(), output, cap }
    }
}
