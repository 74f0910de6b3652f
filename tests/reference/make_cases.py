"""Write tiny random models, token data and cases.json, with results from finetune.py.

A case is {name, model, data, args, metrics, final}; paths are relative to cases.json. `final`
maps a tensor's name to [sum, L2 norm] of (final - initial). It leaves out GPT-2's
`attn.c_attn.bias`: the true gradient of its key third is zero, and Adam turns the rounding
noise there into full steps. (Rotary embedding gives Qwen2's key bias a real gradient.)

Each feature of a case must move some loss by over 1e-3 relative, or generation fails.
"""

import argparse
import json
import random
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast
from transformers.utils import logging

import finetune

Json = dict[str, Any]

EOS = 256
SPECIAL_TOKENS = ["<|end|>", "<|start|>"]
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "<|start|>{{ message['role'] }}\n{{ message['content'] }}<|end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
MIN_EFFECT = 1e-3
MAX_BYTES = 150_000


@dataclass(frozen=True)
class Model:
    config: Json
    dtype: torch.dtype = torch.float32
    shard_size: str = "1MB"
    edit_config: Callable[[Json], Json] | None = None


@dataclass(frozen=True)
class Variant:
    """`cases` maps a name to a model's name and its features, each a string of flags."""

    models: dict[str, Model]
    cases: dict[str, tuple[str, list[str]]]
    flags: str
    rows: int
    max_length: int


PUBLIC = Variant(
    models={
        "llama": Model(
            {
                "model_type": "llama",
                "vocab_size": 263,
                "hidden_size": 28,
                "intermediate_size": 41,
                "num_hidden_layers": 3,
                "num_attention_heads": 4,
                "num_key_value_heads": 2,
                "head_dim": 12,
                "max_position_embeddings": 256,
                "rms_norm_eps": 1e-3,
                "tie_word_embeddings": True,
                "rope_parameters": {
                    "rope_type": "llama3",
                    "rope_theta": 500.0,
                    "factor": 4.0,
                    "low_freq_factor": 1.0,
                    "high_freq_factor": 4.0,
                    "original_max_position_embeddings": 32,
                },
            }
        ),
        "qwen2": Model(
            {
                "model_type": "qwen2",
                "vocab_size": 263,
                "hidden_size": 50,
                "intermediate_size": 37,
                "num_hidden_layers": 2,
                "num_attention_heads": 5,
                "num_key_value_heads": 1,
                "max_position_embeddings": 256,
                "tie_word_embeddings": False,
                "rope_parameters": {"rope_type": "default", "rope_theta": 1000.0},
            },
            dtype=torch.bfloat16,
            shard_size="40KB",
        ),
        "gpt2": Model(
            {
                "model_type": "gpt2",
                "vocab_size": 263,
                "n_embd": 35,
                "n_inner": 53,
                "n_layer": 2,
                "n_head": 5,
                "n_positions": 131,
            }
        ),
    },
    cases={
        "plain-llama": ("llama", []),
        "plain-qwen2": ("qwen2", []),
        "plain-gpt2": ("gpt2", []),
        # A clip this tight brings Adam's eps into play, so the size of the norm matters.
        "decay-clip": ("gpt2", ["--weight-decay 2", "--clip 1e-5"]),
        "freeze-embedding": ("llama", ["--freeze ^lm_head"]),
        "freeze-layer": ("qwen2", [r"--freeze layers\.0\.", r"--freeze layers\.1\.mlp"]),
        "freeze-slice-decay": (
            "llama",
            [
                "--weight-decay 2",
                "--freeze-slice model.embed_tokens.weight:0:0..150",
                (
                    "--freeze-slice model.layers.0.mlp.down_proj.weight:1:3..37"
                    " --freeze-slice model.layers.0.self_attn.v_proj.weight:0:5..19"
                    " --freeze-slice model.layers.0.self_attn.v_proj.weight:1:20..28"
                    " --freeze-slice model.norm.weight:0:9..17"
                ),
            ],
        ),
        "fgm": ("llama", ["--perturb fgm"]),
        # Three steps of 0.4 overshoot 0.7, so the projection is used.
        "pgd": ("gpt2", ["--perturb pgd --perturb-eps 0.7 --perturb-alpha 0.4"]),
        "awp": ("qwen2", ["--perturb awp"]),
        "sam": ("llama", ["--perturb sam --perturb-eps 0.2"]),
        "asam": ("gpt2", ["--perturb asam"]),
        "awp-frozen": (
            "gpt2",
            [
                r"--perturb awp --perturb-eps 0.03 --perturb-params \.h\.",
                r"--freeze h\.1\.mlp",
                (
                    "--freeze-slice transformer.h.0.attn.c_attn.weight:1:40..99"
                    " --freeze-slice transformer.h.0.attn.c_proj.weight:0:4..23"
                ),
            ],
        ),
    },
    flags="--steps 6 --batch-size 5 --lr 0.004",
    rows=13,
    max_length=29,
)


