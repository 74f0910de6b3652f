//! The serving end: a group of members behind a loopback listener.

use std::{
    fmt::Display,
    io,
    net::{Ipv4Addr, SocketAddr, TcpListener},
    sync::LazyLock,
};

use burn::{
    backend::{DispatchDevice, Flex, ir::OperationIr},
    remote::RemoteHost,
    tensor::Device,
};
use burn_remote::server::{BackendServer, TokenAuthorizer, WebSocketTransport};
use burn_router::RouterClient;
use burn_shard_backend::{Group, Sharded};
use burn_shard_kernels::{Kernel, MemberBackend};
use tokio::runtime::{Builder, Runtime};

use super::{
    Link,
    handlers::{answer, cast_ints, forward},
    inner::Inner,
    lazy::watched,
    mailbox::{Mailbox, REQUEST},
    relay::relay,
    rewrite::MESHES,
};
use crate::{
    Error,
    compat::{client::in_large_batches, messages::INT_CAST},
};

/// Burn's client drops the connection at an answer of more than 1 GiB, with its few bytes of framing.
const MAX_READ_BYTES: usize = (1 << 30) - (1 << 10);

pub(super) fn connect(members: Vec<Device>) -> Result<Link, Error> {
    match Inner::of(&members).map_err(Error::Members)? {
        Inner::Flex(devices) => serve(Group::<Flex>::new(devices), members),
        #[cfg(feature = "cube")]
        Inner::Cube(devices) => serve(Group::<burn_cubecl::CubeBackend>::new(devices), members),
    }
}

pub(super) fn serve<B: MemberBackend>(
    group: Group<B>,
    members: Vec<Device>,
) -> Result<Link, Error> {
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

    group.client().set_read_limit(MAX_READ_BYTES);
    let mailbox = Mailbox::default();
    let mut server = BackendServer::<Sharded<B>>::new([group.client().device()])
        .with_authorizer(TokenAuthorizer::new(token.as_str()).map_err(no_connection)?);
    for name in Kernel::NAMES {
        let client = group.client().clone();
        server = server.with_custom_op(name, move |handles, op, _| {
            forward(&client, handles, OperationIr::Custom(op.clone()));
        });
    }
    let client = group.client().clone();
    let requests = mailbox.clone();
    server = server.with_custom_op(REQUEST, move |handles, op, _| {
        answer(&client, &requests, handles, op);
    });
    server = server.with_custom_op(INT_CAST, |handles, op, _| cast_ints(handles, op));
    let relaying = runtime.spawn(relay(relay_listener, server_address, mailbox.clone()));
    let serving = runtime.spawn(server.serve_async(WebSocketTransport::from_listener(listener)));

    let host = RemoteHost::websocket(&format!("ws://{address}")).with_credential(token.as_str());
    let connect = || watched(runtime, &mailbox, || Device::remote_options(&host).init());
    let connected = in_large_batches(|| with_late_timers(connect));
    // The one connection that there will be has a task of its own.
    relaying.abort();
    let device = connected.map_err(|error| {
        serving.abort();
        no_connection(error)
    })?;
    close(&entrance);
    MESHES.lock().push(address);
    let DispatchDevice::Remote(remote) = device.as_dispatch().clone() else {
        unreachable!("a remote host has remote devices");
    };
    let link = Link {
        device,
        own_members: members.len(),
        members,
        remote,
        mailbox,
        control: Box::new(group.client().clone()),
        offloads: false.into(),
        is_limited: false.into(),
    };
    let pool = link.ask([], |_, _| Ok(start_pool()))??;
    // A link is never freed, so neither are its pool and its group.
    std::mem::forget((pool, group));
    Ok(link)
}

/// Makes this thread, which runs the ops, the first of a new pool. Whoever waits for the mesh may be
/// holding every thread of rayon's global one.
fn start_pool() -> Result<rayon::ThreadPool, Error> {
    rayon::ThreadPoolBuilder::new()
        .num_threads(rayon::current_num_threads())
        .thread_name(|index| format!("burn-shard-member-{index}"))
        .use_current_thread()
        .build()
        .map_err(|error| Error::Members(format!("no threads for its members: {error}")))
}

/// An idle thread of Burn's client wakes every 150 µs, only to see whether it should end. The threads that
/// `connect` starts inherit a timer that may be late, and work still wakes them at once.
#[cfg(target_os = "linux")]
fn with_late_timers<R>(connect: impl FnOnce() -> R) -> R {
    use std::num::NonZeroU64;

    use rustix::thread::{current_timer_slack, set_current_timer_slack};

    const SLACK_NANOSECONDS: u64 = 10_000_000;
    let own = current_timer_slack().ok().and_then(NonZeroU64::new);
    let _ = set_current_timer_slack(NonZeroU64::new(SLACK_NANOSECONDS));
    let connected = connect();
    let _ = set_current_timer_slack(own);
    connected
}

#[cfg(not(target_os = "linux"))]
fn with_late_timers<R>(connect: impl FnOnce() -> R) -> R {
    connect()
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

/// Burn's client panics if it gets no descriptors for its runtime, and it tries to make one only once.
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
