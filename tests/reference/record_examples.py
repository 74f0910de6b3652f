"""Makes the examples' tiny OLMo 2, and records PyTorch's results for `new_family` and `dpo`."""

import copy
import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from transformers import AutoModelForCausalLM, AutoTokenizer, Olmo2Config

EXAMPLES = Path(__file__).parents[2] / "examples"
TOKENIZER = AutoTokenizer.from_pretrained(EXAMPLES / "model")

Rows = list[dict[str, Any]]
Loss = Callable[[Module, Module, Rows], Tensor]


def make_olmo2() -> None:
    torch.manual_seed(4)
    config = Olmo2Config(
        vocab_size=263,
        hidden_size=20,
        intermediate_size=29,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        max_position_embeddings=256,
        attention_bias=True,
        pad_token_id=None,
        eos_token_id=256,
    )
    model = AutoModelForCausalLM.from_config(config)
    for name, weight in model.named_parameters():
        weight.data.normal_(1.0 if "norm" in name else 0.0, 0.2)
    model.to(torch.bfloat16).save_pretrained(EXAMPLES / "olmo2")
    for name in ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]:
        shutil.copy(EXAMPLES / "model" / name, EXAMPLES / "olmo2")


def ids(messages: Rows, **options: bool) -> Tensor:
    return TOKENIZER.apply_chat_template(
        messages, return_tensors="pt", return_dict=False, **options
    )


def log_probs(model: Module, messages: Rows) -> Tensor:
    """Those of the tokens of the last message."""
    tokens, start = ids(messages), ids(messages[:-1], add_generation_prompt=True).shape[1]
    logits = model(tokens).logits[0, start - 1 : -1]
    return logits.log_softmax(-1).gather(1, tokens[0, start:, None])[:, 0]


def cross_entropy(model: Module, _reference: Module, batch: Rows) -> Tensor:
    return -torch.cat([log_probs(model, row["messages"]) for row in batch]).mean()


def dpo(model: Module, reference: Module, batch: Rows) -> Tensor:
    def gain(row: dict[str, Any], reply: str) -> Tensor:
        messages = [
            {"role": "user", "content": row["prompt"]},
            {"role": "assistant", "content": row[reply]},
        ]
        return log_probs(model, messages).sum() - log_probs(reference, messages).sum()

    margins = torch.stack([gain(row, "chosen") - gain(row, "rejected") for row in batch])
    return -torch.nn.functional.logsigmoid(0.1 * margins).mean()


def train(folder: str, data: str, loss_of: Loss) -> tuple[Module, list[list[float]]]:
    """The model after six steps of four rows, and each step's loss and gradient norm."""
    rows = [json.loads(line) for line in (EXAMPLES / "data" / data).read_text().splitlines()]
    model = AutoModelForCausalLM.from_pretrained(EXAMPLES / folder, dtype=torch.float64)
    reference = copy.deepcopy(model).requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0.0)
    steps = []
    for step in range(6):
        loss = loss_of(model, reference, [rows[(4 * step + i) % len(rows)] for i in range(4)])
        optimizer.zero_grad()
        loss.backward()
        steps.append([loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()])
        optimizer.step()
    return model, steps


if __name__ == "__main__":
    make_olmo2()
    olmo2, olmo2_steps = train("olmo2", "train.jsonl", cross_entropy)
    prompt = ids([{"role": "user", "content": "What is a mesh?"}], add_generation_prompt=True)
    with_reply = olmo2.generate(prompt, max_new_tokens=12, do_sample=False)
    recorded = {
        "olmo2": olmo2_steps,
        "olmo2_reply": with_reply[0, prompt.shape[1] :].tolist(),
        "dpo": train("model", "preferences.jsonl", dpo)[1],
    }
    lines = [f"  {json.dumps(name)}: {json.dumps(values)}" for name, values in recorded.items()]
    (EXAMPLES / "data" / "pytorch.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
