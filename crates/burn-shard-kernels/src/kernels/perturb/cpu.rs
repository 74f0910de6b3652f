use super::Perturb;
use crate::cpu::prelude::*;

impl OnCpu for Perturb {
    fn on_cpu<T: Value>(&self, inputs: Vec<FlexTensor>) -> Vec<FlexTensor> {
        let [mut base, direction] = fixed(inputs);
        let chunks = (
            base.storage_mut::<f32>().par_chunks_mut(CHUNK),
            direction.storage::<f32>().par_chunks(CHUNK),
        );
        chunks.into_par_iter().for_each(|(base, direction)| {
            vectorised!({
                let scale = self.scale as f32;
                let floor = self.floor.map(|floor| floor as f32);
                for (base, direction) in base.iter_mut().zip(direction) {
                    let size = floor.map_or(1.0, |floor| base.abs() + floor);
                    *base += direction * (size * size) * scale;
                }
            });
        });
        vec![base]
    }
}
