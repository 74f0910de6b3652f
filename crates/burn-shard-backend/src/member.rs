//! The members of a mesh, and the inner tensors that they hold.

use std::{ops::Range, panic::resume_unwind, sync::Arc};

use burn_backend::{DType, Shape, Slice, StreamId, TensorData, TensorMetadata};
use burn_ir::{HandleKind, OperationIr};
use burn_shard_kernels::{Fault, MemberBackend, SendFault, side_by_side};
use rayon::prelude::*;

use crate::{
    ledger::{Allocation, Ledger},
    placement::Region,
};

/// Applies the float, int or bool version of a backend op, keeping the kind.
macro_rules! map_kind {
    ($tensor:expr, [$float:path, $int:path, $bool:path] $(, $argument:expr)*) => {
        match $tensor {
            HandleKind::Float(tensor) => HandleKind::Float($float(tensor $(, $argument)*)),
            HandleKind::Int(tensor) => HandleKind::Int($int(tensor $(, $argument)*)),
            HandleKind::Bool(tensor) => HandleKind::Bool($bool(tensor $(, $argument)*)),
            HandleKind::Quantized(_) => unreachable!("a mesh holds no quantized tensors"),
        }
    };
}

/// An inner tensor, tagged with its member. Flex has one device for all members, so without the tag
/// a missing transfer would go unnoticed until it met two GPUs.
#[derive(Clone)]
pub(crate) struct Shard<B: MemberBackend> {
    tensor: HandleKind<B>,
    member: usize,
    allocation: Arc<Allocation>,
}

impl<B: MemberBackend> Shard<B> {
    pub fn member(&self) -> usize {
        self.member
    }

    pub fn shape(&self) -> Shape {
        metadata(&self.tensor).0
    }

    /// A view of part of the shard.
    pub fn narrow(&self, dim: usize, range: Range<usize>) -> Self {
        let shape = self.shape();
        let mut view = self.clone();
        if range != (0..shape[dim]) {
            let mut slices: Vec<Slice> = shape.iter().map(|len| (0..*len).into()).collect();
            slices[dim] = range.into();
            view.tensor = map_kind!(
                view.tensor,
                [B::float_slice, B::int_slice, B::bool_slice],
                &slices
            );
        }
        view
    }

    pub fn within(&self, region: &Region) -> Self {
        match region {
            Region::Whole => self.clone(),
            Region::Slice(dim, range) => self.narrow(*dim, range.clone()),
        }
    }

    pub fn into_tensor(self) -> HandleKind<B> {
        self.tensor
    }

    pub fn into_float(self) -> B::FloatTensorPrimitive {
        float(self.tensor)
    }
}

pub(crate) fn float<B: MemberBackend>(tensor: HandleKind<B>) -> B::FloatTensorPrimitive {
    match tensor {
        HandleKind::Float(tensor) => tensor,
        other => panic!("expected a float tensor, not {}", other.name()),
    }
}

pub(crate) fn metadata<B: MemberBackend>(tensor: &HandleKind<B>) -> (Shape, DType) {
    match tensor {
        HandleKind::Float(tensor) => (tensor.shape(), tensor.dtype()),
        HandleKind::Int(tensor) => (tensor.shape(), tensor.dtype()),
        HandleKind::Bool(tensor) => (tensor.shape(), tensor.dtype()),
        HandleKind::Quantized(tensor) => (tensor.shape(), tensor.dtype()),
    }
}

pub(crate) struct Member<B: MemberBackend> {
    pub index: usize,
    pub device: B::Device,
    pub ledger: Arc<Ledger>,
}

impl<B: MemberBackend> Member<B> {
    /// Takes in a tensor that was just made on this member's device.
    pub fn adopt(&self, tensor: HandleKind<B>) -> Shard<B> {
        self.adopt_view(tensor, &[])
    }

    /// Like [`Member::adopt`], for a tensor that may view or reuse one of `sources`.
    fn adopt_view(&self, tensor: HandleKind<B>, sources: &[Arc<Allocation>]) -> Shard<B> {
        let buffer = B::buffer(&tensor);
        let source = sources.iter().find(|source| source.buffer == buffer);
        Shard {
            tensor,
            member: self.index,
            allocation: source.map_or_else(|| self.ledger.allocate(buffer), Arc::clone),
        }
    }

    pub fn upload(&self, data: TensorData) -> Shard<B> {
        // CUDA would pad the rows of a matrix.
        let (bytes, shape, dtype) = data.into_parts();
        let data = TensorData::from_bytes(bytes, [shape.num_elements()], dtype);
        let flat = match dtype {
            DType::Bool(_) => HandleKind::Bool(B::bool_from_data(data, &self.device)),
            dtype if dtype.is_float() => HandleKind::Float(B::float_from_data(data, &self.device)),
            _ => HandleKind::Int(B::int_from_data(data, &self.device)),
        };
        self.adopt(reshape(flat, shape))
    }

    /// One of this member's float shards in another dtype.
    pub fn cast(&self, shard: Shard<B>, dtype: DType) -> Shard<B> {
        self.adopt(HandleKind::Float(B::float_cast(
            shard.into_float(),
            dtype.into(),
        )))
    }

