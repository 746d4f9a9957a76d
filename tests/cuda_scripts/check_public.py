"""Public programs, unedited, on generated data: under the switch, and on the CPU without Torus.

CHECKOUTS is a folder that has them. One that it lacks is fetched into it.
"""

import json
import os
import pickle
import re
import socket
import struct
import subprocess
import sys
from pathlib import Path

import jobs
import numpy as np
import pytest
from PIL import Image

COMMITS = {
    "karpathy/nanoGPT": "3adf61e154c3fe3fca428ad6bc3818b27a3b8291",
    "pytorch/examples": "6967ff567601f7b3f4827b80db4125e5c6c2c95e",
    "huggingface/pytorch-image-models": "aa4b5850c1543fa488abf260f18390eda46cf85d",
    "huggingface/transformers": "7713be1e51fbf31eb2c5eb27624369e08af29243",
}
SAME_NOISE = Path(__file__).with_name("same_noise.py")
BFLOAT16 = 2**-7


def program(repository, path):
    folder = Path(os.environ["CHECKOUTS"], repository.split("/")[1]).absolute()
    if not (folder / path).exists():
        source = f"https://github.com/{repository}"
        subprocess.run(["git", "init", "-q", folder], check=True)
        for step in ["fetch", "--depth=1", source, COMMITS[repository]], ["checkout", "FETCH_HEAD"]:
            subprocess.run(["git", "-C", folder, *step], check=True)
    return folder / path


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    (tmp_path / "run/results").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "run")


def run(command, **environ):
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(Path("hub").absolute())}
    finished = subprocess.run(
        list(map(str, command)),
        env=os.environ | offline | environ,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        timeout=1200,
        check=False,
    )
    assert finished.returncode == 0, finished.stdout[-6000:]
    return finished.stdout


def on_cpu(*words, launcher=(sys.executable,), **environ):
    hidden = {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0", "CUDA_VISIBLE_DEVICES": ""}
    return run([*launcher, *words], **hidden, **environ)


def as_cuda(*words, launcher=(), **environ):
    switch = [sys.executable, "-m", "torch_torus", "run", "--cuda"]
    start = [*launcher, "--no-python"] if launcher else []
    output = run([*start, *switch, *words], TORUS_FALLBACK="error", **environ)
    assert "keeps compiling" not in output
    assert "CUDA_VISIBLE_DEVICES" in environ or re.search(r"^Host reads: [1-9]", output, re.M)
    return output


def assert_same(pattern, found, expected, rel=1e-3, digits=4):
    ours, theirs = (list(map(float, re.findall(pattern, text))) for text in (found, expected))
    assert len(theirs) >= 3, expected
    assert ours == pytest.approx(theirs, rel=rel, abs=1.01 * 10**-digits)


def words(count):
    return np.cumsum(np.random.default_rng(0).integers(1, 4, count)) % 26


def write_text(path, count):
    rows = words(count).reshape(-1, 20)
    path.write_text("".join(" ".join(f"w{word}" for word in row) + "\n" for row in rows))


def write_images(folder, count=8):
    random = np.random.default_rng(0)
    for part in "train", "val":
        for number in range(count * 2):
            path = Path(folder, part, str(number % 2), f"{number}.png")
            path.parent.mkdir(parents=True, exist_ok=True)
            pixels = random.integers(128, size=(40, 40, 3)) + 100 * (number % 2)
            Image.fromarray(pixels.astype(np.uint8)).save(path)
    return folder


def write_digits():
    (folder := Path("../data/MNIST/raw")).mkdir(parents=True)
    labels = (words(256) % 10).astype(np.uint8)
    images = np.random.default_rng(0).integers(50, size=(256, 28, 28)) + 20 * labels[:, None, None]
    for part in "train", "t10k":
        for name, array in ("images-idx3", images), ("labels-idx1", labels):
            header = struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape)
            (folder / f"{part}-{name}-ubyte").write_bytes(header + array.astype(np.uint8).tobytes())


@pytest.fixture
def nanogpt():
    script = program("karpathy/nanoGPT", "train.py")
    Path("configurator.py").symlink_to(script.with_name("configurator.py"))
    (folder := Path("data/letters")).mkdir(parents=True)
    for part in "train", "val":
        words(4000).astype(np.uint16).tofile(folder / f"{part}.bin")
    letters = dict(enumerate("abcdefghijklmnopqrstuvwxyz"))
    meta = {"vocab_size": 26, "itos": letters, "stoi": {x: i for i, x in letters.items()}}
    (folder / "meta.pkl").write_bytes(pickle.dumps(meta))
    options = "dataset=letters n_layer=2 n_head=2 n_embd=32 block_size=32 batch_size=4 max_iters=20"
    options += " gradient_accumulation_steps=2 eval_interval=10 eval_iters=2 warmup_iters=2"
    return script, *(f"--{each}" for each in f"{options} learning_rate=3e-3".split())


NANOGPT_ON_CPU = "--device=cpu", "--dtype=float32", "--compile=False"


@pytest.mark.parametrize(
    ("options", "rel"),
    [([], BFLOAT16), (["--dtype=float32"], 1e-4), (["--dtype=float16", "--compile=False"], 1e-3)],
    ids=["bfloat16", "float32", "float16"],
)
def test_nanogpt_trains(nanogpt, options, rel):
    found = as_cuda(*nanogpt, *options)
    assert "using fused AdamW: True" in found
    assert_same(r"loss ([\d.]+)", found, on_cpu(*nanogpt, *NANOGPT_ON_CPU), rel)


