//! Random chains of ops on random shapes, with every intermediate result placed at random.

use burn::{
    prelude::*,
    tensor::{
        IndexingUpdateOp,
        activation::{log_softmax, softmax},
    },
};
use burn_shard::{Mesh, download};
use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

use crate::support::{assert_close, indices, noise, offloading, plain};

/// An op's number, a dimension, and a number that the op uses as it likes.
type Step = (u8, usize, usize);
const OPS: u8 = 20;

struct Chain {
    device: Device,
    leaves: Vec<Tensor<3>>,
}

impl Chain {
    fn leaf(&mut self, shape: [usize; 3]) -> Tensor<3> {
        self.leaves
            .push(noise(shape, self.leaves.len(), &self.device).require_grad());
        self.leaves[self.leaves.len() - 1].clone()
    }

    /// Every op is smooth and keeps values small, so that rounding cannot grow into a difference.
    fn apply(&mut self, x: Tensor<3>, (op, dim, n): Step) -> Tensor<3> {
        let shape = x.dims();
        let with = |len| {
            let mut shape = shape;
            shape[dim] = len;
            shape
        };
        let (len, small) = (shape[dim], n % 4 + 1);
        match op {
            0 => x.tanh(),
            1 => x * self.leaf(shape),
            2 => x + self.leaf(with(1)),
            3 => x.clone() * x.sin(),
            4 => x.sum_dim(dim).tanh(),
            5 => x.clone() - x.mean_dim(dim),
            6 => x.clone() * x.mean().unsqueeze(),
            7 => x.swap_dims(dim, n % 3),
            8 => {
                let count = x.shape().num_elements();
                let divisors: Vec<_> = (1..=count).filter(|d| count.is_multiple_of(*d)).collect();
                let first = divisors[n % divisors.len()];
                let second = if (count / first).is_multiple_of(small) {
                    small
                } else {
                    1
                };
                x.reshape([first, second, count / first / second])
            }
            9 => x.narrow(dim, n % len, 1 + n / 7 % (len - n % len)),
            10 => Tensor::cat(vec![x, self.leaf(with(small))], dim),
            11 => x.matmul(self.leaf([1, shape[2], small])).tanh(),
            12 => self.leaf([shape[0], small, shape[1]]).matmul(x).tanh(),
            13 => softmax(x, dim),
            14 => log_softmax(x, dim).sin(),
            15 => x.flip([dim]).cumsum(dim).tanh(),
            16 => x.select(dim, indices([small + 1], len, n, &self.device)),
            17 => x.gather(dim, indices(with(small), len, n, &self.device)),
            18 => {
                let rows = indices([small], len, n, &self.device);
                x.select_assign(dim, rows, self.leaf(with(small)), IndexingUpdateOp::Add)
            }
            _ => x.mask_fill(indices(shape, 2, n, &self.device).bool(), 0.25),
        }
    }
}

/// The result and the gradient of every leaf.
fn run(device: Device, shape: [usize; 3], steps: &[Step]) -> Vec<TensorData> {
    let mut chain = Chain {
        device,
        leaves: Vec::new(),
    };
    let first = chain.leaf(shape);
    let result = steps.iter().fold(first, |x, step| chain.apply(x, *step));
    let grads = (result.clone() * noise(result.dims(), 99, &chain.device))
        .sum()
        .backward();
    let gradients = chain.leaves.iter().map(|leaf| leaf.grad(&grads).unwrap());
    [result]
        .into_iter()
        .chain(gradients)
        .map(|tensor| download(&tensor).unwrap())
        .collect()
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 400,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_chain_of_ops_matches_a_plain_device(
        members in 1..=5usize,
        stress in any::<u64>(),
        shape in [1..=6usize, 1..=6, 1..=6],
        steps in vec((0..OPS, 0..3usize, 0..1000usize), 1..10),
    ) {
        let mesh = Mesh::cpu(members).unwrap();
        mesh.set_stress(Some(stress)).unwrap();
        let got = run(mesh.device().autodiff(), shape, &steps);
        for (index, (got, want)) in got.iter().zip(run(plain(), shape, &steps)).enumerate() {
            assert_close(got, &want, 2e-5, &format!("tensor {index}"));
        }

        let mesh = offloading(members);
        mesh.set_stress(Some(stress)).unwrap();
        prop_assert_eq!(run(mesh.device().autodiff(), shape, &steps), got);
    }
}
