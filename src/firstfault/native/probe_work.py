"""Small sums with known answers, for real libraries. Each runs in a child of its own.

Another environment's interpreter runs this file as a script, so it imports nothing of ours.
"""

from __future__ import annotations

import ctypes
import json
import math
import os
import sys
import traceback
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # That interpreter may be as old as 3.7.
    # `wrong`: what was; `status`: a library's refusal; anything else is a fact.
    Answer = dict[str, Any]

GENERATORS = {"ARS5": 15 << 20, "Philox": 16 << 20, "MT19937": 8 << 20}
_SIDE = 48  # Large enough for a BLAS to use its vector kernels.
_DRAWS = 4096
_ROW_MAJOR, _AS_IT_IS, _INVERSE_CDF = 101, 111, 2
_MAJOR, _MINOR = 75, 76  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_*
# An ONNX model, opset 13: `c = MatMul(a, b)` on floats of any shape.
_MATMUL_MODEL = (
    b'\x08\x07:7\n\x11\n\x01a\n\x01b\x12\x01c"\x06MatMul\x12\x01g'
    b"Z\t\n\x01a\x12\x04\n\x02\x08\x01Z\t\n\x01b\x12\x04\n\x02\x08\x01"
    b"b\t\n\x01c\x12\x04\n\x02\x08\x01B\x02\x10\r"
)


def mkl_generator(path: str, generator: str) -> Answer:
    mkl = ctypes.CDLL(path)
    stream, draws = ctypes.c_void_p(), (ctypes.c_float * _DRAWS)()
    whole, real = ctypes.c_int64, ctypes.c_float  # 64 bits suit either of MKL's interfaces.
    status = mkl.vslNewStream(ctypes.byref(stream), whole(GENERATORS[generator]), whole(7))
    status = status or mkl.vsRngGaussian(
        whole(_INVERSE_CDF), stream, whole(_DRAWS), draws, real(0), real(1)
    )
    return {"status": status} if status < 0 else _judge_normal(list(draws))


def mkl_blas(path: str) -> Answer:
    matrix = ctypes.c_double * _SIDE**2
    left, right = (matrix(*(x for row in rows for x in row)) for rows in _operands())
    result, side, real = matrix(), ctypes.c_int64(_SIDE), ctypes.c_double
    layout = (_ROW_MAJOR, _AS_IT_IS, _AS_IT_IS, side, side, side)
    ctypes.CDLL(path).cblas_dgemm(*layout, real(1), left, side, right, side, real(0), result, side)
    return _judge_product([result[row * _SIDE : (row + 1) * _SIDE] for row in range(_SIDE)])


def numpy() -> Answer:
    np = import_module("numpy")
    left, right = (np.array(rows, dtype="float32") for rows in _operands())
    draws = np.random.RandomState(7).standard_normal(_DRAWS)
    return _judge_product((left @ right).tolist()) or _judge_normal(draws.tolist())


def torch() -> Answer:
    module = import_module("torch")
    left, right = (module.tensor(rows, dtype=module.float32) for rows in _operands())
    draws = module.randn(_DRAWS, generator=module.Generator().manual_seed(7))
    # A convolution with a 1x1 kernel is the same product, by way of oneDNN.
    image, kernel = right.reshape(1, _SIDE, 1, _SIDE), left.reshape(_SIDE, _SIDE, 1, 1)
    convolved = module.nn.functional.conv2d(image.repeat(2, 1, 1, 1), kernel)[1, :, 0]
    flags = getattr(module._C, "_cuda_getArchFlags", lambda: None)()
    wrong = _judge_product((left @ right).tolist()) or _judge_product(convolved.tolist())
    return {**(wrong or _judge_normal(draws.tolist())), "architectures": (flags or "").split()}


def paddle() -> Answer:
    module = import_module("paddle")
    module.set_device("cpu")
    left, right = (module.to_tensor(rows, dtype="float32") for rows in _operands())
    built_for = getattr(module.version, "compiled_cuda_archs", None)
    numbers = built_for if isinstance(built_for, list) else []
    flags = [f"sm_{number}" for number in numbers]  # Its wheels hold no PTX.
    return {**_judge_product(module.matmul(left, right).numpy().tolist()), "architectures": flags}


