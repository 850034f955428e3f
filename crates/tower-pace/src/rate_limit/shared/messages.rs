//! What a limiter and the ledger tell each other. Times are in seconds.

use std::num::NonZeroU64;

use serde::{Deserialize, Serialize};

use super::belief::Record;

#[derive(Debug, Serialize)]
pub(in crate::rate_limit) struct Ask {
    pub(super) limits: Vec<Limit>,
    /// Whether the declared limits cover the whole account, and not only this model.
    pub(super) covers_account: bool,
    pub(super) refunds: Vec<Refund>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) want: Option<Want>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) refusal: Option<Refusal>,
    /// The count of the fleet's refusals from which the learned limit was worked out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) refusals: Option<u64>,
    /// The requests a second that quota headers allow.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) reported: Option<f64>,
    /// How long ago we last sent. A meter that has been lost has refilled for no longer than that.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) quiet: Option<f64>,
    /// Whether we have been sending without the ledger, so that its meters show too much.
    pub(super) was_alone: bool,
}

/// A bucket, and perhaps a sliding window as well.
#[derive(Clone, Debug, Serialize)]
pub(super) struct Limit {
    pub(super) name: String,
    pub(super) is_tokens: bool,
    pub(super) is_learned: bool,
    pub(super) rate: f64,
    pub(super) burst: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) window: Option<f64>,
    /// The most in one window.
    pub(super) count: f64,
}

/// A lease that is asked for.
#[derive(Clone, Copy, Debug, Serialize)]
pub(super) struct Want {
    pub(super) requests: u32,
    pub(super) tokens: f64,
    /// How long the head of our queue has waited. The longest wait is served first.
    pub(super) waited: f64,
    /// How long the lease may be used.
    pub(super) term: f64,
    /// If it is denied, we ask again within `look`, or lose our turn after a further `grace`.
    pub(super) look: f64,
    pub(super) grace: f64,
}

/// Names a lease in the ledger.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub(in crate::rate_limit) struct Stamp(NonZeroU64);

/// What goes back to the meters from one lease.
#[derive(Clone, Copy, Debug, Serialize)]
pub(super) struct Refund {
    pub(super) stamp: Stamp,
    pub(super) requests: u32,
    /// Negative if more were used than leased.
    pub(super) tokens: f64,
    /// Requests that the server never admitted, whether they were sent or not.
    pub(super) unadmitted: u32,
    pub(super) was_paced: bool,
}

/// A refusal that no reported limit explains.
#[derive(Clone, Copy, Debug, Serialize)]
pub(super) struct Refusal {
    pub(super) stamp: Stamp,
    pub(super) wait: f64,
}

#[derive(Debug, Deserialize)]
pub(in crate::rate_limit) struct Reply {
    /// The lease, if it was granted, and whether the learned limit was what held it back.
    pub(super) stamp: Option<Stamp>,
    #[serde(default)]
    pub(super) was_paced: bool,
    pub(super) denial: Option<Denial>,
    pub(super) model: Tally,
    pub(super) account: Tally,
    pub(super) refusals: u64,
    #[serde(flatten)]
    pub(super) record: Record,
    pub(super) reported: Option<f64>,
}

#[derive(Debug, Deserialize)]
pub(super) struct Denial {
    pub(super) wait: f64,
    /// The place among the limits of the one that holds it longest.
    pub(super) limit: usize,
}

#[derive(Clone, Copy, Debug, Deserialize)]
pub(super) struct Tally {
    pub(super) members: f64,
    /// Requests that were leased and not given back.
    pub(super) admitted: f64,
}