RECENT = Variant(
    models={
        "qwen3": Model(
            {
                "model_type": "qwen3",
                "vocab_size": 263,
                "hidden_size": 22,
                "intermediate_size": 31,
                "num_hidden_layers": 2,
                "num_attention_heads": 6,
                "num_key_value_heads": 3,
                "head_dim": 10,
                "max_position_embeddings": 256,
                "tie_word_embeddings": True,
                "rope_parameters": {"rope_type": "default", "rope_theta": 300.0},
            }
        ),
        "mistral": Model(
            {
                "model_type": "mistral",
                "vocab_size": 263,
                "hidden_size": 24,
                "intermediate_size": 29,
                "num_hidden_layers": 2,
                "num_attention_heads": 4,
                "num_key_value_heads": 2,
                "max_position_embeddings": 256,
                "sliding_window": 64,
                "tie_word_embeddings": False,
            },
            dtype=torch.float16,
        ),
    },
    cases={"plain-qwen3": ("qwen3", []), "plain-mistral": ("mistral", [])},
    flags=PUBLIC.flags,
    rows=11,
    max_length=29,
)


# Every window is far shorter than the longest row.
WINDOWS = Variant(
    models={
        "mistral": Model(
            {
                "model_type": "mistral",
                "vocab_size": 263,
                "hidden_size": 20,
                "intermediate_size": 23,
                "num_hidden_layers": 2,
                "num_attention_heads": 2,
                "num_key_value_heads": 1,
                "max_position_embeddings": 256,
                "sliding_window": 5,
            },
            dtype=torch.bfloat16,
        ),
        "qwen2-yarn": Model(
            {
                "model_type": "qwen2",
                "vocab_size": 263,
                "hidden_size": 32,
                "intermediate_size": 19,
                "num_hidden_layers": 2,
                "num_attention_heads": 2,
                "num_key_value_heads": 1,
                "max_position_embeddings": 256,
                "tie_word_embeddings": True,
                "use_sliding_window": True,
                "sliding_window": 7,
                "max_window_layers": 1,
                "rope_parameters": {
                    "rope_type": "yarn",
                    "rope_theta": 100.0,
                    "factor": 4.0,
                    "original_max_position_embeddings": 64,
                    "beta_fast": 4.0,
                },
            },
            dtype=torch.bfloat16,
        ),
        "gemma3": Model(
            {
                "model_type": "gemma3_text",
                "vocab_size": 263,
                "hidden_size": 22,
                "intermediate_size": 31,
                "num_hidden_layers": 3,
                "num_attention_heads": 2,
                "num_key_value_heads": 1,
                "head_dim": 14,
                "query_pre_attn_scalar": 50,
                "max_position_embeddings": 256,
                "sliding_window": 4,
                "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
                "rope_parameters": {
                    "full_attention": {"rope_type": "linear", "factor": 2.0, "rope_theta": 900.0},
                    "sliding_attention": {"rope_type": "default", "rope_theta": 40.0},
                },
            },
            dtype=torch.bfloat16,
        ),
    },
    cases={
        "plain-sliding-mistral": ("mistral", []),
        "plain-yarn-qwen2": ("qwen2-yarn", []),
        "plain-gemma3": ("gemma3", []),
    },
    flags="--steps 4 --batch-size 5 --lr 0.004",
    rows=11,
    max_length=41,
)


# The model of the examples has no cases. It is deep enough to have layers above the sixth.
EXAMPLE = Model(
    {
        "model_type": "llama",
        "vocab_size": 263,
        "hidden_size": 18,
        "intermediate_size": 29,
        "num_hidden_layers": 8,
        "num_attention_heads": 3,
        "num_key_value_heads": 1,
        "max_position_embeddings": 256,
        "tie_word_embeddings": True,
    },
    dtype=torch.bfloat16,
)


