"""A Transformers model as a subject, with an input made for it."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from firstfault.compare import input_files
from firstfault.compare.backends.torch import running
from firstfault.compare.backends.torch.running import Call
from firstfault.compare.backends.torch.subjects import Subject
from firstfault.compare.job import one_line
from firstfault.errors import UsageError

_TEXT = (
    "The old lighthouse keeper climbed 214 steps every evening. "
    "Although the ships now steer by satellite, he still lit the lamp, and nobody asked him why."
)
_LONGEST_TOKENS = 4096
_DECODER_TOKENS = 16
_PICTURES = (".png", ".jpg", ".jpeg", ".bmp", ".webp")
_library: Any = transformers


@contextmanager
def _quiet() -> Iterator[None]:
    logging = _library.utils.logging
    level, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if has_bars:
            logging.enable_progress_bar()


def load(name: str) -> Subject:
    try:
        with _quiet(), running.seeded():
            config = _library.AutoConfig.from_pretrained(name, trust_remote_code=False)
            kinds = (getattr(_library, kind, None) for kind in config.architectures or ())
            kind = next(filter(None, kinds), _library.AutoModel)
            # In float32, since loading in float16 would keep some modules wide and hide a fault.
            model = kind.from_pretrained(name, dtype=torch.float32).eval()
    except Exception as error:
        raise UsageError(f"cannot load the Transformers model {name}: {one_line(error)}") from error
    inputs = _Inputs(name, model)
    return Subject(model, inputs.made(), inputs.read)


def helper(kind: str, name: str) -> Any:
    """The model's tokenizer, feature extractor or image processor."""
    try:
        with _quiet():
            return getattr(_library, kind).from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        raise UsageError(f"cannot load the {kind} of {name}: {one_line(error)}") from None


class _Inputs:
    def __init__(self, name: str, model: Any) -> None:
        self._name, self._config, self._main = name, model.config, model.main_input_name
        self._accepted = inspect.signature(model.forward).parameters

    def made(self) -> Call | None:
        if self._main == "input_ids":
            return self._of_text(_TEXT, is_given=False)
        if self._main == "pixel_values":
            size = getattr(self._config, "image_size", 224)
            shape = (size, size) if isinstance(size, int) else tuple(size)
            channels = getattr(self._config, "num_channels", 3)
            coarse = torch.randn(1, channels, 8, 8, generator=torch.Generator().manual_seed(0))
            pixels = torch.nn.functional.interpolate(coarse, shape, mode="bicubic")
            return self._call({"pixel_values": pixels})
        if self._main in ("input_features", "input_values"):
            return self._of_sound(None)
        return None

    def read(self, file: Path) -> Call | None:
        suffix = file.suffix.lower()
        if suffix == ".txt" and self._main == "input_ids":
            return self._of_text(input_files.read_text(file), is_given=True)
        if suffix in input_files.SOUNDS and self._main in ("input_features", "input_values"):
            return self._of_sound(file)
        if suffix in _PICTURES and self._main == "pixel_values":
            try:
                picture = _library.image_utils.load_image(str(file.resolve()))
            except Exception as error:  # Pillow has its own, as for too many pixels.
                raise UsageError(f"cannot read {file}: {one_line(error)}") from None
            return self._call(
                helper("AutoImageProcessor", self._name)(picture, return_tensors="pt")
            )
        return None

    def _of_text(self, text: str, *, is_given: bool) -> Call:
        positions = getattr(self._config, "max_position_embeddings", None) or _LONGEST_TOKENS
        try:
            tokenizer = helper("AutoTokenizer", self._name)
            longest = min(tokenizer.model_max_length, positions)
            tensors = tokenizer(text, return_tensors="pt", truncation=True, max_length=longest)
            # A folder without a vocabulary still gives a tokenizer, which knows no word.
            if tensors["input_ids"].unique().numel() > 3 or (is_given and len(tokenizer) > 16):
                return self._call(tensors)
            raise UsageError(f"{self._name} has no tokenizer; give token ids in an .npz file")
        except UsageError:
            if is_given:
                raise
        vocabulary, generator = self._config.get_text_config().vocab_size, torch.Generator()
        shape = (1, min(32, positions - 2))
        ids = torch.randint(vocabulary, shape, generator=generator.manual_seed(0))
        return self._call({"input_ids": ids})

    def _of_sound(self, file: Path | None) -> Call:
        extractor = helper("AutoFeatureExtractor", self._name)
        rate = extractor.sampling_rate
        samples = input_files.read_sound(file, rate) if file else input_files.made_sound(rate)
        return self._call(extractor(np.asarray(samples), sampling_rate=rate, return_tensors="pt"))

    def _call(self, tensors: Any) -> Call:
        kwargs = {name: value for name, value in dict(tensors).items() if name in self._accepted}
        if self._config.is_encoder_decoder and "decoder_input_ids" in self._accepted:
            start = getattr(self._config, "decoder_start_token_id", None) or 0
            prompt = kwargs.get("input_ids", torch.zeros(1, 0, dtype=torch.long))
            first = torch.tensor([[start]])
            kwargs["decoder_input_ids"] = torch.cat([first, prompt[:, : _DECODER_TOKENS - 1]], 1)
        return Call((), kwargs | ({"use_cache": False} if "use_cache" in self._accepted else {}))
