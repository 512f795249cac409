"""What people do without Modelyard. Each runs in a process of its own, and is timed once its imports are done."""

import subprocess
import sys
import time
from pathlib import Path


def main(side, repo, folder, s5cmd, endpoint, target):
    from huggingface_hub import snapshot_download

    if side == "usual":
        from llmcompressor import oneshot
        from llmcompressor.modifiers.quantization import QuantizationModifier
        from transformers import AutoModelForCausalLM, AutoTokenizer

    started, work = time.monotonic(), Path(folder)
    if side != "upload":
        work = snapshot_download(repo, local_dir=work / "downloaded", token=False)
    if side == "usual":
        model, tokenizer = AutoModelForCausalLM.from_pretrained(work, dtype="auto"), AutoTokenizer.from_pretrained(work)
        oneshot(model=model, recipe=QuantizationModifier(targets="Linear", scheme="FP8_DYNAMIC", ignore=["lm_head"]))
        work = Path(folder, "quantized")
        model.save_pretrained(work)
        tokenizer.save_pretrained(work)
    if side != "download":
        subprocess.run([s5cmd, "--log", "error", "--endpoint-url", endpoint, "cp", f"{work}/*", target], check=True)
    print(f"\n{time.monotonic() - started}")


if __name__ == "__main__":
    main(*sys.argv[1:])
