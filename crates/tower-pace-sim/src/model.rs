//! Who is admitted. Nothing here sleeps, locks or reads a clock.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};
use std::ops::Range;
use std::time::Duration;

use crate::builder::Config;
use crate::meter::Meter;
use crate::{Charging, FOREVER, Outage, Resource};

/// Output that is charged as it is generated is charged in this many even steps.
const INSTALMENTS: u32 = 8;

/// A request as the provider weighs it. [`Provider::job`](crate::Provider::job) makes one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Job {
    /// The size of the prompt.
    pub prompt_tokens: u64,
    /// The cap on the output, or 0 if the request sets none.
    pub max_tokens: u64,
    /// The size of the answer.
    pub output_tokens: u64,
    /// From admission to the end of the answer.
    pub latency: Duration,
}

impl Job {
    pub(crate) fn reserved_tokens(&self) -> u64 {
        self.max_tokens.max(self.output_tokens)
    }
}

/// The state of one limit, as headers report it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Quota {
    /// What is counted.
    pub resource: Resource,
    /// How much is allowed in each period.
    pub size: u64,
    /// The length of the period.
    pub period: Duration,
    /// How much is left.
    pub remaining: u64,
    /// How long until all of it is back.
    pub reset: Duration,
}

/// Why a job was not admitted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// A scheduled outage.
    Down(Outage),
    /// Every slot is taken.
    Full,
    /// A limit has too little left.
    Throttled {
        /// What is short for longest.
        resource: Resource,
        /// How long until the job fits, if nobody else spends.
        wait: Duration,
    },
    /// The job is larger than a whole limit.
    TooLarge {
        /// What it needs too much of.
        resource: Resource,
        /// The most that it could have.
        limit: u64,
        /// What it needs.
        requested: u64,
    },
}

/// Names an admitted job, for [`Model::abandon`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ticket(u64);

#[derive(Clone, Copy, Debug)]
struct Run {
    job: Job,
    admitted: Duration,
    steps_done: u32,
}

/// The limits, slots and scheduled outages of a provider, with time as an argument.
///
/// Times count from the provider's start; one that runs backwards is read as the latest seen. An admitted job gives up
/// its slot by itself once its latency has passed. [`Builder::model`](crate::Builder::model) makes one.
#[derive(Clone, Debug)]
pub struct Model {
    meters: Vec<Meter>,
    charging: Charging,
    slots: usize,
    outages: Vec<(Range<Duration>, Outage)>,
    now: Duration,
    running: HashMap<u64, Run>,
    /// The next step of each run. Those of abandoned runs are skipped when they fall due.
    steps: BinaryHeap<Reverse<(Duration, u64)>>,
    admitted: u64,
}

impl Model {
    pub(crate) fn new(config: &Config) -> Self {
        Self {
            meters: config.limits.iter().cloned().map(Meter::new).collect(),
            charging: config.charging,
            slots: config.slots,
            outages: config.outages.clone(),
            now: Duration::ZERO,
            running: HashMap::new(),
            steps: BinaryHeap::new(),
            admitted: 0,
        }
    }

    /// Charges `job` and gives it a slot, or says why not.
    pub fn admit(&mut self, now: Duration, job: &Job) -> Result<Ticket, Refusal> {
        self.advance(now);
        match self.obstacle(job) {
            None => Ok(self.start(job)),
            Some(refusal @ Refusal::Throttled { .. }) => {
                for meter in &mut self.meters {
                    meter.charge_refusal(self.charging.price(meter.limit.resource, job));
                }
                // The stated wait includes what this refusal cost.
                Err(self.obstacle(job).unwrap_or(refusal))
            }
            Some(refusal) => Err(refusal),
        }
    }

    /// The caller went away: frees the slot and stops the output. Does nothing if the job has ended.
    pub fn abandon(&mut self, now: Duration, ticket: Ticket) {
        self.advance(now);
        self.end(ticket.0);
    }

    /// The limits that are not hidden.
    pub fn quotas(&mut self, now: Duration) -> impl Iterator<Item = Quota> {
        self.advance(now);
        self.meters.iter().filter(|meter| !meter.limit.hidden).map(Meter::quota)
    }

    /// How many slots are taken.
    pub fn in_flight(&mut self, now: Duration) -> usize {
        self.advance(now);
        self.running.len()
    }

