//! Checks the whole input before anything is paid for, and knows which requests are still to do.

use std::io::Read;

use anyhow::{Context, bail, ensure};
use hashbrown::{HashTable, hash_table};
use twox_hash::XxHash3_128;

use super::{
    input::{Input, Line, Lines},
    job::Job,
    record::{Blame, Stored},
};
use crate::terminal::harmless;

/// Keeps about 40 bytes for each request, however long its id and its body are.
#[derive(Default)]
pub(super) struct Plan {
    entries: Vec<Entry>,
    /// Indexes into `entries`.
    by_id: HashTable<u32>,
    done: usize,
    changed: Problems,
}

pub(super) struct Entry {
    id: u128,
    pub(super) fingerprint: u64,
    line: u32,
    done: bool,
    /// How it failed, if the last run had it in its errors file.
    pub(super) failed: Option<Blame>,
}

fn hash(id: &str) -> u128 {
    XxHash3_128::oneshot(id.as_bytes())
}

impl Plan {
    pub(super) fn check(input: &Input) -> anyhow::Result<Self> {
        let (mut plan, mut problems) = (Self::default(), Problems::default());
        let mut lines = input.lines()?;
        while let Some(line) = lines.next().with_context(|| input.name.clone())? {
            if !line.is_blank()
                && let Err(problem) = plan.add(&line)
            {
                problems.add(line.number, problem);
            }
        }
        problems
            .report(|count| format!("{} has {count} to fix", input.name), "\nNothing was sent.")?;
        ensure!(!plan.entries.is_empty(), "{} has no requests", input.name);
        Ok(plan)
    }

    fn add(&mut self, line: &Line<'_>) -> anyhow::Result<()> {
        let job = Job::parse(line)?;
        job.check()?;
        let line = u32::try_from(line.number).context("the file has too many lines")?;
        let (id, entries) = (hash(&job.id), &mut self.entries);
        let id_at = |&index: &u32| entries[index as usize].id;
        match self.by_id.entry(id as u64, |at| id_at(at) == id, |at| id_at(at) as u64) {
            hash_table::Entry::Vacant(place) => place.insert(entries.len() as u32),
            hash_table::Entry::Occupied(first) => bail!(
                "duplicate custom_id \"{}\", first used on line {}",
                harmless(&job.id),
                entries[*first.get() as usize].line
            ),
        };
        entries.push(Entry { id, fingerprint: job.fingerprint(), line, done: false, failed: None });
        Ok(())
    }

    /// Takes note of an answer from an earlier run. One to a request not in this input is left be.
    pub(super) fn mark_done(&mut self, answer: &Stored<'_>) {
        let Some(entry) = self.find(&answer.id).map(|at| &mut self.entries[at]) else { return };
        if entry.fingerprint != answer.fingerprint {
            let problem =
                format!("\"{}\" is not the request that was answered", harmless(&answer.id));
            self.changed.add(entry.line.into(), problem);
        } else if !std::mem::replace(&mut entry.done, true) {
            self.done += 1;
        }
    }

    /// Takes note of a failure from an earlier run.
    pub(super) fn mark_failed(&mut self, failure: &Stored<'_>) {
        if let Some(entry) = self.find(&failure.id).map(|at| &mut self.entries[at]) {
            entry.failed = failure.failed.filter(|_| entry.fingerprint == failure.fingerprint);
        }
    }

    fn find(&self, id: &str) -> Option<usize> {
        let id = hash(id);
        self.by_id.find(id as u64, |&at| self.entries[at as usize].id == id).map(|&at| at as usize)
    }

    /// Fails if any answer was to a request that has changed since.
    pub(super) fn refuse_stale_answers(&self, input: &Input) -> anyhow::Result<()> {
        self.changed.report(
            |count| format!("{} has {count} that changed since an earlier run", input.name),
            "\nNothing was sent. To ask again, remove those answers from the output, or use new \
             ids or another --output.",
        )
    }

    pub(super) fn total(&self) -> u64 {
        self.entries.len() as u64
    }

    pub(super) fn done(&self) -> u64 {
        self.done as u64
    }

    /// Reads the input again, and hands each request that is still to do to `prepare`, with its
    /// entry. A line that is no longer the one that was checked gives an error.
    pub(super) fn remaining<'a, T>(
        &'a self,
        input: &'a Input,
        mut prepare: impl FnMut(Job<'_>, &Entry) -> anyhow::Result<T> + 'a,
    ) -> anyhow::Result<impl Iterator<Item = anyhow::Result<T>> + 'a> {
        let mut lines = input.lines()?;
        Ok(self.entries.iter().filter(|entry| !entry.done).map(move |entry| {
            let job = entry.read_from(&mut lines).with_context(|| input.name.clone())?;
            prepare(job, entry)
        }))
    }
}

impl Entry {
    fn read_from<'a>(&self, lines: &'a mut Lines<impl Read>) -> anyhow::Result<Job<'a>> {
        lines
            .skip_to(self.line.into())?
            .and_then(|line| Job::parse(&line).ok())
            .filter(|job| hash(&job.id) == self.id && job.fingerprint() == self.fingerprint)
            .with_context(|| format!("line {} changed after it was checked", self.line))
    }
}

/// The first few problems in a file, and the number of all.
#[derive(Default)]
struct Problems {
    shown: String,
    count: usize,
}

impl Problems {
    const SHOWN: usize = 10;

    fn add(&mut self, line: u64, problem: impl std::fmt::Display) {
        self.count += 1;
        if self.count <= Self::SHOWN {
            self.shown += &format!("\n  line {line}: {problem}");
        }
    }

    fn report(&self, heading: impl Fn(&str) -> String, advice: &str) -> anyhow::Result<()> {
        let (count, more) = match self.count {
            0 => return Ok(()),
            1 => ("a line".into(), String::new()),
            count @ 2..=Self::SHOWN => (format!("{count} lines"), String::new()),
            count => (format!("{count} lines"), format!("\n  and {} more", count - Self::SHOWN)),
        };
        bail!("{}:{}{more}{advice}", heading(&count), self.shown)
    }
}
