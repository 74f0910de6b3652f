//! Weights from PyTorch, and back. `reference/record_pytorch.py` made the files with the real libraries.

mod adapters;

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use burn::{
    module::{Lora, Param, ParamGroup},
    nn::{
        BatchNorm, BatchNormConfig, Embedding, EmbeddingConfig, InstanceNorm, InstanceNormConfig,
        LayerNorm, LayerNormConfig, Linear, LinearConfig, LinearLayout, PRelu, PReluConfig,
    },
    prelude::*,
    store::{FloatCastAdapter, ModuleAdapter, PyTorchToBurnAdapter},
    tensor::DType,
};
use burn_shard::{
    Checkpoint, Checkpoints, Consolidation, Error, Export, Mismatches, NamedParams, Policy,
    Precision, PyTorchExport, Snapshot, Storage, WeightFiles,
};
use burn_shard_format::{Weights, nf4, write_weights};
use serde_json::{Value, json};
use tempfile::{TempDir, tempdir};

use crate::support::*;

#[derive(Module, Debug)]
enum Head {
    Dense(Linear),
}

#[derive(Module, Debug)]
struct Net {
    table: Embedding,
    square: Linear,
    norm: LayerNorm,
    columns: Linear,
    square_columns: Linear,
    batch_norm: BatchNorm,
    first: Linear,
    last: Linear,
    /// PyTorch's `classifier`.
    head: Head,
    gain: Param<Tensor<1>>,
}

impl Net {
    fn new(device: &Device) -> Self {
        let columns = |inputs| LinearConfig::new(inputs, 7).with_layout(LinearLayout::Col);
        let first = LinearConfig::new(7, 7).init(device);
        let mut last = LinearConfig::new(7, 7).init(device);
        last.weight = first.weight.clone();
        Self {
            table: EmbeddingConfig::new(11, 4).init(device),
            square: LinearConfig::new(4, 4).init(device),
            norm: LayerNormConfig::new(4).init(device),
            columns: columns(4).init(device),
            square_columns: columns(7).with_bias(false).init(device),
            batch_norm: BatchNormConfig::new(7).init(device),
            first,
            last,
            head: Head::Dense(LinearConfig::new(7, 5).init(device)),
            gain: Param::from_tensor(Tensor::ones([1], device)),
        }
    }

    fn pretrained(site: &Site) -> Self {
        let mut net = Self::new(&site.device);
        pytorch("flat.pt").load(&mut net).unwrap();
        net
    }

    /// Adds adapters of the recorded ranks and alphas.
    fn with_adapters(self) -> Self {
        let mut net = self.no_grad();
        let Head::Dense(head) = net.head;
        net.table = net.table.apply_lora(Lora::new(2, 6.0));
        net.square = net.square.apply_lora(Lora::new(2, 0.5));
        net.columns = net.columns.apply_lora(Lora::new(2, 6.0));
        net.square_columns = net.square_columns.apply_lora(Lora::new(2, 6.0));
        net.head = Head::Dense(head.apply_lora(Lora::new(3, 6.0)));
        net
    }

    fn adapted(site: &Site) -> Self {
        let mut net = Self::pretrained(site).with_adapters();
        pytorch("peft").load_adapter(&mut net).unwrap();
        net
    }

    #[track_caller]
    fn assert_computes(&self, output: &str) {
        let net = self.valid();
        let Head::Dense(head) = &net.head;
        let tokens = Tensor::from_ints([[3, 0, 10, 7, 3]], &net.gain.device());
        let x = net.table.forward(tokens).squeeze_dim::<2>(0);
        let x = net.norm.forward(net.square.forward(x));
        let x = net.square_columns.forward(net.columns.forward(x).tanh());
        let x = net.first.forward(net.batch_norm.forward(x)).tanh();
        let got = head.forward(net.last.forward(x)) * net.gain.val().unsqueeze();
        let want = &tensors(&recorded("outputs.safetensors"))[output];
        assert_close(&got.into_data(), want, 1e-5, output);
    }
}

fn recorded(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("pytorch")
        .join(name)
}

fn for_net(files: WeightFiles) -> WeightFiles {
    let files = files.with_key_remapping(r"^classifier\.", "head.").unwrap();
    files
        .with_from_adapter(PyTorchToBurnAdapter)
        .skip_enum_variants(true)
}

