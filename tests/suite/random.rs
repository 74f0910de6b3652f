//! Random tensors are the same on every mesh, and follow their distributions.

use burn::{
    nn::DropoutConfig,
    prelude::*,
    tensor::{DType, Distribution},
};
use burn_shard::{Mesh, Partition, Placement, download};

use crate::support::noise;

fn seeded_mesh(members: usize, seed: u64) -> Mesh {
    let mesh = Mesh::cpu(members).unwrap();
    mesh.device().seed(seed);
    mesh
}

#[test]
fn draws_do_not_depend_on_the_members_or_the_placements() {
    let draws = |mesh: Mesh| {
        let device = mesh.device();
        let distributions = [
            Distribution::Default,
            Distribution::Uniform(-3.0, 5.0),
            Distribution::Normal(1.0, 2.0),
            Distribution::Bernoulli(0.3),
        ];
        distributions.map(|distribution| {
            let floats = Tensor::<3>::random([5, 3, 7], distribution, &device);
            let ints = Tensor::<2, Int>::random([7, 2], distribution, &device);
            let reshaped = floats.swap_dims(0, 1).reshape([15, 7]) * 2.0;
            (
                download(&mesh.split(reshaped)).unwrap(),
                download(&mesh.split(ints)).unwrap(),
            )
        })
    };
    let want = draws(seeded_mesh(1, 7));
    for members in 2..=5 {
        assert_eq!(draws(seeded_mesh(members, 7)), want);
        let stressed = seeded_mesh(members, 7);
        stressed.set_stress(Some(1)).unwrap();
        assert_eq!(draws(stressed), want);
    }
    assert_ne!(draws(seeded_mesh(3, 8)), want);
}

#[test]
fn a_random_tensor_has_one_value_however_often_it_is_built() {
    let mesh = Mesh::cpu(3).unwrap();
    let random = Tensor::<2>::random([5, 4], Distribution::Default, &mesh.device());
    let by_columns = random.zeros_like();
    mesh.place(&by_columns, Placement::Split(Partition::new(1, [1, 0, 3])))
        .unwrap();
    let by_rows = mesh.split(random.zeros_like());

    let want = download(&random).unwrap();
    assert_eq!(download(&(by_rows + random.clone())).unwrap(), want);
    assert_eq!(download(&(by_columns + random.clone())).unwrap(), want);
    assert_ne!(
        download(&random.random_like(Distribution::Default)).unwrap(),
        want
    );
}

#[test]
fn dropout_drops_the_same_elements_on_any_mesh() {
    let dropped = |members| {
        let mesh = seeded_mesh(members, 3);
        let x = mesh
            .split(noise([5, 40], 0, &mesh.device().autodiff()))
            .require_grad();
        let y = DropoutConfig::new(0.25).init().forward(x.clone());
        let grad = x.grad(&y.clone().sum().backward()).unwrap();
        assert!(mesh.report().unwrap().fallbacks.is_empty());
        [y, grad].map(|tensor| download(&tensor).unwrap().iter::<f32>().collect::<Vec<_>>())
    };
    let [y, grad] = dropped(1);
    let zeros = y.iter().filter(|value| **value == 0.0).count();
    assert!((30..70).contains(&zeros), "{zeros} of 200 are dropped");
    assert!(
        y.iter()
            .zip(&grad)
            .all(|(y, grad)| (*y == 0.0) == (*grad == 0.0))
    );
    for members in 2..=7 {
        assert_eq!(dropped(members), [y.clone(), grad.clone()]);
    }
}

#[test]
fn draws_have_the_moments_of_their_distribution() {
    const COUNT: usize = 40_000;
    let mesh = seeded_mesh(3, 0);
    for (distribution, mean, variance) in [
        (Distribution::Default, 0.5, 1.0 / 12.0),
        (Distribution::Uniform(-3.0, 9.0), 3.0, 12.0),
        (Distribution::Normal(-1.0, 2.0), -1.0, 4.0),
        (Distribution::Bernoulli(0.2), 0.2, 0.16),
    ] {
        let random = mesh.split(Tensor::<1>::random([COUNT], distribution, &mesh.device()));
        let values: Vec<f64> = download(&random)
            .unwrap()
            .iter::<f64>()
            .map(|v| v - mean)
            .collect();
        let average = |f: &dyn Fn(usize) -> f64| (0..COUNT).map(f).sum::<f64>() / COUNT as f64;
        // Five standard errors.
        let limit = 5.0 / (COUNT as f64).sqrt();
        assert!(average(&|i| values[i]).abs() < limit * f64::sqrt(variance));
        assert!((average(&|i| values[i] * values[i]) / variance - 1.0).abs() < 1.5 * limit);
        assert!((average(&|i| values[i] * values[(i + 1) % COUNT]) / variance).abs() < limit);
    }
}

#[test]
fn a_uniform_draw_stays_below_its_upper_end() {
    let device = seeded_mesh(3, 0).device();
    let halves = Tensor::<1>::random([5000], Distribution::Default, (&device, DType::BF16));
    assert!(
        download(&halves)
            .unwrap()
            .iter::<f32>()
            .all(|value| (0.0..1.0).contains(&value))
    );

    let ints = Tensor::<1, Int>::random([500], Distribution::Uniform(-2.0, 3.0), &device);
    let seen: std::collections::BTreeSet<i32> = download(&ints).unwrap().iter().collect();
    assert!(seen.into_iter().eq(-2..3));
}