    /// Zeros that take the memory of one element.
    pub fn blank(&self, shape: Shape, dtype: DType) -> Shard<B> {
        let mut zero = self.upload(TensorData::full_dtype(vec![1; shape.num_dims()], 0, dtype));
        zero.tensor = map_kind!(
            zero.tensor,
            [B::float_expand, B::int_expand, B::bool_expand],
            shape
        );
        zero
    }

    /// Begins to bring a shard to this member's device. The result may still view the sender's
    /// memory, so it is only ever the input of an op that copies.
    pub fn request(&self, shard: Shard<B>) -> Shard<B> {
        if shard.member == self.index {
            return shard;
        }
        let (shape, dtype) = metadata(&shard.tensor);
        self.ledger.receive(shape.num_elements() * dtype.size());
        let reason = match B::send(shard.tensor, &self.device) {
            Ok(copy) => return self.adopt_view(copy, &[shard.allocation]),
            Err(SendFault::Sender(fault)) => blame(shard.member, &fault),
            Err(SendFault::Receiver(fault)) => blame(self.index, &fault),
        };
        // It fails the op as a backend's panic would, but is no bug, so nothing is printed.
        resume_unwind(Box::new(reason))
    }

    /// Runs an op on this member's own shards. The op's shapes and slices become the local ones:
    /// the shapes of `inputs`, and `outputs`.
    pub fn run(&self, op: &OperationIr, inputs: Vec<Shard<B>>, outputs: &[Shape]) -> Vec<Shard<B>> {
        let (tensors, sources): (Vec<_>, Vec<_>) = (inputs.into_iter())
            .map(|shard| {
                assert_eq!(shard.member, self.index, "an op must not mix members");
                (shard.tensor, shard.allocation)
            })
            .unzip();
        let results = self.interpret(op, tensors, outputs).into_iter();
        results
            .map(|tensor| self.adopt_view(tensor, &sources))
            .collect()
    }
}

/// A fault, with the member that had it.
pub(crate) fn blame(member: usize, fault: &Fault) -> String {
    format!("member {member} {fault}")
}

pub(crate) fn reshape<B: MemberBackend>(tensor: HandleKind<B>, shape: Shape) -> HandleKind<B> {
    map_kind!(
        tensor,
        [B::float_reshape, B::int_reshape, B::bool_reshape],
        shape
    )
}

/// All the members, and the way to give each its work.
pub(crate) struct Members<B: MemberBackend> {
    members: Vec<Member<B>>,
    /// Stream ids are per thread. One id for the mesh keeps each device's work in one queue.
    stream: StreamId,
}

/// Below this many elements, waking other threads takes longer than the work.
const PARALLEL_ELEMENTS: usize = 1 << 14;

impl<B: MemberBackend> Members<B> {
    pub fn new(devices: Vec<B::Device>) -> Self {
        let stream = StreamId::allocate();
        stream.executes(|| B::prepare(&devices));
        let member = |(index, device)| Member {
            index,
            device,
            ledger: Arc::default(),
        };
        Self {
            members: devices.into_iter().enumerate().map(member).collect(),
            stream,
        }
    }

    pub fn all(&self) -> &[Member<B>] {
        &self.members
    }

    pub fn count(&self) -> usize {
        self.members.len()
    }

    pub fn stream(&self) -> StreamId {
        self.stream
    }

    /// Whether all can give a product of this dtype in `f32`.
    pub fn have_wide_matmul(&self, dtype: DType) -> bool {
        let mut members = self.members.iter();
        members.all(|member| B::has_wide_matmul(&member.device, dtype))
    }

    /// Does one job per member. `elements` is the size of the largest tensor involved.
    pub fn each<J: Send, R: Send>(
        &self,
        jobs: Vec<J>,
        elements: usize,
        work: impl Fn(&Member<B>, J) -> R + Sync,
    ) -> Vec<R> {
        let work = |(member, job)| work(member, job);
        if B::SYNCHRONOUS && self.count() > 1 && elements >= PARALLEL_ELEMENTS {
            let work = |job| side_by_side(|| work(job));
            self.members.par_iter().zip(jobs).map(work).collect()
        } else {
            self.members.iter().zip(jobs).map(work).collect()
        }
    }

    /// Like [`Members::each`], for a job that starts by fetching from the others.
    pub fn fetch_and_run<J: Send, F: Send, R: Send>(
        &self,
        jobs: Vec<J>,
        elements: usize,
        fetch: impl Fn(&Member<B>, J) -> F + Sync,
        run: impl Fn(&Member<B>, F) -> R + Sync,
    ) -> Vec<R> {
        if B::SYNCHRONOUS {
            // Only the members that are at work then hold what they have fetched.
            self.each(jobs, elements, |member, job| {
                run(member, fetch(member, job))
            })
        } else {
            // A GPU sends after all that it has queued, so the members would otherwise take turns.
            self.each(self.each(jobs, elements, fetch), elements, run)
        }
    }
}