fn without_counts(files: WeightFiles) -> WeightFiles {
    for_net(files)
        .with_ignored_extras("num_batches_tracked$")
        .unwrap()
}

fn pytorch(name: &str) -> WeightFiles {
    without_counts(WeightFiles::open(recorded(name)).unwrap())
}

fn by_path() -> PyTorchExport {
    let export = PyTorchExport::new().skip_enum_variants(true);
    export
        .with_key_remapping(r"^head\.", "classifier.")
        .unwrap()
}

/// The tensors of safetensors, with a scalar as a vector, as `load_state_dict` takes it.
fn tensors(path: &Path) -> BTreeMap<String, TensorData> {
    let weights = Weights::open(path).unwrap();
    let read = |(name, shape): (&str, &[usize])| {
        let values = weights.read_f32(name).unwrap_or_else(|_| {
            let mut count = [0; 8];
            weights.read_into(name, &mut count).unwrap();
            vec![i64::from_le_bytes(count) as f32]
        });
        let shape = if shape.is_empty() { &[1] } else { shape };
        (name.to_owned(), TensorData::new(values, shape.to_vec()))
    };
    weights.shapes().map(read).collect()
}

fn json_in(path: PathBuf) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

fn saved(model: &impl Module, export: Export) -> (Checkpoint, TempDir) {
    let folder = tempdir().unwrap();
    let snapshot = Snapshot::of(model).unwrap().with_export(export).unwrap();
    let step = Checkpoints::new(folder.path()).write(1, snapshot).unwrap();
    (Checkpoint::open(step).unwrap(), folder)
}

fn consolidated(checkpoint: &Checkpoint, options: Consolidation) -> BTreeMap<String, TensorData> {
    let folder = tempdir().unwrap();
    checkpoint.consolidate(&folder, options).unwrap();
    tensors(folder.path())
}

#[test]
fn every_kind_of_state_dict_gives_pytorchs_model() {
    let site = Site::mesh(3, Policy::Stored);
    let mut want = Net::new(&plain());
    pytorch("base.safetensors").load(&mut want).unwrap();
    want.assert_computes("base");
    Net::pretrained(&site).assert_computes("base");

    let chosen = without_counts(WeightFiles::open_at(recorded("two.pt"), "ema").unwrap());
    let index = "bf16/pytorch_model.bin.index.json";
    let names = [
        "flat.pt",
        "legacy.pth",
        "views.pt",
        "no-checksums.pt",
        "training.ckpt",
        "bf16",
        index,
    ];
    for files in names.map(pytorch).into_iter().chain([chosen]) {
        let mut net = Net::new(&site.device);
        files.load(&mut net).unwrap();
        assert_eq!(weights(&net), weights(&want), "{files:?}");
    }
}

#[test]
fn a_file_with_two_state_dicts_needs_a_key() {
    let two = recorded("two.pt");
    assert_says(WeightFiles::open(&two), "several keys, `ema`, `model`");
    assert_says(
        WeightFiles::open_at(&two, "net"),
        "no tensors under `net`, but under `ema`, `model`",
    );
    let whole = WeightFiles::open_at(&two, "").unwrap();
    assert_says(whole.load(&mut Net::new(&plain())), "`model.bias`");
    let beside = recorded("beside.pt");
    assert_says(
        WeightFiles::open(&beside),
        "has `queries` beside the weights under `model`",
    );
    WeightFiles::open_at(beside, "model").unwrap();
    assert_says(
        WeightFiles::open_at(recorded("base.safetensors"), "model"),
        "has no key `model`",
    );
}

#[test]
fn what_the_reader_would_get_wrong_is_refused() {
    for (name, problem) in [
        ("negated.pt", "has a negated view"),
        ("negated.pth", "has a negated view"),
        ("one-name.pt", "two tensors with one name"),
        ("sparse.pt", "not a state dict of dense tensors"),
    ] {
        assert_says(WeightFiles::open_at(recorded(name), ""), problem);
    }
}

