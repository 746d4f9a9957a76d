"""What a long run, or a long list, must not make grow."""

import gc
import subprocess
import sys
import weakref

import many_programs
import pytest
import torch
from support import assert_matches_cpu, count, programs_loaded, python

from torch_torus import _C


def test_mappings_and_memory_level_off_over_many_programs():
    command = python("", TORUS_CACHE_SIZE=0)
    command["args"] = [sys.executable, many_programs.__file__, "--programs=160", "--room=1000"]
    ended = subprocess.run(**command, timeout=600, check=False)
    assert ended.returncode == 0, ended.stdout + ended.stderr


def test_stacking_many_tensors_takes_a_few_small_programs():
    rows = torch.randn(10_000, 3)
    tensors = [row.to("tpu") for row in rows]
    assert torch.equal(torch.stack(tensors).cpu(), rows)
    assert programs_loaded() <= 5 and count("compiled_ops") < 1000


@pytest.mark.parametrize("mode", ["strict", "fused", "lazy"], indirect=True)
def test_a_long_cat_gives_the_cpus_values_strides_and_gradients(mode):
    def program(device):
        x = torch.randn(130, 2, 2, 2).to(device, memory_format=torch.channels_last)
        parts = list(x.requires_grad_().split(1))
        joined = torch.cat(parts)
        parts[70:72] = x.new_empty(0), parts[71].half()
        mixed = torch.cat(parts, -3)
        return joined, joined.stride(), mixed, torch.autograd.grad(joined.square().sum(), x)

    assert_matches_cpu(program)


def test_a_long_cat_names_the_tensor_that_does_not_fit():
    tensors = [torch.ones(1, 3 if i == 150 else 2, device="tpu") for i in range(200)]
    with pytest.raises(RuntimeError, match="tensor number 150"):
        torch.cat(tensors)


def test_code_that_called_an_op_is_freed_and_its_address_leads_to_no_old_line():
    x = torch.ones(2, device="tpu")
    for number in range(50):
        code = compile("\n" * number + "(x + 1).cpu()", f"generated{number}.py", "exec")
        exec(code, {"x": x})
        freed = weakref.ref(code)
        del code
        gc.collect(0)
        assert freed() is None
    lines = {(file, line) for _, file, line, *_ in _C.journal() if file.startswith("generated")}
    assert lines == {(f"generated{number}.py", number + 1) for number in range(50)}
