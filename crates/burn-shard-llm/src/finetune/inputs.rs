//! All that is read and checked before anything is written. A dry run ends after it.

use burn::tensor::Device;
use burn_shard::NamedParams;

use super::{
    Event, Finetune, Notify, Plan,
    choices::Choices,
    disk,
    earlier::Earlier,
    identity::{Identity, Origin},
    memory::{Needs, Work},
    order::Order,
    output::Claim,
    passes,
};
use crate::{
    CausalLm, Error, Objective, Pretrained,
    data::{Columns, Dataset, Reader},
    devices::Hardware,
    hf::{self, Storages},
};

pub(super) struct Inputs {
    /// With the quantization, the micro-batch and the recomputation that are in effect.
    pub settings: Finetune,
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
    pub identity: Identity,
}

pub(super) fn read(
    settings: &Finetune,
    objective: &dyn Objective,
    notify: Notify<'_>,
) -> Result<(Inputs, Start), Error> {
    settings.validate()?;
    let mut settings = settings.clone();
    // Before the folder is claimed, which is for rank 0 alone.
    let hardware = Hardware::new(&settings.devices, settings.mpi, settings.precision)?;
    let hardware = hardware.with_hybrid(settings.hybrid)?;
    let claim = Claim::new(&settings.out, settings.resume)?;
    hardware.check_residency(settings.offload.as_ref(), settings.memory_limit)?;
    notify(Event::Status(&format!(
        "opening {}",
        settings.model.display()
    )));
    let (pretrained, origin) = open_model(&settings, claim.identity())?;
    let earlier = Earlier::read(&settings, claim, &pretrained, &mut |text| {
        notify(Event::Warning(text))
    })?;
    earlier.claim.exports.check(settings.has_adapters())?;

    let was = earlier.identity.as_ref();
    let mut choices = was.map(|own| own.choices.clone()).unwrap_or_default();
    choices.long_rows = settings.long_rows.or(choices.long_rows);
    choices.allow_dropped |= settings.allow_dropped;
    let stored = was
        .filter(|_| settings.adapter.is_some())
        .and_then(Identity::quantization);
    settings.quantize = pretrained.quantization(settings.quantize.or(stored));
    let mut lazy = checked_model(&settings, &pretrained, &choices)?;
    note_dropout(&pretrained, notify);

    let reader = Reader {
        model: &pretrained,
        objective,
        format: settings.data_format,
        columns: Columns::new(&settings.columns, objective.fields())?,
        seq_len: settings.seq_len,
        long_rows: choices.long_rows,
        allow_dropped: choices.allow_dropped,
        date: origin.date.as_ref().and_then(|date| date.parse().ok()),
    };
    let (data, eval_data) = read_data(&settings, &choices, &reader, &mut |text| {
        notify(Event::Warning(text))
    })?;
    if choices.stop_rows.is_none() {
        let rows = stop_rows(&settings, &pretrained, &lazy, &data, notify)?;
        if !choices.stop_rows.insert(rows).is_empty() {
            lazy = checked_model(&settings, &pretrained, &choices)?;
        }
    }

    let warn = &mut |text: &str| notify(Event::Warning(text));
    if settings.keep_best && settings.eval_every.is_none() {
        warn("without --eval-every, --keep-best has only the last step to choose");
    }
    let eval = eval_data.as_ref();
    let mut identity = Identity::new(
        &settings,
        objective,
        &pretrained,
        &data,
        eval,
        origin,
        choices,
    )?;
    if let Some(was) = was {
        let mut changes =
            identity.check_continues(was, settings.allow_changed_data, &settings.out)?;
        changes.extend(earlier.change_in_freezing(&lazy)?);
        if earlier.latest.is_some() {
            changes.iter().for_each(|change| warn(change));
        }
    }
    let has_same_rates = was.is_some_and(|was| identity.has_rates_of(was));
    let order = Order::new(&settings, data.len(), earlier.step(), earlier.rows_taken())?;
    earlier.check_keeps_model(&settings, order.steps())?;
    if has_same_rates && let Some(jump) = earlier.jump_in_rate(&settings, order.steps()) {
        warn(&jump);
    }
    pretrained.check_weights()?;

    let storages = Storages::new(&pretrained, &lazy, settings.quantize, &hardware.device)?;
    let work = Work {
        table: &lazy.param_table()?,
        architecture: lazy.architecture(),
        storages: &storages,
        data: &data,
        eval_data: eval_data.as_ref(),
        members: hardware.members(),
    };
    passes::fit(&mut settings, &mut identity.choices, &work, notify)?;
    let plan = Plan::new(
        &settings,
        &lazy,
        &data,
        order.steps(),
        &Needs::new(&settings, &work),
    )?;
    disk::check_room(&settings, &pretrained, &work, &earlier, &plan)?;

    let inputs = Inputs {
        settings,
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
        identity,
    };
    Ok((inputs, start))
}

/// The lazy model, once the settings that name its weights have been checked against it.
fn checked_model(
    settings: &Finetune,
    base: &Pretrained,
    choices: &Choices,
) -> Result<CausalLm, Error> {
    let lazy = settings.set_up(base, choices, &Device::flex().autodiff())?;
    settings.check_lr_scales(&lazy)?;
    settings
        .training(base.architecture(), choices)?
        .check(&lazy)?;
    Ok(lazy)
}

fn note_dropout(model: &Pretrained, notify: Notify<'_>) {
    let mut keys = model.config.dropouts();
    if model.adapter.as_ref().is_some_and(|own| own.has_dropout) {
        keys.push("lora_dropout");
    }
    if !keys.is_empty() {
        let status = format!(
            "dropout is off, although the config sets {}",
            keys.join(", ")
        );
        notify(Event::Status(&status));
    }
}

/// The stop tokens that adapters alone could not teach the model to write.
fn stop_rows(
    settings: &Finetune,
    base: &Pretrained,
    model: &CausalLm,
    data: &Dataset,
    notify: Notify<'_>,
) -> Result<Vec<u32>, Error> {
    let (table, [_, head]) = (model.param_table()?, base.architecture().tables());
    let is_trained = table.get(&head).is_some_and(|row| row.frozen_elements == 0);
    if !settings.has_adapters() || is_trained || table.get(&format!("{head}.lora.a")).is_some() {
        return Ok(Vec::new());
    }
    let rows = base.untrained_stops(|id| data.predicts(id))?;
    for id in &rows {
        let status = format!(
            "the model never learnt its stop token {id}, so that row of `{head}` is trained too"
        );
        notify(Event::Status(&status));
    }
    Ok(rows)
}

/// The rows to train on, and any to evaluate.
fn read_data(
    settings: &Finetune,
    choices: &Choices,
    reader: &Reader<'_>,
    warn: &mut dyn FnMut(&str),
) -> Result<(Dataset, Option<Dataset>), Error> {
    let data = reader.read(&settings.data, warn)?;
    if let Some(fraction) = settings.eval_fraction {
        let [data, held_out] = data.hold_out(fraction, settings.seed, choices.hold_out)?;
        return Ok((data, Some(held_out)));
    }
    match &settings.eval_data[..] {
        [] => Ok((data, None)),
        paths => Ok((data, Some(reader.read(paths, warn)?))),
    }
}

/// A resume keeps the commit and the date with which its run began.
fn open_model(
    settings: &Finetune,
    earlier: Option<Identity>,
) -> Result<(Pretrained, Origin), Error> {
    let model = settings.model.to_string_lossy().into_owned();
    let was = match earlier {
        Some(identity) => identity.origin,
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
