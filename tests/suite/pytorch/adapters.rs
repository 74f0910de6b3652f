//! An adapter alone, in the files of PEFT and diffusers.

use super::*;

#[test]
fn adapters_of_peft_and_diffusers_load() {
    for name in ["peft", "diffusers"] {
        let mut net = Net::pretrained(&Site::mesh(3, Policy::Stored)).with_adapters();
        pytorch(name).load_adapter(&mut net).unwrap();
        net.assert_computes("adapted");
    }
}

#[test]
fn an_adapter_is_saved_as_peft_and_diffusers_save_it() {
    let net = Net::adapted(&Site::mesh(3, Policy::Stored));
    let folder = tempdir().unwrap();
    let config = json!({
        "peft_type": "LORA",
        "r": 2,
        "lora_alpha": 6,
        "rank_pattern": {"^classifier": 3},
        "alpha_pattern": {"^square": 0.5},
        "target_modules": "table|square|columns|square_columns|classifier",
    });
    let peft = "peft/adapter_model.safetensors";
    let diffusers = "diffusers/pytorch_lora_weights.safetensors";
    // The second replaces the files of the first.
    for export in [by_path(), PyTorchExport::like(&pytorch("flat.pt"))] {
        let path = |name| folder.path().join(name);
        export.save_peft_adapter(&net, path("peft")).unwrap();
        export
            .save_diffusers_adapter(&net, "transformer", path("diffusers"))
            .unwrap();
        for name in [peft, diffusers] {
            assert_eq!(tensors(&path(name)), tensors(&recorded(name)));
            let mut again = Net::pretrained(&Site::plain()).with_adapters();
            let files = for_net(WeightFiles::open(path(name)).unwrap());
            files.load_adapter(&mut again).unwrap();
            again.assert_computes("adapted");
        }
        assert_eq!(json_in(path("peft/adapter_config.json")), config);
        let file = Weights::open(path(diffusers)).unwrap();
        let metadata: Value =
            serde_json::from_str(&file.metadata()["lora_adapter_metadata"]).unwrap();
        for (key, value) in config.as_object().unwrap() {
            assert_eq!(&metadata[format!("transformer.{key}")], value);
        }
    }
}

fn base_layer() -> Vec<Linear> {
    seeded(vec![LinearConfig::new(3, 5).init(&plain())])
}

fn adapted_layer(rank: usize, alpha: f64) -> Vec<Linear> {
    seeded(base_layer().apply_lora(Lora::new(rank, alpha)))
}

#[test]
fn a_component_is_saved_beside_the_others() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("style.safetensors");
    // It has diffusers' own `transformer`.
    let original = recorded("diffusers/pytorch_lora_weights.safetensors");
    fs::copy(&original, &path).unwrap();
    let layers = [adapted_layer(2, 3.0), adapted_layer(1, 5.0)].concat();
    let last = adapted_layer(3, 7.0);
    for module in [&layers, &last] {
        by_path()
            .save_diffusers_adapter(module, "text_encoder", &path)
            .unwrap();
    }
    assert_eq!(tensors(&path).len(), tensors(&original).len() + 2);

    let only = |component: &str, other: &str| {
        let files = WeightFiles::open(&path).unwrap();
        let files = files
            .with_key_remapping(&format!(r"^{component}\."), "")
            .unwrap();
        for_net(files).with_ignored_extras(other).unwrap()
    };
    let mut net = Net::pretrained(&Site::plain()).with_adapters();
    only("transformer", "^text_encoder")
        .load_adapter(&mut net)
        .unwrap();
    net.assert_computes("adapted");
    let mut again = base_layer().apply_lora(Lora::new(3, 7.0));
    only("text_encoder", "^transformer")
        .load_adapter(&mut again)
        .unwrap();
    assert_eq!(weights(&again), weights(&last));
}

