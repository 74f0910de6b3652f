//! A few long rows, which the members share as spans.

use burn::{
    nn::{
        EmbeddingConfig, LstmConfig,
        attention::generate_autoregressive_mask,
        transformer::{TransformerEncoderConfig, TransformerEncoderInput},
    },
    prelude::*,
};
use burn_shard::{
    Checkpoint, Checkpoints, Gradients, Mesh, NamedParams, Part, Partition, Placement, Snapshot,
    download,
};

use crate::support::*;

/// Members and rows.
const UNEVEN: [(usize, usize); 4] = [(4, 1), (4, 2), (2, 3), (5, 3)];

/// Each member's bytes beyond `before`, as a multiple of an even share.
fn busiest(mesh: &Mesh, before: &[u64]) -> f64 {
    let grown = held(mesh).into_iter().zip(before);
    let grown: Vec<_> = grown.map(|(now, before)| (now - before) as f64).collect();
    let share = grown.iter().sum::<f64>() / grown.len() as f64;
    grown.into_iter().fold(0.0, f64::max) / share
}

#[test]
fn a_language_model_shares_its_activations_evenly() {
    let source = open("llama");
    for (members, rows) in UNEVEN {
        let batch = |device: &Device| {
            let [ids, targets] = [0, 1].map(|seed| indices([rows, 67], 263, seed, device));
            (ids, targets)
        };
        let (ids, targets) = batch(&plain());
        let want = source.load(&plain()).unwrap().token_losses(ids, targets);

        let mesh = Mesh::cpu(members).unwrap();
        mesh.set_strict(true).unwrap();
        let device = mesh.device().autodiff();
        let model = source.load(&device).unwrap();
        let before = held(&mesh);
        let (ids, targets) = mesh.split(batch(&device));
        let losses = model.token_losses(ids, targets);
        assert_close(&download(&losses).unwrap(), &want.into_data(), 2e-5, "loss");
        let busiest = busiest(&mesh, &before);
        assert!(busiest < 1.2, "{busiest} with {rows} rows on {members}");
    }
}

#[test]
fn burns_own_transformer_shares_them_evenly() {
    let embedding = seeded(EmbeddingConfig::new(50, 8).init(&plain()));
    let config = TransformerEncoderConfig::new(8, 12, 2, 2).with_dropout(0.0);
    let encoder = seeded(config.init(&plain()));
    for (members, rows) in UNEVEN {
        let loss = |model: &(nn::Embedding, nn::transformer::TransformerEncoder),
                    ids: Tensor<2, Int>| {
            let mask = generate_autoregressive_mask(rows, 67, &ids.device());
            let input = TransformerEncoderInput::new(model.0.forward(ids)).mask_attn(mask);
            let output = model.1.forward(input);
            (noise(output.dims(), 1, &output.device()) * output).mean()
        };
        let model = (embedding.clone(), encoder.clone());
        let ids = indices([rows, 67], 50, 0, &plain());
        let want = Gradients::of(&model, loss(&model, ids.clone()).backward());
        let want = gradients(&model, &want);

        let mesh = Mesh::cpu(members).unwrap();
        mesh.set_strict(true).unwrap();
        let model = mesh.shard(model).unwrap();
        let before = held(&mesh);
        let loss = loss(&model, mesh.split(ids));
        let busiest = busiest(&mesh, &before);
        assert!(busiest < 1.2, "{busiest} with {rows} rows on {members}");
        let got = Gradients::of(&model, loss.backward());
        assert_all_close(&gradients(&model, &got), &want, 2e-5);
    }
}

#[test]
fn only_long_rows_that_would_be_uneven_are_cut_into_spans() {
    let mesh = Mesh::cpu(4).unwrap();
    let split = |shape: [usize; 3]| {
        let batch = mesh.split(noise(shape, 0, &plain()));
        mesh.placement(&batch).unwrap()
    };
    let spans = Partition::spans(0, 1, 65, [33, 33, 32, 32]);
    assert!(spans.ranges().eq([0..1, 0..2, 1..2, 1..2]));
    assert!(spans.elements(&[2, 65, 3]).eq([99, 99, 96, 96]));
    assert_eq!(split([2, 65, 3]), Placement::Split(spans));

    let rows = |lens| Placement::Split(Partition::new(0, lens));
    assert_eq!(split([2, 63, 3]), rows([1, 1, 0, 0]));
    assert_eq!(split([7, 65, 3]), rows([2, 2, 2, 1]));
}

#[test]
fn a_loop_over_the_tokens_regroups_its_input_once() {
    let moved = |is_in_spans: bool| {
        let mesh = Mesh::cpu(2).unwrap();
        let model = mesh.shard(LstmConfig::new(4, 4, true).init(&mesh.device()));
        let batch = noise([3, 64, 4], 0, &mesh.device());
        let mut slices = Partition::new(0, [2, 1]);
        if is_in_spans {
            slices = Partition::spans(0, 1, 64, [96, 96]);
        }
        mesh.place(&batch, Placement::Split(slices)).unwrap();
        let _output = model.unwrap().forward(batch, None);
        mesh.report().unwrap().moved_bytes()
    };
    assert_eq!(moved(true), moved(false) + 32 * 4 * 4);
}

#[test]
fn spans_that_do_not_fit_are_refused() {
    let mesh = Mesh::cpu(2).unwrap();
    let x = noise([3, 3], 0, &mesh.device());
    for spans in [
        Partition::spans(0, 0, 3, [4, 5]),
        Partition::spans(0, 2, 3, [4, 5]),
        Partition::spans(0, 1, 9, [4, 5]),
        Partition::spans(0, 1, 3, [4, 4]),
    ] {
        assert_says(mesh.place(&x, Placement::Split(spans)), "cover");
    }
}

#[test]
fn a_weight_in_spans_is_listed_and_saved_but_has_no_shard_to_name() {
    let mesh = Mesh::cpu(2).unwrap();
    let model = mesh.shard(Mlp::new(&mesh.device().autodiff())).unwrap();
    let want = weights(&model);
    let spans = Placement::Stored(Partition::spans(0, 1, 13, [40, 51]));
    mesh.place(&model.hidden.weight.val(), spans).unwrap();

    let table = model.param_table().unwrap();
    assert_eq!(table.get("hidden.weight").unwrap().member_bytes, [160, 204]);
    let shard = model.read_param(Part::of("hidden.weight").shard(0));
    assert_says(shard, "on dims 0 and 1");

    let folder = tempfile::tempdir().unwrap();
    let snapshot = Snapshot::of(&model).unwrap();
    let saved = Checkpoints::new(folder.path()).write(1, snapshot);
    let mut loaded = Mlp::new(&plain());
    loaded.write_param("hidden.weight", [[0.0; 13]; 7]).unwrap();
    let checkpoint = Checkpoint::open(saved.unwrap()).unwrap();
    checkpoint.load_weights(&mut loaded).unwrap();
    assert_eq!(weights(&loaded), want);
}

#[test]
fn a_stored_partition_is_read_back_unless_it_would_lose_elements() {
    let read = |bounds: &[usize]| {
        let mut stored = serde_json::json!(Partition::new(0, [3, 2]));
        stored["bounds"] = bounds.into();
        serde_json::from_value::<Partition>(stored).ok()
    };
    assert_eq!(read(&[0, 3, 5]), Some(Partition::new(0, [3, 2])));
    for bounds in [&[2, 3, 5][..], &[0, 7, 5], &[]] {
        assert_eq!(read(bounds), None, "{bounds:?}");
    }
}
