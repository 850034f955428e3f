//! Extensions through which callers and layers tell other layers about a request.

use std::{fmt, sync::Arc};

/// Request extension: the tokens that a request is expected to take.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cost {
    /// Tokens in the prompt.
    pub input: u64,
    /// The most tokens that the answer may have, or zero if the request sets no cap.
    pub max_output: u64,
}

impl Cost {
    /// A cost with no output part, as for an embedding or an API that charges points.
    pub const fn tokens(input: u64) -> Self {
        Self { input, max_output: 0 }
    }
}

/// The tokens that a request really took, as the provider reports them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    /// Tokens in the prompt, cached ones included.
    pub input: u64,
    /// The part of `input` that was read from the provider's cache.
    pub cached_input: u64,
    /// Tokens in the answer, reasoning included.
    pub output: u64,
}

/// Response extension: settles the request's [`Cost`] with the limiter that admitted it.
///
/// Only the first report counts. Without one, the estimate stands.
#[derive(Clone)]
pub struct Settlement(Arc<dyn Fn(Usage) + Send + Sync>);

impl Settlement {
    /// A settlement that hands the usage to `settle`.
    pub fn new(settle: impl Fn(Usage) + Send + Sync + 'static) -> Self {
        Self(Arc::new(settle))
    }

    /// Reports what the request really took.
    pub fn settle(&self, usage: Usage) {
        (self.0)(usage);
    }
}

impl fmt::Debug for Settlement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Settlement").finish_non_exhaustive()
    }
}

/// Request extension: the model that a request names. Providers keep separate limits for each.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Model(pub Arc<str>);
