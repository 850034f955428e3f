//! A bounded map that forgets only what is idle.

use std::{
    collections::{HashMap, VecDeque},
    hash::Hash,
    sync::Arc,
};

use crate::Idle;

/// How many keys one newcomer looks at, so that a flood of keys costs constant time each.
const EVICTION_CANDIDATES: usize = 64;

#[derive(Debug)]
pub(super) struct Table<K, L> {
    /// A request holds its key's `Arc` until it has a response.
    entries: HashMap<K, Arc<L>>,
    /// The keys, in the order in which they are considered for eviction.
    rotation: VecDeque<K>,
    pub(super) capacity: usize,
}

impl<K, L> Table<K, L> {
    pub(super) fn new(capacity: usize) -> Self {
        Self { entries: HashMap::new(), rotation: VecDeque::new(), capacity }
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (&K, &Arc<L>)> {
        self.entries.iter()
    }
}

impl<K: Clone + Eq + Hash, L: Idle> Table<K, L> {
    /// The entry for `key`, made if need be. `None` if there is no room.
    pub(super) fn get_or_make(&mut self, key: K, make: impl FnOnce(&K) -> L) -> Option<Arc<L>> {
        if let Some(entry) = self.entries.get(&key) {
            return Some(Arc::clone(entry));
        }
        if self.entries.len() >= self.capacity && !self.evict() {
            return None;
        }
        let entry = Arc::new(make(&key));
        self.rotation.push_back(key.clone());
        self.entries.insert(key, Arc::clone(&entry));
        Some(entry)
    }

    fn evict(&mut self) -> bool {
        for _ in 0..EVICTION_CANDIDATES.min(self.rotation.len()) {
            let is_idle = |entry: &Arc<L>| Arc::strong_count(entry) == 1 && entry.is_idle();
            let entries = &mut self.entries;
            if let Some(key) =
                self.rotation.pop_front_if(|key| entries.get(key).is_none_or(is_idle))
            {
                entries.remove(&key);
                return true;
            }
            self.rotation.rotate_left(1);
        }
        false
    }
}
