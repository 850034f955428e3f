//! What the error codes and messages of providers mean.

/// What an error says beyond its status. Where it says several things, the first listed wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Meaning {
    /// The request is larger than a whole limit.
    NeverFits,
    /// Credit or a daily allowance is spent.
    Spent,
    BadKey,
    /// The model is still loading.
    Starting,
    /// GitHub's secondary limit, which asks for a minute's wait unless it says otherwise.
    SecondaryLimit,
    Throttle,
    /// The server had no capacity, and did not start on the request.
    Overload,
    ServerFault,
    BadRequest,
}

pub(super) fn of_code(code: &str) -> Option<Meaning> {
    Some(match code {
        "insufficient_quota"
        | "credit_balance_exhausted"
        | "billing_not_active"
        | "billing_hard_limit_reached"
        | "billing_error"
        | "organization_spend_limit_exceeded"
        | "project_spend_limit_exceeded"
        | "api_key_spend_limit_exceeded"
        | "organization_usage_limit_exceeded"
        | "enforced_spend_limit_reached"
        | "contract_spend_limit_reached"
        | "ServiceQuotaExceededException" => Meaning::Spent,
        "invalid_api_key"
        | "authentication_error"
        | "API_KEY_INVALID"
        | "UNAUTHENTICATED"
        | "UnrecognizedClientException"
        | "ExpiredTokenException" => Meaning::BadKey,
        "ModelNotReadyException" => Meaning::Starting,
        "rate_limit_exceeded"
        | "rate_limit_error"
        | "rate_limited"
        | "slow_down"
        | "too_many_requests"
        | "RESOURCE_EXHAUSTED"
        | "RATE_LIMITED"
        | "THROTTLED"
        | "ThrottlingException" => Meaning::Throttle,
        "overloaded_error" | "server_is_overloaded" => Meaning::Overload,
        "server_error"
        | "api_error"
        | "timeout_error"
        | "service_unavailable_error"
        | "internal_server_error"
        | "INTERNAL"
        | "UNAVAILABLE" => Meaning::ServerFault,
        "invalid_request_error"
        | "context_length_exceeded"
        | "invalid_prompt"
        | "content_filter"
        | "not_found_error"
        | "permission_error"
        | "request_too_large"
        | "INVALID_ARGUMENT" => Meaning::BadRequest,
        _ => return None,
    })
}

/// The few errors that only their wording tells apart from others with the same code.
pub(super) fn of_message(message: &str) -> Option<Meaning> {
    if message.starts_with("Request too large") {
        Some(Meaning::NeverFits)
    } else if message.starts_with("You have reached your specified")
        || message.starts_with("Your credit balance")
    {
        Some(Meaning::Spent)
    } else if message.contains("secondary rate limit") {
        Some(Meaning::SecondaryLimit)
    } else {
        None
    }
}

/// Google names the quota that was hit, and a daily one will not be back soon.
pub(super) fn of_quota_id(id: &str) -> Option<Meaning> {
    (id.contains("PerDay") || id.contains("Daily")).then_some(Meaning::Spent)
}
