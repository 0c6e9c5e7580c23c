"""Modules that hold other modules. Each child is an attribute, named by its index or key."""

from collections.abc import ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from typing import Any, Self

from minigpt.errors import MinigptError
from minigpt.nn.module import Module


class _Container(Module):
    supports_cache = True

    def _get_items(self) -> dict[str, Module]:
        return {name: member for name, member in vars(self).items() if isinstance(member, Module)}

    def __len__(self) -> int:
        return len(self._get_items())


class _Sequence(_Container):
    def append(self, module: Module) -> Self:
        self.add_module(str(len(self)), module)
        return self

    def extend(self, modules: Iterable[Module]) -> Self:
        for module in modules:
            self.append(module)
        return self

    def __iter__(self) -> Iterator[Module]:
        return iter(self._get_items().values())

    def __getitem__(self, index: int | slice) -> Any:
        if not isinstance(index, slice):
            return list(self)[index]
        return self._take_slice(dict(list(self._get_items().items())[index]))

    def __setitem__(self, index: int, module: Module) -> None:
        self.add_module(list(self._get_items())[index], module)

    def _take_slice(self, items: dict[str, Module]) -> Self:
        return type(self)().extend(items.values())


class ModuleList(_Sequence):
    def __init__(self, modules: Iterable[Module] = ()) -> None:
        self.extend(modules)


class Sequential(_Sequence):
    """Calls each module on the result of the one before. It also takes a dict of named modules."""

    def __init__(self, *modules: Any) -> None:
        is_named = len(modules) == 1 and isinstance(modules[0], Mapping)
        for name, module in modules[0].items() if is_named else enumerate(modules):
            self.add_module(str(name), module)

    def forward(self, x: Any) -> Any:
        for module in self:
            x = module(x)
        return x

    def _take_slice(self, items: dict[str, Module]) -> Self:
        return type(self)(items)  # as in PyTorch, the modules keep their names


class ModuleDict(_Container):
    def __init__(self, modules: Mapping[str, Module] | Iterable[tuple[str, Module]] = ()) -> None:
        self.update(modules)

    def update(self, modules: Mapping[str, Module] | Iterable[tuple[str, Module]]) -> None:
        for name, module in dict(modules).items():
            self[name] = module

    def __setitem__(self, name: str, module: Module) -> None:
        if hasattr(type(self), name):
            raise MinigptError(f"the key {name!r} would hide an attribute of ModuleDict")
        self.add_module(name, module)

    def __getitem__(self, name: str) -> Module:
        return self._get_items()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._get_items())

    def keys(self) -> KeysView[str]:
        return self._get_items().keys()

    def values(self) -> ValuesView[Module]:
        return self._get_items().values()

    def items(self) -> ItemsView[str, Module]:
        return self._get_items().items()
