//! Keeps the values of every label to a small set.

use std::{collections::HashSet, sync::Arc};

use metrics::{Label, SharedString};
use parking_lot::RwLock;

use crate::event::Cause;

const MOST_NAMES: usize = 100;
const LONGEST_NAME: usize = 100;

/// Stands for every name that has no label of its own.
const OTHER: &str = "other";

/// The models or the hosts that have a label of their own.
#[derive(Debug, Default)]
pub(super) struct Names(RwLock<HashSet<Arc<str>>>);

impl Names {
    /// The label of `name`, if it has one already.
    pub(super) fn known(&self, name: &str) -> SharedString {
        self.0.read().get(name).map_or(OTHER.into(), |name| Arc::clone(name).into())
    }

    /// The label of `name`, which gets one if there is room.
    pub(super) fn admit(&self, name: &str) -> SharedString {
        let is_wanted = |names: &HashSet<_>| names.len() < MOST_NAMES && !names.contains(name);
        let is_plain = name.len() <= LONGEST_NAME && name.bytes().all(|b| b.is_ascii_graphic());
        if is_plain && is_wanted(&self.0.read()) {
            let mut names = self.0.write();
            if is_wanted(&names) {
                names.insert(name.into());
            }
        }
        self.known(name)
    }
}

pub(super) fn label(key: &'static str, value: &'static str) -> Label {
    Label::from_static_parts(key, value)
}

/// The labels of one attempt.
pub(super) fn attempt(number: u32, cause: Cause) -> [Label; 3] {
    let status: SharedString = match cause.status {
        None => "none".into(),
        Some(http::StatusCode::OK) => "200".into(),
        Some(status) => status.as_str().to_owned().into(),
    };
    let number = match number {
        ..=1 => "1",
        2 => "2",
        3 => "3",
        4 => "4",
        5.. => "5+",
    };
    [
        Label::new("status", status),
        label("verdict", cause.signal.verdict.as_str()),
        label("attempt", number),
    ]
}
