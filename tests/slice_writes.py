"""Random programs that write a tensor's own elements into it, and keep only their last value.

XLA may then do all of the work in one buffer. `python -m slice_writes` runs 20,000 of them.
"""

import argparse
import os
import random
import sys
from pathlib import Path

import sweep
import torch

# Every value is a whole number that its type holds exactly, whatever the order of a sum.
LARGEST = {"float32": 2**22, "int32": 2**22, "int64": 2**22, "bfloat16": 256}
MOST_ELEMENTS = 16_000
SEEDS_PER_CASE = 10
TEMPLATE = """\
def program(device, growth):
    shape = [size + growth for size in {shape}[:1]] + {shape}[1:]
    count = torch.Size(shape).numel()
    x = (torch.arange(count) * 7 % 31 + 1).reshape(shape).to(torch.{dtype}).to(device)
    index = lambda *positions: torch.tensor(positions).to(device)
{body}
    return x
"""


def run(source, name, device, growth=0):
    """Torus keeps a history for each line, so programs of different names start afresh."""
    names = {"torch": torch, "F": torch.nn.functional}
    exec(compile(source, name, "exec"), names)
    return names["program"](device, growth)


class Step:
    """The choices for one statement about `x`."""

    def __init__(self, choose, x):
        self.choose = choose
        self.shape = x.shape
        self.axis = choose.randrange(x.dim())
        self.size = x.size(self.axis)

    def at(self, text):
        return "[" + ":, " * self.axis + text + "]"

    def position(self):
        return self.choose.randrange(self.size)

    def windows(self):
        """Two stretches of one length."""
        shift = self.choose.randint(1, max(1, self.size // 2))
        step = self.choose.choice([1, 1, 1, 2])
        pair = [self.at(f"{shift}::{step}"), self.at(f":-{shift}:{step}")]
        return pair if self.choose.random() < 0.7 else pair[::-1]

    def blocks(self):
        lengths = [self.choose.randint(1, size) for size in self.shape]
        for _ in range(2):
            starts = [
                self.choose.randint(0, s - n) for s, n in zip(self.shape, lengths, strict=True)
            ]
            spans = (f"{a}:{a + n}" for a, n in zip(starts, lengths, strict=True))
            yield f"[{', '.join(spans)}]"

    def write(self):
        axis, size = self.axis, self.size
        to, of = self.choose.choice([self.windows, self.windows, self.blocks])()
        row, other = self.at(str(self.position())), self.at(str(self.position()))
        one = f"index({self.position()})"
        order = f"index(*{self.choose.sample(range(size), self.choose.randint(1, size))})"
        return [
            f"x{to} = x{of}.clone()",
            f"x{to} = x{of}.clone()",
            f"y = x.clone(); x{to} = y{of}",
            f"y = x + 1; x = x + 1; x{to} = y{of}",
            f"x{to} = x{of} * 2",
            f"x{to} += x{of}.clone()",
            f"x{to} = x{to}.flip({axis})",
            f"x{to} = x{of}.cumsum({axis})",
            f"x{to} = x{other}.unsqueeze({axis}) + 1",
            f"x{to} = torch.where(x{to} > 9, x{of}, x{to})",
            f"x{row} = x{other}.roll(1)",
            f"x{row} = x{row}.roll(1)",
            f"x{row} = x{row}.flip(-1)",
            f"x{row} = x.amax({axis})",
            f"x{row} = 3",
            "x = x.contiguous(); x.view(-1)[1:] = x.view(-1)[:-1].clone()",
            "x.diagonal().copy_(x.diagonal().flip(-1))",
            "n = min(x.shape[:2]) - 1; x[:n, :n] = x[:n, :n].transpose(0, 1).clone()",
            f"x = x.slice_scatter(x{self.at(':-1')}, {axis}, 1)",
            f"x = x.select_scatter(x{other}.flip(-1), {axis}, {self.position()})",
            f"x{self.at(one)} = x{self.at(one)}.flip(-1)",
            f"i = {order}; x{self.at('i')} = x{self.at(':len(i)')}.clone()",
            f"i = {order}; x.index_copy_({axis}, i, x.index_select({axis}, i.flip(0)))",
            f"i = {order}; x.index_add_({axis}, i, x{self.at(':len(i)')}.clone())",
            f"x.index_copy_({axis}, {one}, x{other}.roll(1).unsqueeze({axis}))",
            f"x.index_fill_({axis}, x.flatten()[:1].long() % {size}, 2)",
            f"x.scatter_({axis}, x.argsort(dim={axis}, stable=True), x.clone())",
            "x.masked_scatter_(x > 9, x.flip(0))",
        ]

    def change(self):
        axis, rank = self.axis, len(self.shape)
        margins = [self.choose.randint(-1, 2) for _ in range(2 * self.choose.randint(1, rank))]
        rows = "x.reshape(1, -1, x.size(-1))"
        edge = self.choose.choice(["reflect", "replicate", "circular"])
        return [
            f"x = x.unsqueeze({self.choose.randint(0, rank)}).clone()",
            "x = x.unsqueeze(0) + 1",
            "x = x.flatten() + 1",
            f"x = x.reshape(-1, {self.size}).clone()",
            f"x = x.transpose(0, {axis}).contiguous()",
            f"x = x.transpose({axis}, -1)",
            f"x = x{self.at('1:')}",
            f"x = F.pad(x, {margins})",
            f"x = F.pad({rows}, (1, 1), '{edge}')[0]",
            f"x = torch.cat([x, x{self.at(':1')}], {axis})",
            f"x = torch.cat([x{self.at('1:')}, x], {axis})",
            f"x = x.flip({axis})",
            f"x = x.roll(1, {axis})",
            f"x = x.cumsum({axis}, dtype=x.dtype)",
            f"x = x.cumsum({axis}, dtype=x.dtype)",
            f"x = x.cummax({axis}).values",
            f"x = F.conv1d({rows}.transpose(0, 1).float(), x.new_ones(1, 1, 2).float()).to(x)",
            f"x = F.conv2d({rows}.float(), x.new_ones(2, 1, 2, 2).float(), padding=1).to(x)",
            f"x = F.max_pool1d({rows}.float(), 2, 1).to(x)",
            f"x = F.avg_pool2d({rows}.float(), 2, 1, 1, divisor_override=1).to(x)",
            "x = x + 1",
        ]


def generate(seed):
    """A program's source. Statements are drawn until enough of them work on the CPU."""
    choose = random.Random(seed)
    shape = [choose.choice([1, 2, 3, 4, 5, 8, 17]) for _ in range(choose.randint(0, 2))]
    shape.insert(choose.randint(0, len(shape)), choose.choice([4, 5, 7, 16, 33]))
    dtype = choose.choice(["float32", "float32", *LARGEST])
    kinds = [Step.change] * choose.randrange(2)
    for _ in range(choose.randint(1, 2)):
        kinds += [Step.write] * choose.randint(1, 2) + [Step.change] * choose.choice([0, 1, 1, 2])

    def source(lines):
        return TEMPLATE.format(shape=shape, dtype=dtype, body="\n".join(f"    {s}" for s in lines))

    lines, x = [], run(source([]), "draft", "cpu")
    while len(lines) < len(kinds):
        line = choose.choice(kinds[len(lines)](Step(choose, x)))
        if (result := exact_result(source([*lines, line]))) is not None:
            lines, x = [*lines, line], result
    return source(lines)


def exact_result(source, growth=0):
    """On the CPU. None if that refuses the program, or the result is of no use."""
    try:
        x = run(source, "draft", "cpu", growth)
    except (RuntimeError, IndexError):
        return None
    largest = LARGEST[str(x.dtype).removeprefix("torch.")]
    return x if 1 < x.numel() < MOST_ELEMENTS and x.max() <= largest else None


def problem(seed):
    """What the program of `seed` gets wrong, if anything."""
    source = generate(seed)
    # A line that sees its sizes and offsets change takes them as data, in other programs.
    for growth in (0, 1, 3) if seed % 10 == 9 else (0,):
        if (expected := exact_result(source, growth)) is None:
            continue
        actual = run(source, f"<program {seed}>", "tpu", growth).cpu()
        if not torch.equal(actual, expected):
            return f"{source}With a growth of {growth}, it gives {actual}, and not {expected}"
    return None


def run_case(case):
    seeds = range(int(case), int(case) + SEEDS_PER_CASE)
    return {"case": case, "problems": {seed: found for seed in seeds if (found := problem(seed))}}


def main():
    parser = argparse.ArgumentParser(prog="make test-slice-writes", description=__doc__)
    parser.add_argument("--seeds", nargs=2, type=int, default=[0, 20_000], metavar=("FROM", "TO"))
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--resume", action="store_true", help="keep what the journal has")
    parser.add_argument("--journal", type=Path, default=Path("build/slice-writes/journal.jsonl"))
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        return sweep.serve(run_case)
    if not options.resume:
        options.journal.unlink(missing_ok=True)
    cases = [str(seed) for seed in range(*options.seeds, SEEDS_PER_CASE)]
    command = [sys.executable, "-m", "slice_writes", "--worker"]
    # The fault lies in XLA's passes, which stay on. XLA_FLAGS="" takes four times as long.
    quick = f"{sweep.QUICK_COMPILES} --xla_cpu_parallel_codegen_split_count=1"
    environ = {"TORUS_FALLBACK": "error", "XLA_FLAGS": os.environ.get("XLA_FLAGS", quick)}
    outcomes = sweep.run_all(cases, command, options.journal, options.jobs, environ)
    problems = [each for outcome in outcomes.values() for each in outcome["problems"].items()]
    for seed, text in problems:
        print(f"Seed {seed}:\n{text}\n")
    print(f"{len(problems)} of {len(cases) * SEEDS_PER_CASE} programs are wrong.")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
