"""Record what transformers gives for the tiny models: a loss on chats, and a greedy reply.

    make_inference.py CASES_FOLDER

It also writes the Parquet file of the data tests, with pyarrow.
"""

import json
import sys
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

MODELS = ["llama", "qwen2", "gpt2", "recent/qwen3", "recent/mistral"]
MODELS += ["windows/mistral", "windows/qwen2-yarn", "windows/gemma3"]
PAIRS = [
    ("Two plus two?", 'Four, "exactly".'),
    ("Translate:\nbonjour; ça va", "hello\nthere"),
    ("1", "2"),
]


def chat_loss(model: Any, tokenizer: Any, chats: list[Any]) -> tuple[float, int]:
    """The mean loss on the tokens that each reply adds to the text before it, and their number."""

    def ids(messages: list[Any], prompts: bool) -> list[int]:
        options = {"add_generation_prompt": prompts, "return_dict": False}
        return list(tokenizer.apply_chat_template(messages, **options))

    total, count = 0.0, 0
    for messages in chats:
        tokens = torch.tensor(ids(messages, False))
        losses = torch.nn.functional.cross_entropy(
            model(tokens[None]).logits[0, :-1], tokens[1:], reduction="none"
        )
        for index, message in enumerate(messages):
            if message["role"] == "assistant":
                start, end = (
                    len(ids(messages[:index], True)),
                    len(ids(messages[: index + 1], False)),
                )
                total += losses[start - 1 : end - 1].sum().item()
                count += end - start
    return total / count, count


@torch.no_grad()
def record(cases: Path, name: str) -> dict[str, Any]:
    model: Any = AutoModelForCausalLM.from_pretrained(cases / name, dtype=torch.float64).eval()
    tokenizer: Any = PreTrainedTokenizerFast.from_pretrained(cases / name)
    lines = (cases / "chats.jsonl").read_text().splitlines()
    loss, tokens = chat_loss(model, tokenizer, [json.loads(line)["messages"] for line in lines])
    messages = [{"role": "user", "content": "Hello"}]
    prompt = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    ids = model.generate(**prompt, max_new_tokens=16, do_sample=False)
    reply = tokenizer.decode(ids[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)
    return {"model": name, "loss": loss, "tokens": tokens, "reply": reply}


def main() -> None:
    cases = Path(sys.argv[1])
    recorded = [record(cases, name) for name in MODELS]
    (cases / "inference.json").write_text(json.dumps(recorded, indent=1) + "\n")
    chats = [
        [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]
        for question, reply in PAIRS
    ]
    pq.write_table(pa.table({"messages": chats}), cases / "pairs.parquet")


if __name__ == "__main__":
    main()
