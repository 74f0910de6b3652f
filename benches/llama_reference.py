"""What the GPU check takes from PyTorch and transformers.

llama_reference.py write MODEL CONFIG_JSON   saves a Llama with random weights
llama_reference.py steps MODEL DATA ROWS N   prints the loss and gradient norm of N steps in bf16
"""

import json
import sys
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def write(folder: str, config: str) -> None:
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model = LlamaForCausalLM(LlamaConfig(**json.loads(config)))
    model.bfloat16().save_pretrained(folder)


def steps(folder: str, data: str, rows: str, count: str) -> None:
    model = LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, weight_decay=0.0)
    lines = Path(data).read_text().splitlines()
    tokens = torch.tensor([json.loads(line)["input_ids"] for line in lines], device=DEVICE)
    for batch in tokens.split(int(rows))[: int(count)]:
        with torch.autocast(DEVICE, torch.bfloat16):
            logits = model(batch[:, :-1], use_cache=False).logits
        targets = batch[:, 1:].flatten()
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), targets)
        loss.backward()
        norm = torch.nn.utils.get_total_norm([weight.grad for weight in model.parameters()])
        optimizer.step()
        optimizer.zero_grad()
        print(json.dumps({"loss": loss.item(), "grad_norm": norm.item()}), flush=True)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["write", folder, config]:
            write(folder, config)
        case ["steps", folder, data, rows, count]:
            steps(folder, data, rows, count)
        case _:
            sys.exit(__doc__)
