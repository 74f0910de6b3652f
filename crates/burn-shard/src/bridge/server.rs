//! The serving end: a group of members behind a loopback listener.

use std::{
    fmt::Display,
    io,
    net::{Ipv4Addr, SocketAddr, TcpListener},
    sync::LazyLock,
};

use burn::{
    backend::{
        DispatchDevice, Flex,
        ir::{CustomOpIr, HandleContainer, OperationIr},
        ops::IntTensorOps,
    },
    remote::RemoteHost,
    tensor::{Device, ExecutionError},
};
use burn_remote::server::{BackendServer, TokenAuthorizer, WebSocketTransport};
use burn_router::RouterClient;
use burn_shard_backend::{
    Generator, Group, MeshClient, Placement, Report, Sharded, ShardedTensor, Target,
};
use burn_shard_kernels::{Kernel, MemberBackend};
use tokio::runtime::{Builder, Runtime};

use super::{
    Link, REQUEST,
    mailbox::{Mailbox, Reply, Request},
    relay::relay,
    rewrite::INT_CAST,
};
use crate::Error;

/// Burn's client drops the connection at an answer of more than 1 GiB, with its few bytes of framing.
const MAX_READ_BYTES: usize = (1 << 30) - (1 << 10);

/// What can be asked of a group without a tensor, whatever its backend.
pub(crate) trait Control: Send + Sync {
    fn report(&self) -> Report;
    fn is_idle(&self) -> bool;
    fn reset(&self);
    fn set_strict(&self, strict: bool);
    fn set_stress(&self, seed: Option<u64>);
    fn generator(&self) -> Generator;
    fn set_generator(&self, generator: Generator);
}

impl<B: MemberBackend> Control for Group<B> {
    fn report(&self) -> Report {
        self.client().report()
    }

    fn is_idle(&self) -> bool {
        self.client().is_idle()
    }

    fn reset(&self) {
        self.client().reset();
    }

    fn set_strict(&self, strict: bool) {
        self.client().set_strict(strict);
    }

    fn set_stress(&self, seed: Option<u64>) {
        self.client().set_stress(seed);
    }

    fn generator(&self) -> Generator {
        self.client().with_generator(|now| *now)
    }

    fn set_generator(&self, generator: Generator) {
        self.client().with_generator(|now| *now = generator);
    }
}

pub(super) fn connect(members: Vec<Device>) -> Result<Link, Error> {
    let flex = |device: &Device| match device.as_dispatch() {
        DispatchDevice::Flex(device) => Some(*device),
        _ => None,
    };
    if let Some(devices) = members.iter().map(flex).collect() {
        return serve::<Flex>(devices, members);
    }
    #[cfg(feature = "cube")]
    {
        let cube = |device: &Device| match device.as_dispatch() {
            DispatchDevice::Cube(device) => Some(device.clone()),
            _ => None,
        };
        if let Some(devices) = members.iter().map(cube).collect::<Option<Vec<_>>>() {
            for (index, (member, device)) in members.iter().zip(&devices).enumerate() {
                super::probe::probe(member, device)
                    .map_err(|problem| Error::Members(format!("member {index} {problem}")))?;
            }
            return serve::<burn_cubecl::CubeBackend>(devices, members);
        }
    }
    Err(Error::Members(format!(
        "the members must all be Flex devices, or all GPUs with burn-shard's `cuda` or `wgpu` \
         feature on, but they are {members:?}"
    )))
}

fn serve<B: MemberBackend>(devices: Vec<B::Device>, members: Vec<Device>) -> Result<Link, Error> {
    static RUNTIME: LazyLock<io::Result<Runtime>> = LazyLock::new(|| {
        let mut builder = Builder::new_multi_thread();
        builder.worker_threads(1).thread_name("burn-shard-bridge");
        builder.enable_all().build()
    });
    check_spare_descriptors().map_err(no_connection)?;
    let runtime = RUNTIME.as_ref().map_err(no_connection)?;
    let (listener, server_address) = listen().map_err(no_connection)?;
    let (relay_listener, address) = listen().map_err(no_connection)?;
    let relay_listener = {
        let _in_runtime = runtime.enter();
        tokio::net::TcpListener::from_std(relay_listener).map_err(no_connection)?
    };
    let token = format!("{:032x}", rand::random::<u128>());

    let entrance = listener.try_clone().map_err(no_connection)?;

    let group = Group::<B>::new(devices);
    group.client().set_read_limit(MAX_READ_BYTES);
    let mailbox = Mailbox::default();
    let mut server = BackendServer::<Sharded<B>>::new([group.client().device()])
        .with_authorizer(TokenAuthorizer::new(token.as_str()).map_err(no_connection)?);
    for &id in Kernel::IDS {
        let client = group.client().clone();
        server = server.with_custom_op(id, move |handles, op, _| forward(&client, handles, op));
    }
    let (client, requests) = (group.client().clone(), mailbox.clone());
    server = server.with_custom_op(REQUEST, move |handles, op, _| {
        answer(&client, &requests, handles, op);
    });
    server = server.with_custom_op(INT_CAST, |handles, op, _| {
        let ([input], [output]) = op.as_fixed();
        let tensor = handles.get_tensor_handle(input).handle;
        handles.register_handle(
            output.id,
            Sharded::<B>::int_cast(tensor, output.dtype.into()),
        );
    });
    let relaying = runtime.spawn(relay(relay_listener, server_address, mailbox.clone()));
    let serving = runtime.spawn(server.serve_async(WebSocketTransport::from_listener(listener)));

    let host = RemoteHost::websocket(&format!("ws://{address}")).with_credential(token.as_str());
    let connected = Device::remote_options(&host).init();
    // The one connection that there will be has a task of its own.
    relaying.abort();
    let device = connected.map_err(|error| {
        serving.abort();
        no_connection(error)
    })?;
    close(&entrance);
    let DispatchDevice::Remote(remote) = device.as_dispatch().clone() else {
        unreachable!("a remote host has remote devices");
    };
    let link = Link {
        device,
        members,
        remote,
        address,
        mailbox,
        control: Box::new(group),
    };
    link.ask(Request::StartPool, &[], &[])?;
    Ok(link)
}