#[test]
fn damaged_and_foreign_files_are_refused() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("model.pt");
    let open = |bytes: &[u8]| {
        fs::write(&path, bytes).unwrap();
        WeightFiles::open(&path)
    };
    for name in ["flat.pt", "legacy.pth"] {
        let bytes = fs::read(recorded(name)).unwrap();
        for len in (0..bytes.len()).step_by(97) {
            assert_says(open(&bytes[..len]), "model.pt: is damaged");
        }
    }
    assert_says(
        open(b"<html>Not found</html>"),
        "model.pt: is damaged, or is not",
    );
    assert_says(
        open(b"version https://git-lfs.github.com/spec/v1\n"),
        "git lfs pull",
    );
    assert_says(open(b"\x80\x02}q\x00."), "has no tensors");

    // The first value of a tensor with a storage of its own, and of one that shares it.
    let table = &tensors(&recorded("base.safetensors"))["table.weight"];
    let first = &table.as_bytes()[..4];
    let mut net = Net::pretrained(&Site::plain());
    for name in ["flat.pt", "views.pt"] {
        let mut bytes = fs::read(recorded(name)).unwrap();
        let start = bytes.windows(4).position(|own| own == first).unwrap();
        bytes[start + 3] ^= 1;
        let files = without_counts(open(&bytes).unwrap());
        assert_says(files.load(&mut net), "Invalid checksum");
        net.assert_computes("base");
    }
}

#[test]
fn ignoring_extras_excuses_no_missing_weight() {
    let strict = for_net(WeightFiles::open(recorded("flat.pt")).unwrap());
    let mut net = Net::new(&plain());
    assert_says(
        strict.load(&mut net),
        "unexpected: `batch_norm.num_batches_tracked`; if the module has no use for a tensor, name \
         it in `with_ignored_extras`",
    );
    let lax = strict.clone().with_ignored_extras("").unwrap();
    lax.load(&mut net).unwrap();
    net.assert_computes("base");
    let renamed = lax.with_key_remapping("^gain", "other").unwrap();
    let Err(Error::Mismatch(mismatches)) = renamed.load(&mut net) else {
        panic!("it is to be refused");
    };
    assert_eq!(mismatches.to_string(), "missing: `gain`");
    assert_says(strict.with_ignored_extras("("), "cannot ignore `(`");
}

#[test]
fn a_state_dict_goes_back_as_it_came() {
    let mut want = tensors(&recorded("base.safetensors"));
    let like_files = PyTorchExport::like(&pytorch("flat.pt"));
    for site in Site::all() {
        let net = Net::pretrained(&site);
        let (checkpoint, _folder) = saved(&net, like_files.state_dict(&net).unwrap());
        assert_eq!(consolidated(&checkpoint, Consolidation::new()), want);
        let halves = Consolidation::new().with_precision(Precision::Bf16);
        assert_eq!(
            consolidated(&checkpoint, halves.with_max_file_bytes(200)),
            want
        );
    }

    want.remove("batch_norm.num_batches_tracked").unwrap();
    let net = Net::pretrained(&Site::mesh(3, Policy::Stored));
    let (checkpoint, _folder) = saved(&net, by_path().state_dict(&net).unwrap());
    assert_eq!(consolidated(&checkpoint, Consolidation::new()), want);
    assert_eq!(
        json_in(checkpoint.folder().join("manifest.json"))["version"],
        5
    );
}

#[test]
fn mismatches_are_their_three_lists() {
    let files = for_net(WeightFiles::open(recorded("flat.pt")).unwrap());
    let mut net = Net::new(&plain());
    let mut want = Mismatches::default();
    want.unexpected
        .push("batch_norm.num_batches_tracked".to_owned());
    let report = files.load_partial(&mut net).unwrap();
    assert_eq!(report.to_string(), want.to_string());
    let Err(Error::Mismatch(refused)) = files.load(&mut net) else {
        panic!("it is to be refused");
    };
    for mut found in [report, refused] {
        assert_eq!(found, want);
        assert_eq!(format!("{found:?}"), format!("{want:?}"));
        found.unexpected.clear();
        assert_eq!(found, Mismatches::default());
        assert_eq!(found.to_string(), "");
    }
}

/// PyTorch's also has `lm_head`, which is tied to `wte`, `square` a second time as `again`, and a `pooler`.
#[derive(Module, Debug)]
struct Tied {
    wte: Embedding,
    norm: InstanceNorm,
    activation: PRelu,
    square: Linear,
    logit_scale: Param<Tensor<1>>,
}

