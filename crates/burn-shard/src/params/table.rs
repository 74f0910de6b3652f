use std::{collections::HashMap, fmt, ops::Deref};

use burn::{
    module::ParamId,
    tensor::{DType, Device},
};

use super::{Entry, Params, Storage};
use crate::{Error, Placement, tensor::site};

/// A module's weights and buffers, in its order. It prints as a table, and dereferences to a slice.
///
/// ```
/// # use burn::{nn::LinearConfig, prelude::*};
/// # let mesh = burn_shard::Mesh::cpu(3)?;
/// # let device = mesh.device().autodiff();
/// # let mut model = mesh.shard(LinearConfig::new(8, 5).init(&device))?;
/// # use burn_shard::NamedParams;
/// let table = model.param_table()?;
/// println!("{table}");
/// assert_eq!(table.get("bias").unwrap().shape, [5]);
/// # Ok::<(), burn_shard::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
pub struct ParamTable {
    rows: Vec<ParamInfo>,
    by_name: HashMap<String, usize>,
}

/// A weight or a buffer. Fields that are tied have one row between them.
///
/// ```
/// # use burn::{nn::LinearConfig, prelude::*};
/// # let mesh = burn_shard::Mesh::cpu(3)?;
/// # let device = mesh.device().autodiff();
/// # let mut model = mesh.shard(LinearConfig::new(8, 5).init(&device))?;
/// # use burn_shard::NamedParams;
/// let table = model.param_table()?;
/// assert_eq!((table[0].elements(), table[0].trainable_elements()), (40, 40));
/// assert_eq!(table[0].member_bytes, [60, 60, 40]);
/// # Ok::<(), burn_shard::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ParamInfo {
    /// Its path in the module.
    pub name: String,
    /// The paths of the other fields that are tied to it.
    pub aliases: Vec<String>,
    /// Burn's id.
    pub id: ParamId,
    /// The shape of all of it, however it is sliced.
    pub shape: Vec<usize>,
    /// For a lazy parameter, its device's default. For one that is stored in half precision, that dtype.
    pub dtype: DType,
    /// How it is held, or will be once it has a value, if that is in less than `f32`.
    pub storage: Option<Storage>,
    /// Where it is, or will be made.
    pub device: Device,
    /// Whether it has a value yet.
    pub is_initialized: bool,
    /// Its placement, if it has a value on a mesh. For NF4, the slices are of its blocks.
    pub placement: Option<Placement>,
    /// The bytes that each member holds of it. A plain device is one member.
    pub member_bytes: Vec<u64>,
    /// How many of a weight's elements are frozen.
    pub frozen_elements: usize,
    /// Whether it is running statistics, integers or booleans, which are never trained.
    pub is_buffer: bool,
}

impl ParamInfo {
    fn of(entry: &Entry) -> Result<Self, Error> {
        let is_initialized = entry.is_initialized();
        let held_dtype = entry.held_dtype();
        let placement = entry.placement()?;
        let packed = entry.packed();
        let held_shape = packed.map_or_else(|| entry.shape.clone(), |own| own.tensor.shape());
        let bytes = |elements: usize| (elements * held_dtype.size()) as u64;
        let members = site::members(&entry.device());
        let member_bytes = match placement.as_ref().and_then(Placement::partition) {
            Some(slices) => slices.elements(&held_shape).map(bytes).collect(),
            None if !is_initialized || placement == Some(Placement::Deferred) => vec![0; members],
            None => vec![bytes(held_shape.iter().product()); members],
        };
        Ok(Self {
            name: entry.name().to_owned(),
            aliases: entry.names().skip(1).map(str::to_owned).collect(),
            id: entry.id,
            shape: entry.shape.clone(),
            dtype: match packed {
                Some(packed) if packed.is_nf4() => entry.dtype(),
                _ => held_dtype,
            },
            storage: entry
                .storage()
                .filter(|_| packed.is_some() || !is_initialized),
            device: entry.device(),
            is_initialized,
            placement,
            member_bytes,
            frozen_elements: entry.frozen_elements(),
            is_buffer: !entry.is_weight(),
        })
    }

    /// The number of its elements.
    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    /// The number of its elements that an optimizer may change.
    pub fn trainable_elements(&self) -> usize {
        if self.is_buffer {
            return 0;
        }
        self.elements() - self.frozen_elements
    }

    fn cells(&self) -> [String; 7] {
        let placement = match &self.placement {
            Some(placement) => placement.to_string(),
            None if self.is_initialized => "plain".to_owned(),
            None => "lazy".to_owned(),
        };
        let frozen = match self.frozen_elements {
            _ if self.is_buffer => "buffer".to_owned(),
            0 => "no".to_owned(),
            count if count == self.elements() => "all".to_owned(),
            count => format!("{count} of {}", self.elements()),
        };
        [
            self.name.clone(),
            format!("{:?}", self.shape),
            match self.storage {
                Some(storage) if storage.is_nf4() => "nf4".to_owned(),
                _ => self.dtype.name().to_owned(),
            },
            placement,
            format!("{:?}", self.member_bytes),
            frozen,
            self.aliases.join(", "),
        ]
    }
}

impl ParamTable {
    pub(crate) fn of(params: &Params) -> Result<Self, Error> {
        let mut rows = Vec::new();
        let mut by_name = HashMap::new();
        for (index, entry) in params.entries.iter().enumerate() {
            rows.push(ParamInfo::of(entry)?);
            by_name.extend(entry.names().map(|name| (name.to_owned(), index)));
        }
        Ok(Self { rows, by_name })
    }

    /// The row that has this name or alias.
    pub fn get(&self, name: &str) -> Option<&ParamInfo> {
        self.by_name.get(name).map(|index| &self.rows[*index])
    }
}

impl Deref for ParamTable {
    type Target = [ParamInfo];

    fn deref(&self) -> &[ParamInfo] {
        &self.rows
    }
}

impl fmt::Display for ParamTable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let titles = [
            "name",
            "shape",
            "dtype",
            "placement",
            "bytes per member",
            "frozen",
            "tied to",
        ];
        let mut rows = vec![titles.map(str::to_owned)];
        rows.extend(self.iter().map(ParamInfo::cells));
        let mut widths = [0; 7];
        for (column, cell) in rows.iter().flat_map(|row| row.iter().enumerate()) {
            widths[column] = cell.chars().count().max(widths[column]);
        }
        for row in &rows {
            let pad = |(cell, width): (&String, usize)| format!("{cell:width$}  ");
            let line: String = row.iter().zip(widths).map(pad).collect();
            writeln!(f, "{}", line.trim_end())?;
        }
        let weights = || self.iter().filter(|row| !row.is_buffer);
        let total: usize = weights().map(ParamInfo::elements).sum();
        let trainable: usize = weights().map(ParamInfo::trainable_elements).sum();
        write!(f, "{total} parameters, {trainable} of them trainable")
    }
}
