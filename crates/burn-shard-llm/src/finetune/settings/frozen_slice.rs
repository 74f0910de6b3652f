use std::{fmt, ops::Range, str::FromStr};

use crate::Error;

/// Some indices of one dimension of a weight, written as `NAME:DIM:START..END`.
///
/// ```
/// # use burn_shard_llm::FrozenSlice;
/// let rows = FrozenSlice::new("lm_head.weight", 0, 0..100);
/// assert_eq!("lm_head.weight:0:0..100".parse::<FrozenSlice>()?, rows);
/// # Ok::<(), burn_shard_llm::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FrozenSlice {
    pub(crate) name: String,
    pub(crate) dim: usize,
    pub(crate) range: Range<usize>,
}

impl FrozenSlice {
    /// The name and the layout are Hugging Face's.
    pub fn new(name: impl Into<String>, dim: usize, range: Range<usize>) -> Self {
        Self {
            name: name.into(),
            dim,
            range,
        }
    }
}

impl FromStr for FrozenSlice {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let parse = || {
            let (rest, range) = text.rsplit_once(':')?;
            let (name, dim) = rest.rsplit_once(':')?;
            let (start, end) = range.split_once("..")?;
            Some(Self::new(
                name,
                dim.parse().ok()?,
                start.parse().ok()?..end.parse().ok()?,
            ))
        };
        parse().ok_or_else(|| Error::parse(text, "is not NAME:DIM:START..END"))
    }
}

impl fmt::Display for FrozenSlice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}:{:?}", self.name, self.dim, self.range)
    }
}
