"""Programs that never name Torus: `python cpu_programs.py FOLDER [NAME...]` saves their results."""

import copy
import io
import multiprocessing
import sys
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import nn

PROGRAMS = {}


def program(function):
    PROGRAMS[function.__name__] = function
    return function


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Tanh(), nn.Linear(8, 2))


def trained(model, optimizer=None):
    optimizer = optimizer or torch.optim.AdamW(model.parameters())
    for _ in range(2):
        optimizer.zero_grad()
        model(torch.randn(6, 4)).square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    return dict(model.state_dict())


def language_model():
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=32, num_hidden_layers=1, **sizes)
    return transformers.LlamaForCausalLM(config)


def _train_and_send(pipe):
    pipe.send({name: x.tolist() for name, x in trained(network()).items()})


@program
def autograd_in_a_forked_child(folder):
    trained(network())
    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.get_context("fork").Process(target=_train_and_send, args=(theirs,))
    child.start()
    theirs.close()
    result = ours.recv()
    child.join()
    return result


@program
def data_parallel(folder):
    model = nn.DataParallel(network())
    return trained(model), model.device_ids, trained(copy.deepcopy(model))


@program
def optimizers(folder):
    models = network(), network()
    return [
        trained(model, torch.optim.Adam(model.parameters(), **{kind: True}))
        for model, kind in zip(models, ("fused", "foreach"), strict=True)
    ]


@program
def loading_with_workers(folder):
    loader = torch.utils.data.DataLoader(
        torch.arange(12), 4, shuffle=True, num_workers=1, pin_memory=True
    )
    return [(batch.clone(), batch.numpy().sum().item()) for batch in loader]


@program
def checkpointing(folder):
    from torch.utils.checkpoint import checkpoint

    model, x = network(), torch.randn(3, 4, requires_grad=True)
    for reentrant in True, False:
        with torch.autocast("cpu"), torch.random.fork_rng():
            y = checkpoint(model, x, use_reentrant=reentrant)
        y.sum().backward()
    return x.grad


@program
def written_for_cuda(folder):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model, scaler = network().to(device), torch.amp.GradScaler(enabled=device == "cuda")
    with warnings.catch_warnings(record=True) as warned, torch.autocast("cuda"):
        loss = model(torch.ones(1, 4, device=device)).sum()
    scaler.scale(loss).backward()
    return model[0].weight.grad, [each.filename for each in warned]


@program
def default_scaler(folder):
    model, scaler = network(), torch.amp.GradScaler()
    scaler.scale(model(torch.ones(1, 4)).sum()).backward()
    scaler.step(torch.optim.SGD(model.parameters(), 0.1))
    scaler.update()
    return dict(model.state_dict())


@program
def threads(folder):
    model = network().eval()
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(torch.autocast("cpu")(model), torch.randn(4, 4)))


@program
def saving(folder):
    import safetensors.torch

    buffer, state = io.BytesIO(), dict(network().state_dict())
    torch.save(state, buffer)
    safetensors.torch.save_file(state, folder / "file")
    loaded = safetensors.torch.load_file(folder / "file")
    return torch.load(io.BytesIO(buffer.getvalue())), loaded, torch.from_dlpack(state["0.bias"])


@program
def scripting(folder):
    from torch.jit._script import script

    def narrow(x):
        with torch.autocast("cpu"):
            return x @ x

    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1).eval()
    x = torch.randn(2, 4, 4)
    return script(encoder)(x), script(narrow)(x)


@program
def compiling(folder):
    model, x = network().eval(), torch.randn(3, 4)

    def narrow(x):
        with torch.autocast("cpu"), torch.cpu.amp.autocast(cache_enabled=False):
            return model(x)

    compiled = torch.compile(narrow, backend="aot_eager", fullgraph=True)
    compiled(x).sum().backward()
    return model[0].weight.grad, torch.export.export(model, (x,)).module()(x)


