"""Run by test_kernel.py, outside Triton's interpreter: compile the loss kernel for three GPUs, and inspect it."""

import itertools
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import triton
from triton.backends.compiler import GPUTarget

sys.path.append(str(Path(__file__).resolve().parent.parent / "kernels"))
import grpo_loss


def report(capability: int, dtype: str, training: bool) -> str:
    kernel = grpo_loss.row_kernel
    constants = {"VOCAB": 151_936, "BLOCK": grpo_loss.BLOCK, "WANTS_GRAD": training}
    constants |= {} if training else dict.fromkeys(["old_logprobs", "ref_logprobs", "mask"])  # type: ignore[arg-type]
    types = [f"*{dtype}", "*fp32", "*i64", *["*fp32"] * 4, *["fp32"] * 4]
    signature = dict(zip(kernel.arg_names, types, strict=False)) | dict.fromkeys(constants, "constexpr")
    aligned = {(0,): [["tt.divisibility", 16]]}  # what a launch finds out about the logits by itself
    source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
    compiled = triton.compile(source, GPUTarget("cuda", capability, 32), {"num_warps": grpo_loss.WARPS})
    with tempfile.TemporaryDirectory() as folder:
        (cubin := Path(folder, "kernel.cubin")).write_bytes(compiled.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
    registers, stack = re.findall(r"REG:(\d+) STACK:(\d+)", usage)[0]
    wide = "yes" if re.search(r"ld\.global[.\w]*\.(v4\.b32|v2\.b64)", compiled.asm["ptx"]) else "no"
    entry = "loss" if training else "logprobs"
    return f"sm_{capability} {dtype} {entry}: registers {registers}, spilled bytes {stack}, 128-bit loads {wide}"


if __name__ == "__main__":
    for capability, (dtype, training) in itertools.product(
        [80, 90, 100], [("bf16", True), ("bf16", False), ("fp32", True)]
    ):
        print(report(capability, dtype, training))
