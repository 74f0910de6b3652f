"""Write the files of PyTorch, PEFT and diffusers that `tests/suite/pytorch/` reads.

record_pytorch.py ../pytorch
"""

import json
import sys
from pathlib import Path

import torch
from diffusers import FluxPipeline
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from safetensors.torch import save_file
from torch import Tensor, nn

TOKENS = torch.tensor([3, 0, 10, 7, 3])


class Net(nn.Module):
    """Square layers show a wrong layout only in their values."""

    def __init__(self) -> None:
        super().__init__()
        self.table = nn.Embedding(11, 4)
        self.square = nn.Linear(4, 4)
        self.norm = nn.LayerNorm(4)
        self.columns = nn.Linear(4, 7)
        self.square_columns = nn.Linear(7, 7, bias=False)
        self.batch_norm = nn.BatchNorm1d(7)
        self.first = nn.Linear(7, 7)
        self.last = nn.Linear(7, 7)
        self.last.weight = self.first.weight
        self.classifier = nn.Linear(7, 5)
        self.gain = nn.Parameter(torch.tensor(1.0))

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.norm(self.square(self.table(tokens)))
        x = self.batch_norm(self.square_columns(self.columns(x).tanh()))
        return self.classifier(self.last(self.first(x).tanh())) * self.gain


def randomize(tensors: list[Tensor]) -> None:
    """Draw values that bf16 holds exactly."""
    for tensor in tensors:
        tensor.data.copy_((torch.randn_like(tensor) * 0.5).bfloat16())


def save_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, path)


def as_views(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the same values in one storage, with offsets, gaps and transposed strides."""
    storage = torch.full([2000], 9.0)
    views = dict(state)
    start = 3
    for name, tensor in state.items():
        if tensor.is_floating_point():
            room = storage[start : start + 2 * tensor.numel() : 2]
            room = room.view(tensor.shape[::-1]).t()
            views[name] = room.copy_(tensor)
            start += 2 * tensor.numel() + 1
    return views


def record_state_dicts(net: Net, folder: Path) -> None:
    state = net.state_dict()
    torch.save(state, folder / "flat.pt")
    torch.save(state, folder / "legacy.pth", _use_new_zipfile_serialization=False)
    torch.save(as_views(state), folder / "views.pt", pickle_protocol=4)
    torch.serialization.set_crc32_options(False)
    torch.save(state, folder / "no-checksums.pt")
    torch.serialization.set_crc32_options(True)

    small = nn.Linear(2, 2)
    optimizer = torch.optim.Adam(small.parameters())
    loss = small(torch.ones(2)).sum()
    loss.backward()
    optimizer.step()
    training = {
        "epoch": 3,
        "loss": loss.detach(),
        "callbacks": {"best": {"score": torch.tensor(0.5)}},
        "optimizer_states": [optimizer.state_dict()],
        "state_dict": state,
    }
    torch.save(training, folder / "training.ckpt")
    torch.save({"model": small.state_dict(), "ema": state}, folder / "two.pt")

    (folder / "bf16").mkdir(exist_ok=True)
    index = {name: f"pytorch_model-{i % 2 + 1}-of-2.bin" for i, name in enumerate(state)}
    halves = {name: t.bfloat16() if t.is_floating_point() else t for name, t in state.items()}
    for file in sorted(set(index.values())):
        torch.save({n: t for n, t in halves.items() if index[n] == file}, folder / "bf16" / file)
    text = json.dumps({"weight_map": index}, indent=2)
    (folder / "bf16/pytorch_model.bin.index.json").write_text(text + "\n")


def record_refused(folder: Path) -> None:
    ones = torch.ones(2)
    negated = {"bias": ones._neg_view()}
    torch.save(negated, folder / "negated.pt")
    torch.save(negated, folder / "negated.pth", _use_new_zipfile_serialization=False)
    torch.save({"fc.bias": ones, "fc": {"bias": ones * 2}}, folder / "one-name.pt")
    torch.save({"weight": torch.eye(2).to_sparse()}, folder / "sparse.pt")


def record_tied(folder: Path) -> None:
    """A model with ties, and with the layers whose names `burn-store` does not know."""
    torch.manual_seed(1)
    net = nn.ModuleDict(
        {
            "wte": nn.Embedding(5, 4),
            "norm": nn.InstanceNorm1d(4, affine=True),
            "activation": nn.PReLU(4),
            "square": nn.Linear(4, 4),
            "again": nn.Linear(4, 4),
            "lm_head": nn.Linear(4, 5, bias=False),
            "pooler": nn.Linear(4, 4),
        }
    )
    net.logit_scale = nn.Parameter(torch.tensor(1.0))
    net.again = net.square
    net.lm_head.weight = net.wte.weight
    randomize(list(net.parameters()))
    # Equal by chance.
    nn.init.zeros_(net.norm.bias)
    nn.init.zeros_(net.pooler.bias)
    state = net.state_dict()
    save_tensors(state, folder / "tied.safetensors")
    generator = torch.get_rng_state()[:8].clone()
    torch.save({"model": state, "rng": generator, "cuda_rng": [generator]}, folder / "tied.pt")
    torch.save({"model": net.norm.state_dict(), "queries": torch.ones(3)}, folder / "beside.pt")


def record_adapters(net: Net, folder: Path) -> Tensor:
    """Return the adapted model's output, and leave the adapter merged."""
    config = LoraConfig(
        r=2,
        lora_alpha=6,
        target_modules=["table", "square", "columns", "square_columns", "classifier"],
        rank_pattern={"classifier": 3},
        alpha_pattern={"square": 0.5},
    )
    model = get_peft_model(net, config).eval()
    randomize([weight for name, weight in model.named_parameters() if "lora_" in name])
    model.save_pretrained(folder / "peft", save_embedding_layers=False)
    (folder / "peft/README.md").unlink()
    factors = get_peft_model_state_dict(model, save_embedding_layers=False)
    FluxPipeline.save_lora_weights(
        folder / "diffusers",
        {name.removeprefix("base_model.model."): factor for name, factor in factors.items()},
        transformer_lora_adapter_metadata=config.to_dict(),
    )
    output = model(TOKENS)
    save_tensors(model.merge_and_unload().state_dict(), folder / "merged.safetensors")
    return output


def main(folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    torch.manual_seed(0)
    net = Net().eval()
    randomize([*net.parameters(), net.batch_norm.running_mean, net.batch_norm.running_var])
    net.batch_norm.running_var.abs_()
    net.batch_norm.num_batches_tracked.fill_(17)
    save_tensors(net.state_dict(), folder / "base.safetensors")
    record_state_dicts(net, folder)
    record_refused(folder)
    outputs = {"base": net(TOKENS)}
    outputs["adapted"] = record_adapters(net, folder)
    save_tensors(outputs, folder / "outputs.safetensors")
    record_tied(folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
