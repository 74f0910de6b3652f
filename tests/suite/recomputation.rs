//! A recomputed block has the results of the same block run once, whatever its inputs and outputs, and
//! whatever another thread draws.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    thread,
};

use burn::{
    module::Param,
    nn::{
        DropoutConfig, Linear, LinearConfig,
        attention::generate_autoregressive_mask,
        transformer::{TransformerDecoderConfig, TransformerDecoderInput},
    },
    prelude::*,
    tensor::Distribution,
};
use burn_shard::{
    Gradients, Policy, download,
    ops::{TensorMapper, Tensors, recompute},
};

use crate::support::*;

fn draw(device: &Device) {
    Tensor::<2>::random([16, 7], Distribution::Default, device).into_data();
}

/// With weights and inputs of 1, the first weight's gradient is the output.
fn is_gradient_right(site: &Site, within_block: fn(&Device)) -> bool {
    let ones = || Tensor::<2>::ones([16, 7], &site.device);
    let model = site.put(Vec::from_iter((0..4).map(|_| Param::from_tensor(ones()))));
    let dropout = move |x: Tensor<2>| {
        within_block(&x.device().inner());
        DropoutConfig::new(0.1).init().forward(x)
    };
    let block = move |weight: &Param<Tensor<2>>, x| {
        dropout(recompute(weight, dropout(x), move |weight, x| {
            dropout(x * weight.val())
        }))
    };
    let y = model
        .iter()
        .fold(ones(), |x, weight| recompute(weight, x, block));
    let grad = model[0].grad(&y.clone().sum().backward()).unwrap();
    let y = y.into_data();
    floats(&y).contains(&0.0) && difference(&grad.into_data(), &y, 1e-5).is_none()
}

fn beside_a_loader(site: &Site) {
    let draw_elsewhere =
        |device: &Device| thread::scope(|scope| drop(scope.spawn(|| draw(device))));
    assert!(is_gradient_right(site, draw_elsewhere));

    let (is_done, device) = (AtomicBool::new(false), site.device.clone().inner());
    let right = thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Relaxed) {
                draw(&device);
            }
        });
        let right = (0..20).filter(|_| is_gradient_right(site, |_| ())).count();
        is_done.store(true, Relaxed);
        right
    });
    assert_eq!(right, 20);
}

#[test]
fn a_loader_thread_changes_no_gradient_on_a_mesh() {
    beside_a_loader(&Site::mesh(3, Policy::Stored));
}

#[test]
fn a_loader_thread_changes_no_gradient_on_a_plain_device() {
    beside_a_loader(&Site::plain());
}

#[test]
fn a_block_without_draws_runs_again_in_the_backward_pass_on_a_plain_device() {
    static RUNS: AtomicUsize = AtomicUsize::new(0);

    let weight = Param::from_tensor(noise([3, 2], 0, &plain()));
    let is_recomputed = || {
        let y = recompute(&weight, noise([3, 2], 1, &plain()), |weight, x| {
            RUNS.fetch_add(1, Relaxed);
            x * weight.val()
        });
        let before = RUNS.load(Relaxed);
        y.sum().backward();
        RUNS.load(Relaxed) > before
    };
    // Other tests draw from the same generator, and then the block is simply run.
    assert!((0..100_000).any(|_| is_recomputed()));
}

/// Runs the blocks of a program with recomputation or without, and counts their runs.
#[derive(Clone)]
struct Blocks {
    recomputes: bool,
    runs: Arc<AtomicUsize>,
}

impl Blocks {
    fn new(recomputes: bool) -> Self {
        let runs = Arc::default();
        Self { recomputes, runs }
    }

    fn run<M: Module + 'static, I: Tensors + Clone + Send + 'static, O: Tensors>(
        &self,
        block: &M,
        input: I,
        forward: impl Fn(&M, I) -> O + Send + 'static,
    ) -> O {
        let runs = self.runs.clone();
        let counted = move |block: &M, input| {
            runs.fetch_add(1, Relaxed);
            forward(block, input)
        };
        match self.recomputes {
            true => recompute(block, input, counted),
            false => counted(block, input),
        }
    }
}