/// Lets no further connection in. Burn's server would end its sessions if its listener were dropped,
/// so a filter drops every packet for that instead.
#[cfg(target_os = "linux")]
fn close(listener: &TcpListener) {
    /// `BPF_RET | BPF_K`, with the number of bytes to keep.
    const KEEP_NOTHING: socket2::SockFilter = socket2::SockFilter::new(0x06, 0, 0, 0);
    // Where it stays open, it offers nothing without the token.
    let _ = socket2::SockRef::from(listener).attach_filter(&[KEEP_NOTHING]);
}

#[cfg(not(target_os = "linux"))]
fn close(_listener: &TcpListener) {}

/// Makes this thread the first of a new pool. Whoever waits for the mesh may be holding every thread
/// of rayon's global one.
fn start_pool() -> Result<Reply, ExecutionError> {
    let pool = rayon::ThreadPoolBuilder::new()
        .num_threads(rayon::current_num_threads())
        .thread_name(|index| format!("burn-shard-member-{index}"))
        .use_current_thread()
        .build()
        .map_err(|error| no_connection(error).into_execution())?;
    // It lives as long as its link, which is for good.
    std::mem::forget(pool);
    Ok(Reply::Done)
}

/// Burn's client panics if it cannot get those for its runtime, and a runtime is tried only once.
fn check_spare_descriptors() -> io::Result<()> {
    /// Two runtimes, two listeners and two connections, with some to spare.
    const NEEDED: usize = 24;
    let (first, _) = listen()?;
    let others: io::Result<Vec<_>> = (1..NEEDED).map(|_| first.try_clone()).collect();
    others.map(drop)
}

fn listen() -> io::Result<(TcpListener, SocketAddr)> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    listener.set_nonblocking(true)?;
    let address = listener.local_addr()?;
    Ok((listener, address))
}

fn no_connection(error: impl Display) -> Error {
    Error::Members(format!("no loopback connection to its backend: {error}"))
}

type Handles<B> = HandleContainer<ShardedTensor<B>>;

/// Takes all of an op's inputs: one that stayed in `handles` would leak.
fn inputs<B: MemberBackend>(handles: &mut Handles<B>, op: &CustomOpIr) -> Vec<ShardedTensor<B>> {
    let take = |input| handles.get_tensor_handle(input).handle;
    op.inputs.iter().map(take).collect()
}

/// Passes a kernel on to the sharding backend, under that backend's tensor ids.
fn forward<B: MemberBackend>(client: &MeshClient<B>, handles: &mut Handles<B>, op: &CustomOpIr) {
    let mut inner = op.clone();
    inner.inputs = inputs(handles, op)
        .into_iter()
        .map(ShardedTensor::into_ir)
        .collect();
    for output in &mut inner.outputs {
        output.id = client.create_empty_handle();
    }
    let outputs = client.register(OperationIr::Custom(inner));
    for (ir, tensor) in op.outputs.iter().zip(outputs) {
        handles.register_handle(ir.id, tensor);
    }
}

fn answer<B: MemberBackend>(
    client: &MeshClient<B>,
    mailbox: &Mailbox,
    handles: &mut Handles<B>,
    op: &CustomOpIr,
) {
    let mut inputs = inputs(handles, op);
    let ticket = op.scalars[0].elem();
    let Some(request) = mailbox.take(ticket) else {
        return;
    };
    let reply = match request {
        Request::Upload(data) => {
            let tensor = client.register_tensor_data(data);
            let placed = client.place(&tensor, Target::Weight);
            handles.register_handle(op.outputs[0].id, tensor);
            placed.map(|()| Reply::Done)
        }
        Request::Download => client.read(inputs.remove(0)).map(Reply::Data),
        Request::Placement => client.placement(&inputs[0]).map(Reply::Placement),
        Request::Place(target) => client.place(&inputs[0], target).map(|()| Reply::Done),
        Request::Pieces => Ok(Reply::Pieces(
            inputs.iter().map(|input| client.pieces(input)).collect(),
        )),
        Request::StartPool => start_pool(),
        Request::Register(id, data) => {
            return handles.register_handle(id, client.register_tensor_data(data));
        }
        Request::Send(parcel) => {
            parcel.get_or_init(|| client.read(inputs.remove(0)));
            return;
        }
        Request::Receive(id, parcel) => {
            let tensor = match parcel.wait() {
                Ok(data) => client.register_tensor_data(data.clone()),
                Err(error) => client.register_failure(error),
            };
            return handles.register_handle(id, tensor);
        }
        Request::PlaceDeferredLater(targets) => {
            for (tensor, target) in inputs.iter().zip(targets) {
                if let Ok(Placement::Deferred) = client.placement(tensor) {
                    let _ = client.place(tensor, target);
                }
            }
            return;
        }
        Request::GeneratorLater(access) => return client.with_generator(access),
        Request::PlaceLater(target) => return drop(client.place(&inputs[0], target)),
    };
    mailbox.answer(ticket, reply);
}