def write_tokenizer(folder: Path) -> None:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({char: i for i, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=SPECIAL_TOKENS[0], chat_template=CHAT_TEMPLATE
    ).save_pretrained(folder)


@torch.no_grad()
def write_model(spec: Model, folder: Path, seed: int) -> None:
    config = AutoConfig.for_model(**spec.config, bos_token_id=None, eos_token_id=EOS)
    model = AutoModelForCausalLM.from_config(config)
    generator = torch.Generator().manual_seed(seed)
    for name, value in model.named_parameters():
        if value.ndim >= 2:  # Unit gain: attention is far from uniform, yet not saturated.
            value.normal_(0.0, config.hidden_size**-0.5, generator=generator)
        else:
            value.normal_(0.0 if name.endswith("bias") else 1.0, 0.25, generator=generator)
    shutil.rmtree(folder, ignore_errors=True)
    model.to(spec.dtype).save_pretrained(folder, max_shard_size=spec.shard_size)
    write_tokenizer(folder)
    if spec.edit_config:
        path = folder / "config.json"
        write_json(path, spec.edit_config(json.loads(path.read_text())))
    for path in folder.iterdir():
        path.chmod(0o644)
    if sum(path.stat().st_size for path in folder.glob("*.safetensors")) >= MAX_BYTES:
        raise SystemExit(f"{folder.name} is too large")


def make_rows(variant: Variant, rng: random.Random) -> list[Json]:
    """Ragged rows that mostly follow one token-to-token map, so there is something to learn."""
    tokens = [0, EOS, EOS + 1, *rng.sample(range(1, EOS), 45)]
    follows = dict(zip(tokens, rng.sample(tokens, len(tokens)), strict=True))
    lengths = [2, variant.max_length]
    lengths += [rng.randint(6, variant.max_length) for _ in range(variant.rows - 2)]
    rows = []
    for i, length in enumerate(lengths):
        ids = [tokens[i]]
        while len(ids) < length:
            ids.append(follows[ids[-1]] if rng.random() < 0.7 else rng.choice(tokens))
        row = {"input_ids": ids}
        if i % 3:
            prompt = rng.randint(2, length // 2)
            row["labels"] = [finetune.IGNORE] * prompt + ids[prompt:]
            if i % 3 == 2:  # A second masked stretch, as between two replies.
                row["labels"][-2] = finetune.IGNORE
        rows.append(row)
    rng.shuffle(rows)
    return rows


def write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=1) + "\n")


def write_rows(path: Path, rows: list[Json]) -> None:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def load_weights(folder: Path) -> finetune.Tensors:
    return {n: t for path in folder.glob("*.safetensors") for n, t in load_file(path).items()}


def train(model: Path | str, data: Path, args: list[str]) -> tuple[list[Json], finetune.Tensors]:
    with tempfile.TemporaryDirectory() as out:
        finetune.main(["--model", str(model), "--data", str(data), "--out", out, *args])
        lines = Path(out, "metrics.jsonl").read_text().splitlines()
        return [json.loads(line) for line in lines], load_weights(Path(out, "model"))


def spell_out(flags: str, features: list[str]) -> list[str]:
    """Join the flags, and switch decay and clipping off by name so no default is relied on."""
    args = " ".join([flags, *features]).split()
    for flag in ("--weight-decay", "--clip"):
        if flag not in args:
            args += [flag, "0"]
    return args


def make_case(variant: Variant, name: str, out: Path, data: Path) -> Json:
    model, features = variant.cases[name]
    args = spell_out(variant.flags, features)
    metrics, final = train(out / model, data, args)
    effects = []
    twins = [[f for f in features if f != dropped] for dropped in features]
    for kept in [*twins, []] if len(features) > 1 else twins:
        twin, _ = train(out / model, data, spell_out(variant.flags, kept))
        pairs = zip(metrics, twin, strict=True)
        effects.append(max(abs(a["loss"] / b["loss"] - 1) for a, b in pairs))
    if any(effect <= MIN_EFFECT for effect in effects):
        raise SystemExit(f"{name}: a feature barely changes the loss: {effects}")
    print(name, *(f"{effect:.1e}" for effect in effects))
    deltas = {
        tensor: final[tensor].double() - initial.double()
        for tensor, initial in sorted(load_weights(out / model).items())
        if not tensor.endswith("attn.c_attn.bias")
    }
    return {
        "name": name,
        "model": model,
        "data": data.name,
        "args": args,
        "metrics": metrics,
        "final": {tensor: [d.sum().item(), d.norm().item()] for tensor, d in deltas.items()},
    }


def write_cases(variant: Variant, seed: int, out: Path) -> None:
    logging.disable_progress_bar()
    torch.set_num_threads(1)
    rng = random.Random(seed)
    out.mkdir(parents=True, exist_ok=True)
    for name, spec in variant.models.items():
        write_model(spec, out / name, rng.getrandbits(32))
    data = out / "tokens.jsonl"
    write_rows(data, make_rows(variant, rng))
    write_json(out / "cases.json", [make_case(variant, name, out, data) for name in variant.cases])


def main() -> None:
    variants = {"public": PUBLIC, "recent": RECENT, "windows": WINDOWS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, required=True)
    parser.add_argument("--variant", choices=[*variants, "example"], default="public")
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    if args.variant == "example":
        write_model(EXAMPLE, args.out, args.seed)
    else:
        write_cases(variants[args.variant], args.seed, args.out)


if __name__ == "__main__":
    main()
