"""Where PyTorch's releases differ."""

import torch

_RELEASE = tuple(map(int, torch.__version__.split(".")[:2]))
#: Python cannot subclass `Backend` there.
IS_BEFORE_2_14 = _RELEASE < (2, 14)
#: Its C++ forwards only `wait` and `get_future` to a handle that is written in Python.
IS_BEFORE_2_16 = _RELEASE < (2, 16)
