"""Runs one model forward and backward on one device, and saves the results.

    zoo.py DEVICE FOLDER NAME...

It is a process of its own, so that the reference runs without Torus loaded.
"""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers
from torch import nn


def tokens(*shape):
    return torch.randint(5, 90, shape)


def padded_text():
    mask = torch.ones(2, 12, dtype=torch.long)
    mask[1, 8:] = 0
    return {"input_ids": tokens(2, 12), "attention_mask": mask, "labels": tokens(2, 12)}


def with_loss(model, **inputs):
    def step(move):
        result = model(**move(inputs))
        return result.loss, result.logits

    return model, step


def pretrained(kind, repository, **inputs):
    return with_loss(kind.from_pretrained(repository, dtype=torch.float32), **inputs)


def classifier(repository):
    kind = transformers.AutoModelForImageClassification
    return pretrained(kind, repository, pixel_values=torch.rand(2, 3, 224, 224), labels=tokens(2))


def detr():
    mask = torch.ones(2, 160, 200, dtype=torch.long)
    mask[1, :, 150:] = 0
    boxes = [{"class_labels": tokens(n), "boxes": torch.rand(n, 4) / 4 + 0.2} for n in (2, 3)]
    inputs = {"pixel_values": torch.rand(2, 3, 160, 200), "pixel_mask": mask, "labels": boxes}
    return pretrained(transformers.AutoModelForObjectDetection, "facebook/detr-resnet-50", **inputs)


def whisper():
    inputs = {"input_features": torch.randn(1, 80, 3000) / 3, "labels": tokens(1, 9)}
    return pretrained(transformers.AutoModelForSpeechSeq2Seq, "openai/whisper-tiny", **inputs)


def wav2vec2():
    inputs = {"input_values": torch.randn(2, 16_000), "labels": torch.randint(4, 30, (2, 7))}
    return pretrained(transformers.AutoModelForCTC, "facebook/wav2vec2-base-960h", **inputs)


def small_language_model(kind, **sizes):
    config = kind(vocab_size=96, hidden_size=32, num_hidden_layers=2, **sizes)
    return with_loss(transformers.AutoModelForCausalLM.from_config(config), **padded_text())


def mixture_of_experts():
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    experts = {"num_local_experts": 4, "intermediate_size": 48, "output_router_logits": True}
    return small_language_model(transformers.MixtralConfig, **heads, **experts)


def denoiser(model, schedulers, **condition):
    """One training loss, and three steps of sampling with each scheduler."""
    clean, noise = torch.randn(2, 2, 4, 8, 8)
    times = torch.tensor([10, 700])

    def step(move):
        def predict(x, t):
            return model(x, timestep=t.expand(2).to(x.device), **move(condition)).sample

        noisy = schedulers[0].add_noise(*move([clean, noise, times]))
        loss, samples = F.mse_loss(predict(noisy, times), move(noise)), []
        for scheduler in schedulers:
            x = move(noise)
            scheduler.set_timesteps(3, device=x.device)
            for t in scheduler.timesteps:
                with torch.no_grad():
                    guess = predict(x, t)
                x = scheduler.step(guess, t, x, generator=torch.manual_seed(0)).prev_sample
            samples.append(x / x.std())
        return loss, torch.stack(samples)

    return model, step


def unet():
    import diffusers

    model = diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(16, 32),
        layers_per_block=1,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=16,
        attention_head_dim=4,
        norm_num_groups=8,
    )
    schedulers = [diffusers.DDPMScheduler(), diffusers.DPMSolverMultistepScheduler()]
    return denoiser(model, schedulers, encoder_hidden_states=torch.randn(2, 5, 16))


def diffusion_transformer():
    import diffusers

    model = diffusers.DiTTransformer2DModel(
        num_attention_heads=2, attention_head_dim=8, num_layers=2, sample_size=8
    )
    schedulers = [diffusers.DDIMScheduler(), diffusers.FlowMatchEulerDiscreteScheduler()]
    return denoiser(model, schedulers, class_labels=tokens(2))


def lstm():
    embed, head = nn.Embedding(96, 8), nn.Linear(32, 96)
    layers = nn.LSTM(8, 16, num_layers=2, bidirectional=True)
    text, lengths = tokens(7, 3), [4, 7, 2]

    def step(move):
        packed = nn.utils.rnn.pack_padded_sequence(embed(move(text)), lengths, enforce_sorted=False)
        logits = head(nn.utils.rnn.pad_packed_sequence(layers(packed)[0])[0])
        return F.cross_entropy(logits.flatten(0, 1), move(text).roll(1, 0).flatten()), logits

    return nn.ModuleList([embed, layers, head]), step


def dlrm():
    tables = [nn.EmbeddingBag(96, 8, mode=mode) for mode in ("sum", "mean", "max")]
    bottom = nn.Sequential(nn.Linear(5, 16), nn.ReLU(), nn.Linear(16, 8))
    top = nn.Sequential(nn.Linear(14, 16), nn.ReLU(), nn.Linear(16, 1), nn.Sigmoid())
    batch = torch.randn(4, 5), tokens(3, 11), torch.tensor([0, 3, 3, 7]), torch.rand(4, 1).round()

    def step(move):
        dense, ids, offsets, clicked = move(batch)
        bags = [table(each, offsets) for table, each in zip(tables, ids, strict=True)]
        features = torch.stack([bottom(dense), *bags], 1)
        rows, columns = torch.tril_indices(4, 4, -1, device=dense.device)
        chance = top(torch.cat([features[:, 0], (features @ features.mT)[:, rows, columns]], 1))
        return F.binary_cross_entropy(chance, clicked), chance

    return nn.ModuleList([*tables, bottom, top]), step


SMALL = {
    "mixture of experts": mixture_of_experts,
    "mamba": lambda: small_language_model(transformers.MambaConfig, state_size=4),
    "unet": unet,
    "diffusion transformer": diffusion_transformer,
    "lstm": lstm,
    "dlrm": dlrm,
}
PRETRAINED = {
    "bert": lambda: pretrained(
        transformers.AutoModelForMaskedLM, "google-bert/bert-base-uncased", **padded_text()
    ),
    "t5": lambda: pretrained(
        transformers.AutoModelForSeq2SeqLM, "google-t5/t5-small", **padded_text()
    ),
    "vit": lambda: classifier("google/vit-base-patch16-224"),
    "resnet-50": lambda: classifier("microsoft/resnet-50"),
    "detr": detr,
    "whisper": whisper,
    "wav2vec2": wav2vec2,
}


def run(name, device):
    torch.manual_seed(0)
    model, step = (SMALL | PRETRAINED)[name]()
    model.to(device).eval()
    loss, outputs = step(lambda tree: torch.utils._pytree.tree_map(lambda x: x.to(device), tree))
    loss.backward()
    gradients = {key: x.grad.cpu() for key, x in model.named_parameters() if x.grad is not None}
    return {"loss": loss.item(), "outputs": outputs.detach().cpu(), "gradients": gradients}


if __name__ == "__main__":
    device, folder, *names = sys.argv[1:]
    for name in names:
        torch.save(run(name, device), Path(folder) / f"{name}-{device}.pt")
