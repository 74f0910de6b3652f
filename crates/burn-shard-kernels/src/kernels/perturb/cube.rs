use super::Perturb;
use crate::cube::prelude::*;

#[cube(launch, create_dummy_kernel, address_type = "dynamic")]
fn perturb_kernel<N: Size>(
    base: &[Vector<f32, N>],
    direction: &[Vector<f32, N>],
    moved: &mut [Vector<f32, N>],
    vectors: usize,
    scale: f32,
    floor: f32,
    #[comptime] adaptive: bool,
) {
    let at = ABSOLUTE_POS;
    if at < vectors {
        let mut step = direction[at];
        if comptime![adaptive] {
            let size = base[at].abs() + Vector::new(floor);
            step *= size * size;
        }
        moved[at] = base[at] + step * Vector::new(scale);
    }
}

impl OnCube for Perturb {
    const IN_F32: bool = true;

    fn on_cube(&self, inputs: Vec<CubeTensor>) -> Vec<CubeTensor> {
        let [base, direction] = dense(inputs);
        let (grid, vectors) = Grid::elementwise(&base);
        let moved = empty_like(&base);
        launch!(
            perturb_kernel,
            grid,
            buffer(&base),
            buffer(&direction),
            buffer(&moved),
            vectors,
            self.scale as f32,
            self.floor.unwrap_or(0.0) as f32,
            self.floor.is_some(),
        );
        vec![moved]
    }
}
