//! Makes the engine a Burn backend, through Burn's router.

use std::{
    collections::HashMap,
    fmt,
    future::ready,
    marker::PhantomData,
    sync::{
        Arc,
        atomic::{AtomicU16, AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
};

use burn_backend::{
    DType, DTypeUsageSet, Device, DeviceId, DeviceOps, DeviceSettings, ExecutionError, Shape,
    TensorData, TensorMetadata,
};
use burn_ir::{GraphBindings, GraphId, OperationIr, TensorId, TensorIr, TensorStatus};
use burn_router::{
    BackendRouter, Graph, MultiBackendBridge, RouterChannel, RouterClient,
    RouterClientRegistration, RouterTensor, get_client, register_scoped_client,
};
use burn_shard_kernels::MemberBackend;
use burn_std::future::{DynFut, block_on};
use parking_lot::{Mutex, MutexGuard};

use crate::{
    Error, Generator, Hosts,
    compat::{Decomposed, Sink},
    engine::Engine,
};

/// The backend whose device is a [`Group`] of `B`'s devices.
pub type Sharded<B> = BackendRouter<MeshChannel<B>>;

/// A float, int or bool tensor of [`Sharded<B>`].
pub type ShardedTensor<B> = RouterTensor<MeshClient<B>>;

/// Devices of `B` that act as one device of [`Sharded<B>`] for as long as this value lives.
pub struct Group<B: MemberBackend> {
    client: MeshClient<B>,
    _registration: RouterClientRegistration<MeshChannel<B>>,
}

impl<B: MemberBackend> Group<B> {
    /// Groups `members`, among which a device may repeat.
    ///
    /// # Panics
    ///
    /// If there are no members, or 65,536 groups exist.
    pub fn new(members: Vec<B::Device>) -> Self {
        Self::on_hosts(members, None)
    }

    /// Like [`Group::new`]. On rank 0 of `hosts`, it has the members of the others too, which
    /// [`serve`](crate::serve) it.
    pub fn on_hosts(members: Vec<B::Device>, hosts: Option<Hosts>) -> Self {
        static NEXT_ID: AtomicU16 = AtomicU16::new(0);

        let first = members.first().expect("a group has a member").clone();
        let shared = Arc::new(Shared {
            first,
            engine: Mutex::new(Engine::new(members, hosts.map(Arc::new))),
            decomposed: Mutex::default(),
            graphs: Mutex::default(),
            tensors: AtomicU64::new(0),
            read_limit: AtomicUsize::new(usize::MAX),
        });
        let register = |_| {
            let client = MeshClient {
                device: MeshDevice::from_id(DeviceId::new(0, NEXT_ID.fetch_add(1, Relaxed))),
                shared: shared.clone(),
            };
            let _registration = register_scoped_client(&client.device, client.clone())?;
            Some(Self {
                client,
                _registration,
            })
        };
        (0..=u16::MAX)
            .find_map(register)
            .expect("a device id is free")
    }

    /// The client that runs this group's ops.
    pub fn client(&self) -> &MeshClient<B> {
        &self.client
    }
}

/// The device of [`Sharded<B>`], which names a [`Group`].
#[derive(Clone, Default)]
pub struct MeshDevice<B> {
    index: u16,
    backend: PhantomData<B>,
}

impl<B> PartialEq for MeshDevice<B> {
    fn eq(&self, other: &Self) -> bool {
        self.index == other.index
    }
}

impl<B> fmt::Debug for MeshDevice<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Mesh({})", self.index)
    }
}

impl<B: MemberBackend> Device for MeshDevice<B> {
    fn from_id(id: DeviceId) -> Self {
        Self {
            index: id.index_id,
            backend: PhantomData,
        }
    }

    fn to_id(&self) -> DeviceId {
        DeviceId::new(0, self.index)
    }
}

impl<B: MemberBackend> DeviceOps for MeshDevice<B> {
    fn defaults(&self) -> DeviceSettings {
        get_client::<MeshChannel<B>>(self).shared.first.defaults()
    }
}

struct Shared<B: MemberBackend> {
    /// The member that answers for all about dtypes.
    first: B::Device,
    engine: Mutex<Engine<B>>,
    decomposed: Mutex<Decomposed>,
    graphs: Mutex<HashMap<GraphId, Graph>>,
    tensors: AtomicU64,
    read_limit: AtomicUsize,
}

/// Runs the ops of one [`Group`], and answers for its tensors.
#[derive(Clone)]
pub struct MeshClient<B: MemberBackend> {
    device: MeshDevice<B>,
    shared: Arc<Shared<B>>,
}

impl<B: MemberBackend> MeshClient<B> {
    /// Does the work of a read on this thread, and gives a tensor whose read takes none. One that is
    /// too large for Burn to read is given back.
    pub fn download(&self, tensor: ShardedTensor<B>) -> ShardedTensor<B> {
        let shape = tensor.shape();
        let dtype = tensor.dtype();
        if self.check_read_limit(&shape, dtype).is_err() {
            return tensor;
        }
        let ir = tensor.into_ir();
        let copy = self.create_empty_handle();
        self.lock().download(&ir, copy);
        RouterTensor::new(copy, shape, dtype, self.clone())
    }

    /// Makes Burn's own reads of a larger tensor fail. [`Control::read`](crate::Control::read) has no limit.
    pub fn set_read_limit(&self, bytes: usize) {
        self.shared.read_limit.store(bytes, Relaxed);
    }

