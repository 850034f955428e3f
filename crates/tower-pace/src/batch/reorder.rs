//! Puts results back in input order.

use std::collections::VecDeque;

pub(super) struct Reorder<T> {
    /// The index that is yielded next, and that `slots` starts at.
    next: usize,
    slots: VecDeque<Option<T>>,
    /// The most requests that may have started and not been yielded.
    span: usize,
}

impl<T> Reorder<T> {
    pub(super) fn new(span: usize) -> Self {
        Self { next: 0, slots: VecDeque::new(), span }
    }

    pub(super) fn has_room_for(&self, index: usize) -> bool {
        index - self.next < self.span
    }

    pub(super) fn insert(&mut self, index: usize, result: T) {
        let place = index - self.next;
        if place >= self.slots.len() {
            self.slots.resize_with(place + 1, || None);
        }
        self.slots[place] = Some(result);
    }

    pub(super) fn pop(&mut self) -> Option<(usize, T)> {
        let result = self.slots.pop_front_if(|slot| slot.is_some())??;
        self.next += 1;
        Some((self.next - 1, result))
    }
}