/// Returns the loss, the gradients that there are, and the weights and running statistics.
fn results(model: &impl Module, loss: Tensor<1>) -> Named {
    let mut results = gradients(model, &Gradients::of(model, loss.backward()));
    // Burn holds back the update of running statistics until `valid`.
    let values = weights(&model.valid()).into_iter();
    results.extend(values.map(|(name, value)| (format!("value of {name}"), value)));
    results.insert("loss".into(), download(&loss).unwrap());
    results
}

/// Compares a program under recomputation, in which its blocks run `runs` times in all, with the same
/// program without it on a plain device.
fn assert_unchanged(runs: usize, program: impl Fn(&Site, &Blocks) -> Named) {
    let want = program(&Site::plain(), &Blocks::new(false));
    let mut checkpointing = Site::mesh(4, Policy::Whole);
    checkpointing.device = checkpointing.device.gradient_checkpointing();
    for site in [Site::mesh(3, Policy::Stored), checkpointing] {
        let blocks = Blocks::new(true);
        assert_all_close(&program(&site, &blocks), &want, 1e-5);
        assert_eq!(blocks.runs.load(Relaxed), runs);
    }
    // The count is not known here: when another test draws meanwhile, a block is simply run.
    assert_all_close(&program(&Site::plain(), &Blocks::new(true)), &want, 1e-5);
}

fn layers<const N: usize>(site: &Site) -> [Linear; N] {
    site.put(seeded(
        [(); N].map(|()| LinearConfig::new(7, 7).init(&site.device)),
    ))
}

#[test]
fn conditioning_and_an_auxiliary_loss_get_their_gradients() {
    assert_unchanged(6, |site, blocks| {
        let model = layers::<4>(site);
        let time = model[0].forward(site.batch(0));
        let mut x = site.split(noise([5, 2, 7], 1, &site.device));
        let mut loss = Tensor::zeros([1], &site.device);
        for layer in &model[1..] {
            let penalty;
            (x, penalty) = blocks.run(layer, (x, time.clone()), |layer, (x, time)| {
                let hidden = layer.forward(x * time.unsqueeze_dim(1));
                (hidden.clone().tanh(), hidden.square().mean())
            });
            loss = loss + penalty;
        }
        results(&model, loss + x.sin().mean())
    });
}

#[test]
fn the_second_run_waits_for_an_output_that_is_far_from_the_loss() {
    for far in 0..2 {
        assert_unchanged(2, |site, blocks| {
            let model = layers::<1>(site);
            let mut outputs = blocks.run(&model[0], site.batch(0), |layer, x| {
                let hidden = layer.forward(x);
                [hidden.clone().sin(), hidden.cos()]
            });
            for _ in 0..9 {
                outputs[far] = outputs[far].clone().sin();
            }
            let [first, second] = outputs;
            results(&model, (first * second).sum())
        });
    }
}

#[test]
fn a_weight_that_leads_only_to_an_unused_output_gets_no_gradient() {
    for used in 0..2 {
        assert_unchanged(2, |site, blocks| {
            let model = layers::<2>(site);
            let outputs = blocks.run(&model, site.batch(0), |layers, x| {
                Vec::from_iter(layers.iter().map(|layer| layer.forward(x.clone())))
            });
            let results = results(&model, outputs[used].clone().square().mean());
            assert!(!results.contains_key(&format!("{}.weight", 1 - used)));
            results
        });
    }
}

#[test]
fn an_earlier_layer_that_leads_only_to_an_unused_output_gets_zeros() {
    let site = Site::mesh(3, Policy::Stored);
    let model = layers::<2>(&site);
    let input = (model[0].forward(site.batch(0)), site.batch(1));
    let (_, used) = recompute(&model[1], input, |layer, (a, b)| {
        (a.sin(), layer.forward(b))
    });
    assert_eq!(floats(&results(&model, used.sum())["0.bias"]), [0.0; 7]);
}

