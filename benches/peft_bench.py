"""Measure a LoRA step in transformers with PEFT, in one process. Standard output is one JSON line:

step_seconds   median step, without the first
peak_cuda_mib  the most that tensors took of the GPU

With `f32` and `bf16`, the frozen weights and the arithmetic have that dtype. With `nf4`,
bitsandbytes holds the linear layers, and the rest is f32, or with --autocast bf16.
"""

import argparse
import json
import statistics
import time
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig


def load(args: argparse.Namespace) -> Any:
    dtype = torch.bfloat16 if args.weights == "bf16" or args.autocast else torch.float32
    options: dict[str, Any] = {"dtype": dtype}
    if args.weights == "nf4":
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
        )
    model = AutoModelForCausalLM.from_pretrained(args.model, device_map=args.device, **options)
    if args.recompute:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    config = LoraConfig(r=args.rank, lora_alpha=2 * args.rank, target_modules="all-linear")
    return get_peft_model(model, config).train()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("weights", choices=["f32", "bf16", "nf4"])
    for name in ("rank", "rows", "tokens", "steps"):
        parser.add_argument(name, type=int)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--recompute", action="store_true", help="keep only each layer's input")
    parser.add_argument("--autocast", action="store_true", help="compute in bf16, adapters too")
    args = parser.parse_args()
    is_cuda = args.device == "cuda"
    model = load(args)
    trained = [value for value in model.parameters() if value.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-4, fused=True)
    seconds = []
    for batch in torch.randint(256, (args.steps, args.rows, args.tokens), device=args.device):
        start = time.perf_counter()
        with torch.autocast(args.device, torch.bfloat16, enabled=args.autocast):
            loss = model(batch, labels=batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if is_cuda:
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    peak = torch.cuda.max_memory_allocated() / 2**20 if is_cuda else 0
    print(json.dumps({"step_seconds": statistics.median(seconds[1:]), "peak_cuda_mib": peak}))


if __name__ == "__main__":
    main()
