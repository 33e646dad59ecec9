"""Encodes text with images, through the model's own processor."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import torch

from env_runners.models.loading import ModelSpec
from env_runners.prompts.image_inputs import POSITIONS, ImageInputs, ProcessedImage, merge_inputs
from env_runners.prompts.image_loading import DecodedImage
from rewards.base.errors import InputError

# A group's episodes share one of these, so that each image is processed once.
Memo = dict[Any, Any]


@dataclass(frozen=True)
class Vision:
    model: ModelSpec
    processor: Any
    options: dict[str, Any]

    @property
    def placeholder(self) -> str:
        return str(self.processor.image_token)

    @cached_property
    def _config(self) -> Any:
        return self.model.config()

    @cached_property
    def reserved_ids(self) -> frozenset[int]:
        """The ids of the model's image, video and audio placeholders."""
        ids = [
            getattr(self._config, f"{kind}_token_id", None) for kind in ("image", "video", "audio")
        ]
        ids.append(self.processor.tokenizer.convert_tokens_to_ids(self.placeholder))
        return frozenset(token for token in ids if token is not None)

    def append(
        self,
        ids: list[int],
        visual: ImageInputs | None,
        text: str,
        images: Sequence[DecodedImage],
        memo: Memo,
    ) -> tuple[list[int], ImageInputs]:
        """Append `text` to `ids`, with each placeholder expanded for its image."""
        new, columns, inputs = self._process(text, images, memo)
        if len(images) == 1:
            pictures = [self._processed_image(images[0], new, inputs, memo)]
        else:  # How the inputs of several images divide is up to each processor.
            pictures = []
            for decoded in images:
                own_ids, _, own_inputs = self._process(self.placeholder, [decoded], memo)
                pictures.append(self._processed_image(decoded, own_ids, own_inputs, memo))
        places = np.flatnonzero(np.array(new) == self._config.image_token_id) + len(ids)
        counts = np.cumsum([0] + [picture.tokens for picture in pictures])
        if counts[-1] != len(places):
            raise InputError("this processor treats several images differently from one. Use one.")

        before = visual or ImageInputs(0, (), (), {}, [])
        earlier = before.columns_for(len(ids))
        columns = {
            name: np.concatenate([earlier.get(name, np.zeros(len(ids), values.dtype)), values])
            for name, values in columns.items()
        }
        everything = (*before.pictures, *pictures)
        columns |= self._positions(ids + new, columns, everything)
        plain = self.processor.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        compact = before.compact + ids[before.length :] + plain
        starts = (*before.starts, *places[counts[:-1]].tolist())
        return ids + new, ImageInputs(len(ids + new), everything, starts, columns, compact)

    def _process(
        self, text: str, images: Sequence[DecodedImage], memo: Memo
    ) -> tuple[list[int], dict[str, np.ndarray], dict[str, Any]]:
        """Run the processor. Return the ids, the per-token outputs and the other outputs."""
        key = text, *(decoded.key for decoded in images)
        if key not in memo:
            batch = [[decoded.image for decoded in images]]
            options = {"add_special_tokens": False, "return_tensors": "pt", **self.options}
            try:
                outputs = dict(self.processor(text=[text], images=batch, **options))
            except ValueError as error:  # its way to refuse an image, such as a very thin one
                raise InputError(f"the model's processor refused the images: {error}") from error
            ids = outputs.pop("input_ids")
            outputs.pop("attention_mask", None)
            by_token = [n for n, v in outputs.items() if getattr(v, "shape", None) == ids.shape]
            columns = {name: outputs.pop(name)[0].numpy() for name in by_token}
            memo[key] = ids[0].tolist(), columns, outputs
        return memo[key]

    def _processed_image(
        self, decoded: DecodedImage, ids: list[int], inputs: dict[str, Any], memo: Memo
    ) -> ProcessedImage:
        if decoded.key not in memo:
            tokens = ids.count(self._config.image_token_id)
            memo[decoded.key] = ProcessedImage(
                decoded.key, inputs, tokens, decoded.thumbnail(), decoded.image
            )
        return memo[decoded.key]

    def _positions(
        self, ids: list[int], columns: dict[str, np.ndarray], pictures: Sequence[ProcessedImage]
    ) -> dict[str, np.ndarray]:
        """Compute multi-axis rotary positions (M-RoPE) for one sequence, before any packing."""
        rope_index = _rope_index(self.model.model_id, **self.model.loading)
        if rope_index is None:
            return {}
        inputs = {name: torch.from_numpy(values)[None] for name, values in columns.items()}
        inputs |= merge_inputs(pictures)
        wanted = inputs.keys() & inspect.signature(rope_index).parameters
        positions, _ = rope_index(torch.tensor([ids]), **{name: inputs[name] for name in wanted})
        return {POSITIONS: positions[:, 0].numpy()}


@lru_cache(maxsize=1)
def _rope_index(model_id: str, **loading: Any) -> Any:
    skeleton = ModelSpec(model_id, **loading).skeleton()
    return getattr(skeleton.base_model, "get_rope_index", None)