impl Tied {
    fn load(path: &Path) -> (Self, WeightFiles) {
        let device = Site::mesh(3, Policy::Stored).device;
        let mut net = Self {
            wte: EmbeddingConfig::new(5, 4).init(&device),
            norm: InstanceNormConfig::new(4).init(&device),
            activation: PReluConfig::new().with_num_parameters(4).init(&device),
            square: LinearConfig::new(4, 4).init(&device),
            logit_scale: Param::from_tensor(Tensor::ones([1], &device)),
        };
        let files = for_net(WeightFiles::open(path).unwrap());
        let files = files
            .with_ignored_extras("^(lm_head|again|pooler)")
            .unwrap();
        files.load(&mut net).unwrap();
        (net, files)
    }
}

#[test]
fn instance_norms_prelus_and_scalars_go_back_as_they_came() {
    // The file also has the states of random generators.
    let (net, files) = Tied::load(&recorded("tied.pt"));
    let mut want = tensors(&recorded("tied.safetensors"));
    let (checkpoint, folder) = saved(&net, PyTorchExport::like(&files).state_dict(&net).unwrap());
    let out = folder.path().join("out");
    checkpoint.consolidate(&out, Consolidation::new()).unwrap();
    assert_eq!(tensors(&out), want);
    let [got, original] =
        [out, recorded("tied.safetensors")].map(|own| Weights::open(own).unwrap());
    assert_eq!(
        Vec::from_iter(got.shapes()),
        Vec::from_iter(original.shapes())
    );

    want.retain(|name, _| {
        !["lm_head", "again", "pooler"]
            .iter()
            .any(|own| name.starts_with(own))
    });
    let (checkpoint, _folder) = saved(&net, by_path().state_dict(&net).unwrap());
    assert_eq!(consolidated(&checkpoint, Consolidation::new()), want);
}

#[test]
fn ignored_extras_follow_their_ties_and_outlive_the_files() {
    let original = tensors(&recorded("tied.safetensors"));
    for name in ["tied.pt", "tied.safetensors"] {
        let folder = tempdir().unwrap();
        let path = folder.path().join(name);
        fs::copy(recorded(name), &path).unwrap();
        let (net, files) = Tied::load(&path);
        let export = PyTorchExport::like(&files).state_dict(&net).unwrap();
        fs::write(&path, "something else").unwrap();

        let (checkpoint, _folder) = saved(&seeded(net), export);
        let got = consolidated(&checkpoint, Consolidation::new());
        for (extra, weight) in [
            ("lm_head.weight", "wte.weight"),
            ("again.weight", "square.weight"),
            ("again.bias", "square.bias"),
        ] {
            assert_ne!(got[weight], original[weight]);
            assert_eq!(got[extra], got[weight], "{extra}");
        }
        assert_ne!(got["norm.bias"], original["norm.bias"]);
        for extra in ["pooler.weight", "pooler.bias"] {
            assert_eq!(got[extra], original[extra], "{extra}");
        }
    }
}

#[test]
fn an_extra_that_may_or_may_not_be_tied_is_refused() {
    let layers = (0..2).map(|_| EmbeddingConfig::new(2, 2).init(&plain()));
    let layers: Vec<_> = layers.collect();
    let (zeros, others) = ([0.0; 4], [1.0, 2.0, 3.0, 4.0]);
    for (values, equals) in [
        ([others; 3], "`0.weight`, `1.weight`"),
        ([others, zeros, zeros], "`1.weight`"),
    ] {
        let folder = tempdir().unwrap();
        let path = folder.path().join("model.safetensors");
        let named = ["0.weight", "1.weight", "extra"].into_iter().zip(values);
        let named = named.map(|(name, own)| (name.to_owned(), vec![2, 2], own.to_vec()));
        write_weights(&path, &Vec::from_iter(named)).unwrap();
        let files = WeightFiles::open(path).unwrap();
        PyTorchExport::like(&files).state_dict(&layers).unwrap();
        let files = files.with_ignored_extras("extra").unwrap();
        assert_says(
            PyTorchExport::like(&files).state_dict(&layers),
            &format!("the ignored `extra` equals {equals}, which"),
        );
    }
}

#[test]
fn adapters_are_merged_as_peft_merges_them() {
    let net = Net::adapted(&Site::mesh(3, Policy::Stored));
    let export = PyTorchExport::like(&pytorch("flat.pt")).state_dict(&net);
    let (checkpoint, _folder) = saved(&net, export.unwrap());
    let want = tensors(&recorded("merged.safetensors"));
    assert_all_close(
        &consolidated(&checkpoint, Consolidation::new()),
        &want,
        1e-6,
    );
}

