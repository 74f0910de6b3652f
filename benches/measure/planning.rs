//! The time that the planner and the scheduler take, on meshes of more and more members.

use burn::{
    backend::{Flex, ops::FloatTensorOps},
    tensor::TensorData,
};
use burn_router::RouterClient;
use burn_shard_backend::{Control, Group, MeshClient, Sharded, ShardedTensor, Target};
use serde_json::{Value, json};

use crate::Outcome;

type Backend = Sharded<Flex>;

const LAYERS: usize = 100;
const ROWS: usize = 64;
const STEPS: usize = 6;

/// The seconds for the first step, which plans every op, and the least for a later one, which finds
/// them in the cache.
pub fn time(members: usize) -> Outcome<Value> {
    let group = Group::<Flex>::new(vec![Default::default(); members]);
    let client = group.client();
    // No two layers have one shape.
    let layer = |index| placed(client, [64 + index, 65 + index], Target::Weight);
    let weights = (0..LAYERS).map(layer).collect::<Outcome<Vec<_>>>()?;
    let batch = placed(client, [ROWS, 64], Target::Batch)?;

    let mut seconds = Vec::new();
    for _ in 0..STEPS {
        let before = client.planning_time();
        let _gradients = forward_and_backward(batch.clone(), &weights);
        client.flush();
        seconds.push((client.planning_time() - before).as_secs_f64());
    }
    let later = seconds[1..].iter().copied().reduce(f64::min);
    Ok(json!({"members": members, "first": seconds[0], "later": later}))
}

fn placed(
    client: &MeshClient<Flex>,
    shape: [usize; 2],
    target: Target,
) -> Outcome<ShardedTensor<Flex>> {
    let tensor = client.register_tensor_data(TensorData::zeros::<f32, _>(shape));
    client.place(tensor.id(), target)?;
    Ok(tensor)
}

/// The ops of linear layers, without the bridge and autodiff.
fn forward_and_backward(
    batch: ShardedTensor<Flex>,
    weights: &[ShardedTensor<Flex>],
) -> Vec<ShardedTensor<Flex>> {
    let mut inputs = Vec::new();
    let mut x = batch;
    for weight in weights {
        inputs.push(x.clone());
        x = Backend::float_tanh(Backend::float_matmul(x, weight.clone()));
    }
    let mut gradients = Vec::new();
    let mut dy = x;
    for (weight, x) in weights.iter().zip(inputs).rev() {
        gradients.push(Backend::float_matmul(
            Backend::float_transpose(x),
            dy.clone(),
        ));
        dy = Backend::float_matmul(dy, Backend::float_transpose(weight.clone()));
    }
    gradients
}
