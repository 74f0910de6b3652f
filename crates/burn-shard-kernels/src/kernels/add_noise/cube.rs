use super::AddNoise;
use crate::cube::prelude::*;

#[cube]
fn mix(bits: u32) -> u32 {
    let bits = (bits ^ (bits >> 16)) * 0x7feb_352du32;
    let bits = (bits ^ (bits >> 15)) * 0x846c_a68bu32;
    bits ^ (bits >> 16)
}

/// Draws the same numbers as [`AddNoise::uniforms`].
#[cube(launch, create_dummy_kernel, address_type = "dynamic")]
#[allow(clippy::too_many_arguments)]
fn add_noise_kernel<N: Size>(
    input: &[Vector<f32, N>],
    output: &mut [Vector<f32, N>],
    vectors: usize,
    run: usize,
    stride: u32,
    start: u32,
    low: u32,
    high: u32,
    scale: f32,
    shrink: f32,
) {
    let at = ABSOLUTE_POS;
    if at < vectors {
        let mut z = Vector::<f32, N>::new(0.0f32);
        #[unroll]
        for lane in 0..z.vector_size() {
            let local = at * z.vector_size() + lane;
            let index = start + (local / run) as u32 * stride + (local % run) as u32;
            let first = mix(mix(index ^ low) + high);
            let second = mix(first ^ low ^ 0x9e37_79b9u32);
            let u = 1.0f32 - f32::cast_from(first >> 9) / 8_388_608.0f32;
            let v = f32::cast_from(second >> 9) / 8_388_608.0f32 - 0.499_999_94f32;
            // A GPU's logarithm may be slightly positive just below 1.
            let radius = max(-2.0f32 * u.ln(), 0.0f32).sqrt();
            z.insert(lane, radius * (v * comptime![std::f32::consts::PI]).sin());
        }
        output[at] = input[at] * Vector::new(shrink) + z * Vector::new(scale);
    }
}

impl OnCube for AddNoise {
    const IN_F32: bool = true;

    fn on_cube(&self, inputs: Vec<CubeTensor>) -> Vec<CubeTensor> {
        let [input] = dense(inputs);
        let (grid, vectors) = Grid::elementwise(&input);
        let output = empty_like(&input);
        launch!(
            add_noise_kernel,
            grid,
            buffer(&input),
            buffer(&output),
            vectors,
            self.run,
            self.stride as u32,
            self.start as u32,
            self.key as u32,
            (self.key >> 32) as u32,
            self.scale as f32,
            self.shrink as f32,
        );
        vec![output]
    }
}
