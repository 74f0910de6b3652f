use std::path::PathBuf;

use burn::prelude::*;
use burn_shard::download;
use serde::{Deserialize, Serialize};

use crate::{
    CausalLm, Column, Devices, Error, LongRows, MicroBatch, Objective, Offload, Precision,
    Pretrained, Quantization, RowFormat, Setting,
    data::{Columns, Dataset, RowReader},
    devices::{Hardware, Ranks},
    hf,
    objective::CrossEntropy,
};

/// The settings of an evaluation. [`Evaluate::run`] carries it out.
///
/// ```no_run
/// let mut settings = burn_shard_llm::Evaluate::new("runs/first/model", "eval.jsonl");
/// settings.batch_size = 4;
/// let evaluation = settings.run(|warning| eprintln!("{warning}"))?;
/// println!("a perplexity of {:.2} over {} tokens", evaluation.perplexity, evaluation.tokens);
/// # Ok::<(), burn_shard_llm::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Evaluate {
    /// A model's folder or hub id.
    pub model: PathBuf,
    /// The branch, tag or commit of a model on the hub. By default, `main`.
    pub revision: Option<String>,
    /// The folder of a LoRA adapter from PEFT or from a run, which is applied to the model.
    pub adapter: Option<PathBuf>,
    /// Whether to hold the linear layers in the blocks in fewer bits. By default, as the adapter was trained.
    pub quantize: Option<Quantization>,
    /// A file with a chat template to use in place of the model's.
    pub chat_template: Option<PathBuf>,
    /// The data files, as for fine-tuning.
    pub data: Vec<PathBuf>,
    /// The kind of its rows, if their fields leave that open.
    pub data_format: Option<RowFormat>,
    /// Fields that are in columns of other names.
    pub columns: Vec<Column>,
    /// Where to compute.
    pub devices: Devices,
    /// Whether to make one mesh of the `devices` of every rank that `mpirun` or `srun` has started. Only
    /// rank 0 then returns. It needs the `mpi` feature.
    pub mpi: bool,
    /// With `mpi`, whether to use [hybrid sharding](burn_shard::Mesh::with_hybrid_sharding).
    pub hybrid: bool,
    /// The dtype to compute in.
    pub precision: Precision,
    /// Where the weights go that do not stay on the members. No result changes.
    pub offload: Option<Offload>,
    /// The most bytes of tensors on all members together. With `offload` and without a limit, no
    /// weight stays.
    pub memory_limit: Option<u64>,
    /// Rows a pass, over all members.
    pub batch_size: usize,
    /// The most tokens in a row. By default, the model's number of positions.
    pub seq_len: Option<usize>,
    /// What becomes of a longer row.
    pub long_rows: Option<LongRows>,
    /// Whether to accept rows from which the chat template leaves something out.
    pub allow_dropped: bool,
    /// Whether rows share sequences in place of being padded. They never see each other.
    pub pack: bool,
}

/// How well a model predicts the targets of a dataset. [`Evaluate`] has an example.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Evaluation {
    /// The mean cross-entropy over all target tokens, or the mean of a run's own [`Objective`].
    pub loss: f64,
    /// Its exponential.
    pub perplexity: f64,
    /// The number of those tokens.
    pub tokens: usize,
}

impl Evaluate {
    /// The default settings, whose fields can then be changed.
    pub fn new(model: impl Into<PathBuf>, data: impl Into<PathBuf>) -> Self {
        Self {
            model: model.into(),
            revision: None,
            adapter: None,
            quantize: None,
            chat_template: None,
            data: vec![data.into()],
            data_format: None,
            columns: Vec::new(),
            devices: Devices::Cpu(1),
            mpi: false,
            hybrid: false,
            precision: Precision::F32,
            offload: None,
            memory_limit: None,
            batch_size: 8,
            seq_len: None,
            long_rows: None,
            allow_dropped: false,
            pack: false,
        }
    }

    /// Evaluates every row once. `warn` gets what the user should know about the data.
    pub fn run(&self, mut warn: impl FnMut(&str)) -> Result<Evaluation, Error> {
        if self.batch_size == 0 {
            return Err(Setting::BatchSize.refuse("the batch size must be at least 1, not 0"));
        }
        let ranks = Ranks::new(self.mpi, self.hybrid)?;
        let hardware = Hardware::new(&self.devices, ranks, self.precision)?;
        hardware.set_residency(self.offload.as_ref(), self.memory_limit)?;
        let pretrained = Pretrained::open_at(&self.model, self.revision.as_deref())?
            .with_adapter(self.adapter.as_deref())?
            .with_chat_template(self.chat_template.as_deref())?;
        let reader = RowReader {
            model: &pretrained,
            objective: &CrossEntropy,
            format: self.data_format,
            columns: Columns::new(&self.columns, &[])?,
            seq_len: self.seq_len,
            long_rows: self.long_rows,
            allow_dropped: self.allow_dropped,
            date: Some(hf::now()),
        };
        let data = reader.read(&self.data, &mut warn)?;
        let quantization = pretrained.quantization(self.quantize);
        let model = pretrained.load_compact(&hardware.device, quantization, &mut warn)?;
        let rows = self.batch_size;
        evaluate(&model, &CrossEntropy, &data, &hardware, rows, self.pack)
    }
}

pub(crate) fn evaluate(
    model: &CausalLm,
    objective: &dyn Objective,
    data: &Dataset,
    hardware: &Hardware,
    batch_size: usize,
    pack: bool,
) -> Result<Evaluation, Error> {
    let model = model.valid();
    let mut total = 0.0;
    let mut count = 0;
    for start in (0..data.len()).step_by(batch_size) {
        let examples = data.examples(start..data.len().min(start.saturating_add(batch_size)))?;
        if !examples.is_empty() {
            let batch = MicroBatch::new(&model, &examples, hardware, pack, &hardware.device, None);
            let losses = download(&objective.loss(&batch))?;
            total += losses.iter::<f64>().sum::<f64>();
            count += objective.mean().count(&examples);
        }
    }
    match total / count as f64 {
        loss if loss.is_finite() => Ok(Evaluation {
            loss,
            perplexity: loss.exp().min(f64::MAX),
            tokens: data.targets,
        }),
        loss => Err(Error::NonFinite(format!(
            "the evaluation loss is not finite ({loss})"
        ))),
    }
}
