"""Makes torch.cuda work on the double. Torch calls install() when it is imported.

It needs this folder's parent on PYTHONPATH, and the double's folder cuda on LD_LIBRARY_PATH.
"""

import contextlib
import ctypes
import functools


@functools.cache
def driver():
    """Also has the functions of control.hpp."""
    return ctypes.CDLL("libcuda.so.1", ctypes.RTLD_GLOBAL)


def fail(function, status, passing=0, failing=2**30):
    driver().double_fail(function.encode(), status, passing, failing)


def calls(function):
    return driver().double_calls(function.encode())


def install():
    import torch

    cuda = torch.cuda
    driver()
    backend = ctypes.CDLL("libtorch-double.so")
    backend.backend_device.restype = ctypes.POINTER(ctypes.c_int)
    backend.backend_stream.restype = ctypes.POINTER(ctypes.c_size_t)
    backend.backend_most_used.restype = ctypes.c_size_t
    started = []

    def check(status):
        if status != 0:
            words = ctypes.c_char_p()
            driver().cuGetErrorString(status, ctypes.byref(words))
            raise RuntimeError(f"CUDA error: {words.value.decode()}")

    def start():
        if not started:
            check(driver().cuInit(0))
            started.append(True)

    def count():
        start()
        check(driver().cuDeviceGetCount(ctypes.byref(number := ctypes.c_int())))
        return number.value

    def index_of(device):
        index = device if isinstance(device, int | None) else torch.device(device).index
        return backend.backend_device()[0] if index is None else index

    @contextlib.contextmanager
    def context(index):
        start()
        check(driver().cuDevicePrimaryCtxRetain(ctypes.byref(handle := ctypes.c_void_p()), index))
        driver().cuCtxPushCurrent_v2(handle)
        try:
            yield
        finally:
            driver().cuCtxPopCurrent_v2(None)

    @contextlib.contextmanager
    def setting(variable, value):
        earlier, variable[0] = variable[0], value
        try:
            yield
        finally:
            variable[0] = earlier

    class Stream:
        def __init__(self, device=None, handle=None):
            self.index = index_of(device)
            if handle is None:
                with context(self.index):
                    check(driver().cuStreamCreate(ctypes.byref(made := ctypes.c_void_p()), 1))
            self.cuda_stream = made.value if handle is None else handle

        def synchronize(self):
            with context(self.index):
                check(driver().cuStreamSynchronize(ctypes.c_void_p(self.cuda_stream)))

    def current_stream(device=None):
        return Stream(device, backend.backend_stream()[0])

    def seed(number):
        cuda.last_seed = number

    def record_stream(tensor, stream):
        addresses = tensor.untyped_storage().data_ptr(), stream.cuda_stream
        backend.backend_record_stream(*map(ctypes.c_void_p, addresses))

    torch.Tensor.record_stream = record_stream
    # DDP's statistics need a timer that only a torch for GPUs has.
    torch.distributed.Logger.set_runtime_stats_and_log = lambda self: None
    torch.version.cuda = "12.8"
    vars(cuda).update(
        init=start,
        _lazy_init=start,
        is_initialized=lambda: bool(started),
        is_available=lambda: True,
        device_count=count,
        current_device=lambda: index_of(None),
        set_device=lambda device: backend.backend_device().__setitem__(0, index_of(device)),
        device=lambda device: setting(backend.backend_device(), index_of(device)),
        Stream=Stream,
        stream=lambda stream: setting(backend.backend_stream(), stream.cuda_stream),
        current_stream=current_stream,
        synchronize=lambda device=None: current_stream(device).synchronize(),
        max_memory_allocated=lambda device=None: backend.backend_most_used(False),
        reset_peak_memory_stats=lambda device=None: backend.backend_most_used(True),
        _sleep=lambda cycles: backend.backend_sleep(ctypes.c_void_p(backend.backend_stream()[0])),
        default_generators=[torch.default_generator] * 4,
        get_device_name=lambda device=None: "Double",
        is_bf16_supported=lambda including_emulation=True: True,
        is_current_stream_capturing=lambda: False,
        manual_seed_all=seed,
        empty_cache=driver().double_mend,  # Whatever failed to be allocated now fits.
    )
