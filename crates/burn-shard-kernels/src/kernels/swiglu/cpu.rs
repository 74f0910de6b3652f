use super::{SwiGlu, SwiGluBackward};
use crate::cpu::prelude::*;

impl OnCpu for SwiGlu {
    fn on_cpu<T: Value>(&self, inputs: Vec<FlexTensor>) -> Vec<FlexTensor> {
        let [mut gate, up] = fixed(inputs);
        let chunks = (
            gate.storage_mut::<T>().par_chunks_mut(CHUNK),
            up.storage::<T>().par_chunks(CHUNK),
        );
        chunks.into_par_iter().for_each(|(gate, up)| {
            vectorised!({
                for (gate, up) in gate.iter_mut().zip(up) {
                    *gate = T::round(gate.widen() * (sigmoid(gate.widen()) * up.widen()));
                }
            });
        });
        vec![gate]
    }
}

impl OnCpu for SwiGluBackward {
    fn on_cpu<T: Value>(&self, inputs: Vec<FlexTensor>) -> Vec<FlexTensor> {
        let [mut gate, mut up, dy] = fixed(inputs);
        let chunks = (
            gate.storage_mut::<T>().par_chunks_mut(CHUNK),
            up.storage_mut::<T>().par_chunks_mut(CHUNK),
            dy.storage::<T>().par_chunks(CHUNK),
        );
        chunks.into_par_iter().for_each(|(gate, up, dy)| {
            vectorised!({
                for ((gate, up), dy) in gate.iter_mut().zip(up).zip(dy) {
                    let sigmoid = sigmoid(gate.widen());
                    let dy = dy.widen();
                    let silu = gate.widen() * sigmoid;
                    *gate = T::round(dy * up.widen() * (sigmoid + silu * (1.0 - sigmoid)));
                    *up = T::round(dy * silu);
                }
            });
        });
        vec![gate, up]
    }
}
