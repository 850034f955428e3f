//! The error for a setting that cannot work.

/// A setting that was refused when a layer was built.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("invalid setting: {0}")]
pub struct InvalidSetting(&'static str);

impl InvalidSetting {
    /// `rule` says what the setting must be.
    pub(crate) const fn new(rule: &'static str) -> Self {
        Self(rule)
    }
}

/// Refuses a setting unless it is `valid`. `rule` says what it must be.
pub(crate) fn require(valid: bool, rule: &'static str) -> Result<(), InvalidSetting> {
    if valid { Ok(()) } else { Err(InvalidSetting(rule)) }
}

/// Unwraps a setting in the shorthand constructors, which are meant for literals.
#[track_caller]
pub(crate) fn literal<T>(setting: Result<T, InvalidSetting>) -> T {
    match setting {
        Ok(value) => value,
        Err(invalid) => panic!("{invalid}"),
    }
}
