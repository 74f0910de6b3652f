//! A machine without faults. The simulator ends any run in which two streams race.

use crate::{recordings, runs::*};

#[test]
fn recorded_cases_match() {
    for case in ["plain-llama", "awp-frozen"].map(recordings::named) {
        let run = Machine::new().run_case(&case, "");
        run.ended.assert_success();
        recordings::assert_matches(&run.scratch, &case);
    }
}

#[test]
fn four_bits_and_a_sliding_window_give_the_losses_of_the_cpu() {
    let flags = "--model @windows/gemma3 --lora-rank 2 --quantize nf4 --steps 2";
    let got = Machine::new().finetune(flags);
    let want = Machine::new().finetune(&format!("{flags} --devices cpu:3"));
    assert_eq!(got.losses().len(), 2);
    assert_near(&got.losses(), &want.losses(), 2e-5);
    got.assert_no_warning();
}

#[test]
fn a_step_reads_once_and_gathers_beside_its_products() {
    let machine = Machine::new().env("SIMULATOR_LATENESS_MS", 20);
    let [one, three] = [1, 3].map(|steps| machine.train(steps, "f32", "").gpus);
    let in_two_steps = |name| three.count(name) - one.count(name);
    assert_eq!(in_two_steps("reads"), 2);
    assert!(one.count("overlapped") > 0);
    assert_eq!(
        one.count("groups"),
        1,
        "one communicator serves all pairs too"
    );
    // Each device receives once in a collective. The other transfers are exchanges.
    let collectives = in_two_steps("collectives");
    assert!((3 * collectives) as f64 > 0.9 * in_two_steps("transfers") as f64);
    // No collective makes the host wait for the GPUs.
    assert!(4 * in_two_steps("drains") < collectives);
    // Twelve kernels read the rotary tables, which still go to a member once.
    let tables = 2 * 28 * 6 * 4;
    let ids_and_targets = 2 * 5 * 28 * 4;
    assert!(in_two_steps("uploaded") / 2 < 3 * (tables + ids_and_targets));
}

#[test]
fn bf16_takes_the_fast_kernels_on_both_architectures() {
    let steps = recordings::metric(&recordings::named("plain-llama"), "loss").len();
    let newer = Machine::new().train(steps, "bf16", "");
    let older = Machine::new().with("--sm=80").train(2, "bf16", ONE_GPU);
    assert!(newer.gpus.compiled("wgmma."));
    assert!(!older.gpus.compiled("wgmma."));
    for run in [newer, older] {
        assert_eq!(run.kernels(), kernels("flash", "cublas"));
        run.assert_no_warning();
        assert!(run.gpus.compiled("__nv_bfloat16"));
        assert!(
            !run.gpus.compiled("atom."),
            "an atomic sum has other bits in every run"
        );
    }
}

#[test]
fn packed_rows_keep_their_losses_in_flash_attention_and_under_a_profile() {
    let run = Machine::new().train(3, "bf16", "--pack --profile");
    assert_eq!(run.kernels(), kernels("flash", "cublas"));
    run.assert_no_warning();
    let (_, rest) = run
        .ended
        .stdout
        .split_once("waiting for collectives ")
        .unwrap();
    let mut number = rest
        .trim_start()
        .split(|c: char| c != '.' && !c.is_ascii_digit());
    assert!(
        number.next().unwrap().parse::<f64>().unwrap() > 0.0,
        "{rest}"
    );
}

#[test]
fn a_second_run_compiles_nothing_unless_nvrtc_has_changed() {
    let cache = tempfile::tempdir().unwrap();
    let compiles = [13000, 13000, 12090].map(|nvrtc| {
        let machine = Machine::new().env("XDG_CACHE_HOME", cache.path().display());
        let run = machine.env("SIMULATOR_NVRTC", nvrtc).finetune("--dry-run");
        run.ended.assert_success();
        run.assert_no_warning();
        run.gpus.count("compilations") > 0
    });
    assert_eq!(compiles, [true, false, true]);
}
