use std::{fmt, str::FromStr};

use crate::Error;

/// A factor on the learning rate of the weights whose names match, written as `REGEX=FACTOR`.
///
/// ```
/// # use burn_shard_llm::LrScale;
/// assert_eq!("embed_tokens=0.1".parse::<LrScale>()?, LrScale::new("embed_tokens", 0.1));
/// # Ok::<(), burn_shard_llm::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
pub struct LrScale {
    pub(crate) pattern: String,
    pub(crate) factor: f64,
}

impl LrScale {
    /// The pattern is looked for in every name of a weight, as Hugging Face spells them.
    pub fn new(pattern: impl Into<String>, factor: f64) -> Self {
        Self {
            pattern: pattern.into(),
            factor,
        }
    }
}

impl FromStr for LrScale {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let parse = || {
            let (pattern, factor) = text.rsplit_once('=')?;
            let pattern = Some(pattern.trim()).filter(|pattern| !pattern.is_empty())?;
            Some(Self::new(pattern, factor.trim().parse().ok()?))
        };
        parse().ok_or_else(|| Error::parse(text, "is not REGEX=FACTOR"))
    }
}

impl fmt::Display for LrScale {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}={}", self.pattern, self.factor)
    }
}
