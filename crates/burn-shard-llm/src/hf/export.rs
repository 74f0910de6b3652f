use std::{
    collections::HashSet,
    fs::{self, File},
    io::{self, Write},
    path::Path,
    slice,
};

use burn::{
    module::{ModuleVisitor, Param, ParamId},
    prelude::*,
};
use burn_shard_format::{WEIGHTS_FILE, Writer};

use super::{
    COMPANION_FILES, CONFIG_FILE, Pretrained,
    tensors::{Weight, transpose},
};
use crate::{CausalLm, Error, error::InFile};

pub(super) fn export(source: &Pretrained, model: &CausalLm, folder: &Path) -> Result<(), Error> {
    if folder.exists() {
        return Err(Error::file(folder, "already exists"));
    }
    let staging = folder.with_added_extension("partial");
    if let Some(parent) = staging.parent() {
        fs::create_dir_all(parent).in_file(parent)?;
    }
    fs::create_dir(&staging).in_file(&staging)?;
    let written = write_folder(source, model, &staging);
    let written = written.and_then(|()| fs::rename(&staging, folder).in_file(folder));
    if written.is_err() {
        // The first error is the one to report.
        let _ = fs::remove_dir_all(&staging);
    }
    written
}

fn write_folder(source: &Pretrained, model: &CausalLm, folder: &Path) -> Result<(), Error> {
    let config = format!("{:#}\n", source.config.exported());
    write_synced(&folder.join(CONFIG_FILE), config.as_bytes())?;
    for name in COMPANION_FILES {
        let path = source.folder.join(name);
        match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            content => write_synced(&folder.join(name), &content.in_file(&path)?)?,
        }
    }

    let (weights, extras) = (&source.tensors.weights, &source.tensors.extras);
    let stored = weights
        .iter()
        .flat_map(|weight| &weight.stored)
        .chain(extras);
    let tensors = stored.map(|stored| (stored.unwrapped_name().to_owned(), stored.shape.clone()));
    let mut exporter = Exporter {
        writer: Writer::create(folder.join(WEIGHTS_FILE), tensors)?,
        pending: weights.iter(),
        seen: HashSet::new(),
        result: Ok(()),
    };
    // An adapter's factors have no place in the folder, so they are merged into their weights.
    model.valid().materialize().visit(&mut exporter);
    exporter.result?;
    for extra in extras {
        exporter
            .writer
            .write(&source.weights.read_f32(&extra.name)?)?;
    }
    Ok(exporter.writer.finish()?)
}

fn write_synced(path: &Path, content: &[u8]) -> Result<(), Error> {
    let mut file = File::create_new(path).in_file(path)?;
    file.write_all(content)
        .and_then(|()| file.sync_all())
        .in_file(path)
}

struct Exporter<'a> {
    writer: Writer,
    pending: slice::Iter<'a, Weight>,
    seen: HashSet<ParamId>,
    result: Result<(), Error>,
}

impl Exporter<'_> {
    fn write<const D: usize>(&mut self, tensor: &Tensor<D>) -> Result<(), Error> {
        let mut shape = tensor.dims();
        let weight = self.pending.next();
        if weight.is_some_and(|weight| weight.transposed) {
            shape.reverse();
        }
        let Some(weight) = weight.filter(|weight| weight.stored[0].shape == shape) else {
            return Err(Error::Setting(
                "the model to export has another config".to_owned(),
            ));
        };
        let data = burn_shard::download(tensor)?.convert::<f32>();
        let mut values: Vec<f32> = data.try_into_vec().expect("the data is f32");
        if weight.transposed {
            values = transpose(values, [shape[1], shape[0]]);
        }
        for _ in &weight.stored {
            self.writer.write(&values)?;
        }
        Ok(())
    }
}

impl ModuleVisitor for Exporter<'_> {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        if self.result.is_ok() && self.seen.insert(param.id) {
            self.result = self.write(&param.val());
        }
    }
}