#[test]
fn a_tensor_may_be_given_twice_returned_twice_passed_through_or_detached() {
    assert_unchanged(2, |site, blocks| {
        let model = layers::<2>(site);
        let x = model[0].forward(site.batch(0));
        let input = [x.clone(), x.clone(), x.clone().detach()];
        let outputs = blocks.run(&model[1], input, |layer, [a, b, constant]| {
            let y = layer.forward(a.clone() * b.clone().sin());
            vec![y.clone(), y, a, b.detach(), constant, layer.weight.val()]
        });
        assert!(!outputs[4].is_tracked());
        let terms = (1..).zip(outputs).map(|(k, y)| (y * k).sin().mean());
        results(&model, terms.fold(x.mean(), Tensor::add))
    });
}

#[derive(Clone)]
struct Tokens {
    hidden: Tensor<3>,
    order: Tensor<1, Int>,
    padding: Option<Tensor<3, Bool>>,
    scale: f32,
}

impl Tensors for Tokens {
    fn map_tensors(self, mapper: &mut TensorMapper<'_>) -> Self {
        Self {
            hidden: mapper.map(self.hidden),
            order: mapper.map(self.order),
            padding: mapper.map(self.padding),
            scale: self.scale,
        }
    }
}

#[test]
fn a_struct_with_integers_and_masks_goes_in_and_out() {
    assert_unchanged(6, |site, blocks| {
        let model = layers::<3>(site);
        let mut tokens = Tokens {
            hidden: site.split(noise([5, 4, 7], 0, &site.device)),
            order: Tensor::from_ints([2, 0, 3, 0], &site.device),
            padding: None,
            scale: 0.5,
        };
        for layer in &model {
            tokens = blocks.run(layer, tokens, |layer, tokens| {
                let mut hidden = layer.forward(tokens.hidden) * tokens.scale;
                if let Some(padding) = tokens.padding {
                    hidden = hidden.mask_fill(padding, 0.25);
                }
                Tokens {
                    hidden: hidden.clone().select(1, tokens.order.clone()),
                    order: 3 - tokens.order,
                    padding: Some(hidden.lower_scalar(0.0)),
                    scale: tokens.scale * 2.0,
                }
            });
        }
        results(&model, tokens.hidden.square().mean())
    });
}

#[test]
fn a_block_may_have_no_input_or_no_float_output() {
    assert_unchanged(3, |site, blocks| {
        let model = layers::<1>(site);
        let weight = blocks.run(&model[0], (), |layer, ()| layer.weight.val().sin());
        let mask = blocks.run(&model[0], weight.clone(), |layer, x| {
            layer.forward(x).lower_scalar(0.0)
        });
        results(&model, weight.mask_fill(mask, 0.0).sum())
    });
}

#[test]
fn burns_decoder_layers_give_their_memory_its_gradient() {
    assert_unchanged(4, |site, blocks| {
        let config = |layers| TransformerDecoderConfig::new(8, 11, 2, layers).with_dropout(0.0);
        let encoder = LinearConfig::new(7, 8).init(&site.device);
        let model = site.put(seeded((encoder, config(2).init(&site.device).layers)));
        let memory = site.split(noise([5, 4, 7], 0, &site.device));
        let memory = model.0.forward(memory);
        let padding = Tensor::<2, Bool>::from_data([[false, false, false, true]; 5], &site.device);
        let causal = generate_autoregressive_mask(5, 3, &site.device);
        let mut x = site.split(noise([5, 3, 8], 1, &site.device));
        for layer in &model.1 {
            // Burn lets only a decoder take the target out of a layer's result.
            let mut no_layers = config(1).init(&site.device);
            no_layers.layers.clear();
            let input = (x, memory.clone(), padding.clone(), causal.clone());
            x = blocks.run(layer, input, move |layer, (x, memory, padding, causal)| {
                let input = TransformerDecoderInput::new(x, memory)
                    .memory_mask_pad(padding)
                    .target_mask_attn(causal);
                no_layers.forward(layer.forward(input))
            });
        }
        results(&model, x.sin().mean())
    });
}

