"""Messages to the backend's worker, which send SGLang tensors that our engine would have refused."""


def write(worker, tensors):
    worker._backend._driver.begin_update()
    try:
        write_unannounced(worker, tensors)
    finally:
        worker._backend._driver.end_update()


def write_unannounced(worker, tensors):
    worker._backend._driver.write(tensors)