    /// A tensor that has failed elsewhere, and makes whatever is computed from it fail.
    pub fn register_failure(&self, error: Error) -> ShardedTensor<B> {
        let id = self.create_empty_handle();
        self.lock().fail(id, error);
        RouterTensor::new(id, Shape::new([0]), DType::F32, self.clone())
    }

    fn check_read_limit(&self, shape: &Shape, dtype: DType) -> Result<(), Error> {
        let bytes = shape.num_elements() * dtype.size();
        if bytes > self.shared.read_limit.load(Relaxed) {
            return Err(Error::TooLargeToRead { bytes });
        }
        Ok(())
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, Engine<B>> {
        self.shared.engine.lock()
    }
}

struct Registrar<'a, B: MemberBackend> {
    engine: MutexGuard<'a, Engine<B>>,
    client: &'a MeshClient<B>,
}

impl<B: MemberBackend> Sink for Registrar<'_, B> {
    fn new_id(&self) -> TensorId {
        self.client.create_empty_handle()
    }

    fn is_stored(&self, id: TensorId) -> bool {
        self.engine.is_stored(id)
    }

    fn register(&mut self, op: OperationIr) {
        self.engine.register_taped(op);
    }
}

impl<B: MemberBackend> RouterClient for MeshClient<B> {
    type Device = MeshDevice<B>;

    fn register_op(&self, op: OperationIr) {
        let mut registrar = Registrar {
            engine: self.lock(),
            client: self,
        };
        self.shared.decomposed.lock().pass_on(op, &mut registrar);
    }

    fn read_tensor_async(&self, tensor: TensorIr) -> DynFut<Result<TensorData, ExecutionError>> {
        let data = match self.check_read_limit(&tensor.shape, tensor.dtype) {
            Ok(()) => self.lock().read(&tensor),
            Err(error) => {
                if tensor.status == TensorStatus::ReadWrite {
                    self.register_op(OperationIr::Drop(tensor));
                }
                Err(error)
            }
        };
        Box::pin(ready(data.map_err(ExecutionError::from)))
    }

    fn sync(&self) -> Result<(), ExecutionError> {
        Ok(self.lock().sync()?)
    }

    fn flush(&self) {
        self.lock().flush();
    }

    fn create_empty_handle(&self) -> TensorId {
        TensorId::new(self.shared.tensors.fetch_add(1, Relaxed))
    }

    fn register_tensor_data(&self, data: TensorData) -> RouterTensor<Self> {
        let id = self.create_empty_handle();
        let shape = data.shape().clone();
        let dtype = data.dtype();
        self.lock().write(id, data);
        RouterTensor::new(id, shape, dtype, self.clone())
    }

    fn device(&self) -> Self::Device {
        self.device.clone()
    }

    fn seed(&self, seed: u64) {
        self.lock().set_generator(Generator::new(seed));
    }

    fn dtype_usage(&self, dtype: DType) -> DTypeUsageSet {
        B::dtype_usage(&self.shared.first, dtype)
    }

    fn register_and_execute_graph(
        &self,
        graph_id: GraphId,
        relative_graph: Vec<OperationIr>,
        bindings: GraphBindings,
    ) {
        let graph = Graph::new(relative_graph);
        self.shared.graphs.lock().insert(graph_id, graph);
        self.execute_graph(graph_id, bindings);
    }

    fn execute_graph(&self, graph_id: GraphId, bindings: GraphBindings) {
        let graph = self.shared.graphs.lock()[&graph_id].bind(bindings);
        for op in graph.operations {
            self.register_op(op);
        }
    }

    fn register_alias(&self, new_id: TensorId, src_id: TensorId) {
        self.lock().alias(new_id, src_id);
    }
}

/// Connects [`Sharded<B>`] to its groups.
#[derive(Clone)]
pub struct MeshChannel<B>(PhantomData<B>);

impl<B: MemberBackend> RouterChannel for MeshChannel<B> {
    type Device = MeshDevice<B>;
    type Bridge = Self;
    type Client = MeshClient<B>;

    fn name(device: &Self::Device) -> String {
        let client = get_client::<Self>(device);
        format!("sharded<{}>", B::name(&client.shared.first))
    }

    fn init_client(device: &Self::Device) -> Self::Client {
        panic!("{device:?} does not name a live group")
    }

    fn get_tensor_handle(tensor: &TensorIr, client: &Self::Client) -> TensorData {
        // The router's signature leaves no room for an error.
        block_on(client.read_tensor_async(tensor.clone())).expect("the tensor has a value")
    }

    fn register_tensor(
        client: &Self::Client,
        data: TensorData,
        _: Shape,
        _: DType,
    ) -> ShardedTensor<B> {
        client.register_tensor_data(data)
    }
}

/// Tensors go from one group to another through the host.
impl<B: MemberBackend> MultiBackendBridge for MeshChannel<B> {
    type TensorHandle = TensorData;
    type Device = MeshDevice<B>;

    fn change_backend_float(data: TensorData, _: Shape, _: &MeshDevice<B>) -> TensorData {
        data
    }

    fn change_backend_int(data: TensorData, _: Shape, _: &MeshDevice<B>) -> TensorData {
        data
    }

    fn change_backend_bool(data: TensorData, _: Shape, _: &MeshDevice<B>) -> TensorData {
        data
    }
}
