use super::AddNoise;
use crate::cpu::prelude::*;

impl OnCpu for AddNoise {
    fn on_cpu<T: Value>(&self, inputs: Vec<FlexTensor>) -> Vec<FlexTensor> {
        let [mut x] = fixed(inputs);
        let runs = x.storage_mut::<f32>().par_chunks_mut(self.run);
        runs.enumerate().for_each(|(run, values)| {
            let chunks = values.par_chunks_mut(CHUNK).enumerate();
            chunks.for_each(|(chunk, values)| {
                let first = self.index(run * self.run + chunk * CHUNK);
                vectorised!({
                    // A copy, which the compiler knows that no write below can change.
                    let noise = *self;
                    let [scale, shrink] = [noise.scale as f32, noise.shrink as f32];
                    for (index, value) in values.iter_mut().enumerate() {
                        let (u, v) = noise.uniforms(first.wrapping_add(index as u32));
                        *value = shrink * *value + scale * ((-2.0 * ln(u)).sqrt() * sin_pi(v));
                    }
                });
            });
        });
        vec![x]
    }
}
