"""The same step on the same state runs the same programs, and so gives the same bits."""

import io

import pytest
import torch
from peft import LoraConfig, get_peft_model
from support import programs_loaded
from transformers import LlamaConfig, LlamaForCausalLM


def llama():
    config = LlamaConfig(
        vocab_size=256,
        hidden_size=64,
        intermediate_size=160,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=2,
    )
    return LlamaForCausalLM(config)


def made_on_the_device():
    with torch.device("tpu"):
        return llama().bfloat16()


def loaded_from_the_device():
    model = llama().to("tpu", torch.bfloat16)
    model.load_state_dict(llama().to("tpu").state_dict())
    return model


LOADS = {
    "moved": lambda: llama().to("tpu", torch.bfloat16),
    "cast on the device": lambda: llama().to("tpu").bfloat16(),
    "made on the device": made_on_the_device,
    "loaded from the device": loaded_from_the_device,
}


@pytest.mark.parametrize("load", LOADS.values(), ids=LOADS)
@torch.no_grad()
def test_the_first_forward_after_loading_is_like_the_next(load):
    model, tokens = load().eval(), torch.randint(256, (2, 24)).to("tpu")
    first = model(tokens, use_cache=False).logits.cpu()
    programs = programs_loaded()
    assert model(tokens, use_cache=False).logits.cpu().equal(first)
    assert programs_loaded() == programs


@pytest.mark.parametrize("lengths", [[24] * 6, [24, 31, 17, 29, 20, 27]], ids=["fixed", "marked"])
def test_a_resumed_run_has_the_bits_of_the_unbroken_one(lengths):
    batches = [torch.randint(256, (2, length)) for length in lengths]

    def start(seed):
        torch.manual_seed(seed)
        config = LoraConfig(r=4, lora_dropout=0.1, target_modules=["q_proj", "v_proj"])
        model = get_peft_model(llama().to("tpu", torch.bfloat16), config).train()
        return model, torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-2)

    def train(model, optimizer, steps):
        losses = []
        for batch in batches[steps]:
            tokens = batch.to("tpu")
            if len(set(lengths)) > 1:
                torch.tpu.mark_dynamic(tokens, 1)
            tokens = tokens.clamp(min=1)
            loss = model(tokens, labels=tokens, use_cache=False).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        return losses

    model, optimizer = start(0)
    train(model, optimizer, slice(3))
    file = io.BytesIO()
    torch.save((model.state_dict(), optimizer.state_dict(), torch.tpu.get_rng_state()), file)
    unbroken = train(model, optimizer, slice(3, None))

    resumed_model, resumed_optimizer = start(1)
    weights, state, random_state = torch.load(io.BytesIO(file.getvalue()))
    programs = programs_loaded()
    resumed_model.load_state_dict(weights)
    resumed_optimizer.load_state_dict(state)
    torch.tpu.set_rng_state(random_state)
    del weights, state  # A buffer that is shared is not updated in place.
    assert train(resumed_model, resumed_optimizer, slice(3, None)) == unbroken
    assert programs_loaded() == programs
    assert all(
        a.cpu().equal(b.cpu())
        for a, b in zip(resumed_model.parameters(), model.parameters(), strict=True)
    )
