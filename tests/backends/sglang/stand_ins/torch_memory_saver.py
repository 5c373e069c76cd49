"""In the place of the library that unmaps GPU memory: what it would unmap becomes NaN."""

import contextlib
import functools
import gc

import torch


@functools.cache
def _runner():
    gc.unfreeze()
    objects = gc.get_objects()
    gc.freeze()
    return next(each for each in objects if type(each).__name__ == "ModelRunner")


def _tensors(tag):
    pool = _runner().token_to_kv_pool
    return {"weights": [*_runner().model.parameters()], "kv_cache": [*pool.k_buffer, *pool.v_buffer]}.get(tag, [])


class _Saver:
    enabled = True

    def __init__(self):
        self._backed_up, self._paused = set(), {}

    @contextlib.contextmanager
    def region(self, tag, enable_cpu_backup=False, **_):
        if enable_cpu_backup:
            self._backed_up.add(tag)
        yield

    @torch.inference_mode()
    def pause(self, tag):
        assert tag not in self._paused
        keep = torch.clone if tag in self._backed_up else torch.zeros_like
        self._paused[tag] = [keep(tensor) for tensor in _tensors(tag)]
        for tensor in _tensors(tag):
            tensor.fill_(torch.nan)

    @torch.inference_mode()
    def resume(self, tag):
        for tensor, kept in zip(_tensors(tag), self._paused.pop(tag), strict=True):
            assert tensor.isnan().all(), "unmapped memory was written to"
            tensor.copy_(kept)


torch_memory_saver = _Saver()
configure_subprocess = contextlib.nullcontext