/// Two blocks within one, with a batch norm, and dropout in and around them.
fn nested(site: &Site, blocks: &Blocks, dropout: f64) -> Named {
    let model = (layers::<2>(site), site.put(Normed::new(&site.device)));
    let dropout = move |x: Tensor<2>| DropoutConfig::new(dropout).init().forward(x);
    let inner = blocks.clone();
    let input = (site.batch(0), site.batch(1));
    let (x, y) = blocks.run(&model, input, move |(layers, normed), mut pair| {
        for layer in layers {
            pair = inner.run(layer, pair, move |layer, (x, y)| {
                (dropout(layer.forward(y.clone())), x * y.cos())
            });
        }
        let (x, y) = pair;
        (normed.norm.forward(normed.layer.forward(dropout(x))), y)
    });
    results(&model, dropout(x).sin().mean() + y.square().mean())
}

#[test]
fn blocks_nest() {
    assert_unchanged(2 + 2 * 3, |site, blocks| nested(site, blocks, 0.0));

    let with_dropout = |recomputes| {
        let site = Site::mesh(3, Policy::Stored);
        site.device.seed(1);
        nested(&site, &Blocks::new(recomputes), 0.3)
    };
    assert_all_close(&with_dropout(true), &with_dropout(false), 1e-6);
}

#[test]
fn a_block_with_an_output_on_another_device_is_simply_run() {
    assert_unchanged(2, |site, blocks| {
        let model = layers::<1>(site);
        let (here, there) = blocks.run(&model[0], site.batch(0), |layer, x| {
            let y = layer.forward(x);
            (y.clone().sin(), y.to_device(&plain()).cos())
        });
        results(&model, here.mean() + there.mean().to_device(&site.device))
    });
}

#[test]
fn two_streams_hold_one_block_at_a_time_and_nothing_afterwards() {
    let peak = |recomputes| {
        let site = Site::mesh(3, Policy::Stored);
        let mesh = site.mesh.as_ref().unwrap();
        let model = [(); 6].map(|()| layers::<2>(&site));
        let before = held(mesh);
        {
            let stream = |seed| site.split(noise([500, 7], seed, &site.device));
            let mut streams = [stream(0), stream(1)];
            for block in &model {
                let deep = |layer: &Linear, x| (0..5).fold(x, |x, _| layer.forward(x).tanh());
                streams = Blocks::new(recomputes).run(block, streams, move |block, [a, b]| {
                    [deep(&block[0], a + b.clone()), deep(&block[1], b)]
                });
            }
            let [used, _] = streams;
            used.mean().backward();
        }
        if recomputes {
            assert_eq!(held(mesh), before);
        }
        mesh.report().unwrap().members[0].peak_bytes
    };
    let (with, without) = (peak(true), peak(false));
    assert!(with < without * 4 / 10, "{with} of {without}");
}

#[test]
#[should_panic(expected = "add that tensor to the input")]
fn a_captured_tensor_that_needs_a_gradient_is_refused() {
    let site = Site::mesh(3, Policy::Stored);
    let [encoder, layer] = layers(&site);
    let memory = encoder.forward(site.batch(0));
    let _ = recompute(&layer, site.batch(1), move |layer, x| {
        (layer.forward(x.clone()), x * memory.clone())
    });
}

#[test]
#[should_panic(expected = "when it ran again")]
fn a_second_run_with_other_outputs_is_refused() {
    let site = Site::mesh(3, Policy::Stored);
    let ([layer], count) = (layers(&site), AtomicUsize::new(1));
    let outputs = recompute(&layer, site.batch(0), move |layer, x| {
        vec![layer.forward(x); count.fetch_add(1, Relaxed)]
    });
    outputs[0].clone().sum().backward();
}
