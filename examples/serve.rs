//! Serves a CPU mesh in stress mode on loopback, so that any Burn program or test suite can be run
//! against the sharding backend without a change:
//!
//! ```sh
//! cargo run -p burn-shard-examples --example serve -- 3000 3
//! BURN_DEVICE=remote BURN_REMOTE_ADDRESS=ws://127.0.0.1:3000 your-program
//! ```
//!
//! Burn's default remote device presents no token, so, unlike a `Mesh`, this server asks for none:
//! anyone on the machine can use it while it runs.

use std::{
    env,
    error::Error,
    net::{Ipv4Addr, TcpListener},
};

use burn::backend::{Flex, FlexDevice};
use burn_remote::server::{BackendServer, WebSocketTransport};
use burn_router::RouterClient;
use burn_shard_backend::{Control, Group, Sharded};

fn main() -> Result<(), Box<dyn Error>> {
    let args: Vec<_> = env::args().skip(1).collect();
    let (port, members, seed) = match args.as_slice() {
        [port, members] => (port.parse()?, members.parse()?, 0),
        [port, members, seed] => (port.parse()?, members.parse()?, seed.parse()?),
        _ => return Err("usage: serve PORT MEMBERS [SEED]".into()),
    };
    let group = Group::<Flex>::new(vec![FlexDevice; std::num::NonZero::get(members)]);
    group.client().set_stress(Some(seed));

    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port))?;
    println!(
        "serving {members} members at ws://{}",
        listener.local_addr()?
    );
    let server = BackendServer::<Sharded<Flex>>::new([group.client().device()]);
    Ok(server.serve(WebSocketTransport::from_listener(listener))?)
}
