"""Fine-tunes distilgpt2 on a short text, and generates from it."""

import argparse
import time
from pathlib import Path

import torch
from tqdm import trange
from transformers import AutoModelForCausalLM, AutoTokenizer, get_cosine_schedule_with_warmup

device = torch.device("tpu")

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--text", type=Path, default=Path(__file__).with_name("lighthouse.txt"))
parser.add_argument("--steps", type=int, default=40)
parser.add_argument("--batch-size", type=int, default=4)
parser.add_argument("--length", type=int, default=64, help="tokens in each training example")
parser.add_argument("--prompt", default="Friday. A storm from the north.")
parser.add_argument("--new-tokens", type=int, default=24)
args = parser.parse_args()


def compiles():
    """Counts compiled programs on a device that compiles any, so that "cuda" works here too."""
    module = torch.get_device_module(device)
    return module.stats()["compiles"] if hasattr(module, "stats") else 0


torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(args.model)
tokens = torch.tensor(tokenizer(args.text.read_text(encoding="utf-8-sig")).input_ids)
if len(tokens) < args.length:
    parser.error(f"{args.text} has {len(tokens)} tokens, and --length is {args.length}")
examples = tokens.unfold(0, args.length, 1)

model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-4)
schedule = get_cosine_schedule_with_warmup(optimizer, args.steps // 10, args.steps)

model.train()
losses = []
for _ in (progress := trange(args.steps, desc="training")):
    start = time.perf_counter()
    batch = examples[torch.randint(len(examples), (args.batch_size,))].to(device)
    loss = model(batch, labels=batch).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    schedule.step()
    optimizer.zero_grad()

    losses.append(loss.item())
    rate = batch.numel() / (time.perf_counter() - start)
    status = {"loss": f"{losses[-1]:.3f}", "compiles": compiles(), "tokens/s": f"{rate:.0f}"}
    progress.set_postfix(status, refresh=False)
if losses:
    print(f"Loss {losses[0]:.3f} -> {losses[-1]:.3f}, with {compiles()} compiles")

model.eval()
prompt = tokenizer(args.prompt, return_tensors="pt").to(device)
before, start = compiles(), time.perf_counter()
output = model.generate(
    **prompt, max_new_tokens=args.new_tokens, do_sample=False, pad_token_id=tokenizer.eos_token_id
)
count = output.shape[1] - prompt.input_ids.shape[1]
print(f"\n{tokenizer.decode(output[0])}\n")
print(
    f"Generated {count} tokens at {count / (time.perf_counter() - start):.1f} tokens/s, "
    f"with {compiles() - before} compiles"
)
