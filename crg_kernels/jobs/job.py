"""Answers many requests by many methods, in batches, doing the work on each image once."""

import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TypeVar

from PIL.Image import Image

from crg_kernels.errors import InputError, NumericalError
from crg_kernels.inputs.images import load_image
from crg_kernels.io.outputs import WriteError
from crg_kernels.jobs.answers import Answerer, Describe
from crg_kernels.jobs.journal import Record
from crg_kernels.jobs.method import Method, Request, RequestId
from crg_kernels.models.prefill import Prefilled, Prefiller

T = TypeVar("T")
_MOST_PROMPTS = 32  # Prefilled at once for one image.
_Key = tuple[str, tuple[Path, ...], str]  # The rival's name or "", the images and the prompt.


class Job:
    """Prefills are kept for later runs, until they fill `spare_bytes`."""

    def __init__(
        self, prefiller: Prefiller, batch_size: int, describe: Describe | None = None, spare_bytes: int = 0
    ) -> None:
        self.prefiller, self._answerer = prefiller, Answerer(prefiller, describe)
        self._batch_size = batch_size if prefiller.batches else 1
        self._kept_bytes, self._spare_bytes = 0, spare_bytes
        self._kept: dict[_Key, Prefilled] = {}

    def run(
        self,
        requests: Iterable[Request],
        methods: Mapping[str, Method],
        done: Collection[tuple[RequestId, str]] = (),
    ) -> Iterator[list[Record]]:
        """A record for each request and method, a batch at a time, but for the (id, method) pairs `done`."""
        waiting: list[Request] = []
        ready: dict[_Key, Prefilled] = {}

        def wanted(request: Request) -> list[str]:
            return [name for name in methods if (request.id, name) not in done]

        def answer(batch: list[Request]) -> Iterator[list[Record]]:
            for name, method in methods.items():
                pending = (request for request in batch if name in wanted(request))
                for alike in grouped(pending, lambda request: (request.question, request.max_new_tokens)):
                    yield self._answer(name, method, alike, ready)

        for same_images in grouped(filter(wanted, requests), lambda request: request.images):
            self.prefiller.features.forget()
            for part in pieces(same_images, _MOST_PROMPTS):
                needed = {name for request in part for name in wanted(request)}
                failures = self._prefill(part, [methods[name] for name in needed], ready)
                waiting += [request for request in part if request not in failures]
                if failures:
                    yield [
                        _record(x, name) | {"error": why} for x, why in failures.items() for name in wanted(x)
                    ]
                while len(waiting) >= self._batch_size:
                    yield from answer(waiting[: self._batch_size])
                    del waiting[: self._batch_size]
                still = {(request.images, request.prompt) for request in waiting}
                ready = {key: value for key, value in ready.items() if key[1:] in still}
        yield from answer(waiting)

    def _prefill(
        self, requests: list[Request], methods: list[Method], ready: dict[_Key, Prefilled]
    ) -> dict[Request, str]:
        """Prefill requests about the same images into `ready`. Returns those that fail, with the reasons."""
        paths, prompts = requests[0].images, list(dict.fromkeys(request.prompt for request in requests))
        ways: dict[str, Callable[..., list[Prefilled]]] = {"": self.prefiller.prefill}
        ways |= {x.rival: partial(x.prefill_rival, self.prefiller) for x in methods if x.rival}
        longest = max(request.max_new_tokens for request in requests)
        try:
            for rival, prefill in ways.items():
                keys = [(rival, paths, prompt) for prompt in prompts]
                if all(key in self._kept for key in keys):
                    ready |= {key: self._kept[key] for key in keys}
                    continue
                fresh = dict(zip(keys, prefill(list(map(_load_photo, paths)), prompts, longest), strict=True))
                ready |= fresh
                if (size := self._kept_bytes + sum(x.size for x in fresh.values())) <= self._spare_bytes:
                    self._kept |= fresh
                    self._kept_bytes = size
        except WriteError:
            raise
        except InputError as error:
            if len(requests) == 1:
                return {requests[0]: str(error)}
            return {x: why for one in requests for x, why in self._prefill([one], methods, ready).items()}
        return {}

    def _answer(
        self, name: str, method: Method, requests: list[Request], ready: dict[_Key, Prefilled]
    ) -> list[Record]:
        own, rival = ([ready[kind, x.images, x.prompt] for x in requests] for kind in ("", method.rival))
        try:
            records = self._answerer.answer(method, requests, own, rival)
        except NumericalError as error:
            if len(requests) > 1:
                return [record for one in requests for record in self._answer(name, method, [one], ready)]
            records = [{"error": str(error)}]
        return [_record(request, name) | record for request, record in zip(requests, records, strict=True)]


def _load_photo(path: Path) -> Image:
    # Path's own tests raise for some unusable paths, of which `load_image` tells the cause.
    if os.path.isdir(path):  # noqa: PTH112
        raise InputError(f"Cannot read {path}: it is a folder, and its photos could not be listed.")
    if os.path.exists(path) and not path.is_file():  # noqa: PTH110
        raise InputError(
            f"Cannot read the image {path}: it is a pipe or a device, which a job cannot read twice."
        )
    return load_image(path)


def _record(request: Request, method: str) -> Record:
    return {"id": request.id, "method": method} | request.fields()


def grouped(values: Iterable[T], key: Callable[[T], object]) -> list[list[T]]:
    """In the order of each group's first member."""
    groups = defaultdict(list)
    for value in values:
        groups[key(value)].append(value)
    return list(groups.values())


def pieces(values: Sequence[T], size: int) -> list[list[T]]:
    return [list(values[start : start + size]) for start in range(0, len(values), size)]