    /// Admits `job` at the first moment from `now` when it would not be refused, if that moment ever comes.
    pub(crate) fn admit_when_possible(&mut self, mut now: Duration, job: &Job) -> Option<Duration> {
        while now < FOREVER {
            self.advance(now);
            let clears = match self.obstacle(job) {
                None => {
                    self.start(job);
                    return Some(self.now);
                }
                Some(Refusal::TooLarge { .. }) => return None,
                Some(Refusal::Full) => None,
                Some(Refusal::Down(_)) => self.outage().map(|(during, _)| during.end),
                Some(Refusal::Throttled { .. }) => {
                    self.needs(job).map(|(meter, need)| self.now + meter.true_wait(need)).max()
                }
            };
            // A slot, a refund or a new size may come sooner.
            let next_step = self.steps.peek().map(|&Reverse((time, _))| time);
            now = self
                .meters
                .iter()
                .filter_map(Meter::next_change)
                .chain(next_step)
                .chain(clears)
                .min()?;
        }
        None
    }

    fn needs(&self, job: &Job) -> impl Iterator<Item = (&Meter, f64)> {
        self.meters.iter().map(move |meter| (meter, self.charging.need(meter.limit.resource, job)))
    }

    pub(crate) fn outage_at(&mut self, now: Duration) -> Option<Outage> {
        self.advance(now);
        self.outage().map(|&(_, outage)| outage)
    }

    fn outage(&self) -> Option<&(Range<Duration>, Outage)> {
        self.outages.iter().find(|(during, _)| during.contains(&self.now))
    }

    fn obstacle(&self, job: &Job) -> Option<Refusal> {
        if let Some(&(_, outage)) = self.outage() {
            return Some(Refusal::Down(outage));
        }
        if let Some((meter, need)) = self.needs(job).find(|(meter, need)| *need > meter.capacity())
        {
            let (resource, limit) = (meter.limit.resource, meter.capacity() as u64);
            return Some(Refusal::TooLarge { resource, limit, requested: need as u64 });
        }
        if self.running.len() >= self.slots {
            return Some(Refusal::Full);
        }
        let waits =
            self.needs(job).map(|(meter, need)| (meter.limit.resource, meter.stated_wait(need)));
        let (resource, wait) = waits.max_by_key(|&(_, wait)| wait)?;
        (!wait.is_zero()).then_some(Refusal::Throttled { resource, wait })
    }

    fn start(&mut self, job: &Job) -> Ticket {
        for meter in &mut self.meters {
            meter.charge(self.charging.price(meter.limit.resource, job));
        }
        self.admitted += 1;
        self.schedule(self.admitted, Run { job: *job, admitted: self.now, steps_done: 0 });
        Ticket(self.admitted)
    }

    fn steps_per_run(&self) -> u32 {
        if self.charging == Charging::AsGenerated { INSTALMENTS } else { 1 }
    }

    fn schedule(&mut self, id: u64, run: Run) {
        let due = run.admitted
            + run.job.latency.min(FOREVER) * (run.steps_done + 1) / self.steps_per_run();
        self.steps.push(Reverse((due, id)));
        self.running.insert(id, run);
    }

    fn advance(&mut self, now: Duration) {
        let now = now.clamp(self.now, FOREVER);
        while let Some(&Reverse((due, id))) =
            self.steps.peek().filter(|Reverse((due, _))| *due <= now)
        {
            self.steps.pop();
            self.advance_meters(due);
            self.step(id);
        }
        self.advance_meters(now);
    }

    fn advance_meters(&mut self, now: Duration) {
        if now > self.now || now.is_zero() {
            self.now = now;
            self.meters.iter_mut().for_each(|meter| meter.advance(now));
        }
    }

    fn output_meters(&mut self) -> impl Iterator<Item = &mut Meter> {
        self.meters.iter_mut().filter(|meter| meter.limit.resource.counts_output())
    }

    fn step(&mut self, id: u64) {
        let Some(&run) = self.running.get(&id) else { return };
        if self.charging == Charging::AsGenerated {
            let instalment = run.job.output_tokens as f64 / f64::from(INSTALMENTS);
            self.output_meters().for_each(|meter| meter.charge(instalment));
        }
        match run.steps_done + 1 {
            steps_done if steps_done < self.steps_per_run() => {
                self.schedule(id, Run { steps_done, ..run })
            }
            _ => self.end(id),
        }
    }

    fn end(&mut self, id: u64) {
        if let Some(run) = self.running.remove(&id)
            && self.charging == Charging::Refunded
        {
            let unused = (run.job.reserved_tokens() - run.job.output_tokens) as f64;
            self.output_meters().for_each(|meter| meter.refund(run.admitted, unused));
        }
    }
}
