//! Tells the fleet of this replica's pauses, and hears of theirs.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::state::Pauses;
use crate::{
    fleet::{BEAT, Book, LONGEST_WAIT, Link, Member},
    gate::Hold,
    time::seconds,
};

/// With no news for this long, a request waits for some. Two round trips are added, since the lease
/// that it needs as well may take that long, and the news must not go stale meanwhile.
const STALE: Duration = Duration::from_millis(300);

#[derive(Debug)]
pub(super) struct Shared {
    pub(super) link: Link,
    asked: Option<Instant>,
    heard: Option<Instant>,
    round_trip: Duration,
    /// The end of the latest pause that a server asked this replica for.
    own: Option<Instant>,
}

/// The seconds that are left of a pause.
#[derive(Deserialize, Serialize)]
pub(super) struct Message {
    pause: f64,
}

impl Shared {
    pub(super) fn new(link: Link) -> Self {
        Self { link, asked: None, heard: None, round_trip: Duration::ZERO, own: None }
    }

    pub(super) fn announce(&mut self, end: Instant, now: Instant) {
        self.own = Some(end);
        self.link.tell_by(now);
    }

    /// Whether we know well enough that no other replica has been paused.
    pub(super) fn check(&mut self, now: Instant) -> Result<(), Hold> {
        let age = self.heard.map_or(Duration::MAX, |at| now - at);
        if age > STALE + 2 * self.round_trip {
            return self.link.await_reply(now);
        }
        if age > BEAT {
            self.link.refresh(now);
        }
        Ok(())
    }
}

impl Member for Pauses {
    const BOOK: Book = Book::Pause;
    type Ask = Message;
    type Reply = Message;

    fn link(&mut self) -> Option<&mut Link> {
        self.shared.as_mut().map(|shared| &mut shared.link)
    }

    /// A pause that was heard of is not repeated, or each echo would add a round trip to it.
    fn ask(&mut self, now: Instant) -> Option<Message> {
        let shared = self.shared.as_mut()?;
        let own = shared.own;
        shared.asked = Some(now);
        Some(Message { pause: own.map_or(0.0, |end| (end - now).min(LONGEST_WAIT).as_secs_f64()) })
    }

    fn hear(&mut self, reply: Option<Message>, now: Instant) {
        let (Some(shared), Some(Message { pause })) = (&mut self.shared, reply) else { return };
        (shared.heard, shared.round_trip) = (Some(now), now - shared.asked.unwrap_or(now));
        // The same pause comes back a little longer, by the time that the messages took.
        let known = self.remaining(now).map_or(Duration::ZERO, |left| left + BEAT / 4);
        if seconds(pause) > known {
            self.lengthen(seconds(pause), now);
        }
    }
}
