"""Libraries that believe in a GPU. `make test-cuda-libraries` runs this with the switch on."""

import copy

import accelerate
import diffusers
import lightning
import pytest
import timm
import torch
import torchvision
import transformers
from torch import nn

pytestmark = pytest.mark.filterwarnings("error:.*keeps compiling")
TOKENS = torch.arange(64).view(8, 8) * 7 % 50


def llama(kind=transformers.LlamaConfig, **more):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 50}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(kind(**sizes, **heads, **more))


@pytest.mark.parametrize("options", [{}, {"bf16": True, "tf32": True}, {"fp16": True}], ids=str)
def test_trainer_trains_saves_and_resumes(options, tmp_path, request):
    def train(folder, resume=None, **more):
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=4,
            save_steps=2,
            per_device_train_batch_size=2,
            logging_steps=1,
            **more,
        )
        rows = [{"input_ids": row, "labels": row} for row in TOKENS]
        trainer = transformers.Trainer(llama(), arguments, train_dataset=rows)
        trainer.train(resume)
        return trainer.model, [each["loss"] for each in trainer.state.log_history[:-1]]

    request.addfinalizer(lambda: setattr(torch.backends, "fp32_precision", "none"))
    _, expected = train(tmp_path / "cpu", use_cpu=True)
    for resume in None, str(tmp_path / "checkpoint-2"):
        model, losses = train(tmp_path, resume, **options)
        assert model.lm_head.weight.is_tpu
        assert losses == pytest.approx(expected, rel=2e-3 if options else 1e-4)


@pytest.mark.parametrize("cache", [None, "static"])
@pytest.mark.parametrize("kind", [transformers.LlamaConfig, transformers.MixtralConfig])
def test_generate_after_loading_onto_the_gpu(kind, cache, tmp_path):
    model = llama(kind, initializer_range=0.5).eval()
    model.save_pretrained(tmp_path)
    options = {"max_new_tokens": 6, "do_sample": False}
    for place in "cuda", "auto":
        loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, device_map=place)
        found = loaded.generate(TOKENS[:2].to(loaded.device), cache_implementation=cache, **options)
        assert found.is_tpu and found.tolist() == model.generate(TOKENS[:2], **options).tolist()


def test_continuous_batching_captures_no_graph():
    model = llama(initializer_range=0.5).eval()
    expected = model.generate(TOKENS[:1], max_new_tokens=4, do_sample=False)[0, 8:].tolist()
    (found,) = (
        model.cuda()
        .generate_batch(
            TOKENS[:1].tolist(),
            transformers.GenerationConfig(max_new_tokens=4, do_sample=False, eos_token_id=-1),
            transformers.ContinuousBatchingConfig(num_blocks=4, max_batch_tokens=8),
        )
        .values()
    )
    assert found.generated_tokens == expected


def test_flash_attention_is_not_offered_and_is_refused_by_name(tmp_path):
    assert not transformers.utils.is_flash_attn_2_available(kernels_fallback_ok=True)
    llama().save_pretrained(tmp_path)
    with pytest.raises(NotImplementedError, match=r"check_libraries.py:\d+ needs a GPU.*sdpa"):
        transformers.AutoModel.from_pretrained(tmp_path, attn_implementation="flash_attention_2")


def test_accelerate_scales_its_loss():
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerator = accelerate.Accelerator(mixed_precision="fp16")
    layer = nn.Linear(2, 1, bias=False)
    before = layer.weight.detach().clone()
    layer, optimizer = accelerator.prepare(layer, torch.optim.SGD(layer.parameters(), lr=1))
    accelerator.backward(layer(torch.ones(1, 2, device=accelerator.device)).sum() / 4)
    optimizer.step()
    assert accelerator.scaler.is_enabled() and layer.weight.is_tpu
    torch.testing.assert_close(layer.weight.cpu(), before - 0.25)


class Learner(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.seen = nn.Linear(8, 8), []

    def training_step(self, batch):
        y = self.layer(batch)
        loss = nn.functional.mse_loss(y, batch)
        self.seen.append((y.is_tpu, y.dtype, loss.item()))
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


@pytest.mark.parametrize(
    ("precision", "dtype"),
    [("32-true", torch.float32), ("bf16-mixed", torch.bfloat16), ("16-mixed", torch.float16)],
)
def test_lightning_takes_its_gpu_accelerator(precision, dtype):
    def fit(**options):
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        learner = Learner()
        loader = torch.utils.data.DataLoader(TOKENS / 50, 2)
        lightning.Trainer(max_epochs=1, **quiet, **options).fit(learner, loader)
        return zip(*learner.seen, strict=True)

    places, dtypes, losses = fit(accelerator="gpu", precision=precision)
    assert all(places) and set(dtypes) == {dtype}
    tolerance = 1e-5 if dtype == torch.float32 else 1e-2
    assert losses == pytest.approx(list(fit(accelerator="cpu"))[2], rel=tolerance)


def test_fabric_takes_it_too():
    fabric = lightning.Fabric(accelerator="cuda", precision="bf16-mixed")
    with fabric.init_module():
        layer = nn.Linear(2, 2)
    with fabric.autocast():
        y = layer(fabric.to_device(torch.ones(1, 2)))
    assert y.is_tpu and y.dtype == torch.bfloat16


def test_a_diffusion_pipeline():
    blocks = {"down_block_types": ["AttnDownBlock2D"], "up_block_types": ["AttnUpBlock2D"]}
    network = diffusers.UNet2DModel(8, block_out_channels=[32], layers_per_block=1, **blocks)
    pipeline = diffusers.DDIMPipeline(network, diffusers.DDIMScheduler())

    def draw():
        noise = torch.Generator().manual_seed(0)
        return pipeline(generator=noise, num_inference_steps=2, output_type="np").images

    expected = draw()
    assert pipeline.to("cuda").unet.conv_in.weight.is_tpu
    assert draw() == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    "make",
    [lambda: timm.create_model("test_vit", img_size=32), torchvision.models.resnet18],
    ids=["timm", "torchvision"],
)
def test_a_vision_model(make):
    model, images = make().eval(), torch.randn(2, 3, 32, 32)
    found = copy.deepcopy(model).cuda()(images.cuda().to(memory_format=torch.channels_last))
    torch.testing.assert_close(found.cpu(), model(images), rtol=1e-4, atol=1e-4)


def test_torchvisions_ops_and_transforms():
    def program(device):
        torch.manual_seed(0)
        boxes = torch.tensor([[0.0, 0, 4, 4], [1, 1, 4, 4], [5, 5, 8, 8]], device=device)
        image = torch.randint(256, (3, 8, 8), dtype=torch.uint8).to(device)
        return [
            torchvision.ops.nms(boxes, boxes[:, 0], 0.5),
            torchvision.ops.roi_align(image[None] / 255, [boxes], 2),
            torchvision.transforms.functional.equalize(image),
            torchvision.transforms.functional.resize(image / 255, [4, 4]),
        ]

    torch.testing.assert_close(program("cuda"), program("cpu"), check_device=False)
