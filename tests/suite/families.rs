//! A family from outside the crate, against its definition. The example `new_family` is checked against
//! transformers.

use std::{fs, path::Path};

use burn::{module::Param, prelude::*};
use burn_shard::{Gradients, Mesh, NamedParams};
use burn_shard_format::write_weights;
use burn_shard_llm::{
    CausalLm, Lora, Pretrained,
    family::{self, Architecture, ConfigError, ConfigJson, Family, Linear, Pass, Table},
};
use serde_json::{Value, json};
use tempfile::tempdir;

use crate::support::*;

/// Each token by itself, under names that no other family has.
#[derive(Clone, Debug, PartialEq)]
struct Bigram {
    has_counter: bool,
}

#[derive(Module, Debug)]
struct Backbone {
    words: Table,
    stack: Vec<Linear>,
    counter: Option<Param<Tensor<1, Int>>>,
}

impl Family for Bigram {
    const MODEL_TYPES: &[&str] = &["bi_gram"];
    type Backbone = Backbone;

    fn read(json: ConfigJson<'_>) -> Result<(Architecture, Self), ConfigError> {
        let embedding = if json.flag("misnamed", false)? {
            "net.wrods.weight"
        } else {
            "net.words.weight"
        };
        let mut architecture = Architecture::new(embedding, json.size("vocab_size", 11)?, 5, 1, 64);
        architecture.head = "out";
        let has_counter = json.flag("counter", false)?;
        Ok((architecture, Self { has_counter }))
    }

    fn init(&self, architecture: &Architecture, device: &Device) -> Backbone {
        let counter = || Param::initialized(Default::default(), Tensor::zeros([1], device));
        Backbone {
            words: Table::new(architecture.vocab_size, 5, device),
            stack: vec![Linear::new(5, 5, false, device)],
            counter: self.has_counter.then(counter),
        }
    }

    fn forward(&self, backbone: &Backbone, pass: Pass<'_>) -> Tensor<2> {
        let embedded = pass.embed(&backbone.words);
        pass.blocks(&backbone.stack, embedded, |layer, x, _| {
            layer.forward(x).tanh()
        })
    }
}

const TENSORS: [(&str, [usize; 2]); 3] = [
    ("net.words.weight", [11, 5]),
    ("net.stack.0.weight", [5, 5]),
    ("out.weight", [11, 5]),
];

fn stored(index: usize) -> Tensor<2> {
    noise(TENSORS[index].1, index, &Device::flex())
}

fn open_bigram(folder: &Path, mut config: Value) -> Result<Pretrained, burn_shard_llm::Error> {
    family::register::<Bigram>()?;
    let folder = tempfile::tempdir_in(folder).unwrap().keep();
    let tensor = |index: usize| {
        let (name, shape) = TENSORS[index];
        (
            name.to_owned(),
            shape.to_vec(),
            floats(&stored(index).into_data()),
        )
    };
    write_weights(&folder.join("model.safetensors"), &[0, 1, 2].map(tensor))?;
    config["model_type"] = json!("bi_gram");
    fs::write(folder.join("config.json"), config.to_string()).unwrap();
    Pretrained::open(folder)
}

fn logits(model: &CausalLm) -> TensorData {
    model
        .forward(indices([5, 4], 11, 1, &model.devices()[0]))
        .into_data()
}

#[test]
fn an_outside_family_loads_takes_adapters_and_exports() {
    let (folder, mesh) = (tempdir().unwrap(), Mesh::cpu(3).unwrap());
    let base = open_bigram(
        folder.path(),
        json!({"architectures": ["BiGramForCausalLM"]}),
    )
    .unwrap();
    let model = base.load(&mesh.device().autodiff()).unwrap();
    let embedded = stored(0).select(0, indices([20], 11, 1, &Device::flex()));
    let want = embedded
        .matmul(stored(1).transpose())
        .tanh()
        .matmul(stored(2).transpose());
    assert_close(
        &logits(&model),
        &want.reshape([5, 4, 11]).into_data(),
        1e-6,
        "the logits",
    );
    assert_eq!(model.num_params(), 55 + 25 + 55);
    assert!(model.to_string().contains("stack"));

    let model = Lora::new(2).apply(model.with_recompute(true), 1).unwrap();
    let table = model.param_table().unwrap();
    let trained = table.iter().filter(|row| row.trainable_elements() > 0);
    assert!(
        trained
            .map(|row| &row.name)
            .eq(["net.stack.0.weight.lora.a", "net.stack.0.weight.lora.b"])
    );
    let before = logits(&model);
    let grads = Gradients::of(
        &model,
        model
            .loss(indices([5, 4], 11, 2, &model.devices()[0]))
            .backward(),
    );
    let model = adamw().step(0.1, model, grads).unwrap();
    assert!(difference(&logits(&model), &before, 1e-3).is_some());

    base.export(&model, folder.path().join("export")).unwrap();
    let exported = Pretrained::open(folder.path().join("export"))
        .unwrap()
        .load(&Device::flex());
    assert_close(
        &logits(&exported.unwrap()),
        &logits(&model),
        1e-5,
        "the export's logits",
    );
}

#[derive(Clone, Debug, PartialEq)]
struct Impostor;

impl Family for Impostor {
    const MODEL_TYPES: &[&str] = &["qwen2"];
    type Backbone = Table;

    fn read(_: ConfigJson<'_>) -> Result<(Architecture, Self), ConfigError> {
        Err(ConfigError::new("it is never asked"))
    }

    fn init(&self, _: &Architecture, device: &Device) -> Table {
        Table::new(1, 1, device)
    }

    fn forward(&self, table: &Table, pass: Pass<'_>) -> Tensor<2> {
        pass.embed(table).flatten(0, 1)
    }
}

#[test]
fn a_familys_mistakes_are_errors_that_name_them() {
    let folder = tempdir().unwrap();
    for (config, cause) in [
        (
            json!({"misnamed": true}),
            "has no embedding `net.wrods.weight` of shape [11, 5]",
        ),
        (
            json!({"counter": true}),
            "`net.counter` is not a float weight",
        ),
        (
            json!({"vocab_size": "many"}),
            "config.json: `vocab_size` is \"many\"",
        ),
        (
            json!({"architectures": ["BiGramForMaskedLM"]}),
            "is not a causal `bi_gram` model",
        ),
    ] {
        assert_says(open_bigram(folder.path(), config), cause);
    }
    assert_says(
        family::register::<Impostor>(),
        "another family has the model type `qwen2`",
    );
    assert_eq!(
        open("qwen2")
            .load(&Device::flex())
            .unwrap()
            .architecture()
            .vocab_size,
        263
    );
}

#[test]
fn models_and_their_folders_cross_threads() {
    fn is_shared<T: Send + Sync>(_: &T) {}
    let base = open("gpt2");
    let model = std::panic::catch_unwind(|| base.load(&Device::flex()).unwrap()).unwrap();
    is_shared(&base);
    is_shared(&model);
    let copy = std::thread::spawn({
        let model = model.clone();
        move || weights(&model)
    });
    assert_eq!(copy.join().unwrap(), weights(&model));
}
