"""LoRA adapters between PEFT and burn-shard. It needs torch, transformers, peft and bitsandbytes.

    adapters.py record CASES_FOLDER
    adapters.py check CASES_FOLDER BINARY

`record` has PEFT write an adapter for each case below, with random factors, into `adapters/`.
Beside them it saves PEFT's loss on `tokens.jsonl`, its greedy reply, and its losses and norms in a
few steps. A case in nf4 uses the weights that bitsandbytes gives back.

`check` goes the other way. It has burn-shard go on training each of those adapters, and train new
ones too. PEFT must give the same loss with each, and transformers with each merged model.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.pytorch_utils import Conv1D
from transformers.utils import logging

import finetune

Json = dict[str, Any]

STEPS, BATCH_SIZE, LR = 3, 5, 0.004
FLAGS = f"--steps {STEPS} --batch-size {BATCH_SIZE} --lr {LR} --clip 0"
TOLERANCE = 2e-5


@dataclass(frozen=True)
class Case:
    model: str
    config: Json
    nf4: bool = False
    # The rows to which the tables grow first.
    vocab_size: int | None = None

    @property
    def flags(self) -> str:
        return "--quantize nf4" if self.nf4 else ""


CASES = {
    "names": Case(
        "qwen2",
        {
            "target_modules": ["q_proj", "mlp.down_proj", "model.layers.0.mlp.up_proj"],
            "layers_to_transform": [1],
            "modules_to_save": ["norm", "layers.0.self_attn.k_proj"],
            "lora_dropout": 0.1,
        },
    ),
    "patterns": Case(
        "windows/gemma3",
        {
            "target_modules": r"(?!.*layers\.1\.).*\.(v_proj|gate_proj|o_proj)",
            "exclude_modules": ["layers.2.self_attn.o_proj"],
            "rank_pattern": {"v_proj": 1, r"layers\.0\.mlp.*": 5},
            "alpha_pattern": {r"^model\.layers\.2\.mlp\.gate_proj": 1.5},
            "use_rslora": True,
        },
    ),
    # The model ties its tables, and each of these adapters parts them.
    "tables": Case("windows/qwen2-yarn", {"target_modules": ["embed_tokens", "lm_head"]}),
    "saved-head": Case("llama", {"target_modules": ["v_proj"], "modules_to_save": ["lm_head"]}),
    "saved-tied": Case(
        "recent/qwen3",
        {
            "target_modules": ["k_proj"],
            "modules_to_save": ["embed_tokens"],
            "ensure_weight_tying": True,
        },
    ),
    # PEFT ties only modules that are called `embed_tokens` or `lm_head`.
    "saved-wte": Case(
        "gpt2",
        {"target_modules": ["c_attn"], "modules_to_save": ["wte"], "ensure_weight_tying": True},
    ),
    "new-tokens": Case(
        "qwen2",
        {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens", "lm_head"]},
        vocab_size=270,
    ),
    "nf4": Case("qwen2", {"target_modules": ["q_proj", "down_proj"]}, nf4=True),
    "nf4-gpt2": Case("gpt2", {"target_modules": "all-linear"}, nf4=True),
}


@torch.no_grad()
def base_model(folder: Path, nf4: bool = False, vocab_size: int | None = None) -> Any:
    model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float64)
    model.resize_token_embeddings(vocab_size, mean_resizing=False)
    model.get_input_embeddings().padding_idx = None
    for layer in model.base_model.modules() if nf4 else ():
        if isinstance(layer, torch.nn.Linear | Conv1D):
            # transformers quantizes a `Conv1D` as the `Linear` that it stands for.
            weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
            flat = torch.nn.functional.pad(weight.float().flatten(), (0, -weight.numel() % 64))
            flat = dequantize_4bit(*quantize_4bit(flat, blocksize=64, quant_type="nf4"))
            weight.copy_(flat[: weight.numel()].view(weight.shape))
    return model.eval()


def rows_in(cases: Path) -> list[Json]:
    return [json.loads(line) for line in (cases / "tokens.jsonl").read_text().splitlines()]


def loss_on(model: Any, rows: list[Json]) -> torch.Tensor:
    ids, labels = finetune.collate(rows)
    logits = model(input_ids=ids, use_cache=False).logits[:, :-1]
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels[:, 1:].flatten())


def write_adapter(case: Case, cases: Path, folder: Path) -> None:
    torch.manual_seed(0)
    base = AutoModelForCausalLM.from_pretrained(cases / case.model, dtype=torch.float32)
    base.resize_token_embeddings(case.vocab_size, mean_resizing=False)
    model = get_peft_model(base, LoraConfig("CAUSAL_LM", r=3, lora_alpha=5, **case.config))
    with torch.no_grad():
        for value in model.parameters():
            if value.requires_grad:
                value += 0.1 * torch.randn_like(value)
    model.peft_config["default"].base_model_name_or_path = case.model
    shutil.rmtree(folder, ignore_errors=True)
    # PEFT would otherwise add a copy of each table that has factors.
    model.save_pretrained(str(folder), save_embedding_layers=case.vocab_size is not None)
    (folder / "README.md").unlink()
    for path in folder.iterdir():
        path.chmod(0o644)


def record(name: str, case: Case, cases: Path) -> Json:
    folder, rows = cases / "adapters" / name, rows_in(cases)
    write_adapter(case, cases, folder)
    base = base_model(cases / case.model, case.nf4, case.vocab_size)
    model: Any = PeftModel.from_pretrained(base, folder, is_trainable=True).double().eval()
    tokenizer: Any = AutoTokenizer.from_pretrained(cases / case.model)
    prompt = tokenizer("Hello", return_tensors="pt")
    ids = model.generate(**prompt, max_new_tokens=8, do_sample=False)
    reply = tokenizer.decode(ids[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)
    recorded = {"name": name, "model": case.model, "flags": case.flags, "reply": reply}

    before = loss_on(model, rows).item()
    values = [value for value in model.parameters() if value.requires_grad]
    optimizer = torch.optim.AdamW(values, lr=LR, weight_decay=0.0)
    losses, norms = [], []
    for step in range(STEPS):
        loss = loss_on(
            model, [rows[(step * BATCH_SIZE + i) % len(rows)] for i in range(BATCH_SIZE)]
        )
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        losses.append(loss.item())
        norms.append(finetune.norm(value.grad for value in values if value.grad is not None))
        optimizer.step()
    after = loss_on(model, rows).item()
    return recorded | {"before": before, "loss": losses, "grad_norm": norms, "after": after}


def check(case: Case, flags: str, cases: Path, binary: Path) -> float:
    """The largest relative difference of PEFT's and transformers' losses from burn-shard's."""
    data, rows = cases / "tokens.jsonl", rows_in(cases)
    with tempfile.TemporaryDirectory() as out:
        paths = ["--model", cases / case.model, "--data", data, "--eval-data", data, "--out", out]
        flags = f"{FLAGS} --devices cpu:3 {case.flags} {flags}"
        subprocess.run(
            [binary, "finetune", *paths, *flags.split()], check=True, capture_output=True
        )
        ours = json.loads(Path(out, "summary.json").read_text())["eval"]["loss"]
        vocab_size = case.vocab_size if "--adapter" in flags else None
        base = base_model(cases / case.model, case.nf4, vocab_size)
        adapted = PeftModel.from_pretrained(base, Path(out, "adapter")).double().eval()
        theirs = [
            loss_on(model, rows).item() for model in (adapted, base_model(Path(out, "model")))
        ]
    return float(max(abs(loss / ours - 1) for loss in theirs))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("action", choices=["record", "check"])
    parser.add_argument("cases", type=Path)
    parser.add_argument("binary", type=Path, nargs="?")
    args = parser.parse_args()
    if (args.action == "check") != bool(args.binary):
        parser.error("`check` takes the binary, and `record` does not")
    logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    if args.action == "record":
        recorded = [record(name, case, args.cases) for name, case in CASES.items()]
        (args.cases / "adapters/cases.json").write_text(json.dumps(recorded, indent=1) + "\n")
        return
    worst = 0.0
    for name, case in CASES.items():
        for flags in (f"--adapter {args.cases / 'adapters' / name}", "--lora-rank 3"):
            error = check(case, flags, args.cases, args.binary)
            print(f"{name}, {flags.split()[0]}: off by {error:.1e}", flush=True)
            worst = max(worst, error)
    sys.exit(worst > TOLERANCE)


if __name__ == "__main__":
    main()
