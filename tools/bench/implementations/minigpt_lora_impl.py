"""minigpt with LoRA adapters, through its public API."""

import numpy as np

import minigpt
from minigpt import nn, optim
from tools.bench.implementations import PreparedBenchmark


def prepare_step(
    model_name: str,
    ids: list[list[int]],
    targets: list[list[int]],
    rank: int,
    alpha: float,
    precision: str = "float32",
) -> PreparedBenchmark:
    """The output is the losses of the first two steps."""
    with nn.seeded(0):
        model = nn.add_lora(minigpt.load(model_name).model, rank, alpha).train()
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = optim.AdamW(parameters, lr=1e-4)
    id_array, target_array = np.array(ids), np.array(targets)

    def run_step() -> list[float]:
        optimizer.zero_grad()
        with minigpt.autocast(precision):
            loss = model.loss(id_array, target_array)
        loss.backward()
        optim.clip_grad_norm(parameters, 1.0)
        optimizer.step()
        return [loss.item()]

    return PreparedBenchmark(run_step() + run_step(), run_step)
