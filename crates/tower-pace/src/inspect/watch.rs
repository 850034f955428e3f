//! How much of each kind of body must be read before its outcome is known.

use crate::{
    body::Enough,
    signal::{
        outline::Outline,
        payload::{self, Events},
    },
};

/// Looks at each byte once, however the body is split.
#[derive(Debug)]
pub(super) struct Watch {
    goal: Goal,
    seen: usize,
}

#[derive(Debug)]
pub(super) enum Goal {
    /// The end of the body.
    End,
    /// A stream's first event.
    FirstEvent(Events),
    /// The first bytes of JSON, which show whether it can be an error. If it can, all of it.
    /// With `collect`, all of any object too.
    Opening { collect: bool },
    /// The end of the first JSON object. More may follow, for ever, as in a Kubernetes watch.
    ObjectEnd(Outline),
}

impl From<Goal> for Watch {
    fn from(goal: Goal) -> Self {
        Self { goal, seen: 0 }
    }
}

impl Enough for Watch {
    fn is_enough(&mut self, prefix: &[u8]) -> bool {
        let mut fresh = prefix.get(self.seen..).unwrap_or_default();
        self.seen = prefix.len();
        match &mut self.goal {
            Goal::End => false,
            Goal::FirstEvent(events) => events.next(&mut fresh).is_some(),
            Goal::Opening { collect } => {
                // Some servers send blank lines while the request waits its turn.
                let opening = fresh.trim_ascii_start();
                self.seen -= opening.len();
                match payload::may_be_error(opening) {
                    None => false,
                    // An array of unknown length may be a stream, as Gemini's is.
                    Some(false) if !(*collect && opening.starts_with(b"{")) => true,
                    Some(_) if opening.starts_with(b"[") => {
                        self.goal = Goal::End;
                        false
                    }
                    Some(_) => {
                        self.goal = Goal::ObjectEnd(Outline::default());
                        self.is_enough(prefix)
                    }
                }
            }
            Goal::ObjectEnd(outline) => {
                while let Some(at) = outline.next_boundary(fresh) {
                    if fresh[at] == b'}' {
                        return true;
                    }
                    fresh = &fresh[at + 1..];
                }
                false
            }
        }
    }
}