def onnxruntime() -> Answer:
    module, np = import_module("onnxruntime"), import_module("numpy")
    session = module.InferenceSession(_MATMUL_MODEL, providers=["CPUExecutionProvider"])
    left, right = (np.array(rows, dtype="float32") for rows in _operands())
    return _judge_product(session.run(None, {"a": left, "b": right})[0].tolist())


def environment() -> Answer:
    return {"python": [sys.prefix, sys.executable, sys.version.split()[0], sys.path]}


def extension(*loads: str) -> Answer:
    """Import modules and open libraries, in this order."""
    for name in loads:
        ctypes.CDLL(name) if "/" in name or ".so." in f"{name}." else import_module(name)
    with open("/proc/self/maps", errors="surrogateescape") as maps:
        return {"mapped": sorted({"/" + line.partition(" /")[2].rstrip("\n") for line in maps})}


def failing_imports(*modules: str) -> Answer:
    failed = []
    for name in modules:
        try:
            import_module(name)
        except (Exception, SystemExit):
            failed.append(name)
    return {"failed": failed}


def cuda_driver(path: str, visible: str | None) -> Answer:
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    os.environ.update({} if visible is None else {"CUDA_VISIBLE_DEVICES": visible})
    cuda = ctypes.CDLL(path)

    def ask(function: Any, *arguments: Any) -> int:
        value = ctypes.c_int()
        return 0 if function(ctypes.byref(value), *arguments) else value.value

    status = cuda.cuInit(0)
    gpus = []
    for number in range(0 if status else ask(cuda.cuDeviceGetCount)):
        device, name = ask(cuda.cuDeviceGet, number), ctypes.create_string_buffer(256)
        cuda.cuDeviceGetName(name, len(name) - 1, device)
        capability = [ask(cuda.cuDeviceGetAttribute, part, device) for part in (_MAJOR, _MINOR)]
        gpus.append([name.value.decode(errors="replace"), capability])
    return {"init": status, "version": ask(cuda.cuDriverGetVersion), "gpus": gpus}


def _operands() -> tuple[list[list[float]], list[list[float]]]:
    """Small whole numbers, so that every order of summation gives the same result."""
    indices = range(_SIDE)
    return (
        [[float((3 * row + 5 * column) % 7 - 3) for column in indices] for row in indices],
        [[float((row * column + row) % 5 - 2) for column in indices] for row in indices],
    )


def _judge_product(result: Sequence[Sequence[float]]) -> Answer:
    left, right = _operands()
    for row in range(_SIDE):
        for column in range(_SIDE):
            expected = sum(left[row][k] * right[k][column] for k in range(_SIDE))
            got = result[row][column]
            if not abs(got - expected) < 0.01:
                place = f"element [{row}, {column}] of a {_SIDE}x{_SIDE} matrix product"
                return {"wrong": f"{place} is {got:g}, not {expected:g}"}
    return {}


def _judge_normal(draws: Sequence[float]) -> Answer:
    mean = sum(draws) / len(draws)
    spread = math.sqrt(sum((draw - mean) * (draw - mean) for draw in draws) / len(draws))
    if abs(mean) < 0.1 and abs(spread - 1) < 0.1:  # Over six standard errors.
        return {}
    return {"wrong": f"{len(draws)} standard normal draws have mean {mean:.3g}, std {spread:.3g}"}


def answer_to(path: str, work: Callable[[], Any]) -> None:
    try:
        outcome = {"answer": work()}
    except BaseException as error:
        first = error
        for _ in range(20):  # A package often wraps the loader's words in pages of advice.
            first = first.__cause__ or first.__context__ or first
        texts = dict.fromkeys(f"{type(each).__name__}: {each}" for each in (error, first))
        outcome = {"error": "\n".join(texts), "traceback": traceback.format_exc()}
    with open(path, "w") as file:
        json.dump(outcome, file)


if __name__ == "__main__":
    sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
    answer_to(sys.argv[1], lambda: globals()[sys.argv[2]](*json.loads(sys.argv[3])))
    os._exit(0)
