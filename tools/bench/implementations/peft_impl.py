"""PEFT on transformers, in float32, with the fused attention and the fused AdamW."""

from typing import Any

import peft
import torch
import transformers

from tools.bench.implementations import PreparedBenchmark


def prepare_step(
    model_name: str,
    ids: list[list[int]],
    targets: list[list[int]],
    adapter_path: str,
    bfloat16: bool = False,
) -> PreparedBenchmark:
    """The output is the losses of the first two steps."""
    base: Any = transformers.AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)
    model = peft.PeftModel.from_pretrained(base, adapter_path, is_trainable=True).train()
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, lr=1e-4, fused=True)
    id_tensor, target_tensor = torch.tensor(ids), torch.tensor(targets)

    def run_step() -> list[float]:
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=bfloat16):
            loss = model(
                id_tensor, labels=target_tensor, shift_labels=target_tensor, use_cache=False
            ).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        return [loss.item()]

    return PreparedBenchmark(run_step() + run_step(), run_step)
