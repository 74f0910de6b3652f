//! All that is read and checked before anything is written. A dry run ends after it.

mod earlier;
mod memory;
mod order;
mod passes;
mod room;
mod setup;

use burn::tensor::Device;
use burn_shard::{NamedParams, ParamInfo};

use earlier::EarlierRun;
use memory::{Needs, Workload};
pub(crate) use order::Order;
pub(crate) use setup::Training;

use super::{
    folder::Reservation,
    identity::{Choices, Identity, Provenance, Sources},
    report::Notify,
    settings::{EvalRows, RunRecipe, Tuning},
};
use crate::{
    CausalLm, Error, Event, Objective, Plan, Pretrained, Warning,
    data::{Columns, Dataset, RowReader},
    devices::Hardware,
    hf::{self, Storages},
};

pub(crate) struct PreparedRun {
    /// With the micro-batch and the recomputation that are in effect.
    pub recipe: RunRecipe,
    pub hardware: Hardware,
    pub pretrained: Pretrained,
    pub storages: Storages,
    pub data: Dataset,
    pub eval_data: Option<Dataset>,
    pub plan: Plan,
}

/// Where a run starts from.
pub(crate) struct Start {
    pub earlier: EarlierRun,
    pub order: Order,
    pub identity: Identity,
}

pub(crate) fn prepare(
    mut recipe: RunRecipe,
    objective: &dyn Objective,
    notify: Notify<'_>,
) -> Result<(PreparedRun, Start), Error> {
    // Before the folder is reserved, which is for rank 0 alone.
    let hardware = Hardware::new(&recipe.devices, recipe.ranks, recipe.precision)?;
    let reservation = Reservation::new(&recipe.out, recipe.resume)?;
    hardware.check_residency(recipe.offload.as_ref(), recipe.memory_limit)?;
    let status = format!("opening {}", recipe.model.display());
    notify(Event::Status(&status));
    let (pretrained, origin) = open_model(&recipe, reservation.identity())?;
    let earlier = EarlierRun::read(&recipe, reservation, &pretrained, notify)?;
    earlier.reservation.exports.check(recipe.has_adapters())?;

    let was = earlier.identity.as_ref();
    let mut choices = was.map(|own| own.choices.clone()).unwrap_or_default();
    choices.long_rows = recipe.long_rows.or(choices.long_rows);
    choices.allow_dropped |= recipe.allow_dropped;
    let quantize = pretrained.quantization(match recipe.tuning {
        Tuning::Full => None,
        Tuning::Lora => recipe.quantize,
        Tuning::Adapter => recipe.quantize.or(was.and_then(|was| was.fixed.quantize)),
    });
    let mut lazy = checked_model(&recipe, &pretrained, &choices)?;
    note_dropout(&pretrained, notify);

    let reader = RowReader {
        model: &pretrained,
        objective,
        format: recipe.data_format,
        columns: Columns::new(&recipe.columns, objective.fields())?,
        seq_len: recipe.seq_len,
        long_rows: choices.long_rows,
        allow_dropped: choices.allow_dropped,
        date: origin.date.as_ref().and_then(|date| date.parse().ok()),
    };
    let warn = &mut |text: &str| notify(Event::Warning(Warning::Rows(text.to_owned())));
    let data = reader.read(&recipe.data, warn)?;
    let (data, eval_data) = match &recipe.eval_rows {
        None => (data, None),
        Some(EvalRows::Files(paths)) => (data, Some(reader.read(paths, warn)?)),
        Some(EvalRows::HeldOut(fraction)) => {
            let [data, held_out] = data.hold_out(*fraction, recipe.seed, choices.hold_out)?;
            (data, Some(held_out))
        }
    };
    if choices.stop_rows.is_none() {
        let rows = stop_rows(&recipe, &pretrained, &lazy, &data, notify)?;
        if !choices.stop_rows.insert(rows).is_empty() {
            lazy = checked_model(&recipe, &pretrained, &choices)?;
        }
    }

    if recipe.keep_best && recipe.eval_every.is_none() {
        notify(Event::Warning(Warning::OneEvaluation));
    }
    let sources = Sources {
        objective,
        model: &pretrained,
        quantize,
        data: &data,
        eval_data: eval_data.as_ref(),
    };
    let mut identity = Identity::new(&recipe, &sources, origin, choices)?;
    if let Some(was) = was {
        let mut changes = identity.check_continues(was, &recipe)?;
        changes.extend(earlier.change_in_freezing(&lazy)?);
        if earlier.latest.is_some() {
            for change in changes {
                notify(Event::Warning(change));
            }
        }
    }
    let has_same_rates = was.is_some_and(|was| was.has_rates_of(&identity));
    let order = Order::new(&recipe, data.len(), earlier.step(), earlier.rows_taken())?;
    earlier.check_keeps_model(&recipe, order.steps())?;
    if has_same_rates && let Some(jump) = earlier.jump_in_rate(&identity, order.steps()) {
        notify(Event::Warning(jump));
    }
    pretrained.check_weights()?;

    let storages = Storages::new(&pretrained, &lazy, quantize, &hardware.device)?;
    let work = Workload {
        table: &lazy.param_table()?,
        architecture: lazy.architecture(),
        storages: &storages,
        data: &data,
        eval_data: eval_data.as_ref(),
        members: hardware.members(),
    };
    passes::fit(&mut recipe, &mut identity.choices, &work, notify)?;
    let plan = plan(&recipe, &work, order.steps());
    room::check_room(&recipe, &pretrained, &work, &earlier, &plan)?;

    let prepared = PreparedRun {
        recipe,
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
    Ok((prepared, start))
}

fn plan(recipe: &RunRecipe, work: &Workload<'_>, steps: usize) -> Plan {
    let needs = Needs::new(recipe, recipe.passes(), work);
    let names = |keep: fn(&ParamInfo) -> bool| {
        let kept = work.table.iter().filter(|row| keep(row));
        kept.map(|row| row.name.clone()).collect()
    };
    Plan {
        parameters: work.table.iter().map(ParamInfo::elements).sum(),
        trainable: work.table.iter().map(ParamInfo::trainable_elements).sum(),
        frozen: names(|row| row.trainable_elements() == 0),
        partly_frozen: names(|row| row.trainable_elements() > 0 && row.frozen_elements > 0),
        rows: work.data.len(),
        tokens: work.data.targets,
        steps,
        devices: recipe.devices.clone(),
        state_bytes: needs.state(),
        working_bytes: needs.working,
        offload: needs.offload_plan(),
    }
}

/// Returns the lazy model, once the settings that name its weights have been checked against it.
fn checked_model(
    recipe: &RunRecipe,
    base: &Pretrained,
    choices: &Choices,
) -> Result<CausalLm, Error> {
    let lazy = recipe.set_up(base, choices, &Device::flex().autodiff())?;
    recipe.check_lr_scales(&lazy)?;
    let training = recipe.training(base.architecture(), choices)?;
    training.check(&lazy)?;
    Ok(lazy)
}

fn note_dropout(model: &Pretrained, notify: Notify<'_>) {
    let mut keys = model.config.dropouts();
    if model.adapter.as_ref().is_some_and(|own| own.has_dropout) {
        keys.push("lora_dropout");
    }
    if !keys.is_empty() {
        let keys = keys.join(", ");
        let status = format!("dropout is off, although the config sets {keys}");
        notify(Event::Status(&status));
    }
}

/// Returns the stop tokens that adapters alone could not teach the model to write.
fn stop_rows(
    recipe: &RunRecipe,
    base: &Pretrained,
    model: &CausalLm,
    data: &Dataset,
    notify: Notify<'_>,
) -> Result<Vec<u32>, Error> {
    let table = model.param_table()?;
    let [_, head] = base.architecture().tables();
    let is_trained = table.get(&head).is_some_and(|row| row.frozen_elements == 0);
    if !recipe.has_adapters() || is_trained || table.get(&format!("{head}.lora.a")).is_some() {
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

/// Opens the model. A resume keeps the commit and the date with which its run began.
fn open_model(
    recipe: &RunRecipe,
    earlier: Option<Identity>,
) -> Result<(Pretrained, Provenance), Error> {
    let model = recipe.model.to_string_lossy().into_owned();
    let was = match earlier {
        Some(identity) => identity.origin,
        None => Provenance {
            date: Some(hf::now().to_string()),
            ..Provenance::default()
        },
    };
    let pinned = (was.revision).filter(|_| was.model == model && !recipe.model.exists());
    let revision = recipe.revision.as_ref().or(pinned.as_ref());
    let pretrained = Pretrained::open_at(&recipe.model, revision.map(String::as_str))?
        .with_adapter(recipe.adapter.as_deref())?
        .with_chat_template(recipe.chat_template.as_deref())?
        .with_added_tokens(&recipe.add_tokens)?;
    let origin = Provenance {
        model,
        revision: pretrained.commit().map(str::to_owned),
        date: was.date,
    };
    Ok((pretrained, origin))
}
