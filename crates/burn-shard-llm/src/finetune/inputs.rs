//! All that is read and checked before anything is written. A dry run ends after it.

use burn::tensor::Device;

use super::{
    Event, Finetune, Notify, Plan, disk,
    earlier::Earlier,
    identity::{Identity, Origin},
    memory::Needs,
    order::Order,
};
use crate::{
    Error, Objective, Pretrained,
    data::{Columns, Dataset, Reader, files},
    devices::Hardware,
    hf::{self, Storages},
};

pub(super) struct Inputs {
    pub hardware: Hardware,
    pub pretrained: Pretrained,
    pub storages: Storages,
    pub data: Dataset,
    pub eval_data: Option<Dataset>,
    pub plan: Plan,
}

/// Where a run starts from.
pub(super) struct Start {
    pub earlier: Earlier,
    pub order: Order,
    origin: Origin,
    /// It takes a pass over the weights, which the dry run of a new run does without.
    identity: Option<Identity>,
}

impl Start {
    pub fn identity(
        &self,
        settings: &Finetune,
        objective: &dyn Objective,
        inputs: &Inputs,
    ) -> Result<Identity, Error> {
        match &self.identity {
            Some(identity) => Ok(identity.clone()),
            None => Identity::new(
                settings,
                objective,
                &inputs.pretrained,
                &inputs.data,
                inputs.eval_data.as_ref(),
                self.origin.clone(),
            ),
        }
    }
}

pub(super) fn read(
    settings: &Finetune,
    objective: &dyn Objective,
    notify: Notify<'_>,
) -> Result<(Inputs, Start), Error> {
    settings.validate()?;
    // Before the folder is claimed, which is for rank 0 alone.
    let hardware = Hardware::new(&settings.devices, settings.mpi, settings.precision)?;
    let hardware = hardware.with_hybrid(settings.hybrid)?;
    let earlier = Earlier::read(settings, &mut |text| notify(Event::Warning(text)))?;
    hardware.check_residency(settings.offload.as_ref(), settings.memory_limit)?;
    let status = format!("opening {}", settings.model.display());
    notify(Event::Status(&status));
    let (pretrained, origin) = open_model(settings, &earlier)?;
    let lazy = settings.set_up(&pretrained, &Device::flex().autodiff())?;
    let storages = Storages::new(&pretrained, &lazy, settings.quantize, &hardware.device)?;
    settings.check_lr_scales(&lazy)?;
    settings.training(pretrained.architecture())?.check(&lazy)?;
    let mut dropouts = pretrained.config.dropouts();
    if pretrained
        .adapter
        .as_ref()
        .is_some_and(|adapter| adapter.has_dropout)
    {
        dropouts.push("lora_dropout");
    }
    if !dropouts.is_empty() {
        let status = format!(
            "dropout is off, although the config sets {}",
            dropouts.join(", ")
        );
        notify(Event::Status(&status));
    }

    let warn = &mut |text: &str| notify(Event::Warning(text));
    if settings.keep_best && settings.eval_every.is_none() {
        warn("without --eval-every, --keep-best has only the last step to choose");
    }
    let reader = Reader {
        model: &pretrained,
        objective,
        format: settings.data_format,
        columns: Columns::new(&settings.columns, objective.fields())?,
        seq_len: settings.seq_len,
        date: origin.date.as_ref().and_then(|date| date.parse().ok()),
    };
    let (data, eval_data) = read_data(settings, &reader, warn)?;

    let mut identity = None;
    let mut has_same_rates = false;
    if let Some(was) = earlier.identity() {
        let now = identity.insert(Identity::new(
            settings,
            objective,
            &pretrained,
            &data,
            eval_data.as_ref(),
            origin.clone(),
        )?);
        let changes = now.check_continues(was, &pretrained, &data, &settings.out)?;
        if earlier.checkpoint.is_some() {
            changes.iter().for_each(|change| warn(change));
        }
        has_same_rates = now.has_rates_of(was);
    }
    let order = Order::new(settings, data.len(), earlier.step(), earlier.rows_taken())?;
    earlier.check_keeps_model(settings, order.steps())?;
    if has_same_rates && let Some(jump) = earlier.jump_in_rate(settings, order.steps()) {
        warn(&jump);
    }
    pretrained.check_weights()?;
    let needs = Needs::new(settings, &lazy, &storages, &data, hardware.members())?;
    needs.check()?;
    let plan = Plan::new(settings, &lazy, &data, order.steps(), &needs)?;
    disk::check_room(settings, &pretrained, &lazy, &storages, &earlier, &plan)?;

    let inputs = Inputs {
        plan,
        hardware,
        pretrained,
        storages,
        data,
        eval_data,
    };
    let start = Start {
        earlier,
        order,
        origin,
        identity,
    };
    Ok((inputs, start))
}

/// The rows to train on, and any to evaluate.
fn read_data(
    settings: &Finetune,
    reader: &Reader<'_>,
    warn: &mut dyn FnMut(&str),
) -> Result<(Dataset, Option<Dataset>), Error> {
    let data = reader.read(&files(Some(&settings.data), &settings.more_data), warn)?;
    if let Some(fraction) = settings.eval_fraction {
        let [data, held_out] = data.hold_out(fraction, settings.seed)?;
        return Ok((data, Some(held_out)));
    }
    match &files(settings.eval_data.as_ref(), &settings.more_eval_data)[..] {
        [] => Ok((data, None)),
        paths => Ok((data, Some(reader.read(paths, warn)?))),
    }
}

/// A resume keeps the commit and the date with which its run began.
fn open_model(settings: &Finetune, earlier: &Earlier) -> Result<(Pretrained, Origin), Error> {
    let model = settings.model.to_string_lossy().into_owned();
    let was = match earlier.identity() {
        Some(identity) => identity.origin.clone().unwrap_or_default(),
        None => Origin {
            date: Some(hf::now().to_string()),
            ..Origin::default()
        },
    };
    let pinned = (was.revision).filter(|_| was.model == model && !settings.model.exists());
    let revision = settings.revision.as_ref().or(pinned.as_ref());
    let pretrained = Pretrained::open_at(&settings.model, revision.map(String::as_str))?
        .with_adapter(settings.adapter.as_deref())?
        .with_chat_template(settings.chat_template.as_deref())?
        .with_added_tokens(&settings.add_tokens)?;
    let origin = Origin {
        model,
        revision: pretrained.commit().map(str::to_owned),
        date: was.date,
    };
    Ok((pretrained, origin))
}