def test_nanogpt_trains_on_two_ranks(nanogpt):
    found = as_cuda(*nanogpt, "--dtype=float32", launcher=jobs.processes(2))
    # On several ranks it names CUDA whatever it is told, so the reference has a copy that does not.
    script = nanogpt[0].read_text().replace("f'cuda:{ddp_local_rank}'", "'cpu'")
    script = script.replace("torch.cuda.set_device(device)", "").replace("[ddp_local_rank]", "None")
    Path("reference.py").write_text(script)
    reference = "reference.py", *nanogpt[1:], *NANOGPT_ON_CPU, "--backend=gloo"
    expected = on_cpu(*reference, launcher=jobs.processes(2), PYTHONPATH=str(nanogpt[0].parent))
    assert_same(r"loss ([\d.]+)", found, expected, 1e-4)


@pytest.mark.parametrize("compiles", [False, True])
def test_nanogpt_samples(nanogpt, compiles):
    on_cpu(*nanogpt, *NANOGPT_ON_CPU)
    script = SAME_NOISE, nanogpt[0].with_name("sample.py"), "--start=a", "--max_new_tokens=50"
    found = as_cuda(*script, "--dtype=float32", f"--compile={compiles}")
    samples = [
        re.findall("^[a-z]{51}$", x, re.M) for x in (found, on_cpu(*script, *NANOGPT_ON_CPU))
    ]
    assert samples[0] == samples[1] and len(set(samples[0])) == 10


@pytest.mark.parametrize("name", ["mnist", "vae"])
def test_digits(name):
    write_digits()
    options = "--epochs=2", "--batch-size=64", "--log-interval=1"
    script = SAME_NOISE, program("pytorch/examples", f"{name}/main.py"), *options
    assert_same(r"[Ll]oss: ([\d.]+)", as_cuda(*script), on_cpu(*script))


@pytest.mark.parametrize("model", ["LSTM", "Transformer"])
def test_word_language_model(model):
    for part in "train", "valid", "test":
        write_text(Path(f"{part}.txt"), 3000)
    options = f"--data=. --model={model} --emsize=16 --nhid=16 --dropout=0 --epochs=3 --lr=2"
    script = (
        SAME_NOISE,
        program("pytorch/examples", "word_language_model/main.py"),
        *options.split(),
    )
    whole = {"TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "1"}  # It saves a module.
    found, expected = as_cuda(*script, "--cuda", **whole), on_cpu(*script, **whole)
    assert_same(r"ppl +([\d.]+)", found, expected, digits=2)


def test_dcgan():
    # Adam turns a last bit into a whole step. With seed 1, float32 runs part by 0.7%.
    options = "--dataset=folder --batchSize=8 --ngf=8 --ndf=8 --niter=3 --manualSeed=2 --workers=0"
    script = program("pytorch/examples", "dcgan/main.py"), f"--dataroot={write_images('i')}/train"
    found = as_cuda(SAME_NOISE, *script, *options.split(), "--cuda")
    assert_same(r"Loss_.: ([\d.]+)", found, on_cpu(SAME_NOISE, *script, *options.split()))


@pytest.mark.parametrize("spawns", [False, True])
def test_imagenet(spawns):
    options = "--batch-size=4 --epochs=1 --lr=1e-4 --seed=1 --print-freq=1 --workers=0"
    script = program("pytorch/examples", "imagenet/main.py"), write_images("i"), *options.split()
    if not spawns:
        return assert_same(r"Loss ([\d.e+-]+)", as_cuda(*script), on_cpu(*script))
    # Its workers take no seed, so there is nothing to compare with.
    with socket.create_server(("127.0.0.1", 0)) as probe:
        meeting = f"--dist-url=tcp://127.0.0.1:{probe.getsockname()[1]}"
    ranks = "--multiprocessing-distributed", "--world-size=1", "--rank=0", meeting
    found = as_cuda(*script, *ranks, CUDA_VISIBLE_DEVICES="0,1")
    assert "Use GPU: 1" in found and found.count("Epoch: [0][4/4]") == 2
    return None


@pytest.mark.parametrize(("amp", "rel"), [("", 1e-2), ("--amp --amp-dtype=bfloat16", 3e-2)])
def test_timm(amp, rel):
    options = "--model=test_vit --img-size=32 --num-classes=2 --batch-size=4 --epochs=2 --workers=1"
    options += " --opt=adamw --lr=1e-3 --warmup-epochs=0 --log-interval=1 --model-ema"
    script = program("huggingface/pytorch-image-models", "train.py")
    script = script, f"--data-dir={write_images('i')}", *options.split()
    found = as_cuda(*script, *amp.split())
    assert_same(r"Loss: +([\d.]+)", found, on_cpu(*script, "--device=cpu"), rel)


@pytest.mark.parametrize(("options", "rel"), [([], 1e-4), (["--bf16"], BFLOAT16)])
def test_run_clm(options, rel):
    write_text(Path("train.txt"), 2000)
    (folder := Path("tiny")).mkdir()
    vocabulary = {f"w{word}": word for word in range(26)}
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "vocab_size": 32}
    files = {
        "config": {"model_type": "llama", "num_hidden_layers": 2, **sizes},
        "tokenizer_config": {"tokenizer_class": "PreTrainedTokenizerFast"},
        "tokenizer": {
            "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "w0"},
            "pre_tokenizer": {"type": "Whitespace"},
            "added_tokens": [],
        },
    }
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    given = (
        "--config_name=tiny --tokenizer_name=tiny --train_file=train.txt --do_train --block_size=16"
    )
    given += " --max_steps=8 --logging_steps=1 --learning_rate=1e-2 --report_to=none"
    script = program("huggingface/transformers", "examples/pytorch/language-modeling/run_clm.py")
    found = as_cuda(script, *given.split(), "--output_dir=ours", *options)
    expected = on_cpu(script, *given.split(), "--output_dir=theirs")
    assert_same(r"'loss': ([\d.]+)", found, expected, rel)
