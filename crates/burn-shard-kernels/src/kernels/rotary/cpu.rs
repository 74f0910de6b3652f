use super::Rotary;
use crate::cpu::prelude::*;

impl OnCpu for Rotary {
    fn on_cpu<T: Value>(&self, inputs: Vec<FlexTensor>) -> Vec<FlexTensor> {
        let [mut x, cos, sin] = fixed(inputs);
        let [_, tokens, heads, width] = x.shape().dims();
        let half = width / 2;
        let sign = self.sign();
        let by_token = x.storage_mut::<T>().par_chunks_mut(heads * width);
        let tasks = by_token.with_min_len(CHUNK.div_ceil(heads * width));
        tasks.enumerate().for_each(|(index, token)| {
            let [cos, sin] =
                [&cos, &sin].map(|t| &t.storage::<f32>()[index % tokens * half..][..half]);
            vectorised!({
                for head in token.chunks_exact_mut(width) {
                    let (first, second) = head.split_at_mut(half);
                    for (((a, b), cos), sin) in first.iter_mut().zip(second).zip(cos).zip(sin) {
                        let x = a.widen();
                        let y = b.widen();
                        *a = T::round(x * cos - y * sin * sign);
                        *b = T::round(y * cos + x * sin * sign);
                    }
                }
            });
        });
        vec![x]
    }
}
