"""Print the seconds of a LoRA step in transformers with PEFT: the median of those after the first.

With `f32` and `bf16`, the frozen weights and the arithmetic have that dtype. With `nf4`,
bitsandbytes holds the linear layers, and the rest is f32. It runs in one process, on all cores.
"""

import argparse
import statistics
import time
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig


def load(args: argparse.Namespace) -> Any:
    options: dict[str, Any] = {"dtype": torch.bfloat16 if args.weights == "bf16" else torch.float32}
    if args.weights == "nf4":
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float32
        )
    model = AutoModelForCausalLM.from_pretrained(args.model, device_map="cpu", **options)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    config = LoraConfig(r=args.rank, lora_alpha=2 * args.rank, target_modules="all-linear")
    return get_peft_model(model, config).train()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("weights", choices=["f32", "bf16", "nf4"])
    for name in ("rank", "rows", "tokens", "steps"):
        parser.add_argument(name, type=int)
    args = parser.parse_args()
    model = load(args)
    trained = [value for value in model.parameters() if value.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-4, fused=True)
    seconds = []
    for batch in torch.randint(256, (args.steps, args.rows, args.tokens)):
        start = time.perf_counter()
        model(batch, labels=batch, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - start)
    print(statistics.median(seconds[1:]))


if __name__ == "__main__":
    main()
