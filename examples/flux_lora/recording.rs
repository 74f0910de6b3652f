//! What `tests/reference/flux_lora.py` trained on, and what diffusers and PEFT computed.

use std::{
    collections::BTreeMap,
    error::Error,
    ops::Range,
    path::{Path, PathBuf},
};

use burn::{
    prelude::*,
    store::{ModuleStore, SafetensorsStore, bridge},
};
use burn_shard::Mesh;

use crate::{config::FluxConfig, layers::rotary_tables, model::Conditions};

pub fn path(name: &str) -> PathBuf {
    let examples = Path::new(env!("CARGO_MANIFEST_DIR"));
    examples.join("../tests/cases/flux").join(name)
}

/// Images as a VAE has encoded them, with noise of the same shape.
pub struct Batch {
    pub latents: Tensor<3>,
    pub noise: Tensor<3>,
    pub conditions: Conditions,
}

pub struct Recording<'a> {
    config: &'a FluxConfig,
    tensors: BTreeMap<String, TensorData>,
}

impl<'a> Recording<'a> {
    pub fn read(config: &'a FluxConfig) -> Result<Self, Box<dyn Error>> {
        let tensors = read_tensors(&path("run.safetensors"))?;
        Ok(Self { config, tensors })
    }

    pub fn batches(&self, steps: Range<usize>, mesh: &Mesh) -> impl Iterator<Item = Batch> {
        steps.map(|step| self.batch(step, mesh))
    }

    pub fn batch(&self, step: usize, mesh: &Mesh) -> Batch {
        let positions: Vec<f32> = self.tensors["positions"].iter().collect();
        let conditions = Conditions {
            text: self.rows("text", step, mesh),
            pooled_text: self.rows("pooled_text", step, mesh),
            time: self.rows("time", step, mesh),
            guidance: self
                .config
                .guidance_embeds
                .then(|| self.rows("guidance", step, mesh)),
            rotary: rotary_tables(self.config, positions.as_chunks().0, &mesh.device()),
        };
        Batch {
            latents: self.rows("latents", step, mesh),
            noise: self.rows("noise", step, mesh),
            conditions,
        }
    }

    /// Returns the largest difference from the recorded result of this name, or NaN if there is one.
    pub fn distance(&self, name: &str, own: &TensorData) -> f32 {
        let sizes = differences(own, &self.tensors[name]).map(f32::abs);
        sizes.max_by(f32::total_cmp).unwrap_or(f32::NAN)
    }

    /// Takes one step's rows out of a tensor that has those of all steps, and splits them over the mesh.
    fn rows<const D: usize>(&self, name: &str, step: usize, mesh: &Mesh) -> Tensor<D> {
        let all = &self.tensors[name];
        let shape = all.shape()[1..].to_vec();
        let count = shape.iter().product();
        let values = all.iter::<f32>().skip(step * count).take(count).collect();
        mesh.split(Tensor::from_data(
            TensorData::new(values, shape),
            &mesh.device(),
        ))
    }
}

/// Returns the Euclidean distance between two files of adapters, whose names and shapes must agree.
pub fn adapter_distance(first: &Path, second: &Path) -> Result<f32, Box<dyn Error>> {
    let first = read_tensors(first)?;
    let second = read_tensors(second)?;
    assert!(first.keys().eq(second.keys()));
    let pairs = first.values().zip(second.values());
    let all = pairs.flat_map(|(first, second)| differences(first, second));
    Ok(all.map(|difference| difference.powi(2)).sum::<f32>().sqrt())
}

fn differences(first: &TensorData, second: &TensorData) -> impl Iterator<Item = f32> {
    assert_eq!(first.shape(), second.shape());
    let pairs = first.iter::<f32>().zip(second.iter::<f32>());
    pairs.map(|(first, second)| first - second)
}

fn read_tensors(path: &Path) -> Result<BTreeMap<String, TensorData>, Box<dyn Error>> {
    let mut tensors = BTreeMap::new();
    for (name, tensor) in SafetensorsStore::from_file(path).get_all_tensors()? {
        tensors.insert(name.clone(), bridge::to_data(tensor)?);
    }
    Ok(tensors)
}
