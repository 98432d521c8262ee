"""Time and memory to isolate a planted fault in an ONNX model, beside Polygraphy.

    pip install ".[compare-torch,compare-onnx]" polygraphy onnx-graphsurgeon colored
    python benchmarks/onnx_isolation.py

The model is a six-layer encoder. In the faulty copy, one normalisation has a wrong epsilon.
Polygraphy bisects the graph with `debug reduce`, against saved outputs of every node of the sound
model. Memory is the peak of the largest process.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TOOLS = Path(sys.executable).parent
WIDTH, HEADS, DEPTH, BATCH, LENGTH = 384, 12, 6, 2, 128
PLANTED = "/layers.3/norm2/LayerNormalization"


def write_models():
    import numpy as np
    import onnx
    import torch
    from polygraphy.json import save_json

    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, 0, "gelu", batch_first=True)
    model = torch.nn.TransformerEncoder(layer, DEPTH, enable_nested_tensor=False)
    for weight in model.parameters():
        weight.data += 0.01 * torch.randn_like(weight)
    x = torch.randn(BATCH, LENGTH, WIDTH)
    torch.onnx.export(model, (x,), "sound.onnx", dynamo=False, input_names=["x"], opset_version=17)
    sound = onnx.shape_inference.infer_shapes(onnx.load("sound.onnx"), data_prop=True)
    onnx.save(sound, "sound.onnx")
    node = next(node for node in sound.graph.node if node.name == PLANTED)
    next(attribute for attribute in node.attribute if attribute.name == "epsilon").f = 0.5
    onnx.save(sound, "faulty.onnx")
    np.savez("input.npz", x=x.numpy())
    save_json([{"x": x.numpy()}], "input.json")
    print(f"{len(sound.graph.node)} nodes; the fault is in {PLANTED}")


def measured(*commands):
    """Seconds in all, the largest peak in MiB, and seconds of CPU time."""
    start, peak, busy = time.perf_counter(), 0, 0
    environment = {**os.environ, "PATH": f"{TOOLS}{os.pathsep}{os.environ['PATH']}"}
    for command in commands:
        with open("log.txt", "a") as log:
            child = subprocess.Popen(command.split(), stdout=log, stderr=log, env=environment)
            _, status, usage = os.wait4(child.pid, 0)
        if os.waitstatus_to_exitcode(status) != command.startswith("firstfault"):  # 1: a finding.
            sys.exit(f"`{command}` failed:\n{Path('log.txt').read_text()[-2000:]}")
        peak, busy = max(peak, usage.ru_maxrss / 1024), busy + usage.ru_utime + usage.ru_stime
    return time.perf_counter() - start, peak, busy


def shown(figures):
    return "{:6.1f} s  {:6.0f} MiB  {:6.1f} s of CPU".format(*figures)


def main():
    subprocess.run([sys.executable, "-W", "ignore", __file__, "write"], check=True)
    ours = measured(
        "firstfault compare --out out sound.onnx --candidate faulty.onnx --input input.npz"
    )
    named = json.loads(Path("out/report.json").read_text())["findings"][0]["evidence"]["node"]
    print(f"firstfault  {shown(ours)}  names {named}", flush=True)

    theirs = measured(
        "polygraphy run sound.onnx --onnxrt --load-inputs input.json --onnx-outputs mark all "
        "--save-outputs golden.json",
        "polygraphy data merge input.json golden.json -o layers.json",
        "polygraphy debug reduce faulty.onnx -o reduced.onnx --load-inputs layers.json "
        "--mode bisect --check polygraphy run polygraphy_debug.onnx --onnxrt "
        "--load-inputs layers.json --load-outputs golden.json --atol 1e-4 --rtol 1e-4",
    )
    import onnx

    left = [node.name for node in onnx.load("reduced.onnx").graph.node]
    verdict = "among them" if PLANTED in left else "not among them"
    runs = Path("log.txt").read_text().count("Running check command")
    print(
        f"Polygraphy  {shown(theirs)}  "
        f"leaves {len(left)} nodes after {runs} runs, the faulty one {verdict}"
    )
    print(*left[:12], sep="\n")
    print("ratios     ", *(f"{a / b:6.2f}    " for a, b in zip(ours, theirs, strict=True)))


if __name__ == "__main__":
    if sys.argv[1:] == ["write"]:
        write_models()
    else:
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            main()