@program
def profiling(folder):
    from torch.utils.benchmark import Timer

    with torch.profiler.profile() as profile:
        network()(torch.ones(1, 4))
    Timer("x + 1", globals={"x": torch.ones(1)}).timeit(2)
    return sorted({event.name for event in profile.events() if event.name.startswith("aten::")})


@program
def distributed(folder):
    import torch.distributed as dist
    import torch.distributed.checkpoint as checkpoint

    dist.init_process_group("gloo", f"file://{folder}/store", rank=0, world_size=1)
    try:
        state, objects = trained(nn.parallel.DistributedDataParallel(network())), [None]
        dist.barrier()
        dist.all_gather_object(objects, "mine")
        checkpoint.save(state, checkpoint_id=folder / "saved")
        loaded = {name: torch.zeros_like(x) for name, x in state.items()}
        checkpoint.load(loaded, checkpoint_id=folder / "saved")
        return loaded, objects
    finally:
        dist.destroy_process_group()


@program
def generating(folder):
    language_model().save_pretrained(folder)
    model = type(language_model()).from_pretrained(folder)
    return model.generate(torch.tensor([[1, 5]]), max_new_tokens=4, do_sample=True)


@program
def adapters(folder):
    import peft

    base = language_model()
    config = peft.LoraConfig(r=2, init_lora_weights=False)
    peft.get_peft_model(copy.deepcopy(base), config).save_pretrained(folder)
    loaded = peft.PeftModel.from_pretrained(base, folder)
    return loaded.merge_and_unload()(torch.tensor([[1, 5]])).logits


@program
def trainer(folder):
    import transformers

    rows = [{"input_ids": [1, i, 3], "labels": [1, i, 3]} for i in range(4)]
    arguments = transformers.TrainingArguments(folder, max_steps=2, use_cpu=True, disable_tqdm=True)
    return transformers.Trainer(language_model(), arguments, train_dataset=rows).train()[1]


@program
def vision(folder):
    import timm
    import torchvision

    images, boxes = torch.rand(1, 3, 32, 32), torch.tensor([[0.0, 0, 9, 9], [1, 1, 9, 9]])
    with torch.autocast("cpu"):
        features = timm.create_model("test_resnet").eval().forward_features(images)
        return (
            torchvision.ops.roi_align(features, [boxes], 2),
            torchvision.ops.nms(boxes, torch.rand(2), 0.5),
            torchvision.transforms.RandomResizedCrop(8)(images),
        )


@program
def lightning(folder):
    import lightning
    from lightning.pytorch.demos.boring_classes import BoringModel

    model = BoringModel()
    lightning.Trainer(max_steps=2, barebones=True, default_root_dir=folder).fit(model)
    return dict(model.state_dict()), str(lightning.Fabric().device)


@program
def diffusion(folder):
    import diffusers

    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    unet = diffusers.UNet2DModel(8, block_out_channels=[32], layers_per_block=1, **blocks)
    diffusers.DDIMPipeline(unet, diffusers.DDIMScheduler()).save_pretrained(folder)
    pipe = diffusers.DDIMPipeline.from_pretrained(folder)
    return torch.from_numpy(pipe(num_inference_steps=2, output_type="np").images)


@program
def sentences(folder):
    from libraries import ENCODER, TEXTS
    from sentence_transformers import SentenceTransformer

    return torch.from_numpy(SentenceTransformer(ENCODER).encode(TEXTS[:2]))


@program
def pipeline(folder):
    import transformers
    from libraries import ENCODER, TEXTS

    return transformers.pipeline("feature-extraction", ENCODER)(TEXTS[0], return_tensors=True)


if __name__ == "__main__":
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
    for name in sys.argv[2:] or PROGRAMS:
        folder = Path(sys.argv[1], name)
        folder.mkdir(parents=True)
        torch.manual_seed(0)
        try:
            outcome = {"result": PROGRAMS[name](folder)}
        except Exception:
            outcome = {"error": traceback.format_exc()}
        outcome["opened"] = hasattr(torch, "tpu") and torch.tpu.is_initialized()
        torch.save(outcome, folder / "outcome.pt")