#[test]
fn a_file_that_is_no_adapter_is_not_replaced() {
    let layer = adapted_layer(2, 3.0);
    let (peft, diffusers) = (
        "adapter_model.safetensors",
        "pytorch_lora_weights.safetensors",
    );
    for (name, source) in [
        (peft, "base.safetensors"),
        (peft, "flat.pt"),
        (peft, "diffusers/pytorch_lora_weights.safetensors"),
        ("adapter_config.json", "bf16/pytorch_model.bin.index.json"),
        (diffusers, "base.safetensors"),
        (diffusers, "flat.pt"),
        (diffusers, "peft/adapter_model.safetensors"),
    ] {
        let folder = tempdir().unwrap();
        let path = folder.path().join(name);
        fs::copy(recorded(source), &path).unwrap();
        let saving = match name == diffusers {
            true => by_path().save_diffusers_adapter(&layer, "table", &folder),
            false => by_path().save_peft_adapter(&layer, &folder),
        };
        assert_says(saving, &format!("{name}: already exists"));
        assert_eq!(fs::read(path).unwrap(), fs::read(recorded(source)).unwrap());
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
    }
}

#[test]
fn an_adapter_that_would_compute_something_else_is_not_loaded() {
    let folder = tempdir().unwrap();
    let file = "adapter_model.safetensors";
    fs::copy(recorded("peft").join(file), folder.path().join(file)).unwrap();
    let files = for_net(WeightFiles::open(&folder).unwrap());
    let mut net = Net::pretrained(&Site::plain()).with_adapters();
    assert_says(files.load_adapter(&mut net), "adapter_config.json");
    for (key, value, problem) in [
        ("lora_alpha", json!(8), "make it with `Lora::new(2, 8.0)`"),
        (
            "alpha_pattern",
            json!({}),
            "`square.weight`: its adapter's scale is 3",
        ),
        ("use_rslora", json!(true), "its adapter's scale is 4.24"),
        (
            "alpha_pattern",
            json!({"(": 1}),
            "has a bad `alpha_pattern`",
        ),
        ("use_dora", json!(true), "has `use_dora`"),
        (
            "init_lora_weights",
            json!("pissa_niter_4"),
            "may change the base model",
        ),
    ] {
        let mut config = json_in(recorded("peft/adapter_config.json"));
        config[key] = value;
        fs::write(
            folder.path().join("adapter_config.json"),
            config.to_string(),
        )
        .unwrap();
        assert_says(files.load_adapter(&mut net), problem);
    }
    net.assert_computes("base");

    let mut net = Net::pretrained(&Site::plain());
    assert_says(
        pytorch("peft").load_adapter(&mut net),
        "call `apply_lora` first",
    );
    net.square = net.square.apply_lora(Lora::new(3, 1.0));
    assert_says(
        pytorch("peft").load_adapter(&mut net),
        "unexpected: `columns.lora_A.weight`",
    );
    assert_says(
        pytorch("peft").load_adapter(&mut net),
        "misshapen: `square.weight.lora.a`",
    );
}

#[test]
fn an_adapter_that_would_lose_something_is_not_saved() {
    let folder = tempdir().unwrap();
    let mut net = Net::adapted(&Site::plain());
    net.unfreeze_matching(regex("gain")).unwrap();
    assert_says(
        by_path().save_peft_adapter(&net, &folder),
        "`gain`: it is trainable",
    );
    let bare = vec![Param::from_tensor(noise([3, 3], 0, &plain()))].apply_lora(Lora::new(2, 4.0));
    assert_says(
        by_path().save_peft_adapter(&bare, &folder),
        "`0`: it has an adapter, but",
    );
    let lone = LinearConfig::new(3, 3)
        .init(&plain())
        .apply_lora(Lora::new(2, 4.0));
    assert_says(
        by_path().save_peft_adapter(&lone, &folder),
        "a name like `LAYER.weight`",
    );
    assert_says(
        by_path().save_diffusers_adapter(&lone, "unet.", &folder),
        "not the name of",
    );
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);
}
