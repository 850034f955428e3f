//! Keeps a learned rate from being announced at every small change.

#[derive(Debug, Default)]
pub(super) struct News {
    announced: f64,
}

impl News {
    /// The rate, if it is more than 2% from the one that was last announced.
    #[inline]
    pub(super) fn of(&mut self, rate: f64) -> Option<f64> {
        let is_news = (rate - self.announced).abs() > self.announced * 0.02;
        is_news.then(|| {
            self.announced = rate;
            rate
        })
    }
}
