from ctypes import CDLL, c_size_t, c_void_p

from devicehub_shims import lacking_names

__getattr__ = lacking_names(__name__)


def memcpy(dst: int, dest_max: int, src: int, count: int, kind: int) -> int:
    """Returns CANN's status."""
    copy = CDLL("libascendcl.so").aclrtMemcpy
    return copy(c_void_p(dst), c_size_t(dest_max), c_void_p(src), c_size_t(count), kind)
