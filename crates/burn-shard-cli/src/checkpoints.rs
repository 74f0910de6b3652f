use std::{path::Path, process::ExitCode};

use burn_shard_format::{Checkpoint, Consolidation, Error};

use crate::{Outcome, args::ConsolidateArgs, progress::note, say};

pub fn verify(path: &Path) -> Outcome {
    let checkpoint = Checkpoint::open(path)?;
    let (faults, manifest) = (checkpoint.faults(), checkpoint.manifest());
    if !faults.is_empty() {
        faults
            .iter()
            .for_each(|fault| note(&format!("error: {fault}")));
        return Ok(ExitCode::FAILURE);
    }
    let (tensors, files) = (manifest.tensors.len(), manifest.files.len());
    say(format_args!(
        "{} is intact: {tensors} tensors in {files} files",
        checkpoint.folder().display()
    ));
    Ok(ExitCode::SUCCESS)
}

pub fn consolidate(args: &ConsolidateArgs) -> Result<(), Error> {
    let mut options = Consolidation::new().with_precision(args.dtype);
    if let Some(bytes) = args.max_shard_size {
        options = options.with_max_file_bytes(bytes);
    }
    Checkpoint::open(&args.checkpoint)?.consolidate(&args.out, options)?;
    say(args.out.display());
    Ok(())
}

/// A size such as `5GB`, `500 MiB` or `1000`.
pub fn parse_size(text: &str) -> Result<u64, String> {
    let lower = text.trim().to_lowercase();
    let (number, unit) = lower.split_at(lower.find(char::is_alphabetic).unwrap_or(lower.len()));
    let prefix = unit.trim_end_matches('b');
    let (base, prefix) = prefix
        .strip_suffix('i')
        .map_or((1000f64, prefix), |prefix| (1024.0, prefix));
    let power = ["", "k", "m", "g", "t"]
        .iter()
        .position(|known| *known == prefix);
    let bytes = number
        .trim()
        .parse::<f64>()
        .ok()
        .zip(power)
        .map(|(number, power)| number * base.powi(power as i32));
    let bytes = bytes
        .filter(|bytes| *bytes >= 1.0)
        .map(|bytes| bytes as u64);
    bytes.ok_or_else(|| "write a size such as 5GB or 500MiB".to_owned())
}
