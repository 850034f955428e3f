//! The retry loop that careful people write, and that most SDKs have.

use std::time::Duration;

use http::{StatusCode, header::RETRY_AFTER};
use http_body_util::BodyExt;
use tower::ServiceExt;
use tower_pace_sim::{Chat, Provider};

pub(super) const RETRIES: u32 = 5;

const FIRST_BACKOFF: Duration = Duration::from_millis(500);

/// Whether the request got its answer.
pub(super) async fn send(provider: &Provider, chat: Chat) -> bool {
    let mut asked = Duration::ZERO;
    for attempt in 0..=RETRIES {
        if let Some(retry) = attempt.checked_sub(1) {
            let backoff = (FIRST_BACKOFF * 2_u32.pow(retry)).mul_f64(fastrand::f64());
            tokio::time::sleep(std::mem::take(&mut asked) + backoff).await;
        }
        let Ok(response) = provider.clone().oneshot(chat.request()).await else { continue };
        let status = response.status();
        if status.is_client_error() && status != StatusCode::TOO_MANY_REQUESTS {
            return false;
        }
        let seconds = response.headers().get(RETRY_AFTER).and_then(|value| value.to_str().ok());
        asked = Duration::from_secs(seconds.and_then(|text| text.parse().ok()).unwrap_or(0));
        if response.into_body().collect().await.is_ok() && status.is_success() {
            return true;
        }
    }
    false
}
