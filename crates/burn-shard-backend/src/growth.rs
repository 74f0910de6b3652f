//! The most bytes that an instruction adds to a member while it runs. A memory limit leaves room for them.

use burn_backend::DType;

use crate::{
    comm::SMALL_BYTES,
    layout::Region,
    program::{Collective, Value, Work},
};

/// A recipe's last op holds its inputs beside its result.
pub(crate) const RECIPE_COPIES: u64 = 3;
/// A join holds the parts that were made for it beside its result.
const JOINED_COPIES: u64 = 2;

/// Computes an instruction's growth for one member, without a device.
#[derive(Clone, Copy)]
pub(crate) struct Growth {
    pub member: usize,
    pub members: usize,
    /// Whether the members are CPUs, which share their memory.
    pub on_cpu: bool,
    /// Returns what a new tensor takes of the member's memory.
    pub allocated_bytes: fn(&[usize], DType) -> u64,
}

impl Growth {
    /// Returns the size of the member's regions of these values.
    pub fn regions<'a>(&self, values: impl IntoIterator<Item = &'a Value>) -> u64 {
        let size = |value: &Value| {
            let shape = value.layout.region(self.member)?.shape(&value.shape);
            Some((self.allocated_bytes)(&shape, value.dtype))
        };
        values.into_iter().filter_map(size).sum()
    }

    /// Returns the growth of a computation that makes `made` bytes, and joins `arriving` bytes of inputs.
    pub fn of_work(work: &Work, made: u64, arriving: u64) -> u64 {
        let joins = JOINED_COPIES * arriving;
        match work {
            Work::ByRow(_) => RECIPE_COPIES * made + joins,
            _ => made + joins,
        }
    }

    /// Returns the growth when a collective starts: a sum on the CPU, and a buffer to receive into on a GPU.
    pub fn of_start(&self, collective: Collective, output: &Value) -> u64 {
        let whole = (self.allocated_bytes)(&output.shape, output.dtype);
        match collective {
            _ if self.on_cpu && collective.reduces() => self.assembled(output),
            _ if self.on_cpu => 0,
            Collective::AllReduce(_) => whole * self.members as u64,
            Collective::ReduceScatter(_) if output.bytes() <= SMALL_BYTES => {
                whole * self.members as u64
            }
            // Uneven slices are padded to the longest.
            _ => 2 * whole,
        }
    }

    pub fn of_finish(&self, collective: Collective, output: &Value) -> u64 {
        if self.on_cpu && collective.reduces() {
            0
        } else {
            self.assembled(output)
        }
    }

    /// Returns the bytes needed to assemble the member's region, which may be joined from parts.
    fn assembled(&self, value: &Value) -> u64 {
        let is_slice = matches!(value.layout.region(self.member), Some(Region::Slice(..)));
        let is_one_copy = is_slice && value.layout.is_state();
        let copies = if is_one_copy { 1 } else { JOINED_COPIES };
        copies * self.regions([value])
    }
}
