use super::AdamW;
use crate::cpu::prelude::*;

impl OnCpu for AdamW {
    fn on_cpu<T: Value>(&self, inputs: Vec<FlexTensor>) -> Vec<FlexTensor> {
        let k = self.factors(|value| value as f32);
        let [mut weight, grad, mut moment_1, mut moment_2] = fixed(inputs);
        let chunks = (
            weight.storage_mut::<f32>().par_chunks_mut(CHUNK),
            grad.storage::<f32>().par_chunks(CHUNK),
            moment_1.storage_mut::<f32>().par_chunks_mut(CHUNK),
            moment_2.storage_mut::<f32>().par_chunks_mut(CHUNK),
        );
        chunks.into_par_iter().for_each(|(w, g, m, v)| {
            vectorised!({
                // A copy, which the compiler knows that no write below can change.
                #[allow(clippy::redundant_locals)]
                let k = k;
                for (((w, g), m), v) in w.iter_mut().zip(g).zip(m).zip(v) {
                    let g = k.grad_scale * g;
                    *m = k.beta_1 * *m + k.gain_1 * g;
                    *v = k.beta_2 * *v + k.gain_2 * (g * g);
                    *w = k.shrink * *w - k.rate * *m / (k.unbias * v.sqrt() + k.epsilon);
                }
            });
        });
        vec![weight, moment_1, moment_2]
    }
}
