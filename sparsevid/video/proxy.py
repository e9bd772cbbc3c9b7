"""What an attached attention module has as its `processor`. To other code, it passes for the user's own."""

import functools
import inspect
from typing import Any

import torch
from torch._guards import CompileContext

from .layer import Layer
from .ulysses import check_parallel_config

_LAYER = "_sparsevid_layer"


class Proxy:
    """Its class and its attributes are the processor's. Calling it runs the layer."""

    _sparsevid_layer: Layer

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # The tracer looks methods up by this, and would miss our `__call__`.
        is_traced = torch.compiler.is_compiling() or CompileContext.try_get() is not None
        return type(self if is_traced else self._sparsevid_layer.processor)

    def __getattr__(self, name: str) -> Any:
        if name == _LAYER or name.startswith("__"):  # so that copying and pickling stay ours
            raise AttributeError(name)
        return getattr(self._sparsevid_layer.processor, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "_parallel_config":
            check_parallel_config(value)
        setattr(self._sparsevid_layer.processor, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._sparsevid_layer.processor, name)

    def __dir__(self) -> list[str]:
        return dir(self._sparsevid_layer.processor)

    def __repr__(self) -> str:
        return f"<sparsevid around {self._sparsevid_layer.processor!r}>"

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return _empty_proxy, (type(self._sparsevid_layer.processor),), self._sparsevid_layer

    def __setstate__(self, layer: Layer) -> None:
        object.__setattr__(self, _LAYER, layer)


def proxy_for(layer: Layer) -> Proxy:
    proxy = _empty_proxy(type(layer.processor))
    proxy.__setstate__(layer)
    return proxy


def unwrapped(processor: Any) -> Any:
    return processor._sparsevid_layer.processor if issubclass(type(processor), Proxy) else processor


def _empty_proxy(processor_class: type) -> Proxy:
    return _proxy_class(processor_class)()


@functools.cache
def _proxy_class(processor_class: type) -> type[Proxy]:
    """Attention modules drop the keywords that their processor's signature lacks, RoPE among them."""

    def __call__(self: Proxy, *args: Any, **kwargs: Any) -> Any:
        return self._sparsevid_layer.run(*args, **kwargs)

    vars(__call__)["__signature__"] = inspect.signature(processor_class.__call__)
    return type(processor_class.__name__, (Proxy,), {"__call__": __call__})
