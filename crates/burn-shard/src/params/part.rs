use std::ops::{Bound, Range, RangeBounds};

use burn::tensor::{DType, TensorData};
use burn_shard_backend::weight_placement;

use super::{Entry, Params};
use crate::{
    Error, Partition, Placement,
    tensor::{AnyTensor, Packed, site},
};

/// A parameter by its name, or some of it. A name alone converts into the whole.
///
/// ```
/// # use burn_shard::Part;
/// let rows = Part::of("embedding.weight").slice(0, ..100);
/// let block = Part::of("hidden.weight").slice(0, 2..5).slice(1, 8..);
/// let second_members = Part::of("hidden.weight").shard(1);
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Part {
    name: String,
    slices: Vec<(usize, Bound<usize>, Bound<usize>)>,
    member: Option<usize>,
}

impl Part {
    /// All of the parameter that has this path. Any name of a tied weight means the same.
    pub fn of(name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            slices: Vec::new(),
            member: None,
        }
    }

    /// Keeps these indices of a dimension. They count in the whole tensor, wherever it is stored.
    #[must_use]
    pub fn slice(mut self, dim: usize, range: impl RangeBounds<usize>) -> Self {
        let start = range.start_bound().cloned();
        self.slices.push((dim, start, range.end_bound().cloned()));
        self
    }

    /// Keeps what one member holds. That may be nothing, and of a replicated tensor it is all. A
    /// plain device counts as member 0.
    #[must_use]
    pub fn shard(mut self, member: usize) -> Self {
        self.member = Some(member);
        self
    }
}

impl<T: AsRef<str> + ?Sized> From<&T> for Part {
    fn from(name: &T) -> Self {
        Self::of(name.as_ref())
    }
}

impl From<String> for Part {
    fn from(name: String) -> Self {
        Self::of(name)
    }
}

/// The indices that a part takes of a tensor.
pub(crate) struct Located {
    name: String,
    whole: Vec<usize>,
    pub ranges: Vec<Range<usize>>,
}

impl Params {
    pub fn index_of(&self, part: &Part) -> Result<usize, Error> {
        self.find(&part.name)
    }

    pub fn entry_mut(&mut self, part: &Part) -> Result<&mut Entry, Error> {
        let index = self.index_of(part)?;
        Ok(&mut self.entries[index])
    }
}

impl Part {
    /// Locates the part in the parameter itself.
    pub(crate) fn in_value(&self, entry: &Entry) -> Result<Located, Error> {
        let placement = self.placement_of(entry)?;
        let slices = placement.as_ref().and_then(Placement::partition);
        self.locate(entry, &entry.shape, slices)
    }

    /// Locates the part in a gradient or in optimizer state, which are sliced even if the weight is not.
    pub(crate) fn in_state(&self, entry: &Entry, shape: &[usize]) -> Result<Located, Error> {
        let placement = match self.placement_of(entry)? {
            Some(placement) if placement.partition().is_some() && shape == entry.shape => placement,
            _ => weight_placement(shape, site::members(&entry.device())),
        };
        self.locate(entry, shape, placement.partition())
    }

    /// Returns the weight's placement only if the part names a member, since the query waits for the device.
    fn placement_of(&self, entry: &Entry) -> Result<Option<Placement>, Error> {
        match self.member {
            Some(_) if entry.packed().is_some_and(Packed::is_nf4) => Err(entry
                .error("it is held in NF4, whose blocks are no slice of it: use `Part::slice`")),
            Some(_) => entry.value().placement(),
            None => Ok(None),
        }
    }

    fn locate(
        &self,
        entry: &Entry,
        shape: &[usize],
        slices: Option<&Partition>,
    ) -> Result<Located, Error> {
        let fail = |problem: String| Err(Error::param(&self.name, problem));
        let mut ranges: Vec<_> = shape.iter().map(|len| 0..*len).collect();
        let mut narrow = |dim: usize, to: Range<usize>| {
            let start = ranges[dim].start.max(to.start);
            ranges[dim] = start..ranges[dim].end.min(to.end).max(start);
            !ranges[dim].is_empty()
        };
        for &(dim, start, end) in &self.slices {
            let Some(&len) = shape.get(dim) else {
                return fail(format!(
                    "its shape is {shape:?}, which has no dimension {dim}"
                ));
            };
            let start = match start {
                Bound::Included(start) => start,
                Bound::Excluded(start) => start.saturating_add(1),
                Bound::Unbounded => 0,
            };
            let end = match end {
                Bound::Included(end) => end.saturating_add(1),
                Bound::Excluded(end) => end,
                Bound::Unbounded => len,
            };
            if end > len || start >= len {
                return fail(format!(
                    "{start}..{end} is out of range for dimension {dim} of {shape:?}"
                ));
            }
            if !narrow(dim, start..end) {
                return fail(format!("{start}..{end} leaves nothing of dimension {dim}"));
            }
        }
        if let Some(member) = self.member {
            let members = site::members(&entry.device());
            if member >= members {
                return fail(format!(
                    "its device has {members} members, so no member {member}"
                ));
            }
            if let Some(slices) = slices {
                if slices.sequence_dim().is_some() {
                    return fail(format!(
                        "it is cut {slices}, so a member holds no one block"
                    ));
                }
                let held = slices.ranges().nth(member);
                narrow(slices.dim(), held.expect("each member has a slice"));
            }
        }
        Ok(Located {
            name: self.name.clone(),
            whole: shape.to_vec(),
            ranges,
        })
    }
}

