"""The recipes: SmolLM2 is fine-tuned for real, and the Llamas are planned for their slices."""

import json

import pytest
import torch
from support import TESTS, run_python

from training import tiny

RECIPES = TESTS.parent / "recipes"


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "book.txt").write_text("\n".join(tiny.sentences(2000)))
    return tmp_path


def test_smollm2_learns_a_text_on_two_processes_and_is_exported(folder):
    small = ["data.path=book.txt", "data.length=64", "data.batch_size=4", "steps=12", "output=run"]
    small += ["model.dtype=float32", "parts.step=training.own_parts.KeepsLogits"]
    tiny.finish(folder, "launch", "--ranks", 2, RECIPES / "smollm2.yaml", *small, XLA_FLAGS=None)
    losses = tiny.logged(folder / "run", "eval_loss")
    print("Held-out loss by step:", losses)
    assert losses[12] < losses[0] / 2
    tiny.finish(folder, "export", "run", "model")
    code = f"""
    import torch, transformers
    model = transformers.AutoModelForCausalLM.from_pretrained("{folder}/model")
    tokens, logits = torch.load("{folder}/logits.pt")
    torch.save((logits, model(tokens).logits), "{folder}/logits.pt")
    """
    run_python(code, TORCH_DEVICE_BACKEND_AUTOLOAD=0)
    torch.testing.assert_close(*torch.load(folder / "logits.pt"), rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize(("size", "target"), [(1, "v6e-8"), (8, "v6e-64"), (70, "v6e-256")])
def test_a_recipe_fits_its_slice(folder, size, target, plan_options):
    recipe = [RECIPES / f"llama-{size}b.yaml", "data.path=book.txt"]
    command = ["plan", "--target", target, "--json", "plan.json", *plan_options, *recipe]
    print(tiny.finish(folder, *command, XLA_FLAGS=None))
    plan = json.loads((folder / "plan.json").read_text())
    assert plan["fits"] and plan["compiled"] == (not plan_options)
    assert not (folder / "runs").exists()
