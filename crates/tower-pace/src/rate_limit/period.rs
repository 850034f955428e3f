//! Providers choose round periods, so a round guess is usually exactly right.

/// The roundest number of seconds from `low` to `high`: a day before an hour, an hour before a
/// minute, and so on down to whole seconds.
pub(super) fn roundest(low: f64, high: f64) -> Option<f64> {
    const UNITS: [f64; 8] = [86_400.0, 3600.0, 600.0, 60.0, 30.0, 10.0, 5.0, 1.0];
    UNITS.iter().map(|unit| (low / unit).ceil().max(1.0) * unit).find(|period| *period <= high)
}

#[cfg(test)]
mod tests {
    use super::roundest;

    #[test]
    fn prefers_the_largest_unit() {
        assert_eq!(roundest(42.0, 75.0), Some(60.0));
        assert_eq!(roundest(4.2, 6.5), Some(5.0));
        assert_eq!(roundest(0.0, 1.5), Some(1.0));
        assert_eq!(roundest(7.1, 7.9), None);
    }
}
