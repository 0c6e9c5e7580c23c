"""The same training step of `reference/tiny_gpt.py`, on either library."""

import re
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from tools.bench.implementations import PreparedBenchmark
from tools.bench.shapes import BETAS, LR, WEIGHT_DECAY, Shape

TINY_GPT_PATH = Path(__file__).parents[3] / "reference" / "tiny_gpt.py"


def import_program(path: Path, package: str) -> Any:
    """Run a PyTorch source file as a module, with `package` in place of `torch` in its imports."""
    source = re.sub(r"^import torch$", "import torch as torch", path.read_text("utf-8"), flags=re.M)
    source = re.sub(r"^(import|from) torch\b", rf"\1 {package}", source, flags=re.M)
    module = ModuleType(path.stem)
    exec(compile(source, path, "exec"), vars(module))
    return module


def prepare_minigpt(shape: list[Any]) -> PreparedBenchmark:
    return _prepare_step(import_program(TINY_GPT_PATH, "minigpt.torch"), Shape(*shape))


def prepare_pytorch(shape: list[Any]) -> PreparedBenchmark:
    return _prepare_step(import_program(TINY_GPT_PATH, "torch"), Shape(*shape), fused=True)


def _prepare_step(program: Any, shape: Shape, **optimizer_options: Any) -> PreparedBenchmark:
    """The output is the losses of the first two steps."""
    torch, rng = program.torch, np.random.default_rng(0)
    sizes = shape.vocab_size, shape.n_embd, shape.n_head, shape.n_layer, shape.n_positions
    model = program.TinyGPT(*sizes, tied=shape.is_tied, gelu="tanh" if shape.is_tied else "erf")
    parameters = list(model.parameters())
    for name, parameter in model.named_parameters():  # the same weights in both libraries
        if parameter.ndim == 2:
            parameter.detach().numpy()[...] = 0.02 * rng.standard_normal(
                parameter.shape, np.float32
            )
        elif name.endswith("bias"):
            torch.nn.init.zeros_(parameter)
    optimizer = torch.optim.AdamW(
        parameters, LR, BETAS, weight_decay=WEIGHT_DECAY, **optimizer_options
    )
    batch = torch.from_numpy(shape.create_batch())
    ids, targets = batch[:, :-1].contiguous(), batch[:, 1:].contiguous()

    def run_step() -> list[float]:
        _, loss = model(ids, targets)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return [loss.item()]

    return PreparedBenchmark(run_step() + run_step(), run_step)
