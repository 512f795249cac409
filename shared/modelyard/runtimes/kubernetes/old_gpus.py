"""Recognises a node whose driver or GPU is too old for the engine's image. Pure."""

import re

from modelyard.errors import OperatorError
from modelyard.runtimes.crash_output import OLD_DRIVER
from modelyard.settings import Settings
from modelyard.settings.cluster import VLLM_IMAGE
from modelyard.system.nvidia import CUDA, LEAST_CAPABILITY, LEAST_DRIVER

# NVIDIA's container toolkit compares the driver with what the image asks for, before the container starts.
_REFUSED_BY_TOOLKIT = re.compile(r"unsatisfied condition: cuda>=")
_OLD_CARD = re.compile(r"no kernel image is available for execution on the device")
_OTHER_IMAGE = "or set MODELYARD_ENGINE_IMAGE to a build for an earlier CUDA"


def old_node_error(message: str, output: str) -> OperatorError | None:
    if _REFUSED_BY_TOOLKIT.search(output) or OLD_DRIVER.search(output):
        cause = "The node's NVIDIA driver is too old for the engine's image."
        hint = (
            f"The default image needs driver {LEAST_DRIVER} or later. Upgrade the nodes' driver, choose newer nodes "
            f"with a node_selector in MODELYARD_HARDWARE, {_OTHER_IMAGE}."
        )
    elif _OLD_CARD.search(output):
        cause = "The engine's image has no kernels for the node's GPU."
        hint = (
            f"The default image needs compute capability {LEAST_CAPABILITY} or higher. Choose newer nodes with a "
            f"node_selector in MODELYARD_HARDWARE, {_OTHER_IMAGE}."
        )
    else:
        return None
    return OperatorError("gpu_too_old", f"{cause} {message}", hint)


def require_a_new_enough_node(settings: Settings) -> None:
    """Only what the default image needs is known before a pod has started."""
    old = [one for one in settings.hardware if one.gpus and 0 < (one.compute_capability or 0) < LEAST_CAPABILITY]
    if old and old == settings.hardware and settings.engine != "builtin" and settings.engine_image == VLLM_IMAGE:
        listed = ", ".join(f"{one.name} has {one.compute_capability}" for one in old)
        message = f"CUDA {CUDA} needs compute capability {LEAST_CAPABILITY} or higher, and {listed}."
        raise OperatorError("gpu_too_old", message, f"Add newer nodes to MODELYARD_HARDWARE, {_OTHER_IMAGE}.")
