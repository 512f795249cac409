"""Calibrates a model with llmcompressor, a layer at a time. Runs in a child process of its own."""

import os
import random
import traceback
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from llmcompressor import oneshot
from llmcompressor.modifiers import Modifier
from safetensors import safe_open
from safetensors.torch import save_file
from torch.utils.data import DataLoader
from transformers import AutoTokenizer

from modelyard.errors import SubmissionError
from modelyard_uploader.building.quantize import through_llmcompressor
from modelyard_uploader.calibration import modules
from modelyard_uploader.calibration.task import CalibrationTask, Outcome, quantized_file
from modelyard_uploader.inspection.pickles import DTYPES
from modelyard_uploader.planning.layout import outputs_of
from modelyard_uploader.planning.schemes import Scheme

# A calibrated weight is a whole multiple of its scale, but for the rounding of both to 16 bits.
_OFF_GRID = 0.2


class _LayerCounter(Modifier):  # type: ignore[misc]
    after_layer: Callable[[list[torch.nn.Module]], None]

    def on_initialize(self, state: Any, **_: Any) -> bool:
        return True

    def on_sequential_epoch_end(self, state: Any, event: Any, modules: list[torch.nn.Module], **_: Any) -> None:
        self.after_layer(modules)


def calibrate(task: CalibrationTask, report: Callable[[int], None]) -> Outcome:
    """`report` gets the bytes of each layer's matrices, once that layer is done."""
    torch.set_num_threads(task.threads)
    # llmcompressor would take Apple's GPU, which a forked process cannot use.
    torch.mps.is_available = lambda: False
    torch.manual_seed(task.seed)
    random.seed(task.seed)
    steps = [step for layout in task.layouts for step in layout.shard.steps if step.quantizable]
    dtype = DTYPES[Counter(step.source.dtype for step in steps).most_common(1)[0][0]]
    try:
        model, linears = modules.load(task.folder, task.layouts, dtype)
        sizes: dict[torch.nn.Module, int] = {linears[step.name]: step.source.size for step in steps}
        unstable = _run(task, model, set(sizes), lambda done: report(sum(sizes.pop(module, 0) for module in done)))
    except (MemoryError, OSError, torch.OutOfMemoryError, torch.AcceleratorError):
        raise
    except Exception as error:
        if "allocate memory" in str(error) or "out of memory" in str(error):
            raise
        traceback.print_exc()
        raise _failed(task.scheme, f"{type(error).__name__}: {str(error).strip().partition(os.linesep)[0]}") from error
    rounded = unstable + _save(task, linears)
    if rounded > len(steps) / 2:
        raise _failed(task.scheme, f"llmcompressor calibrated only {len(steps) - rounded} of its {len(steps)} matrices")
    return Outcome("cuda" if torch.cuda.is_available() else "cpu", rounded)


def _run(
    task: CalibrationTask, model: Any, chosen: set[torch.nn.Module], after_layer: Callable[[list[Any]], None]
) -> int:
    """Returns how many matrices GPTQ only rounded, because it could not invert their Hessians."""
    weights = task.scheme.config([])["config_groups"]["group_0"]["weights"] | task.tuning.weights
    group = QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(**weights))
    linears = ((name, module) for name, module in model.named_modules() if isinstance(module, torch.nn.Linear))
    ignore = [name for name, module in linears if module not in chosen]
    modifier = _modifier(task.scheme)(config_groups={"group_0": group}, ignore=ignore, **task.tuning.options)
    samples: Any = [{"input_ids": torch.tensor([row])} for row in task.rows]
    unstable: set[str] = set()

    def note(done: list[Any]) -> None:
        unstable.update(getattr(modifier, "_rtn_fallback_module_names", ()))
        after_layer(done)

    oneshot(
        model=model,
        # It is required, but the samples are tokens already.
        processor=AutoTokenizer.from_pretrained(task.folder),
        dataset=DataLoader(samples, batch_size=None),
        recipe=[modifier, _LayerCounter(after_layer=note)],
        pipeline="sequential",
    )
    return len(unstable)


def _modifier(scheme: Scheme) -> Any:
    if scheme.name == "w4a16_gptq":
        from llmcompressor.modifiers.gptq import GPTQModifier

        return GPTQModifier
    from llmcompressor.modifiers.autoround import AutoRoundModifier

    return AutoRoundModifier


def _save(task: CalibrationTask, linears: dict[str, torch.nn.Linear]) -> int:
    """Returns how many matrices had not been calibrated."""
    rounded = 0
    for layout in task.layouts:
        tensors = {}
        with safe_open(task.folder / layout.name, framework="pt") as source:
            for step in (step for step in layout.shard.steps if step.quantizable):
                if (made := packed(linears[step.name], task.scheme.group)) is None:
                    made = through_llmcompressor(Scheme("w4a16", task.scheme.group))(source.get_tensor(step.name))
                    rounded += 1
                values = [*made, torch.tensor(step.source.shape)]
                for planned, tensor in zip(outputs_of(step, task.scheme), values, strict=True):
                    tensors[planned.name] = tensor.to("cpu", DTYPES[planned.dtype]).contiguous()
        save_file(tensors, quantized_file(task.folder, layout))
    return rounded


def packed(module: torch.nn.Module, group: int) -> list[torch.Tensor] | None:
    """Its values and its scales. None if it was not calibrated, in which case its scales are uninitialized memory."""
    weight, scale = getattr(module, "weight", None), getattr(module, "weight_scale", None)
    if weight is None or scale is None or not scale.isfinite().all():
        return None
    groups, steps = weight.float().unflatten(1, (-1, group)), scale.float().unsqueeze(-1)
    values = (groups / steps).nan_to_num(0).round().clamp(-8, 7)
    is_on_grid = ((groups - values * steps).abs() <= _OFF_GRID * steps.abs()).all()
    # Under a huge scale, every weight would pass for a zero.
    if not is_on_grid or ((values == 0) & (groups != 0)).any():
        return None
    return [pack_to_int32(values.flatten(1).to(torch.int8), 4), scale.detach()]


def _failed(scheme: Scheme, cause: str) -> SubmissionError:
    message = f"The model cannot be calibrated for {scheme.name}: {cause[:500].removesuffix('.')}."
    return SubmissionError("calibration_failed", message, "Choose the other calibrated scheme, or w4a16.")
