//! What a provider limits, and how it counts tokens.

use std::time::Duration;

use crate::{FOREVER, Job, share};

/// What a limit counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resource {
    /// One for each request.
    Requests,
    /// Input and output together, as [`Charging`] says.
    Tokens,
    /// The prompt.
    InputTokens,
    /// The output, as [`Charging`] says.
    OutputTokens,
}

/// How tokens are charged.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Charging {
    /// The larger of the prompt and `max_tokens`, with no refund (OpenAI).
    #[default]
    Larger,
    /// The prompt plus `max_tokens`, with no refund (Azure).
    Sum,
    /// The prompt plus `max_tokens`; what is unused comes back when the answer ends (Bedrock).
    Refunded,
    /// The prompt at admission and the output as it is generated, which can leave a debt (Anthropic).
    AsGenerated,
    /// The prompt plus the real output, at admission.
    Actual,
}

impl Charging {
    /// What `job` pays to be admitted.
    pub(crate) fn price(self, resource: Resource, job: &Job) -> f64 {
        let prompt = job.prompt_tokens as f64;
        let output = match self {
            Self::Larger | Self::Sum | Self::Refunded => job.reserved_tokens() as f64,
            Self::AsGenerated => 0.0,
            Self::Actual => job.output_tokens as f64,
        };
        match resource {
            Resource::Requests => 1.0,
            Resource::InputTokens => prompt,
            Resource::OutputTokens => output,
            Resource::Tokens if self == Self::Larger => prompt.max(output),
            Resource::Tokens => prompt + output,
        }
    }

    /// What must be left for `job` to be admitted: output that is paid for later still needs a limit out of debt.
    pub(crate) fn need(self, resource: Resource, job: &Job) -> f64 {
        self.price(resource, job)
            .max(job.output_tokens.min(1) as f64 * f64::from(resource.counts_output()))
    }
}

impl Resource {
    pub(crate) fn counts_output(self) -> bool {
        matches!(self, Self::Tokens | Self::OutputTokens)
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Kind {
    Bucket,
    Fixed { phase: Duration },
    Sliding,
}

/// So much of a [`Resource`] in each period. It is a bucket that refills continuously, unless it is made a window.
///
/// ```
/// use std::time::Duration;
/// use tower_pace_sim::Limit;
///
/// let minute = Duration::from_secs(60);
/// let shared = Limit::tokens(150_000, minute).starting_at(8_000).neighbour(0.5);
/// let unannounced = Limit::requests(50, Duration::from_secs(1)).sliding_window().hidden();
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Limit {
    pub(crate) resource: Resource,
    pub(crate) kind: Kind,
    pub(crate) size: u64,
    pub(crate) period: Duration,
    pub(crate) start: Option<u64>,
    pub(crate) hidden: bool,
    pub(crate) charges_refusals: bool,
    pub(crate) neighbour: f64,
    /// New sizes, the earliest last.
    pub(crate) changes: Vec<(Duration, u64)>,
}

impl Limit {
    /// A full bucket of `size` that refills in `period` (at least 1 ms).
    pub fn new(resource: Resource, size: u64, period: Duration) -> Self {
        Self {
            resource,
            kind: Kind::Bucket,
            size,
            period: period.clamp(Duration::from_millis(1), FOREVER),
            start: None,
            hidden: false,
            charges_refusals: false,
            neighbour: 0.0,
            changes: Vec::new(),
        }
    }

    /// A limit on [`Resource::Requests`].
    pub fn requests(size: u64, period: Duration) -> Self {
        Self::new(Resource::Requests, size, period)
    }

    /// A limit on [`Resource::Tokens`].
    pub fn tokens(size: u64, period: Duration) -> Self {
        Self::new(Resource::Tokens, size, period)
    }

    /// A limit on [`Resource::InputTokens`].
    pub fn input_tokens(size: u64, period: Duration) -> Self {
        Self::new(Resource::InputTokens, size, period)
    }

    /// A limit on [`Resource::OutputTokens`].
    pub fn output_tokens(size: u64, period: Duration) -> Self {
        Self::new(Resource::OutputTokens, size, period)
    }

    /// The whole quota comes back at the end of each period.
    pub fn fixed_window(self) -> Self {
        self.fixed_window_aged(Duration::ZERO)
    }

    /// A fixed window that is already `phase` old when the provider starts.
    pub fn fixed_window_aged(self, phase: Duration) -> Self {
        Self { kind: Kind::Fixed { phase: phase.min(FOREVER) }, ..self }
    }

    /// What is spent comes back one period later.
    pub fn sliding_window(self) -> Self {
        Self { kind: Kind::Sliding, ..self }
    }

    /// Only `level` is left when the provider starts.
    pub fn starting_at(self, level: u64) -> Self {
        Self { start: Some(level), ..self }
    }

    /// Enforced, but shown in no quota header.
    pub fn hidden(self) -> Self {
        Self { hidden: true, ..self }
    }

    /// Throttled attempts are charged too, down to a debt of one second's quota or one unit, whichever is more.
    pub fn charging_refusals(self) -> Self {
        Self { charges_refusals: true, ..self }
    }

    /// Someone else uses this share, from 0 to 1, of a bucket's refill or of every window.
    pub fn neighbour(self, used: f64) -> Self {
        Self { neighbour: share(used), ..self }
    }

    /// From `time` after the start, the limit is `size` in each period.
    pub fn changing_at(mut self, time: Duration, size: u64) -> Self {
        let place = self.changes.partition_point(|&(other, _)| other > time);
        self.changes.insert(place, (time, size));
        self
    }
}
