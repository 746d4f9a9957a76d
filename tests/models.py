"""Runs one model on one device, and saves all that it computed.

    models.py NAME SIZE DEVICE FILE [FILE_OF_THE_RUN_TO_BE_CHECKED]

It is a process of its own, so that the reference runs without Torus loaded.
"""

import contextlib
import sys

import torch
import torchvision
import transformers

STEPS = 10
NO_DROPOUT = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
TEXTS = ["The keeper of the lighthouse trimmed the lamp and", "Two boats went out"]


def language_model(repository, small_config, full_size, **overrides):
    if full_size:
        tokenizer = transformers.AutoTokenizer.from_pretrained(repository, padding_side="left")
        tokenizer.pad_token = tokenizer.eos_token
        batch = dict(tokenizer(TEXTS, padding=True, return_tensors="pt"))
        loader = transformers.AutoModelForCausalLM.from_pretrained
        model = loader(repository, dtype=torch.float32, **overrides)
    else:
        batch = {
            "input_ids": torch.randint(3, 96, (2, 9)),
            "attention_mask": torch.ones(2, 9).long(),
        }
        batch["attention_mask"][1, :4] = 0
        # Larger weights than usual, so that greedy decoding does not repeat one token.
        small_config.update({"initializer_range": 0.2, **overrides})
        model = transformers.AutoModelForCausalLM.from_config(small_config)
    predicted = batch["attention_mask"] * batch["attention_mask"].roll(1, 1)
    labels = batch["input_ids"].masked_fill(predicted == 0, -100)
    return model, batch, labels


def gpt2(full_size):
    tokens = {"vocab_size": 96, "bos_token_id": 0, "eos_token_id": 0}
    config = transformers.GPT2Config(n_embd=32, n_layer=2, n_head=4, n_positions=288, **tokens)
    return language_model("distilbert/distilgpt2", config, full_size, **NO_DROPOUT)


def llama(full_size):
    config = transformers.LlamaConfig(
        vocab_size=96,
        hidden_size=48,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=6,
        num_key_value_heads=2,
        tie_word_embeddings=True,
    )
    return language_model("HuggingFaceTB/SmolLM2-135M-Instruct", config, full_size)


def resnet(full_size):
    pixels = 224 if full_size else 64
    return (
        torchvision.models.resnet18(),
        {"x": torch.randn(4, 3, pixels, pixels)},
        torch.randint(1000, (4,)),
    )


@contextlib.contextmanager
def relu_gates(model, imposed):
    """Records which ReLUs are open, or makes them agree with `imposed`.

    An input within rounding of zero can fall on either side, and one such flip moves ResNet's
    gradients by up to 1%, as between the CPU's own float32 and float64.
    """
    gates = []

    def hook(_, inputs):
        (x,) = inputs
        gates.append(imposed[len(gates)] if imposed else x > 0)
        if not imposed:
            return None
        nudge = (torch.where(gates[-1], x.clamp(min=1e-6), x.clamp(max=0)) - x).detach()
        assert nudge.abs().max() < 1e-4, "a ReLU differs by more than rounding"
        return x + nudge

    relus = [module for module in model.modules() if isinstance(module, torch.nn.ReLU)]
    with contextlib.ExitStack() as hooks:
        for relu in relus:
            hooks.enter_context(relu.register_forward_pre_hook(hook))
        yield gates


def run(name, full_size, device, imposed_gates):
    torch.manual_seed(0)
    model, batch, labels = {"gpt2": gpt2, "llama": llama, "resnet": resnet}[name](full_size)
    model.to(device).eval()
    batch = {key: value.to(device) for key, value in batch.items()}
    labels = labels.to(device)

    def outputs_and_loss():
        if name == "resnet":
            logits = model(**batch)
            return logits, torch.nn.functional.cross_entropy(logits, labels)
        result = model(**batch, labels=labels)
        return result.logits, result.loss

    record = {"losses": []}
    with torch.no_grad():
        record["outputs"] = outputs_and_loss()[0].cpu()
    if name != "resnet":
        count = 8 if full_size else 4
        tokens = model.generate(**batch, max_new_tokens=count, do_sample=False, pad_token_id=0)
        record["tokens"] = tokens.tolist()

    model.train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    for step in range(STEPS):
        with relu_gates(model, imposed_gates) if step == 0 else contextlib.nullcontext() as gates:
            loss = outputs_and_loss()[1]
        loss.backward()
        if step == 0:
            record["gates"] = [gate.cpu() for gate in gates]
            named = model.named_parameters()
            record["gradients"] = {key: value.grad.to("cpu", copy=True) for key, value in named}
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        record["losses"].append(loss.item())
    record["buffers"] = {key: value.cpu() for key, value in model.named_buffers()}
    return record


if __name__ == "__main__":
    name, size, device, file, *checked = sys.argv[1:]
    gates = torch.load(checked[0])["gates"] if checked else None
    torch.save(run(name, size == "full", device, gates), file)
