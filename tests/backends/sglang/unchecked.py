"""The backend, with a way to send SGLang tensors that our engine would have refused."""

from infer_engines.backends.sglang.loading import _load_here


def load(request, **options):
    backend = _load_here(request, **options)

    def write_unchecked(tensors):
        backend._driver.begin_update()
        try:
            backend._driver.write(tensors)
        finally:
            backend._driver.end_update()

    backend.write_unchecked = write_unchecked
    backend.write_unannounced = backend._driver.write
    return backend
