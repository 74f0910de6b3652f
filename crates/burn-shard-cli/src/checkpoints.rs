use std::{path::Path, process::ExitCode};

use burn_shard_format::{Checkpoint, Consolidation, Error};

use crate::{
    Exit,
    args::ConsolidateArgs,
    terminal::{note, say},
};

pub fn verify(path: &Path) -> Exit {
    let checkpoint = Checkpoint::open(path)?;
    let faults = checkpoint.faults();
    let manifest = checkpoint.manifest();
    if !faults.is_empty() {
        for fault in faults {
            note(&format!("error: {fault}"));
        }
        return Ok(ExitCode::FAILURE);
    }
    let all = || [manifest].into_iter().chain(manifest.parts.values());
    let tensors: usize = all().map(|part| part.tensors.len()).sum();
    let files: usize = all().map(|part| part.files.len()).sum();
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
    let mut checkpoint = Checkpoint::open(&args.checkpoint)?;
    if let Some(name) = &args.part {
        checkpoint = checkpoint.part(name)?;
    }
    checkpoint.consolidate(&args.out, options)?;
    say(args.out.display());
    Ok(())
}
