"""The reference for the example `flux_lora`, from diffusers and PEFT.

`record` makes a tiny FLUX transformer with random bf16 weights, and trains a LoRA of it in fp32.
`check ADAPTER` has diffusers load the adapter that the example exported, and compares predictions.
"""

import argparse
from pathlib import Path

import torch
from diffusers import FluxPipeline, FluxTransformer2DModel
from peft import LoraConfig, get_peft_model_state_dict
from safetensors.torch import load_file, save_file
from torch import Tensor

CASE = Path(__file__).parents[1] / "cases" / "flux"
STEPS, ROWS, TEXT_TOKENS = 6, 5, 4
# With the timestep's embedder among them, the conditioning of every block needs a gradient.
TARGETS = ["transformer_blocks", "timestep_embedder"]

Tensors = dict[str, Tensor]


def make_base() -> None:
    model = FluxTransformer2DModel(
        in_channels=8,
        num_layers=2,
        num_single_layers=2,
        attention_head_dim=14,
        num_attention_heads=2,
        joint_attention_dim=10,
        pooled_projection_dim=7,
        guidance_embeds=True,
        axes_dims_rope=(4, 4, 6),
    )
    for name, weight in model.named_parameters():
        if weight.dim() == 2:
            weight.data.normal_(0.0, weight.shape[1] ** -0.5)
        else:
            weight.data.normal_(1.0 if name.endswith("weight") else 0.0, 0.2)
    model.to(torch.bfloat16).save_pretrained(CASE / "transformer")


def load_base() -> FluxTransformer2DModel:
    return FluxTransformer2DModel.from_pretrained(CASE / "transformer").float()


def make_batches() -> Tensors:
    """One for each step, and one more to predict. Positions vary along all three axes."""
    image = torch.cartesian_prod(torch.arange(2.0), torch.arange(2.0), torch.arange(3.0))
    each = (STEPS + 1, ROWS)
    return {
        "latents": torch.randn(*each, len(image), 8),
        "noise": torch.randn(*each, len(image), 8),
        "text": torch.randn(*each, TEXT_TOKENS, 10),
        "pooled_text": torch.randn(*each, 7),
        "time": torch.randn(each).sigmoid(),
        "guidance": 1 + 3 * torch.rand(each),
        "positions": torch.cat([torch.zeros(TEXT_TOKENS, 3), image]),
    }


def predict(model: FluxTransformer2DModel, batches: Tensors, step: int) -> Tensor:
    time = batches["time"][step]
    noisy = torch.lerp(batches["latents"][step], batches["noise"][step], time[:, None, None])
    return model(
        hidden_states=noisy,
        encoder_hidden_states=batches["text"][step],
        pooled_projections=batches["pooled_text"][step],
        timestep=time,
        guidance=batches["guidance"][step],
        txt_ids=batches["positions"][:TEXT_TOKENS],
        img_ids=batches["positions"][TEXT_TOKENS:],
    ).sample


def save_adapter(model: FluxTransformer2DModel, name: str) -> None:
    config = model.peft_config["default"].to_dict()
    # PEFT keeps them in a set, whose order would change the file at each run.
    config["target_modules"] = sorted(config["target_modules"])
    FluxPipeline.save_lora_weights(
        CASE,
        transformer_lora_layers=get_peft_model_state_dict(model),
        transformer_lora_adapter_metadata=config,
        weight_name=name,
    )


def record() -> None:
    torch.manual_seed(6)
    make_base()
    model, batches = load_base(), make_batches()
    layers = [name for name, layer in model.named_modules() if isinstance(layer, torch.nn.Linear)]
    targets = [name for name in layers if any(target in name for target in TARGETS)]
    model.add_adapter(LoraConfig(r=3, lora_alpha=5, target_modules=targets))
    factors = [weight for weight in model.parameters() if weight.requires_grad]
    # With B at zero, the first step would say nothing about A.
    for factor in factors:
        factor.data.normal_(0.0, 0.05)
    save_adapter(model, "initial_lora.safetensors")

    optimizer = torch.optim.AdamW(factors, lr=3e-3, eps=1e-6, weight_decay=0.1)
    losses = []
    for step in range(STEPS):
        velocity = batches["noise"][step] - batches["latents"][step]
        loss = torch.nn.functional.mse_loss(predict(model, batches, step), velocity)
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(factors, 1.0)
        optimizer.step()
        losses.append(loss.detach())
        print(f"step {step}: loss {loss.item():.6f}, gradient norm {norm.item():.6f}")

    results = {"losses": torch.stack(losses), "prediction": predict(model, batches, STEPS).detach()}
    save_adapter(model, "trained_lora.safetensors")
    save_file(batches | results, CASE / "run.safetensors")


@torch.no_grad()
def check(exported: Path) -> None:
    run, model = load_file(CASE / "run.safetensors"), load_base()

    def error() -> float:
        return (predict(model, run, STEPS) - run["prediction"]).abs().max().item()

    without = error()
    pipeline = FluxPipeline(None, None, None, None, None, None, transformer=model)
    pipeline.load_lora_weights(exported.parent, weight_name=exported.name)
    print(f"the prediction is off by {error():.1e} with the adapter, and by {without:.1e} without")
    if not error() < 1e-3 < without:
        raise SystemExit("the adapter is not the recorded one")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    modes = parser.add_subparsers(dest="mode", required=True)
    modes.add_parser("record")
    modes.add_parser("check").add_argument("adapter", type=Path, help="the safetensors file")
    arguments = parser.parse_args()
    if arguments.mode == "record":
        record()
    else:
        check(arguments.adapter)
