"""Sending and receiving on a ZeroMQ socket without releasing the GIL.

pyzmq releases it for every frame, and again to free one. Beside a thread that runs Python, each
release costs 5 ms. These calls go to the library that pyzmq has loaded, and never block.
"""

import ctypes
import errno
import sys

import zmq
import zmq.backend

_NOW, _MORE = int(zmq.DONTWAIT), int(zmq.SNDMORE)
_MESSAGE_WORDS = 8  # the size of a `zmq_msg_t`

_library = ctypes.PyDLL(sys.modules[zmq.backend.Socket.__module__].__file__, use_errno=True)
_POINTER, _INT, _SIZE, _TEXT = ctypes.c_void_p, ctypes.c_int, ctypes.c_size_t, ctypes.c_char_p
for _name, _result, _arguments in (
    ("zmq_send", _INT, (_POINTER, _TEXT, _SIZE, _INT)),
    ("zmq_msg_init", _INT, (_POINTER,)),
    ("zmq_msg_recv", _INT, (_POINTER, _POINTER, _INT)),
    ("zmq_msg_data", _POINTER, (_POINTER,)),
    ("zmq_msg_more", _INT, (_POINTER,)),
    ("zmq_msg_gets", _TEXT, (_POINTER, _TEXT)),
    ("zmq_msg_close", _INT, (_POINTER,)),
):
    _function = getattr(_library, _name)
    _function.restype, _function.argtypes = _result, _arguments


def send(socket: int, data: bytes, *, more: bool = False) -> bool:
    """Send one frame on an open socket's `underlying` handle. Return false if it does not fit.

    That is so when the socket's queue is full, and when there is no memory for a copy of the frame.
    """
    while _library.zmq_send(socket, data, len(data), _NOW | _MORE * more) < 0:
        if not _interrupted():
            return False
    return True


def receive(socket: int, *, identify: bool) -> tuple[list[bytes], str] | None:
    """Return the frames of the next packet, if one waits, and if asked its sender's user id.

    A packet for which there is no memory is skipped.
    """
    message, frames = (ctypes.c_uint64 * _MESSAGE_WORDS)(), list[bytes]()
    _library.zmq_msg_init(message)
    try:
        while not frames or _library.zmq_msg_more(message):
            while (size := _library.zmq_msg_recv(message, socket, _NOW)) < 0:
                if not _interrupted():
                    return None
            frames.append(ctypes.string_at(_library.zmq_msg_data(message), size))
        user = _library.zmq_msg_gets(message, b"User-Id") if identify else None
        return frames, user.decode() if user else ""
    except MemoryError:
        while _library.zmq_msg_more(message):
            _library.zmq_msg_recv(message, socket, _NOW)
        return None
    finally:
        _library.zmq_msg_close(message)


def _interrupted() -> bool:
    """After a call has failed, return whether a signal was why, or false if it had no room."""
    if (number := ctypes.get_errno()) not in (errno.EINTR, errno.EAGAIN, errno.ENOMEM):
        raise zmq.ZMQError(number)
    return number == errno.EINTR