impl Located {
    pub fn shape(&self) -> Vec<usize> {
        self.ranges.iter().map(Range::len).collect()
    }

    pub fn error(&self, problem: impl std::fmt::Display) -> Error {
        Error::param(&self.name, problem)
    }

    pub fn is_empty(&self) -> bool {
        self.ranges.iter().any(Range::is_empty)
    }

    /// Returns this part of a tensor.
    pub fn of(&self, tensor: AnyTensor) -> AnyTensor {
        if self.shape() == self.whole {
            return tensor;
        }
        tensor.slice(&self.ranges)
    }

    pub fn read(&self, tensor: AnyTensor) -> Result<TensorData, Error> {
        let dtype = tensor.dtype();
        if let DType::QFloat(_) = dtype {
            return Err(self.error("it is quantized"));
        }
        if self.is_empty() {
            return Ok(TensorData::from_bytes_vec(Vec::new(), self.shape(), dtype));
        }
        self.of(tensor).download().map_err(|e| self.error(e))
    }

    /// Returns the tensor with this part replaced by `value`, which is on its device.
    pub fn replace(&self, tensor: AnyTensor, value: AnyTensor) -> AnyTensor {
        if self.shape() == self.whole {
            return value;
        }
        tensor.slice_assign(&self.ranges, value)
    }

    /// Returns the tensor with this part replaced by host data, in the placement that it had.
    pub fn write(&self, tensor: AnyTensor, data: TensorData) -> Result<AnyTensor, Error> {
        let data = checked_data(data, &self.shape(), tensor.dtype()).map_err(|e| self.error(e))?;
        if self.is_empty() {
            return Ok(tensor);
        }
        let placement = tensor.placement()?;
        let value = AnyTensor::upload(data, &tensor.device()).map_err(|e| self.error(e))?;
        let written = self.replace(tensor, value);
        written.place_as(placement);
        // A lack of memory is reported here, while the old value is still in its place.
        written.placement().map_err(|e| self.error(e))?;
        Ok(written)
    }
}

/// Converts data to `dtype`, if it has this shape and every value is finite and fits.
pub(crate) fn checked_data(
    data: TensorData,
    shape: &[usize],
    dtype: DType,
) -> Result<TensorData, String> {
    let from = data.dtype();
    let given = data.shape().as_slice();
    if given != shape {
        return Err(format!(
            "the values have the shape {given:?}, not {shape:?}"
        ));
    }
    let is_quantized = |dtype| matches!(dtype, DType::QFloat(_));
    if is_quantized(from)
        || is_quantized(dtype)
        || from.is_bool() != dtype.is_bool()
        || from.is_float() && !dtype.is_float()
    {
        return Err(format!(
            "it is {dtype:?}, and cannot take values of {from:?}"
        ));
    }
    let largest = match dtype {
        DType::Bool(_) => return Ok(data.convert_dtype(dtype)),
        DType::F64 => f64::MAX,
        DType::F16 => 65504.0,
        DType::BF16 => 3.389e38,
        dtype if dtype.is_float() => f32::MAX.into(),
        dtype => 2f64.powi(8 * dtype.size() as i32 - i32::from(!dtype.is_uint())) - 1.0,
    };
    let least = match dtype {
        dtype if dtype.is_float() => -largest,
        dtype if dtype.is_uint() => 0.0,
        _ => -largest - 1.0,
    };
    let misfit = data
        .iter::<f64>()
        .enumerate()
        .find(|(_, value)| !(least..=largest).contains(value));
    match misfit {
        Some((index, value)) if value.is_finite() => Err(format!(
            "value {index} is {value}, which {dtype:?} cannot hold"
        )),
        Some((index, value)) => Err(format!("value {index} is {value}, which is not finite")),
        None => Ok(data.convert_dtype(dtype)),
    }
}
