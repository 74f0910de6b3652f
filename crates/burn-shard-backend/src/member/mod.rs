//! A member of a mesh, and the inner tensors that it holds.
//!
//! Every shard is tagged with its member, and every transfer makes a copy. So a mistake that would fail
//! on two GPUs also fails on the CPU.

mod assemble;
mod download;
mod interpret;
pub(crate) mod ledger;
mod team;

use std::{ops::Range, sync::Arc};

use burn_backend::{Bytes, DType, Shape, Slice, TensorData, TensorMetadata};
use burn_ir::{HandleKind, OperationIr};
use burn_shard_kernels::{Fault, Kernel, MemberBackend};

pub(crate) use download::{Fetch, download, view};
use ledger::{Allocation, Ledger};
pub(crate) use team::Members;

use crate::{error::Cause, layout::Extent, observe::Role};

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
    pub tensor: HandleKind<B>,
    pub member: usize,
    pub allocation: Arc<Allocation>,
}

impl<B: MemberBackend> Shard<B> {
    pub fn shape(&self) -> Shape {
        metadata(&self.tensor).0
    }

    pub fn bytes(&self) -> usize {
        let (shape, dtype) = metadata(&self.tensor);
        shape.num_elements() * dtype.size()
    }

    /// A view of part of the shard.
    pub fn view(&self, extent: &Extent) -> Self {
        let mut view = self.clone();
        if extent.0 != Extent::all(&self.shape()).0 {
            let slices: Vec<Slice> = extent.0.iter().map(|range| range.clone().into()).collect();
            view.tensor = map_kind!(
                view.tensor,
                [B::float_slice, B::int_slice, B::bool_slice],
                &slices
            );
        }
        view
    }

    pub fn narrow(&self, dim: usize, range: Range<usize>) -> Self {
        self.view(&Extent::all(&self.shape()).with(dim, range))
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

#[derive(Clone)]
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
            allocation: source
                .map_or_else(|| self.ledger.allocate(buffer, Role::Buffers), Arc::clone),
        }
    }

    /// Gives this member another member's result, in shared memory, instead of computing it again from
    /// these operands. Flex copies a tensor before it writes to one that is shared.
    pub fn share<'a>(
        &self,
        result: &Shard<B>,
        operands: impl Iterator<Item = &'a Shard<B>>,
    ) -> Shard<B> {
        let sources: Vec<_> = operands.map(|shard| shard.allocation.clone()).collect();
        self.adopt_view(result.tensor.clone(), &sources)
    }

    /// Takes in views of one buffer, which has come from the other members.
    pub fn adopt_received(&self, tensors: Vec<HandleKind<B>>) -> Vec<Shard<B>> {
        let mut sources = Vec::new();
        let mut shards = Vec::new();
        for tensor in tensors {
            let shard = self.adopt_view(tensor, &sources);
            sources = vec![shard.allocation.clone()];
            shards.push(shard);
        }
        shards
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

    /// The bytes of one of this member's allocations.
    pub fn to_host(&self, memory: B::Memory) -> Result<Arc<Bytes>, Cause> {
        B::to_host(memory, &self.device).map_err(|fault| self.blame(fault))
    }

    /// An allocation of this member with these bytes.
    pub fn load(&self, bytes: Arc<Bytes>) -> Result<B::Memory, Cause> {
        B::from_host(bytes, &self.device).map_err(|fault| self.blame(fault))
    }

    /// Waits for this member's work.
    pub fn wait(&self) -> Result<(), Cause> {
        B::wait(&self.device).map_err(|fault| self.blame(fault))
    }

    fn blame(&self, fault: Fault) -> Cause {
        let member = self.index;
        Cause::Member { member, fault }
    }

    /// One of this member's float shards in another dtype.
    pub fn cast(&self, shard: Shard<B>, dtype: DType) -> Shard<B> {
        self.adopt(HandleKind::Float(B::member_cast(shard.into_float(), dtype)))
    }

    /// The product with a matrix in slices along `dim`, if the backend can do without joining them.
    pub fn multiply(
        &self,
        lhs: &Shard<B>,
        slices: &[Shard<B>],
        dim: usize,
        dtype: DType,
    ) -> Option<Shard<B>> {
        let own = |shard: &Shard<B>| float(self.own_tensor(shard.clone()));
        let lhs = own(lhs);
        let slices: Vec<_> = slices.iter().map(own).collect();
        let product = B::matmul_in_place(&lhs, &slices, dim, dtype)?;
        self.ledger.ran("matmul", B::matmul_name(&lhs, &slices[0]));
        Some(self.adopt(HandleKind::Float(product)))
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
    pub fn receive(&self, shard: Shard<B>) -> Result<Shard<B>, Cause> {
        if shard.member == self.index {
            return Ok(shard);
        }
        self.ledger.receive(shard.bytes());
        let member = shard.member;
        let copy = B::send(shard.tensor, &self.device);
        let copy = copy.map_err(|fault| Cause::Member { member, fault })?;
        Ok(self.adopt_view(copy, &[shard.allocation]))
    }

    /// Runs an op on this member's own shards. The op's shapes and slices become the local ones:
    /// the shapes of `inputs`, and `outputs`.
    pub fn run(&self, op: &OperationIr, inputs: Vec<Shard<B>>, outputs: &[Shape]) -> Vec<Shard<B>> {
        self.on_tensors(inputs, |inputs| self.interpret(op, inputs, outputs))
    }

    /// Runs a kernel on this member's own shards.
    pub fn run_kernel(&self, kernel: &Kernel, inputs: Vec<Shard<B>>) -> Vec<Shard<B>> {
        self.on_tensors(inputs, |inputs| {
            let input = |tensor| match tensor {
                HandleKind::Int(words) => B::words(words),
                HandleKind::Bool(mask) => B::mask(mask),
                other => float(other),
            };
            let inputs: Vec<_> = inputs.into_iter().map(input).collect();
            if let Kernel::FusedAttention(call) = kernel {
                self.ledger
                    .ran("attention", B::attention_name(call, &inputs));
            }
            let outputs = B::run_kernel(kernel, inputs);
            outputs.into_iter().map(HandleKind::Float).collect()
        })
    }

    /// Computes with the tensors of shards, and books the results, which may be views of them.
    fn on_tensors(
        &self,
        inputs: Vec<Shard<B>>,
        compute: impl FnOnce(Vec<HandleKind<B>>) -> Vec<HandleKind<B>>,
    ) -> Vec<Shard<B>> {
        let sources: Vec<_> = inputs.iter().map(|own| own.allocation.clone()).collect();
        let tensors = inputs.into_iter().map(|shard| self.own_tensor(shard));
        let results = compute(tensors.collect());
        let adopt = |tensor| self.adopt_view(tensor, &sources);
        results.into_iter().map(adopt).collect()
    }

    /// Returns the tensor of a shard, which must be this member's.
    fn own_tensor(&self, shard: Shard<B>) -> HandleKind<B> {
        assert_eq!(shard.member, self.index, "an op must not mix members");
        shard.tensor
    }
}

pub(crate) fn reshape<B: MemberBackend>(tensor: HandleKind<B>, shape: Shape) -> HandleKind<B> {
    map_kind!(
        tensor,
        [B::float_reshape, B::int_reshape, B::bool_reshape],
        shape
    )
}
