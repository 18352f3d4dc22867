"""Takes the place of SGLang's CUDA kernels, which it imports by name even where it runs none."""

from functools import partial


def _refuse(name, *_arguments, **_options):
    raise NotImplementedError(f"the kernel {name} needs a GPU")


def __getattr__(name):
    if name.startswith("_"):  # Python itself asks for these
        raise AttributeError(name)
    return partial(_refuse, name)