#[test]
fn a_base_in_half_precision_or_four_bits_loads_and_exports() {
    let factors = tensors(&recorded("peft/adapter_model.safetensors"));
    let base = tensors(&recorded("base.safetensors"));
    let merged = tensors(&recorded("merged.safetensors"));
    for site in [Site::plain(), Site::mesh(3, Policy::Stored)] {
        for (storage, file) in [
            (Storage::Bf16, "bf16"),
            (Storage::F16, "bf16"),
            (Storage::Nf4, "flat.pt"),
        ] {
            let mut net = Net::new(&site.device);
            net.freeze_as(ParamGroup::all(), storage).unwrap();
            pytorch(file).load(&mut net).unwrap();
            let mut net = net.with_adapters();
            pytorch("peft").load_adapter(&mut net).unwrap();
            let mut want = merged.clone();
            for (name, values) in &mut want {
                if storage == Storage::Nf4 && values.shape().len() == 2 {
                    // The blocks of bitsandbytes run along the rows of PyTorch's layout.
                    let exact = floats(&base[name]);
                    let rounded = nf4::expand(&nf4::quantize(&exact), exact.len());
                    let sum = |(i, value): (usize, f32)| value - exact[i] + rounded[i];
                    let sums = values.iter().enumerate().map(sum).collect();
                    *values = TensorData::new::<f32, _>(sums, values.shape().clone());
                }
            }

            let export = PyTorchExport::like(&pytorch(file));
            let (checkpoint, folder) = saved(&net, export.state_dict(&net).unwrap());
            assert_all_close(
                &consolidated(&checkpoint, Consolidation::new()),
                &want,
                1e-6,
            );
            export.save_peft_adapter(&net, &folder).unwrap();
            assert_eq!(
                tensors(&folder.path().join("adapter_model.safetensors")),
                factors
            );
        }
    }
}

/// It was saved on three members from `Net::adapted`, and never changes.
#[test]
fn a_version_5_checkpoint_opens_and_consolidates() {
    let checkpoint = Checkpoint::open(recorded("../checkpoints/v5")).unwrap();
    let want = tensors(&recorded("merged.safetensors"));
    assert_all_close(
        &consolidated(&checkpoint, Consolidation::new()),
        &want,
        1e-6,
    );
    let mut net = Net::new(&plain()).with_adapters();
    checkpoint.load_weights(&mut net).unwrap();
    net.assert_computes("adapted");
}

#[test]
fn an_export_merges_with_the_adapters_scale_or_with_the_given_one() {
    let layer = LinearConfig::new(4, 7).init(&plain());
    let layer = seeded(layer.apply_lora(Lora::new(2, 5.0)));
    let mut export = Export::new();
    export.add_materialized("own", "weight");
    export.add_merged("half", "weight", 1.25);
    export.add_materialized("bias", "bias");
    let (checkpoint, _folder) = saved(&Site::mesh(3, Policy::Stored).put(layer.clone()), export);
    let half = (layer.weight.val() + layer.weight.base()) / 2;
    let want = [
        ("own".to_owned(), layer.weight.val().into_data()),
        ("half".to_owned(), half.into_data()),
        ("bias".to_owned(), layer.bias.unwrap().val().into_data()),
    ];
    assert_all_close(
        &consolidated(&checkpoint, Consolidation::new()),
        &want.into(),
        1e-6,
    );
}

#[test]
fn a_state_dict_that_pytorch_would_misread_is_refused() {
    let net = Net::pretrained(&Site::plain());
    let collapsed = by_path().with_key_remapping("bias", "weight").unwrap();
    assert_says(collapsed.state_dict(&net), "would both be `square.weight`");
    let chain = PyTorchToBurnAdapter.chain(FloatCastAdapter::to(DType::F32));
    let chained = pytorch("flat.pt").with_from_adapter(chain);
    assert_says(
        PyTorchExport::like(&chained).state_dict(&net),
        "no other adapter",
    );
    let everywhere = net.apply_lora(Lora::new(2, 4.0));
    assert_says(
        by_path().state_dict(&everywhere),
        "`first.weight`: it is tied",
    );
}
